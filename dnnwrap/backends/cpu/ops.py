"""The ops that read one pixel or one window, in tiles of float32; and sums over all pixels."""

from collections.abc import Callable
from typing import Any

import numpy as np

from dnnwrap.backends.cpu import epilogue
from dnnwrap.backends.cpu.epilogue import Array, Tensors, Tile
from dnnwrap.backends.cpu.windows import windows_of
from dnnwrap.ir.ops import BatchNorm, Glu, LayerNorm, MaxPool, Pad, Pool
from dnnwrap.lowering.tasks import OpTask, StatisticsTask


def in_tiles(task: OpTask, tensors: Tensors) -> None:
    y, function = tensors["y"], _FUNCTIONS[type(task.op)]
    for tile in epilogue.tiles(len(y), y.shape[1], epilogue.rows_a_tile(tensors["x"])):
        values = function(task.op, tensors, tile)
        epilogue.apply(task.epilogue, values, tensors, tile)
        y[tile] = values


def statistics(task: StatisticsTask, tensors: Tensors) -> None:
    x = tensors["x"]
    sums = np.zeros((2, x.shape[3]))
    for tile in epilogue.tiles(len(x), x.shape[1], epilogue.rows_a_tile(x)):
        values = x[tile].astype(np.float64).reshape(-1, x.shape[3])
        sums += values.sum(axis=0), np.einsum("pc,pc->c", values, values)
    tensors["y"][...], tensors["squares"][...] = sums


def _batch_norm(op: BatchNorm, tensors: Tensors, tile: Tile) -> Array:
    mean, scale = tensors["statistics"][0, 0]
    return (tensors["x"][tile].astype(np.float32) - mean) * scale + tensors["shift"]


def _layer_norm(op: LayerNorm, tensors: Tensors, tile: Tile) -> Array:
    values = tensors["x"][tile].astype(np.float32)
    values -= values.mean(axis=-1, keepdims=True)
    values /= np.sqrt(np.square(values).mean(axis=-1, keepdims=True) + op.eps)
    return values * tensors["scale"] + tensors["shift"]


def _glu(op: Glu, tensors: Tensors, tile: Tile) -> Array:
    values, gates = np.split(tensors["x"][tile].astype(np.float32), 2, axis=-1)
    return values / (1 + np.exp(-gates))


def _pool(op: Pool, tensors: Tensors, tile: Tile) -> Array:
    windows = windows_of(op, tensors["x"], tile)
    values = np.full(tensors["y"][tile].shape, -np.inf, np.float32)
    for row, column in np.ndindex(op.rows.size, op.columns.size):
        np.maximum(values, windows[..., row, column].astype(np.float32, copy=False), out=values)
    return values


_FUNCTIONS: dict[type, Callable[[Any, Tensors, Tile], Array]] = {
    BatchNorm: _batch_norm,
    LayerNorm: _layer_norm,
    Glu: _glu,
    MaxPool: _pool,
    Pad: _pool,
}
