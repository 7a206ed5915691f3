"""Many live streams in one pool, and warm calls while another thread tunes. All in float16."""

import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import torch

import dnnwrap as dw
from benchmarks.contenders import Call
from benchmarks.lengths import WENET, Figure, check, load, random, resident_mib
from benchmarks.measuring import medians
from benchmarks.peers import cached
from benchmarks.peers.tensors import Tensor, in_cuda_graph

_STREAMS, _FRAMES, _SAMPLES = 256, 64, 10_240
_TICKS, _CHECKED_PUSHES = 100_000, 8
_LEAVING = 0.2  # the chance that one leaves in a tick, and that one joins
_SECONDS_BETWEEN_CALLS = 0.001


def _pushes(model: dw.Model, chunks: Sequence[Tensor]) -> dict[str, Call]:
    """Of the first chunk, once pushes of all of them have been checked."""
    calls: dict[str, Call] = {}
    whole = [chunks[0].shape[1]] * len(chunks[0])
    for name, step, lengths in (
        ("in the order opened", 1, None),
        ("in another order", -1, None),
        ("with lengths", 1, whole),
    ):
        pool = model.stream_pool(len(chunks[0]))
        ids = [pool.open() for _ in range(pool.capacity)][::step]
        found = torch.cat([pool.push(ids, each, lengths)[0] for each in chunks], 1)
        check(found, model(torch.cat(list(chunks), 1))[:, : found.shape[1]])
        calls[f"a push, {name}"] = partial(pool.push, ids, chunks[0], lengths)
    return calls


def wenet(from_audio: bool) -> Iterator[Figure]:
    with dw.Runtime("cuda") as runtime:
        model, _ = load(WENET, runtime)
        chunks = [random(_STREAMS, _FRAMES, 80) for _ in range(3)]
        if from_audio:
            model = model.from_audio(16_000)
            chunks = [(random(_STREAMS, _SAMPLES) * 3000).short() for _ in chunks]
        calls: dict[str, Call] = {
            **_pushes(model, chunks),
            "a dense batch": partial(model, chunks[0]),
        }
        for name, microseconds in medians(calls, torch.cuda.synchronize).items():
            yield Figure(f"{name}, us", microseconds)


def with_state(name: str, count: int, frames: int) -> Iterator[Figure]:
    with dw.Runtime("cuda") as runtime, torch.backends.cudnn.flags(enabled=True, benchmark=True):
        model, state = load(name, runtime)
        chunks = [random(count, frames, model.interface.bins) for _ in range(_CHECKED_PUSHES)]
        theirs = cached.FORWARDS[name](state)
        check(torch.cat([*map(theirs, chunks)], 1), model(torch.cat(chunks, 1)), 1e-2)
        calls: dict[str, Call] = {
            **_pushes(model, chunks),
            "a dense batch": partial(model, chunks[0]),
        }
        times = medians({**calls, "peer": in_cuda_graph(theirs, chunks[0])}, torch.cuda.synchronize)
        for measure in calls:
            yield Figure(
                f"{measure}, us", times[measure], times["peer"] if "push" in measure else None
            )


def churn(ticks: int = _TICKS) -> Iterator[Figure]:
    """Streams are checked before and after the ticks that count, since a check takes memory."""
    rng, count, frames, period = np.random.default_rng(0), 64, 4, 16
    with dw.Runtime("cuda") as runtime:
        model, _ = load("conformer-conv", runtime)
        pool, x = model.stream_pool(count), random(period, 1, frames, model.interface.bins)
        model.warmup(count, frames)
        whole = dw.load(model.name, model.state_dict(), device="cpu")  # so it adds no plan here
        ids, misses = [pool.open() for _ in range(count // 2)], runtime.stats().plan_misses

        def run(ticks: int, checks: bool) -> int:
            """Each tick pushes all the open streams. Returns how many were checked."""
            watched: list[Any] = []  # one stream's id, and its chunks with their results
            checked = 0
            for tick in range(ticks):
                if len(ids) < count and rng.random() < _LEAVING:
                    ids.append(pool.open())
                    watched = watched or [ids[-1]] * checks
                y, counts = pool.push(ids, x[tick % period].expand(len(ids), -1, -1))
                if watched:
                    at = ids.index(watched[0])
                    watched.append((x[tick % period, 0], y[at, : counts[at]].clone()))
                if len(ids) > 1 and rng.random() < _LEAVING:
                    rest = pool.flush(leaving := ids.pop(rng.integers(len(ids))))
                    if watched and leaving == watched[0]:
                        chunks, parts = zip(*watched[1:], strict=True)
                        check(torch.cat([*parts, rest]).cpu(), whole([torch.cat(chunks).cpu()])[0])
                        watched, checked = [], checked + 1
            return checked

        checked = run(ticks // 10, checks=True)
        resident, free = resident_mib(), torch.cuda.mem_get_info()[0]
        run(ticks, checks=False)
        yield Figure("host memory's growth, MiB", resident_mib() - resident)
        yield Figure("GPU memory's growth, MiB", (free - torch.cuda.mem_get_info()[0]) / 2**20)
        checked += run(ticks // 10, checks=True)
        yield Figure("plan misses after the warmup", runtime.stats().plan_misses - misses)
        yield Figure("streams checked against their whole input", checked)


def while_tuning() -> Iterator[Figure]:
    with dw.Runtime("cuda") as runtime, ThreadPoolExecutor(1) as thread:
        (warm, _), x = load(WENET, runtime), random(8, 200, 80)
        (cold, _), mels = load("hifigan", runtime), random(4, 200, 80)
        expected, times = warm(x), []
        tuned = thread.submit(cold, mels)
        while not tuned.done():
            start = time.perf_counter()
            found = warm(x)
            torch.cuda.current_stream().synchronize()
            times.append(1000 * (time.perf_counter() - start))
            time.sleep(_SECONDS_BETWEEN_CALLS)
        check(tuned.result(), cold(mels))
        check(found, expected)
    yield Figure("warm calls", len(times))
    for measure, percent in (("median", 50), ("99th percentile", 99), ("slowest", 100)):
        yield Figure(f"{measure}, ms", float(np.percentile(times, percent)))
