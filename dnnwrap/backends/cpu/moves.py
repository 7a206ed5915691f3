"""Packing, unpacking and zeroing gaps."""

import numpy as np

from dnnwrap.backends.cpu import epilogue
from dnnwrap.backends.cpu.epilogue import Tensors
from dnnwrap.planning.packing import Items
from dnnwrap.planning.tasks import GapTask, MoveTask

_VALUES_A_TILE = 1 << 18


def move(task: MoveTask, tensors: Tensors) -> None:
    x, y = tensors["x"], tensors["y"]
    batch, _, columns, channels = y.shape
    rows = min(x.shape[1], y.shape[1])
    for tile in epilogue.tiles(batch, rows, max(1, _VALUES_A_TILE // (columns * channels))):
        values = x[tile].astype(np.float32)
        if task.normalize:
            values -= tensors["mean"]
            values *= tensors["scale"]
        epilogue.apply(task.epilogue, values, tensors, tile)
        if task.positions:
            values += tensors["positions"][:, tile[1]].astype(np.float32, copy=False)
        y[tile] = values
    y[:, rows:] = 0


def zero_gaps(task: GapTask, tensors: Tensors) -> None:
    number, pitch, length = Items(*tensors["items"].ravel().tolist()).after(task.rule)
    for start in range(0, number * pitch, pitch):
        tensors["y"][0, start + length : start + pitch] = 0
