"""Timing launches against each other."""

import math
import random
import statistics
from collections.abc import Sequence
from contextlib import ExitStack

from dnnwrap.lowering.protocols import Backend, Launch

# A launch drops out when its first times are this far behind. The seconds allow for the
# host's share of that time, which a replay does not have.
_BEHIND_FACTOR, _BEHIND_SECONDS = 1.25, 30e-6
_MAX_ROUNDS, _SECONDS_EACH = 11, 0.01
_ROUNDS_FOR_ALL, _FINALISTS = 2, 4
_MOST_SPREAD = 1.15
_MAX_REPEATS, _SECONDS_A_REPLAY = 8, 200e-6


def first_times(
    backend: Backend, launches: Sequence[Launch], addresses: Sequence[int]
) -> list[float]:
    """Enough to tell which warm launches are far behind."""
    seconds = [backend.time(launch, addresses) for launch in launches]
    return [  # other work on the device may have stretched any one time
        min(time, backend.time(launch, addresses)) if time < _SECONDS_EACH else time
        for launch, time in zip(launches, seconds, strict=True)
    ]


def is_far_behind(seconds: float, best: float) -> bool:
    return seconds > best * _BEHIND_FACTOR + _BEHIND_SECONDS


def benchmark(
    backend: Backend,
    launches: Sequence[Launch],
    addresses: Sequence[int],
    replayed: bool,
    known: Sequence[float] = (),
) -> list[float]:
    """Each warm launch's seconds, as it would run: from a replay, or called by the host.

    `known` has the first times of the first launches.
    """
    seconds = [*known, *first_times(backend, launches[len(known) :], addresses)]
    best = max(min(seconds, default=math.inf), 1e-9)
    close = {i: launches[i] for i, time in enumerate(seconds) if not is_far_behind(time, best)}
    repeats = max(1, min(_MAX_REPEATS, int(_SECONDS_A_REPLAY / best))) if replayed else 1

    samples: dict[int, list[float]] = {index: [] for index in close}
    shuffler = random.Random(0)  # a drifting clock then favours none
    with ExitStack() as owner:
        if replayed:
            close = {
                i: backend.record(owner, [each] * repeats, addresses) for i, each in close.items()
            }
        for done in range(min(_MAX_ROUNDS, int(_SECONDS_EACH / best))):
            if done >= _ROUNDS_FOR_ALL:
                finalists = sorted(close, key=lambda i: min(samples[i]))[:_FINALISTS]
                close = {i: close[i] for i in finalists}
            for index in shuffler.sample(list(close), len(close)):
                samples[index].append(backend.time(close[index], addresses) / repeats)
    return [_typical(samples.get(index) or [time]) for index, time in enumerate(seconds)]


def _typical(times: Sequence[float]) -> float:
    """The median, unless other work on the device has stretched most of the times."""
    return min(statistics.median(times), min(times) * _MOST_SPREAD)
