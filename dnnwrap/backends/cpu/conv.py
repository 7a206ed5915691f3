"""Convolution in tiles of output rows, accumulated in float32."""

import numpy as np

from dnnwrap.backends.cpu import epilogue
from dnnwrap.backends.cpu.epilogue import Array, Tensors, Tile
from dnnwrap.backends.cpu.windows import windows_of
from dnnwrap.graph.ops import Conv
from dnnwrap.planning.tasks import ConvTask

_FLOAT_BYTES = 4
_TILE_BYTES = 1 << 20  # stays in the cache between the product and the epilogue
_GEMM_PIXELS = 1024  # with fewer, BLAS spends its time repacking the weights


def gemm_tile(task: ConvTask, workspace_limit: int) -> int | None:
    """How many output rows `gemm` should take at once, or None where `direct` is the one to use."""
    conv, y = task.conv, task.conv.output_shape(task.shape)
    row_bytes = gemm_workspace(task, 1)
    if row_bytes > workspace_limit or 1 < conv.groups == conv.in_channels:
        return None
    wanted = max(1, _TILE_BYTES // row_bytes, _GEMM_PIXELS // y.columns)
    return min(wanted, y.batch * y.rows, workspace_limit // row_bytes)


def gemm_workspace(task: ConvTask, rows: int) -> int:
    conv, y = task.conv, task.conv.output_shape(task.shape)
    return rows * y.columns * (conv.fan_in * conv.groups + conv.out_channels) * _FLOAT_BYTES


def gemm(task: ConvTask, rows_a_tile: int, tensors: Tensors) -> None:
    """Copy each tile's windows into the workspace, and multiply them by the weights."""
    conv, y, workspace = task.conv, tensors["y"], tensors["workspace"]
    weight = tensors["weight"].astype(np.float32, copy=False)
    weight = weight.reshape(conv.groups, -1, conv.fan_in).transpose(0, 2, 1)
    for tile in epilogue.tiles(len(y), y.shape[1], rows_a_tile):
        windows, target = _windows(conv, tensors["x"], tile), y[tile]
        patches = workspace[: windows.size].reshape(windows.shape)
        patches[...] = windows
        values = workspace[windows.size :][: target.size].reshape(target.shape)
        if target.dtype == np.float32 and target.flags.c_contiguous:
            values = target
        by_group = values.reshape(-1, conv.groups, weight.shape[2]).transpose(1, 0, 2)
        np.matmul(patches.reshape(conv.groups, -1, conv.fan_in), weight, out=by_group)
        epilogue.apply(task.epilogue, values, tensors, tile)
        if values is not target:
            target[...] = values


def direct(task: ConvTask, tensors: Tensors) -> None:
    """One tap at a time, with no workspace."""
    conv, y = task.conv, tensors["y"]
    weight = tensors["weight"].astype(np.float32, copy=False)
    weight = weight.reshape(conv.groups, -1, *weight.shape[1:])
    rows_a_tile = max(1, _TILE_BYTES // (y[0, 0].size * _FLOAT_BYTES))
    for tile in epilogue.tiles(len(y), y.shape[1], rows_a_tile):
        windows = _windows(conv, tensors["x"], tile)
        values = np.zeros(y[tile].shape, np.float32)
        by_group = values.reshape(*values.shape[:3], conv.groups, -1)
        for row, column in np.ndindex(conv.rows.size, conv.columns.size):
            x = windows[..., row, column, :].astype(np.float32, copy=False)
            by_group += np.einsum("gnhwc,gkc->nhwgk", x, weight[:, :, row, column])
        epilogue.apply(task.epilogue, values, tensors, tile)
        y[tile] = values


def _windows(conv: Conv, x: Array, tile: Tile) -> Array:
    """A view of (group, item, row, column, kernel row, kernel column, channel in the group)."""
    windows = windows_of(conv, x, tile)
    by_group = windows.reshape(*windows.shape[:3], conv.groups, -1, *windows.shape[4:])
    return by_group.transpose(3, 0, 1, 2, 5, 6, 4)
