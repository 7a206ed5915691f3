"""Users' graphs and elementwise functions, in float16."""

import statistics
import time
from collections.abc import Iterator
from functools import partial

import torch

import dnnwrap as dw
from benchmarks.contenders import Call
from benchmarks.lengths import Figure, check, random
from benchmarks.measuring import medians
from benchmarks.peers.tensors import Tensor

_AXPBY = "template <typename T> T axpby(T x, T y, T a, T b) { return a * x + b * y; }"
_LARGE_BYTES, _TINY = 256 << 20, 16
_ROUNDS, _CALLS = 21, 20
_HOST_CALLS = 200  # too few to fill the driver's queue, which would make a call wait


def genstats() -> Iterator[Figure]:
    shapes = (4, 64, 16, 16), (32, 64, 3, 3)
    x0, w0 = (random(*each).contiguous(memory_format=torch.channels_last) for each in shapes)
    w0 /= 24

    def pytorch() -> tuple[Tensor, ...]:
        y = torch.conv2d(x0, w0, padding=1)
        sums = (each.sum((0, 2, 3), keepdim=True, dtype=torch.float32) for each in (y, y * y))
        return y, *sums

    graph = dw.Graph()
    x, w = graph.tensor_like(x0), graph.tensor_like(w0)
    y = graph.conv_fprop(x, w, padding=1)
    with dw.Runtime("cuda") as runtime, torch.backends.cudnn.flags(enabled=True, benchmark=True):
        plan = runtime.build(graph, [y, *graph.genstats(y)])
        for found, expected in zip(plan.execute({x: x0, w: w0}), pytorch(), strict=True):
            check(found, expected)
        calls = {"dnnwrap": lambda: plan.execute({x: x0, w: w0}), "pytorch": pytorch}
        yield Figure("a call, us", *medians(calls, torch.cuda.synchronize).values())
        yield Figure("steps", len(plan.steps))


def elementwise() -> Iterator[Figure]:
    with dw.Runtime("cuda") as runtime:
        axpby = dw.elementwise(_AXPBY, a=0.5, b=2, runtime=runtime)
        jitted = torch.cuda.jiterator._create_jit_fn(_AXPBY, a=0.5, b=2)
        x, y, z = (random(_LARGE_BYTES // 2) for _ in range(3))
        check(axpby(x, y), 0.5 * x.float() + 2 * y.float())
        copy = 2 * _LARGE_BYTES / _gpu_seconds(lambda: z.copy_(x))
        rates = [3 * _LARGE_BYTES / _gpu_seconds(partial(f, x, y)) for f in (axpby, jitted)]
        yield Figure("a copy, GB/s", None, copy / 1e9)
        yield Figure("a * x + b * y, GB/s", *(rate / 1e9 for rate in rates))
        yield Figure("of the copy's, %", *(100 * rate / copy for rate in rates))

        x, y = random(_TINY), random(_TINY)
        ours, theirs = map(_host_microseconds, (lambda: axpby(x, y), lambda: jitted(x, y)))
        yield Figure("host time of a tiny call, us", ours, theirs)
        calls = (lambda: axpby(x, y, a=3.0), lambda: jitted(x, y, a=3.0))
        yield Figure("with a scalar given, us", *map(_host_microseconds, calls))


def _gpu_seconds(call: Call) -> float:
    """Of one among calls that follow each other with no gap."""
    start, end, times = torch.cuda.Event(True), torch.cuda.Event(True), []
    for _ in range(_ROUNDS):
        call()
        start.record()
        for _ in range(_CALLS):
            call()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1e3 / _CALLS)
    return statistics.median(times)


def _host_microseconds(call: Call) -> float:
    times = []
    for _ in range(_ROUNDS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(_HOST_CALLS):
            call()
        times.append((time.perf_counter() - start) / _HOST_CALLS)
    return statistics.median(times) * 1e6
