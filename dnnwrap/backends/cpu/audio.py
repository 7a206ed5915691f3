"""The audio ops on each packed item, with zeros between the items."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from dnnwrap.backends.cpu.epilogue import Array, Tensors
from dnnwrap.lowering import segment_table
from dnnwrap.lowering.segment_table import Segment
from dnnwrap.lowering.tasks import Task
from dnnwrap.ops.audio.log_mel import LogMel
from dnnwrap.ops.audio.resample import Resample
from dnnwrap.ops.audio.stats import ApplyStats, FeatureStats

_FRAMES_A_THREAD, _MOST_THREADS = 512, 8


def resample(task: Task[Resample], tensors: Tensors) -> None:
    for _, segment, x, y in _with_results(task, tensors):
        sounding = task.op.rules()[0](len(x) - segment.silent_rows)
        task.op.write(x[:, 0], tensors["weight"], y[:sounding, 0])
        y[sounding:] = 0


def log_mel(task: Task[LogMel], tensors: Tensors) -> None:
    items = [(x[:, 0], y) for _, _, x, y in _with_results(task, tensors)]
    frames = sum(len(y) for _, y in items)
    threads = min(_threads(), _MOST_THREADS, frames // _FRAMES_A_THREAD) or 1
    share = -(frames // -threads) or 1
    jobs = [(x, y[at : at + share], at) for x, y in items for at in range(0, len(y), share)]

    def write(job: tuple[Array, Array, int]) -> None:
        with np.errstate(all="ignore"):
            task.op.write(*job)

    with ThreadPoolExecutor(threads) as pool:
        list((pool.map if threads > 1 else map)(write, jobs))


def _threads() -> int:
    """As many as BLAS takes."""
    wanted = os.environ.get("OMP_NUM_THREADS", "")
    return int(wanted) if wanted.isdecimal() else len(os.sched_getaffinity(0))


def apply_stats(task: Task[ApplyStats], tensors: Tensors) -> None:
    for number, _, x, y in _with_results(task, tensors):
        task.op.write(x, tensors["stats"][number, 0], y)


def feature_stats(task: Task[FeatureStats], tensors: Tensors) -> None:
    op, y = task.op, tensors["y"]
    for number, segment, _, x in _items(task, tensors):
        if op.is_partial:
            totals, window = tensors["totals"][0, 0], x[segment.skip :][: segment.valid]
            totals[...] = op.totals(window, totals if segment.position else None)
            y[0, 0] = op.result(totals, segment.position + segment.valid)
        else:
            y[number, 0] = op.result(op.totals(x), len(x))


def _items(task: Task[Any], tensors: Tensors) -> Iterator[tuple[int, Segment, int, Array]]:
    """Each one's number, its segment, its first unit and its (rows, values) of x."""
    assert task.rule is not None
    x, table = _rows(tensors["x"]), segment_table.read(tensors["table"].ctypes.data)
    for number, (segment, start, _) in enumerate(segment_table.items(*table)):
        if segment.length:
            yield number, segment, start, x[start * task.alignment :][: task.rule(segment.length)]


def _with_results(task: Task[Any], tensors: Tensors) -> Iterator[tuple[int, Segment, Array, Array]]:
    y, rule, end = _rows(tensors["y"]), task.op.rules()[0], 0
    for number, segment, start, x in _items(task, tensors):
        first = start * task.y_alignment
        y[end:first], end = 0, first + max(rule(len(x)), 0)
        yield number, segment, x, y[first:end]
    y[end:] = 0


def _rows(tensor: Array) -> Array:
    return tensor.reshape(tensor.shape[1], -1)
