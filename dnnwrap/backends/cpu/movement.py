"""Copying, padding, packing, unpacking and filling halos."""

import numpy as np

from dnnwrap.backends.cpu import epilogue
from dnnwrap.backends.cpu.epilogue import Array, Tensors
from dnnwrap.backends.cpu.ops import items_of
from dnnwrap.base import arrays, dtypes
from dnnwrap.base.samples import as_floats
from dnnwrap.lowering import segment_table
from dnnwrap.lowering.segment_table import Header, Segment
from dnnwrap.lowering.tasks import Task
from dnnwrap.ops.movement import Copy, FillHalo, Pack, Unpack
from dnnwrap.ops.padding import Pad


def copy(task: Task[Copy], tensors: Tensors) -> None:
    x, y = tensors["x"], tensors["y"]
    for tile in epilogue.tiles(len(y), y.shape[1], epilogue.rows_a_tile(y)):
        values = _normalized(x[tile], tensors)
        epilogue.apply(task.epilogue, values, tensors, tile)
        y[tile] = values


def pack(task: Task[Pack], tensors: Tensors) -> None:
    y, (header, segments) = tensors["y"][0], segment_table.read(tensors["x"].ctypes.data)
    if "table" in tensors:
        _publish(tensors["x"].ctypes.data, tensors["table"])
    inner, end = y[0].size, 0
    for segment, start, item in segment_table.items(header, segments):
        first = start * (task.alignment or len(y))
        y[end:first], end = 0, first
        for values in rows_of(segment, item, header, inner):
            target, end = y[end : end + len(values)], end + len(values)
            target[...] = _normalized(values.reshape(target.shape), tensors, copies=False)
    y[end:] = 0  # what the arena held could be denormal, which is slow


def rows_of(segment: Segment, item: int, header: Header, size: int) -> tuple[Array, Array]:
    """Its saved rows and those of its source, each of `size` values."""
    length, kept = segment.length - segment.silent_rows, segment.saved_rows
    dtype = segment_table.SOURCE_TYPES[segment.type]
    source = segment.source + item * header.strides.source_item + kept * segment.row_stride
    strides = (segment.row_stride // dtype.itemsize, segment.inner_stride // dtype.itemsize)
    saved = np.zeros((kept, size), np.float32)
    if segment.saved:
        saved = arrays.at_address(segment.saved, (kept, size), (size, 1), dtypes.FLOAT32)
    return saved, as_floats(arrays.at_address(source, (length - kept, size), strides, dtype))


def unpack(task: Task[Unpack], tensors: Tensors) -> None:
    x = tensors["x"]
    # A GPU reads a table of several segments from the arena, where it has to have survived.
    header, segments = segment_table.read(tensors["y"].ctypes.data)
    if header.segments > 1:
        if task.op.has_own_table:
            _publish(tensors["y"].ctypes.data, tensors["table"])
        _, segments = segment_table.read(tensors["table"].ctypes.data)
    strides = tuple(stride // task.dtype.itemsize for stride in header.strides[2:5])
    for number, (segment, start, item) in enumerate(segment_table.items(header, segments)):
        batch, origin = (number, 0) if task.op.is_per_item else (0, start * task.alignment)
        target = segment.target + item * header.strides.target_item
        y = arrays.at_address(target, (segment.written, *x.shape[2:]), strides, task.dtype)
        y[segment.valid :] = 0
        for row in range(0, segment.valid, epilogue.rows_a_tile(x)):
            count, first = min(epilogue.rows_a_tile(x), segment.valid - row), segment.skip + row
            tile = (slice(batch, batch + 1), slice(origin + first, origin + first + count))
            values = x[tile].astype(np.float32, copy=bool(task.epilogue) or task.op.positions)
            epilogue.apply(task.epilogue, values, tensors, tile)
            if task.op.positions:
                values += tensors["positions"][:, segment.position + row :][:, :count]
            y[row : row + count] = values[0]


def fill_halo(task: Task[FillHalo], tensors: Tensors) -> None:
    assert task.rule is not None
    header, segments = segment_table.read(tensors["table"].ctypes.data)
    for segment, start, padded_length, _ in segments:
        rows = task.rule(segment.length) if segment.length else 0
        for item in range(header.items // header.segments):
            first = (start + item * padded_length) * task.alignment
            tensors["y"][0, first + rows : first + padded_length * task.alignment] = task.op.value


def pad(task: Task[Pad], tensors: Tensors) -> None:
    op, x, y = task.op, tensors["x"], tensors["y"]
    if task.rule:
        y[...] = 0
    columns = op.columns.sources(x.shape[2], op.mode)
    for batch, origin, length, _ in items_of(task, tensors):
        sources, start = op.rows.sources(length, op.mode), origin // op.rows.rule.step
        for items, rows in epilogue.tiles(batch.stop, len(sources), epilogue.rows_a_tile(y)):
            values = x[items, origin : origin + length][:, sources[rows, None], columns]
            values = values.astype(epilogue.number_type(x.dtype), copy=False)
            values[:, sources[rows] < 0] = values[:, :, columns < 0] = 0
            tile = items, slice(start + rows.start, start + rows.stop)
            epilogue.apply(task.epilogue, values, tensors, tile)
            y[tile] = values


def _publish(address: int, table: Array) -> None:
    words = segment_table.LONE_WORDS + segment_table.words_past_first(address)
    table.ravel()[:words] = arrays.at_address(address, (words,), (1,), dtypes.INT64)


def _normalized(x: Array, tensors: Tensors, copies: bool = True) -> Array:
    values = x.astype(epilogue.number_type(x.dtype), copy=copies or "mean" in tensors)
    if "mean" in tensors:
        values -= tensors["mean"][0, 0]
        values *= tensors["scale"][0, 0]
    return values
