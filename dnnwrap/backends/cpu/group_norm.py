"""Group norm over whole items, and its statistics over the windows of one."""

from collections.abc import Iterator

import numpy as np

from dnnwrap.backends.cpu import epilogue
from dnnwrap.backends.cpu.epilogue import Array, Tensors, Tile
from dnnwrap.backends.cpu.ops import items_of
from dnnwrap.lowering import segment_table
from dnnwrap.lowering.tasks import Task
from dnnwrap.ops.norms import GroupNorm, PartialStats


def group_norm(task: Task[GroupNorm], tensors: Tensors) -> None:
    x, y = tensors["x"], tensors["y"]
    for item, rows in _items(task, tensors):
        totals = _totals(task.op, x, item, rows)
        mean, scale = _statistics(task.op, totals, len(rows) * x.shape[2], tensors)
        for tile in _tiles(x, item, rows):
            values = (x[tile].astype(np.float32) - mean) * scale + tensors["shift"]
            epilogue.apply(task.epilogue, values, tensors, tile)
            y[tile] = values


def partial_stats(task: Task[PartialStats], tensors: Tensors) -> None:
    x, totals = tensors["x"], tensors["totals"][0, 0]
    _, [(segment, *_)] = segment_table.read(tensors["table"].ctypes.data)
    window = _totals(task.op, x, 0, range(segment.skip, segment.skip + segment.valid))
    totals[...] = totals + window if segment.position else window
    pixels = (segment.position + segment.valid) * x.shape[2]
    tensors["y"][0, 0] = _statistics(task.op, totals, pixels, tensors)


def _items(task: Task[GroupNorm], tensors: Tensors) -> Iterator[tuple[int, range]]:
    """Each item's place in the batch, and its rows there."""
    for batch, start, length, _ in items_of(task, tensors):
        yield from ((item, range(start, start + length)) for item in range(batch.stop))


def _tiles(x: Array, item: int, rows: range) -> Iterator[Tile]:
    step = epilogue.rows_a_tile(x)
    for row in rows[::step]:
        yield slice(item, item + 1), slice(row, min(row + step, rows.stop))


def _totals(op: GroupNorm | PartialStats, x: Array, item: int, rows: range) -> Array:
    totals = np.zeros((2, op.channels))
    for tile in _tiles(x, item, rows):
        values = x[tile].reshape(-1, op.channels).astype(np.float64)
        totals += values.sum(axis=0), np.einsum("pc,pc->c", values, values)
    return totals.reshape(2, op.groups, -1).sum(axis=2)


def _statistics(
    op: GroupNorm | PartialStats, totals: Array, pixels: int, tensors: Tensors
) -> Array:
    """Each channel's mean, and the factor that follows it."""
    width = op.channels // op.groups
    mean, square = np.repeat(totals, width, axis=1) / (pixels * width)
    deviation = np.sqrt(np.maximum(square - mean * mean, 0) + op.eps)
    return np.array([mean, tensors["scale"].ravel() / deviation], np.float32)
