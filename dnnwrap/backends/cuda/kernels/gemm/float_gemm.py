"""Dense convolution in true float32."""

import math
from functools import partial
from pathlib import Path
from typing import NamedTuple

from dnnwrap.backends.cuda.driver import DeviceFacts
from dnnwrap.backends.cuda.kernels import args
from dnnwrap.backends.cuda.kernels.family import Built, Family, Pass, Presets
from dnnwrap.base import dtypes
from dnnwrap.lowering.protocols import Launch, Priority, TensorArgs
from dnnwrap.lowering.tasks import Problem, Task, only
from dnnwrap.ops.conv import Conv

_SOURCE = Path(__file__).with_suffix(".cu")
_THREADS, _BLOCK_K, _VECTOR = 256, 16, 4
_FEWEST_SLICES_PER_SPLIT = 4


class _Knobs(NamedTuple):
    block_m: int  # pixels of a tile
    block_n: int  # and its channels
    blocks: int = 0  # where there are fewer tiles, split-K makes about this many

    @property
    def label(self) -> str:
        split = f", blocks={self.blocks}" if self.blocks else ""
        return f"({self.block_m}x{self.block_n}{split})"


_KNOBS = (
    *(_Knobs(128, 128), _Knobs(128, 256), _Knobs(64, 64)),
    *(_Knobs(128, 128, 264), _Knobs(128, 128, 528), _Knobs(64, 64, 132), _Knobs(64, 64, 264)),
)


class _Args(NamedTuple):
    x: args.Tensor
    weight: args.Pointer
    epilogue: args.EpilogueArgs
    y: args.Tensor
    rows: args.Window
    columns: args.Window
    pixels: args.Pixels
    in_channels: int
    out_channels: int
    channel_tiles: args.Divisor
    split_k: args.Divisor
    partial_sums: args.Pointer


def _build(problem: Problem, gpu: DeviceFacts, knobs: _Knobs) -> Built | None:
    task = only(problem, Conv)
    if not task or task.dtype != dtypes.FLOAT32:
        return None
    conv = task.op
    if conv.groups > 1 or conv.in_channels % _BLOCK_K or conv.out_channels % _VECTOR:
        return None
    split_k, y = _split_k(task, knobs), task.y
    if knobs.block_n > max(64, 2 * conv.out_channels - 1) or (knobs.blocks and split_k == 1):
        return None
    macros = args.epilogue_macros(task.dtype, task.epilogue)
    macros |= {"BLOCK_M": knobs.block_m, "BLOCK_N": knobs.block_n}
    blocks = {"float_gemm": math.prod(_tiles(task, knobs)) * split_k}
    if split_k > 1:
        blocks["split_k_reduce"] = args.ceil_div(math.prod(y.shape) // _VECTOR, _THREADS)
    passes = [
        Pass(args.kernel(_SOURCE, function, _Args, macros), partial(_bind, task, knobs, count))
        for function, count in blocks.items()
    ]
    return passes, y.nbytes * split_k if split_k > 1 else 0


def _tiles(task: Task[Conv], knobs: _Knobs) -> tuple[int, int]:
    *pixels, channels = task.y.shape
    return args.ceil_div(math.prod(pixels), knobs.block_m), args.ceil_div(channels, knobs.block_n)


def _split_k(task: Task[Conv], knobs: _Knobs) -> int:
    most = task.op.fan_in // (_BLOCK_K * _FEWEST_SLICES_PER_SPLIT)
    return max(1, min(most, knobs.blocks // math.prod(_tiles(task, knobs))))


def _bind(
    task: Task[Conv], knobs: _Knobs, blocks: int, function: args.Loaded, tensors: TensorArgs
) -> Launch:
    [by_role] = tensors
    y = task.y.shape
    rows, columns = args.windows(task.op, task.shape)
    fields = _Args(
        x=args.tensor(by_role, "x"),
        weight=args.pointer(by_role, "weight"),
        epilogue=args.epilogue(by_role),
        y=args.tensor(by_role, "y"),
        rows=rows,
        columns=columns,
        pixels=args.pixels(y),
        in_channels=task.op.in_channels,
        out_channels=y.channels,
        channel_tiles=args.divisor(_tiles(task, knobs)[1]),
        split_k=args.divisor(_split_k(task, knobs)),
        partial_sums=args.pointer(by_role, "workspace"),
    )
    return args.launcher(function, blocks, _THREADS, fields)


FAMILY = Family("float_gemm", _build, Presets({each.label: each for each in _KNOBS}), Priority.LOW)
