"""Dense convolution in true float32, with no workspace."""

import math
from functools import partial
from pathlib import Path

from dnnwrap import dtypes
from dnnwrap.backends.cuda.compiler import Kernel
from dnnwrap.backends.cuda.kernels import arguments as struct
from dnnwrap.backends.cuda.kernels.offer import Grid, Offer
from dnnwrap.planning.protocols import Places, Prospect
from dnnwrap.planning.tasks import ConvTask, Problem

_SOURCE = Path(__file__).with_suffix(".cu")
_THREADS, _DEPTH, _VECTOR = 256, 16, 4
_TILES = ((128, 128), (128, 256), (64, 64))  # pixels by channels


def offers(problem: Problem) -> list[Offer]:
    task = problem[0]
    if len(problem) > 1 or not isinstance(task, ConvTask) or task.dtype != dtypes.FLOAT32:
        return []
    conv = task.conv
    if conv.groups > 1 or conv.in_channels % _DEPTH or conv.out_channels % _VECTOR:
        return []
    macros = struct.epilogue_macros(task.dtype, task.epilogue)
    return [
        Offer(
            f"float_gemm({pixels}x{channels})",
            Kernel.of(
                _SOURCE, "float_gemm", macros | {"TILE_PIXELS": pixels, "TILE_CHANNELS": channels}
            ),
            partial(_grid, task, pixels, channels),
            Prospect.SLIM,
        )
        for pixels, channels in _TILES
        if channels < 2 * conv.out_channels or (pixels, channels) == min(_TILES)
    ]


def _grid(task: ConvTask, tile_pixels: int, tile_channels: int, places: Places) -> Grid:
    [by_role] = places
    y = task.conv.output_shape(task.shape)
    channel_tiles = struct.ceil_div(y.channels, tile_channels)
    fields = (
        struct.tensor(by_role, "x"),
        struct.pointer(by_role, "weight"),
        struct.epilogue(by_role),
        struct.tensor(by_role, "y"),
        struct.windows(task.conv, task.shape),
        struct.pixels(y),
        task.conv.in_channels,
        y.channels,
        struct.divisor(channel_tiles),
    )
    return Grid(struct.ceil_div(math.prod(y[:3]), tile_pixels) * channel_tiles, _THREADS, fields)
