"""Timing launches against each other."""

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


def benchmark(
    backend: Backend, launches: Sequence[Launch], addresses: Sequence[int], replayed: bool
) -> list[float]:
    """Each warm launch's seconds, as it would run: from a replay, or called by the host."""
    seconds = [backend.time(launch, addresses) for launch in launches]
    seconds = [  # other work on the device may have stretched any one time
        min(time, backend.time(launch, addresses)) if time < _SECONDS_EACH else time
        for launch, time in zip(launches, seconds, strict=True)
    ]
    best = max(min(seconds), 1e-9)
    cutoff = best * _BEHIND_FACTOR + _BEHIND_SECONDS
    close = {index: launches[index] for index, time in enumerate(seconds) if time <= cutoff}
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
