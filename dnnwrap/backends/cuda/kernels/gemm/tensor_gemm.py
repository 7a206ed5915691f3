"""Dense convolution of halves and int8 on the tensor cores, for sm_80 and all later GPUs."""

import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from dnnwrap.backends.cuda.compiler import Kernel
from dnnwrap.backends.cuda.driver import DeviceFacts
from dnnwrap.backends.cuda.kernels import arguments as struct
from dnnwrap.backends.cuda.kernels import output, pipeline
from dnnwrap.backends.cuda.kernels.conv import one_channel
from dnnwrap.backends.cuda.kernels.family import Built, Family
from dnnwrap.backends.cuda.kernels.gemm import hopper_gemm
from dnnwrap.backends.cuda.kernels.offer import Pass
from dnnwrap.backends.cuda.kernels.output import Output
from dnnwrap.lowering.protocols import Launch, Priority, TensorArgs
from dnnwrap.lowering.tasks import ConvTask, Problem

_SOURCE = Path(__file__).with_suffix(".cu")
_ROW_BYTES, _CORNER_BYTES, _WIDEST_COPY = 128, 16, 16
_MOST_WARPS = 8
_ROWS_A_WARP = 32 * _WIDEST_COPY // _ROW_BYTES  # that it fetches at once


class _Knobs(NamedTuple):
    pixels: int  # of a block's tile
    channels: int
    warp_pixels: int
    warp_channels: int
    stages: int
    parts: int = 1
    half_sums: int = 0

    @property
    def warps(self) -> int:
        return self.pixels // self.warp_pixels * (self.channels // self.warp_channels)

    @property
    def shared_bytes(self) -> int:
        rows = self.stages * (self.pixels + self.channels)
        return rows * _ROW_BYTES + self.pixels * _CORNER_BYTES


_VALUES = {
    "pixels": (16, 32, 64, 128, 256),
    "channels": (32, 64, 128, 256),
    "warp_pixels": (16, 32, 64),
    "warp_channels": (32, 64),
    "stages": (2, 3, 4, 6),
    "parts": output.PARTS,
    "half_sums": (0, 1),
}
_LARGEST_FIRST = (
    _Knobs(128, 128, 64, 64, 3),
    _Knobs(128, 64, 32, 64, 3),
    _Knobs(128, 32, 32, 32, 3),
    _Knobs(64, 64, 32, 32, 4),
    _Knobs(64, 32, 16, 32, 4),
)


def _usual(problem: Problem, gpu: DeviceFacts) -> Iterator[_Knobs]:
    """The largest tile that fills the GPU, or else the smallest ones, whole and split."""
    found = output.dense_conv(problem)
    if not found or _is_outclassed(found[0], gpu):
        return
    task = found[0]
    widest = max(output.SPAN, 2 * task.conv.out_channels - 1)
    fitting = [each for each in _LARGEST_FIRST if each.channels <= widest]
    filling = [each for each in fitting if math.prod(_tiles(task, each)) >= gpu.multiprocessors]
    for knobs in filling[:1] or fitting[-2:]:
        tiles = math.prod(_tiles(task, knobs))
        for parts in (1, output.parts_to_fill(gpu.multiprocessors, tiles, _steps(task))):
            yield knobs._replace(parts=parts, half_sums=int(task.conv.may_sum_in_float16))


def _is_outclassed(task: ConvTask, gpu: DeviceFacts) -> bool:
    """Whether another kernel is so far ahead that this one is not worth its compile."""
    fills_steps = task.conv.in_channels >= pipeline.DEPTH and not task.conv.may_sum_in_float16
    problem = (task,)
    return bool(
        one_channel.offers(problem) or (fills_steps and hopper_gemm.FAMILY.offers(problem, gpu))
    )


def _build(problem: Problem, gpu: DeviceFacts, knobs: _Knobs) -> Built | None:
    if not (found := output.dense_conv(problem)):
        return None
    task, out = found[0], Output.of(*found, knobs.parts)
    if not 0 < knobs.warps <= _MOST_WARPS or knobs.shared_bytes > gpu.shared_bytes:
        return None
    if knobs.pixels < knobs.warps * _ROWS_A_WARP:
        return None
    if knobs.parts > _steps(task) or (knobs.half_sums and not task.conv.may_sum_in_float16):
        return None
    macros: struct.Macros = {
        "OPERAND": task.dtype.name,
        "HALF_SUMS": knobs.half_sums,
        "CHUNK": math.gcd(task.conv.in_channels * task.dtype.itemsize, _WIDEST_COPY),
        "TILE_PIXELS": knobs.pixels,
        "TILE_CHANNELS": knobs.channels,
        "WARP_PIXELS": knobs.warp_pixels,
        "WARP_CHANNELS": knobs.warp_channels,
        "STAGES": knobs.stages,
    }
    kernel = Kernel.of(_SOURCE, "tensor_gemm", out.macros() | macros)
    return out.after(Pass(kernel, partial(_bind, task, out, knobs)))


def _tiles(task: ConvTask, knobs: _Knobs) -> tuple[int, int]:
    *pixels, channels = task.conv.output_shape(task.shape)
    across = struct.ceil_div(channels, knobs.channels)
    return struct.ceil_div(math.prod(pixels), knobs.pixels), across


def _steps(task: ConvTask) -> int:
    return struct.ceil_div(task.conv.fan_in * task.dtype.itemsize, _ROW_BYTES)


def _bind(task: ConvTask, out: Output, knobs: _Knobs, function: Any, places: TensorArgs) -> Launch:
    conv, (down, across) = task.conv, _tiles(task, knobs)
    fields = (
        [struct.pointer(places[0], role) for role in ("x", "weight")],
        struct.windows(conv, task.shape),
        struct.pixels(out.shape),
        [struct.divisor(each) for each in (conv.in_channels, conv.columns.size, across)],
        conv.fan_in,
        out.fields(places),
    )
    blocks, threads = down * across * knobs.parts, knobs.warps * 32
    return struct.launcher(
        function, blocks, threads, fields, out.round_slot(places), knobs.shared_bytes
    )


FAMILY = Family("tensor_gemm", _Knobs, _VALUES, _usual, _build, Priority.LOW)
