"""Each item's mean and standard deviation, a tile at a time, in float64."""

import numpy as np

from dnnwrap.backends.cpu import epilogue
from dnnwrap.backends.cpu.epilogue import Array, Tensors
from dnnwrap.backends.cpu.ops import items_of
from dnnwrap.lowering import segment_table
from dnnwrap.lowering.tasks import Task
from dnnwrap.ops.reductions import MOMENTS, ItemStats

_LOWEST = np.finfo(np.float32).min  # as the largest logit, it gives -inf a weight of zero


def item_stats(task: Task[ItemStats], tensors: Tensors) -> None:
    op, y = task.op, tensors["y"]
    y[...] = 0  # what the arena held could be denormal, which is slow
    if op.is_partial:
        _, [(segment, *_)] = segment_table.read(tensors["table"].ctypes.data)
        rows, totals = range(segment.skip, segment.skip + segment.valid), tensors["totals"][0, 0]
        totals[...] = _with_rows(totals if segment.position else None, tensors, 0, rows)
        y[0, 0, 0] = _result(op, totals)
        return
    for batch, start, length, number in items_of(task, tensors):
        for item in range(batch.stop):
            moments = _with_rows(None, tensors, item, range(start, start + length))
            y[number + item, 0, 0] = _result(op, moments)


def _with_rows(moments: Array | None, tensors: Tensors, item: int, rows: range) -> Array:
    x, step = tensors.get("values", tensors["x"]), epilogue.rows_a_tile(tensors["x"])
    if moments is None:
        moments = np.zeros((MOMENTS, x.shape[3]))
        moments[-1] = _LOWEST
    mean, squares, weight, top = moments
    for row in rows[::step]:
        tile = item, slice(row, min(row + step, rows.stop))
        values = x[tile].reshape(-1, x.shape[3]).astype(np.float64)
        logits = tensors["x"][tile] if "values" in tensors else np.zeros_like(values)
        logits = logits.reshape(values.shape).astype(np.float64)
        earlier, top = top, np.maximum(top, logits.max(axis=0))
        kept, weights = np.exp(earlier - top), np.exp(logits - top)
        total = weight * kept + weights.sum(axis=0)
        before, own = mean, weight * kept
        mean = (own * mean + (weights * values).sum(axis=0)) / np.where(total == 0, 1, total)
        added = (weights * (values - mean) ** 2).sum(axis=0)
        squares = squares * kept + own * (mean - before) ** 2 + added
        weight = total
    return np.array([mean, squares, weight, top])


def _result(op: ItemStats, moments: Array) -> Array:
    mean, squares, weight, _ = moments
    variance = np.maximum(squares / (weight - op.correction), op.least_variance)
    parts = [mean * (weight / weight)] * op.has_mean + [np.sqrt(variance + op.eps)] * op.has_std
    return np.concatenate(parts)
