"""Copying, packing, unpacking and filling gaps."""

import numpy as np

from dnnwrap.backends.cpu import epilogue
from dnnwrap.backends.cpu.epilogue import Array, Tensors
from dnnwrap.base import arrays, dtypes
from dnnwrap.lowering import segment_table
from dnnwrap.lowering.tasks import GapTask, MoveTask, PackTask, UnpackTask


def move(task: MoveTask, tensors: Tensors) -> None:
    x, y = tensors["x"], tensors["y"]
    for tile in epilogue.tiles(len(y), y.shape[1], epilogue.rows_a_tile(y)):
        values = _normalized(x[tile], tensors)
        epilogue.apply(task.epilogue, values, tensors, tile)
        y[tile] = values


def pack(task: PackTask, tensors: Tensors) -> None:
    address, y = tensors["x"].ctypes.data, tensors["y"][0]
    header, segments = segment_table.read(address)
    if "table" in tensors:
        words = (segment_table.table_words(header.segments),)
        tensors["table"].ravel()[: words[0]] = arrays.at_address(address, words, (1,), dtypes.INT64)
    y[...] = 0  # what the arena held could be denormal, which is slow
    inner = y[0].size
    for piece, start, item in segment_table.items(header, segments):
        rows, kept = y[start * task.unit :][: piece.length], piece.history_rows
        dtype = segment_table.SOURCE_TYPES[piece.type]
        source = piece.source + item * header.strides.source_item + kept * piece.row_stride
        strides = (piece.row_stride // dtype.itemsize, piece.inner_stride // dtype.itemsize)
        history = arrays.at_address(piece.history, (kept, inner), (inner, 1), dtypes.FLOAT32)
        given = arrays.at_address(source, (piece.length - kept, inner), strides, dtype)
        for target, values in ((rows[:kept], history), (rows[kept:], given)):
            target[...] = _normalized(values.reshape(target.shape), tensors)


def unpack(task: UnpackTask, tensors: Tensors) -> None:
    x = tensors["x"]
    # A GPU reads a table of several segments from the arena, where it has to have survived.
    header, segments = segment_table.read(tensors["y"].ctypes.data)
    if header.segments > 1:
        _, segments = segment_table.read(tensors["table"].ctypes.data)
    strides = tuple(stride // task.dtype.itemsize for stride in header.strides[2:5])
    for piece, start, item in segment_table.items(header, segments):
        target = piece.target + item * header.strides.target_item
        y = arrays.at_address(target, (piece.written, *x.shape[2:]), strides, task.dtype)
        y[piece.valid :] = 0
        for row in range(0, piece.valid, epilogue.rows_a_tile(x)):
            count, first = min(epilogue.rows_a_tile(x), piece.valid - row), start + piece.skip + row
            tile = (slice(0, 1), slice(first, first + count))
            values = x[tile].astype(np.float32)
            epilogue.apply(task.epilogue, values, tensors, tile)
            if task.positions:
                values += tensors["positions"][:, piece.position + row :][:, :count]
            y[row : row + count] = values[0]


def fill_gaps(task: GapTask, tensors: Tensors) -> None:
    header, segments = segment_table.read(tensors["table"].ctypes.data)
    for piece, start, padded_length, _ in segments:
        rows = task.rule(piece.length) if piece.length else 0
        for item in range(header.items // header.segments):
            first = (start + item * padded_length) * task.unit
            tensors["y"][0, first + rows : first + padded_length * task.unit] = task.value


def _normalized(x: Array, tensors: Tensors) -> Array:
    values = x.astype(epilogue.number_type(x.dtype))
    if "mean" in tensors:
        values -= tensors["mean"][0, 0]
        values *= tensors["scale"][0, 0]
    return values
