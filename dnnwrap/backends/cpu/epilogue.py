"""Bias, residual and activation on a float32 or int32 tile, in place."""

from collections.abc import Iterator
from typing import Any

from numpy.typing import NDArray

from dnnwrap.backends.cpu.compiler import Loop
from dnnwrap.base import dtypes
from dnnwrap.base.dtypes import DType
from dnnwrap.ir.function import Function
from dnnwrap.ir.graph import Epilogue
from dnnwrap.ops.activations import ACTIVATIONS

Array = NDArray[Any]
Tile = tuple[slice, slice]  # of the batch and of the rows

_VALUES_A_TILE = 1 << 18


class Tensors(dict[str, Array]):
    """By role, each (batch, rows, columns, channels)."""

    custom: Loop | None = None  # the task's activation, where that is a user's


def number_type(dtype: DType) -> DType:
    """What a tensor's values are worked on as."""
    return dtypes.INT32 if dtype.kind == "i" else dtypes.FLOAT32


def sum_type(dtype: DType) -> DType:
    # BLAS has no integers, and float64 holds every sum of int8 products exactly.
    return dtypes.FLOAT64 if dtype == dtypes.INT8 else dtypes.FLOAT32


def rows_a_tile(*tensors: Array) -> int:
    return max(1, _VALUES_A_TILE // max(each[0, 0].size for each in tensors))


def tiles(batch: int, rows: int, rows_a_tile: int) -> Iterator[Tile]:
    """Whole items where they fit in a tile, and else parts of one."""
    items = max(1, rows_a_tile // max(rows, 1))
    for item in range(0, batch, items):
        for row in range(0, rows, rows_a_tile):
            yield slice(item, min(item + items, batch)), slice(row, min(row + rows_a_tile, rows))


def apply(epilogue: Epilogue, values: Array, tensors: Tensors, tile: Tile) -> None:
    if epilogue.bias:
        values += tensors["bias"].astype(values.dtype, copy=False)
    if epilogue.residual:
        values += tensors["residual"][tile].astype(values.dtype, copy=False)
    if isinstance(epilogue.activation, Function):
        assert tensors.custom is not None
        row = values.flatten()
        tensors.custom([row, row], epilogue.activation.words)
        values[...] = row.reshape(values.shape)
    elif epilogue.activation:
        values[...] = ACTIVATIONS[epilogue.activation](values)
