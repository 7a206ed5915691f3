"""Checking and timing the contenders of one workload."""

import statistics
import time
from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import dataclass, field

import numpy as np
import torch

import dnnwrap as dw
from benchmarks.contenders import OURS, Call, of_layer, of_model, of_network, relative_error
from benchmarks.workloads import BareLayer, Network, Precision, Workload

_ROUNDS, _MOST_CALLS_A_ROUND, _SECONDS_A_ROUND = 9, 25, 0.01
_REST_SECONDS = 0.05  # so that no contender inherits another's heat, or its spinning threads


@dataclass
class Row:
    workload: str
    precision: str
    microseconds: dict[str, float] = field(default_factory=dict)  # by contender
    errors: dict[str, float] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)  # of the checks
    inexact: list[str] = field(default_factory=list)  # peers that miss the tolerance, and may
    unable: dict[str, str] = field(default_factory=dict)  # why a peer did not run
    tolerance: float = 0
    arena_bytes: int = 0
    peak_bytes: dict[str, int] = field(default_factory=dict)  # of a network's compiled peers
    fastest_peer: str | None = None  # of those that have not failed
    speed_up: float | None = None  # ours, over that peer


def measure(
    workload: Workload | BareLayer, precision: Precision, device: str, peers: Collection[str]
) -> Row:
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = precision.allow_tf32
    row, calls = Row(workload.name, precision.name), {}
    with ExitStack() as owner, torch.no_grad():
        runtime = owner.enter_context(dw.Runtime(device, allow_tf32=precision.allow_tf32))
        if isinstance(workload, Network):
            comparison = of_network(workload, precision, runtime)
        elif isinstance(workload, Workload):
            comparison = of_model(owner, workload, precision, runtime)
        else:
            comparison = of_layer(workload, precision, runtime)
        contenders, expected, row.tolerance, peers_may_miss, peaks = comparison
        for name in (name for name in contenders if name == OURS or name in peers):
            try:
                call = contenders[name]()
                result = call()
            except Exception as error:  # such as the classic recipe, when 512 MiB is too little
                if name == OURS:
                    raise
                row.unable[name] = f"{type(error).__name__}: {error}"
                continue
            found = result if torch.is_tensor(result) else torch.from_numpy(np.array(result))
            row.errors[name] = relative_error(found, expected)
            calls[name] = call
            if row.errors[name] < row.tolerance:
                continue
            if peers_may_miss and name != OURS:
                row.inexact.append(name)
            else:
                row.failures[name] = f"its error, {row.errors[name]:.1e}, is over the tolerance"

        cold = runtime.stats()
        row.microseconds = medians(calls, torch.cuda.synchronize if expected.is_cuda else _nothing)
        warm = runtime.stats()
        row.arena_bytes, row.peak_bytes = warm.arena_bytes, dict(peaks)
        if (warm.plan_misses, warm.arena_allocations) != (cold.plan_misses, cold.arena_allocations):
            row.failures[OURS] = "a warm call planned or allocated"
    times = row.microseconds
    if rivals := [name for name in times if name != OURS and name not in row.failures]:
        row.fastest_peer = min(rivals, key=times.__getitem__)
        row.speed_up = times[row.fastest_peer] / times[OURS]
    return row


def _nothing() -> None:
    pass


def medians(calls: dict[str, Call], synchronize: Callable[[], None]) -> dict[str, float]:
    """Wall time of one call and a synchronize. The contenders take turns."""

    def once(call: Call) -> float:
        start = time.perf_counter()
        call()
        synchronize()
        return time.perf_counter() - start

    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(_ROUNDS):
        for name, call in calls.items():
            time.sleep(_REST_SECONDS)
            # A processor that has slept is slow for some milliseconds.
            warm, awake = once(call), time.perf_counter() + _SECONDS_A_ROUND
            while time.perf_counter() < awake:
                warm = min(warm, once(call))
            count = max(3, min(_MOST_CALLS_A_ROUND, int(_SECONDS_A_ROUND / warm)))
            samples[name] += [once(call) for _ in range(count)]
    return {name: statistics.median(times) * 1e6 for name, times in samples.items()}
