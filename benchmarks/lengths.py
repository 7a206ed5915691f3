"""Lengths that change: new ones, ragged batches, long inputs and streams. All in float16."""

import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

import dnnwrap as dw
from benchmarks import weights
from benchmarks.contenders import Call, reference
from benchmarks.measuring import medians
from benchmarks.peers import eager, fused
from benchmarks.peers.tensors import Forward, State, Tensor, channels_last, in_cuda_graph
from benchmarks.workloads import FLOAT16, Network

WENET, WHISPER = "wenet-conv2d4", "whisper-large-v3"
_SHORTEST, _LONGEST, _BATCH = 200, 2000, 32
_NETWORK_LENGTHS, _REPEATS = 50, 4
_NETWORK_BATCH, _NETWORK_BATCHES = 16, 30
_WARMING_STEP = 1.03  # less than from any bucket to the next


class Figure(NamedTuple):
    measure: str
    dnnwrap: float | None
    pytorch: float | None = None


class WrongResultError(Exception):
    pass


def check(found: Tensor, expected: Tensor, tolerance: float = FLOAT16.tolerance) -> None:
    error = (found.double() - expected.double()).norm() / expected.double().norm()
    if found.shape != expected.shape or not error < tolerance:
        raise WrongResultError(f"an error of {float(error):.1e} is over the tolerance")


def load(name: str, runtime: dw.Runtime) -> tuple[dw.Model, State]:
    model = dw.load(name, "random", "float16", runtime)
    return model, {key: torch.from_numpy(each).cuda() for key, each in model.state_dict().items()}


def random(*shape: int, device: str = "cuda") -> Tensor:
    return torch.randn(shape, device=device, dtype=torch.float16)


def _timed(call: Callable[[], Any]) -> tuple[Any, float]:
    torch.cuda.synchronize()
    start = time.perf_counter()
    result = call()
    torch.cuda.synchronize()
    return result, (time.perf_counter() - start) * 1e6


def _fill_allocator() -> None:
    for size in (1 << 10, 1 << 26):  # one for each of its pools
        torch.empty(size, dtype=torch.uint8, device="cuda")


def _on_new_shapes(ours: Forward, theirs: Forward, inputs: Sequence[Tensor]) -> Iterator[Figure]:
    """Each input is timed once. Results are dropped at once, so that the allocator has room."""
    _fill_allocator()
    times = [[_timed(partial(forward, x))[1] for x in inputs] for forward in (ours, theirs)]
    for x in inputs:
        check(ours(x), theirs(x))
    for name, percent in (("median", 50), ("99th percentile", 99), ("slowest", 100)):
        yield Figure(f"{name}, us", *np.percentile(times, percent, axis=1))


def new_lengths(name: str) -> Iterator[Figure]:
    lengths = np.random.default_rng(0).permutation(np.arange(_SHORTEST, _LONGEST + 1))[:500]
    inputs = [random(1, n, 80) if name == WENET else random(1, 128, n) for n in lengths]
    with dw.Runtime("cuda") as runtime:
        model, state = load(name, runtime)
        _, warmup = _timed(partial(model.warmup, batch=1, length=_LONGEST))
        misses = runtime.stats().plan_misses
        yield from _on_new_shapes(model, eager.forward(name, state), inputs)
        yield Figure("plan misses", runtime.stats().plan_misses - misses)
        yield Figure("warmup, s", warmup / 1e6)


def new_and_repeated(network: Network) -> Iterator[Figure]:
    """One item of 2 to 10 s. All are timed as new before any is repeated, which could warm more."""
    _, longest, *channels = network.shape
    lengths = np.random.default_rng(0).permutation(np.arange(longest // 5, longest))
    inputs = [random(1, n, *channels) for n in lengths[:_NETWORK_LENGTHS]]
    with dw.Runtime("cuda") as runtime:
        model, state = weights.load(network.model, FLOAT16.dtype, runtime)
        _, warmup = _timed(partial(model.warmup, batch=1, length=longest))
        misses = runtime.stats().plan_misses
        _fill_allocator()
        new = [_timed(partial(model, x))[1] for x in inputs]
        repeated = [[_timed(partial(model, x))[1] for _ in range(_REPEATS)][-1] for x in inputs]
        shortest = min(inputs, key=torch.numel)
        check(model(shortest), *reference(network.model, state, shortest, FLOAT16))
        yield Figure("new over repeated", float(np.median(new) / np.median(repeated)))
        yield Figure("a new length, us", float(np.median(new)))
        yield Figure("a repeated one, us", float(np.median(repeated)))
        yield Figure("plan misses", runtime.stats().plan_misses - misses)
        yield Figure("warmup, s", warmup / 1e6)


def new_shapes(activation: str, parity: int) -> Iterator[Figure]:
    """WeNet's second layer alone. Each activation has its own lengths, so none comes twice."""
    conv = torch.nn.Conv2d(256, 256, 3, 2).to(
        "cuda", torch.float16, memory_format=torch.channels_last
    )
    lengths = np.random.default_rng(0).permutation(np.arange(500 + parity, 800, 2))[:101]
    first, *inputs = (channels_last(random(1, 256, n, 39)) for n in lengths)
    with dw.Runtime("cuda") as runtime:
        ours = dw.Conv2d(256, 256, 3, 2, activation=activation, dtype="float16", runtime=runtime)
        ours.load_state_dict(conv.state_dict())
        ours(first), conv(first)
        finish = getattr(torch.nn.functional, activation)
        yield next(_on_new_shapes(ours, lambda x: finish(conv(x)), inputs))


def ragged() -> Iterator[Figure]:
    x, rng = random(_BATCH, _LONGEST, 80), np.random.default_rng(0)
    with dw.Runtime("cuda") as runtime:
        model, state = load(WENET, runtime)
        _, warmup = _timed(partial(model.warmup, batch=_BATCH, length=_LONGEST))
        with torch.backends.cudnn.flags(enabled=True, benchmark=True):
            captured = in_cuda_graph(fused.forward(WENET, state), x)
        times = []
        for _ in range(200):
            lengths = rng.integers(_SHORTEST, _LONGEST + 1, _BATCH).tolist()
            dense = x[:, : sum(lengths) // _BATCH].contiguous()
            calls = (partial(model, x, lengths), partial(model, dense), captured)
            times.append([_timed(call)[1] for call in calls])
        y, out_lengths = model(x, lengths)
        # WeNet has no padding, so a valid frame is the same in the padded batch.
        is_valid = torch.arange(y.shape[1]) < torch.tensor(out_lengths)[:, None]
        check(y, captured() * is_valid[..., None].cuda())
        ours, even, theirs = np.median(times, axis=0)
        yield Figure("random lengths, us", ours, theirs)
        yield Figure("dense, with as many frames, us", even)
        yield Figure("plans", runtime.stats().plans)
        yield Figure("warmup, s", warmup / 1e6)


def ragged_over_dense(network: Network, device: str = "cuda") -> Iterator[Figure]:
    """Padded batches of 2 to 10 s an item, each timed once beside a dense one of the same total."""
    _, longest, *channels = network.shape
    x, rng = random(_NETWORK_BATCH, longest, *channels, device=device), np.random.default_rng(0)
    batches = rng.integers(longest // 5, longest + 1, (_NETWORK_BATCHES, _NETWORK_BATCH)).tolist()
    means = [round(sum(lengths) / _NETWORK_BATCH) for lengths in batches]
    with dw.Runtime(device) as runtime:
        model, state = weights.load(network.model, FLOAT16.dtype, runtime)
        # `warmup` would also tune every smaller size class, which takes minutes.
        _, warming = _timed(partial(_warm, model, x, min(means), max(means)))
        misses, times = runtime.stats().plan_misses, []
        for lengths, mean in zip(batches, means, strict=True):
            calls = partial(model, x, lengths), partial(model, x[:, :mean].contiguous())
            times.append([_timed(call)[1] for call in calls])
        yield Figure("ragged over dense", float(np.median([ours / even for ours, even in times])))
        ours, even = np.median(times, axis=0)
        yield Figure("random lengths, us", ours)
        yield Figure("dense, with as many frames, us", even)
        yield Figure("plan misses", runtime.stats().plan_misses - misses)
        yield Figure("warming, s", warming / 1e6)
        index = int(np.argmin(lengths))
        shortest = x[index, None, : lengths[index]]
        expected, tolerance = reference(network.model, state, shortest, FLOAT16)
        check(model(x, lengths)[0][index, None, : expected.shape[1]], expected, tolerance)


def _warm(model: dw.Model, x: Tensor, least: int, most: int) -> None:
    """The buckets of batches whose mean length is in this range, and a little beyond."""
    length = min(math.ceil(most * _WARMING_STEP), x.shape[1])
    while length >= int(least / _WARMING_STEP**2):
        model(x, [length] * len(x))
        length = int(length / _WARMING_STEP)


def hour() -> Iterator[Figure]:
    long, batch = random(1, 360_000, 80), random(_BATCH, 1000, 80)
    with dw.Runtime("cuda", arena_limit="256MiB") as small, dw.Runtime("cuda") as usual:
        (model, state), (unlimited, _) = load(WENET, small), load(WENET, usual)
        theirs = eager.forward(WENET, state)
        check(model(long), theirs(long))
        calls = {"long": partial(model, long), "batch": partial(unlimited, batch)}
        times = medians({**calls, "theirs": partial(theirs, long)}, torch.cuda.synchronize)
        yield Figure("million frames a second", 360_000 / times["long"], 360_000 / times["theirs"])
        yield Figure("the same for wenet.b32", _BATCH * 1000 / times["batch"])
        yield Figure("arena, MiB", small.stats().arena_bytes / 2**20)


def stream() -> Iterator[Figure]:
    x = random(640, 80)
    with dw.Runtime("cuda") as runtime:
        model, state = load(WENET, runtime)
        opened = model.stream()
        pushed = torch.cat([opened.push(chunk) for chunk in x.split(64)])
        check(pushed, eager.forward(WENET, state)(x[None])[0])
        with torch.backends.cudnn.flags(enabled=True, benchmark=True):
            captured = in_cuda_graph(fused.forward(WENET, state), x[None, :67])
        calls: dict[str, Call] = {"ours": partial(opened.push, x[:64]), "theirs": captured}
        yield Figure("a push of 64 frames, us", *medians(calls, torch.cuda.synchronize).values())


def resident_mib() -> float:
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE") / 2**20


def host_memory() -> Iterator[Figure]:
    x, rng = random(_BATCH, _LONGEST, 80), np.random.default_rng(1)

    def resident_after(count: int, call: Callable[[Tensor, list[int]], object]) -> float:
        for _ in range(count):
            lengths = rng.integers(_SHORTEST, _LONGEST + 1, rng.integers(1, _BATCH + 1)).tolist()
            call(x[: len(lengths), : max(lengths)], lengths)
        torch.cuda.synchronize()
        return resident_mib()

    with dw.Runtime("cuda") as runtime:
        model, state = load(WENET, runtime)
        start, end = (resident_after(count, model) for count in (1000, 9000))
        yield Figure("growth from call 1,000 to 10,000, MiB", end - start)
        forward = eager.forward(WENET, state)
        # Fewer calls, since each new shape takes it milliseconds.
        start, end = (resident_after(count, lambda x, _: forward(x)) for count in (100, 900))
        yield Figure("growth from call 100 to 1,000, MiB", None, end - start)
