"""Bias, residual and activation on a float32 or int32 tile, in place."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dnnwrap.backends.cpu.compiler import Loop
from dnnwrap.base import dtypes
from dnnwrap.base.dtypes import DType
from dnnwrap.ir.function import Function
from dnnwrap.lowering.tasks import Epilogue

Array = NDArray[Any]
Tile = tuple[slice, slice]  # of the batch and of the rows

_VALUES_A_TILE = 1 << 18


class Tensors(dict[str, Array]):
    """By role, each (batch, rows, columns, channels)."""

    custom: Loop | None = None  # the task's activation, where that is a user's


def number_type(dtype: DType) -> DType:
    """What a tensor's values are worked on as."""
    return dtypes.INT32 if dtype.kind == "i" else dtypes.FLOAT32


def rows_a_tile(tensor: Array) -> int:
    return max(1, _VALUES_A_TILE // tensor[0, 0].size)


def tiles(batch: int, rows: int, rows_a_tile: int) -> Iterator[Tile]:
    """Whole items where they fit in a tile, and else parts of one."""
    items = max(1, rows_a_tile // rows)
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
        _ACTIVATIONS[epilogue.activation](values)


def _gelu(x: Array) -> None:
    from scipy.special import ndtr

    x *= ndtr(x)


def _gelu_tanh(x: Array) -> None:
    # 0.5 * (1 + tanh(u)) is sigmoid(2u), which does not cancel for negative u.
    x /= 1 + np.exp(-2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))


_ACTIVATIONS: dict[str, Callable[[Array], object]] = {
    "relu": lambda x: np.maximum(x, 0, out=x),
    "gelu": _gelu,
    "gelu_tanh": _gelu_tanh,
    "silu": lambda x: np.divide(x, 1 + np.exp(-x), out=x),
    "tanh": lambda x: np.tanh(x, out=x),
    "sigmoid": lambda x: np.divide(1, 1 + np.exp(-x), out=x),
}
