"""Convolution as a GEMM on tiles of output rows, summed in float32, or exactly for integers."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from dnnwrap.backends.cpu import epilogue
from dnnwrap.backends.cpu.epilogue import Array, Tensors, Tile
from dnnwrap.lowering.tasks import Task
from dnnwrap.ops.conv import Conv
from dnnwrap.ops.windows import padded

_TILE_BYTES = 1 << 20  # stays in the cache between the product and the epilogue
_GEMM_PIXELS = 1024  # with fewer, BLAS spends its time repacking the weights
# Sums run over all taps of so many channels at a time. On a smooth signal the taps cancel, and a
# whole tap of a wide layer would first grow large and lose those digits.
_CHANNEL_BLOCK = 64


def gemm_tile(task: Task[Conv], workspace_limit: int) -> int | None:
    """How many output rows `gemm` should take at once, or None where `direct` is the one to use."""
    conv, y = task.op, task.y.shape
    row_bytes = gemm_workspace(task, 1)
    if row_bytes > workspace_limit or 1 < conv.groups == conv.in_channels:
        return None
    wanted = max(1, _TILE_BYTES // row_bytes, _GEMM_PIXELS // y.columns)
    return min(wanted, y.batch * y.rows, workspace_limit // row_bytes)


def gemm_workspace(task: Task[Conv], rows: int) -> int:
    conv, y = task.op, task.y.shape
    values = rows * y.columns * (conv.fan_in * conv.groups + conv.out_channels)
    return values * epilogue.sum_type(task.dtype).itemsize


def gemm(task: Task[Conv], rows_a_tile: int, tensors: Tensors) -> None:
    """Copy each tile's windows into the workspace, and multiply them by the weights."""
    conv, y, sums = task.op, tensors["y"], epilogue.sum_type(task.dtype)
    workspace = tensors["workspace"].ravel().view(sums)
    weight = _in_blocks(tensors["weight"]).astype(sums, order="C", copy=False)
    weight = weight.reshape(conv.groups, -1, conv.fan_in).transpose(0, 2, 1)
    for tile in epilogue.tiles(len(y), y.shape[1], rows_a_tile):
        windows, target = _in_blocks(_windows(conv, tensors["x"], tile)), y[tile]
        patches = workspace[: windows.size].reshape(windows.shape)
        patches[...] = windows
        values = workspace[windows.size :][: target.size].reshape(target.shape)
        if target.dtype == np.float32 and target.flags.c_contiguous:
            values = target
        by_group = values.reshape(-1, conv.groups, weight.shape[2]).transpose(1, 0, 2)
        np.matmul(patches.reshape(conv.groups, -1, conv.fan_in), weight, out=by_group)
        values = values.astype(epilogue.number_type(y.dtype), copy=False)
        epilogue.apply(task.epilogue, values, tensors, tile)
        if values is not target:
            target[...] = values


def _in_blocks(x: Array) -> Array:
    """A view of (..., kernel row, kernel column, channel) with blocks of channels before those."""
    blocks = 1 if x.shape[-1] % _CHANNEL_BLOCK else x.shape[-1] // _CHANNEL_BLOCK
    return np.moveaxis(x.reshape(*x.shape[:-1], blocks, -1), -2, -4)


def _windows(conv: Conv, x: Array, tile: Tile) -> Array:
    """A view of (group, item, row, column, kernel row, kernel column, channel in the group)."""
    (items, outputs), (rows, columns) = tile, conv.windows()
    start = outputs.start * rows.stride - rows.before
    stop = (outputs.stop - 1) * rows.stride - rows.before + rows.extent
    slab, before = x[items, max(start, 0) : max(stop, 0)], min(max(-start, 0), stop - start)
    slab = padded(slab, (before, stop - start - before - slab.shape[1]), columns, 0)
    windows = sliding_window_view(slab, (rows.extent, columns.extent), axis=(1, 2))
    windows = windows[
        :, :: rows.stride, :: columns.stride, :, :: rows.dilation, :: columns.dilation
    ]
    by_group = windows.reshape(*windows.shape[:3], conv.groups, -1, *windows.shape[4:])
    return by_group.transpose(3, 0, 1, 2, 5, 6, 4)
