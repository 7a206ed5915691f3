"""Any op that reads a pixel or a window, by its own reference; and sums over all pixels."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from dnnwrap.backends.cpu import epilogue
from dnnwrap.backends.cpu.epilogue import Tensors
from dnnwrap.ir.receptive_field import ReceptiveField
from dnnwrap.lowering import segment_table
from dnnwrap.lowering.tasks import Task
from dnnwrap.ops.pointwise import Extent, Pointwise
from dnnwrap.ops.reductions import Statistics


class Items(NamedTuple):
    """Items of one length in x."""

    batch: slice
    start: int  # their first row
    length: int
    number: int = 0  # among packed items


def items_of(task: Task[Any], tensors: Tensors) -> Iterator[Items]:
    """The whole batch, or each packed item if the op must know where those end."""
    if task.rule is None:
        yield Items(slice(0, task.shape.batch), 0, task.shape.rows)
        return
    items = segment_table.items(*segment_table.read(tensors["table"].ctypes.data))
    for number, (segment, start, _) in enumerate(items):
        if segment.length:
            yield Items(slice(0, 1), start * task.alignment, task.rule(segment.length), number)


def in_tiles(task: Task[Any], tensors: Tensors) -> None:
    op, x, y = task.op, tensors["x"], tensors["y"]
    field = ReceptiveField.of(op.windows()[0])
    stride, sums = field.rule.stride, epilogue.sum_type(task.dtype)
    parameters = {role: tensors[role].astype(sums, copy=False) for role in op.inputs[1:]}
    for batch, origin, length, _ in items_of(task, tensors):
        for items, rows in epilogue.tiles(
            batch.stop, field.outputs(length), epilogue.rows_a_tile(x, y)
        ):
            start, stop = field.span(rows.start, rows.stop, length)
            part = x[items, origin + start : origin + stop].astype(sums, copy=False)
            first = start // stride
            values = op.reference(part, **parameters)[:, rows.start - first : rows.stop - first]
            tile = items, slice(origin // stride + rows.start, origin // stride + rows.stop)
            values = values.astype(epilogue.number_type(y.dtype), copy=False)
            epilogue.apply(task.epilogue, values, tensors, tile)
            y[tile] = values


def pointwise(task: Task[Pointwise], tensors: Tensors) -> None:
    op, x, y = task.op, tensors["x"], tensors["y"]
    extents = dict(zip(op.inputs, (Extent.FULL, *op.extents), strict=True))
    for batch, origin, length, number in items_of(task, tensors):
        for items, rows in epilogue.tiles(batch.stop, length, epilogue.rows_a_tile(x, y)):
            tile = items, slice(origin + rows.start, origin + rows.stop)
            own = slice(number + items.start, number + items.stop)
            parts: dict[Extent, Any] = {Extent.FULL: tile, Extent.CHANNEL: ..., Extent.ITEM: own}
            given = {role: tensors[role][parts[extent]] for role, extent in extents.items()}
            y[tile] = op.reference(
                **{k: v.astype(np.float32, copy=False) for k, v in given.items()}
            )


def statistics(task: Task[Statistics], tensors: Tensors) -> None:
    x = tensors["x"]
    sums = np.zeros((2, x.shape[3]))
    for tile in epilogue.tiles(len(x), x.shape[1], epilogue.rows_a_tile(x)):
        values = x[tile].astype(np.float64).reshape(-1, x.shape[3])
        sums += values.sum(axis=0), np.einsum("pc,pc->c", values, values)
    tensors["y"][...], tensors["squares"][...] = sums
