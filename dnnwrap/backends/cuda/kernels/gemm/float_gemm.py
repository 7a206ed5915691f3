"""Dense convolution in true float32."""

import math
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from dnnwrap.backends.cuda.compiler import Kernel
from dnnwrap.backends.cuda.kernels import arguments as struct
from dnnwrap.backends.cuda.kernels.offer import Offer, Pass
from dnnwrap.base import dtypes
from dnnwrap.lowering.protocols import Launch, Priority, TensorArgs
from dnnwrap.lowering.tasks import ConvTask, Problem

_SOURCE = Path(__file__).with_suffix(".cu")
_THREADS, _DEPTH, _VECTOR = 256, 16, 4
_FEWEST_SLICES_A_PART = 4


class _Knobs(NamedTuple):
    pixels: int  # of a tile
    channels: int
    blocks: int = 0  # where there are fewer tiles, each one's sum is split to make about this many


_KNOBS = (
    *(_Knobs(128, 128), _Knobs(128, 256), _Knobs(64, 64)),
    *(_Knobs(128, 128, 264), _Knobs(128, 128, 528), _Knobs(64, 64, 132), _Knobs(64, 64, 264)),
)


def offers(problem: Problem) -> list[Offer]:
    task = problem[0]
    if len(problem) > 1 or not isinstance(task, ConvTask) or task.dtype != dtypes.FLOAT32:
        return []
    conv = task.conv
    if conv.groups > 1 or conv.in_channels % _DEPTH or conv.out_channels % _VECTOR:
        return []
    return [
        _offer(task, knobs)
        for knobs in _KNOBS
        if knobs.channels <= max(64, 2 * conv.out_channels - 1)
        and (not knobs.blocks or _parts(task, knobs) > 1)
    ]


def _offer(task: ConvTask, knobs: _Knobs) -> Offer:
    macros = struct.epilogue_macros(task.dtype, task.epilogue)
    macros |= {"TILE_PIXELS": knobs.pixels, "TILE_CHANNELS": knobs.channels}
    parts, y = _parts(task, knobs), task.operands()["y"]
    blocks = {"float_gemm": math.prod(_tiles(task, knobs)) * parts}
    if parts > 1:
        blocks["add_parts"] = struct.ceil_div(math.prod(y.shape) // _VECTOR, _THREADS)
    passes = [
        Pass(Kernel.of(_SOURCE, function, macros), partial(_bind, task, knobs, count))
        for function, count in blocks.items()
    ]
    split = f", blocks={knobs.blocks}" if knobs.blocks else ""
    name = f"float_gemm({knobs.pixels}x{knobs.channels}{split})"
    return Offer(name, passes, Priority.LOW, y.nbytes * parts if parts > 1 else 0)


def _tiles(task: ConvTask, knobs: _Knobs) -> tuple[int, int]:
    *pixels, channels = task.conv.output_shape(task.shape)
    return struct.ceil_div(math.prod(pixels), knobs.pixels), struct.ceil_div(
        channels, knobs.channels
    )


def _parts(task: ConvTask, knobs: _Knobs) -> int:
    most = task.conv.fan_in // (_DEPTH * _FEWEST_SLICES_A_PART)
    return max(1, min(most, knobs.blocks // math.prod(_tiles(task, knobs))))


def _bind(task: ConvTask, knobs: _Knobs, blocks: int, function: Any, places: TensorArgs) -> Launch:
    [by_role] = places
    y = task.conv.output_shape(task.shape)
    fields = (
        struct.tensor(by_role, "x"),
        struct.pointer(by_role, "weight"),
        struct.epilogue(by_role),
        struct.tensor(by_role, "y"),
        struct.windows(task.conv, task.shape),
        struct.pixels(y),
        task.conv.in_channels,
        y.channels,
        struct.divisor(_tiles(task, knobs)[1]),
        struct.divisor(_parts(task, knobs)),
        struct.pointer(by_role, "workspace"),
    )
    return struct.launcher(function, blocks, _THREADS, fields)
