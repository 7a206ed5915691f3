"""Dense convolution of halves and int8 on the tensor cores, for sm_80 and all later GPUs."""

import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from dnnwrap.backends.cuda.driver import DeviceFacts
from dnnwrap.backends.cuda.kernels import args, output, pipeline
from dnnwrap.backends.cuda.kernels.conv import one_channel
from dnnwrap.backends.cuda.kernels.family import Built, Family, Knob, Pass, Tunable
from dnnwrap.backends.cuda.kernels.gemm import hopper_gemm, split_k_reduce
from dnnwrap.backends.cuda.kernels.narrow import one_output
from dnnwrap.backends.cuda.kernels.output import Output, OutputArgs
from dnnwrap.lowering.protocols import Launch, Priority, TensorArgs
from dnnwrap.lowering.tasks import Problem, Task
from dnnwrap.ops.conv import Conv

_SOURCE = Path(__file__).with_suffix(".cu")
_ROW_BYTES, _CORNER_BYTES, _WIDEST_COPY = 128, 16, 16
_MOST_WARPS = 8
_ROWS_PER_WARP = 32 * _WIDEST_COPY // _ROW_BYTES  # that it fetches at once


class _Knobs(NamedTuple):
    block_m: int  # pixels of a tile
    block_n: int  # and its channels
    warp_m: int
    warp_n: int
    stages: int
    split_k: int = 1
    half_acc: int = 0

    @property
    def warps(self) -> int:
        return self.block_m // self.warp_m * (self.block_n // self.warp_n)

    @property
    def shared_bytes(self) -> int:
        rows = self.stages * (self.block_m + self.block_n)
        return rows * _ROW_BYTES + self.block_m * _CORNER_BYTES


_TABLE = {
    "pixels": Knob("block_m", (16, 32, 64, 128, 256)),
    "channels": Knob("block_n", (32, 64, 128, 256)),
    "warp_pixels": Knob("warp_m", (16, 32, 64)),
    "warp_channels": Knob("warp_n", (32, 64)),
    "stages": Knob("stages", (2, 3, 4, 6)),
    "parts": Knob("split_k", output.SPLIT_K),
    "half_sums": Knob("half_acc", (0, 1)),
}
_LARGEST_FIRST = (
    _Knobs(128, 128, 64, 64, 3),
    _Knobs(128, 64, 32, 64, 3),
    _Knobs(128, 32, 32, 32, 3),
    _Knobs(64, 64, 32, 32, 4),
    _Knobs(64, 32, 16, 32, 4),
)


class _Args(NamedTuple):
    x: args.Pointer
    weight: args.Pointer
    rows: args.Window
    columns: args.Window
    pixels: args.Pixels
    in_channels: args.Divisor
    kernel_columns: args.Divisor
    channel_tiles: args.Divisor
    fan_in: int
    x_pitch: int
    output: OutputArgs


def _usual(problem: Problem, gpu: DeviceFacts) -> Iterator[_Knobs]:
    """The largest tile that fills the GPU, or else the smallest ones, whole and split."""
    found = output.dense_conv(problem)
    if not found or _is_outclassed(found[0], gpu):
        return
    task = found[0]
    widest = max(output.SPAN, 2 * task.op.out_channels - 1)
    fitting = [each for each in _LARGEST_FIRST if each.block_n <= widest]
    filling = [each for each in fitting if math.prod(_tiles(task, each)) >= gpu.multiprocessors]
    for knobs in filling[:1] or fitting[-2:]:
        tiles = math.prod(_tiles(task, knobs))
        for split_k in (1, output.split_k_to_fill(gpu.multiprocessors, tiles, _steps(task))):
            yield knobs._replace(split_k=split_k, half_acc=int(task.op.may_sum_in_float16))


def _is_outclassed(task: Task[Conv], gpu: DeviceFacts) -> bool:
    """Whether another kernel is so far ahead that this one is not worth its compile."""
    fills_steps = task.op.in_channels >= pipeline.BLOCK_K and not task.op.may_sum_in_float16
    problem = (task,)
    return bool(
        one_channel.FAMILY.offers(problem, gpu)
        or one_output.FAMILY.offers(problem, gpu)
        or (fills_steps and hopper_gemm.FAMILY.offers(problem, gpu))
    )


def _build(problem: Problem, gpu: DeviceFacts, knobs: _Knobs) -> Built | None:
    if not (found := output.dense_conv(problem)):
        return None
    task, out = found[0], Output.of(*found, knobs.split_k)
    if not 0 < knobs.warps <= _MOST_WARPS or knobs.shared_bytes > gpu.shared_bytes:
        return None
    if knobs.block_m < knobs.warps * _ROWS_PER_WARP:
        return None
    if knobs.split_k > _steps(task) or (knobs.half_acc and not task.op.may_sum_in_float16):
        return None
    macros: args.Macros = {
        "OPERAND": task.dtype.name,
        "HALF_ACC": knobs.half_acc,
        "CHUNK": math.gcd(task.op.in_channels * task.dtype.itemsize, _WIDEST_COPY),
        "BLOCK_M": knobs.block_m,
        "BLOCK_N": knobs.block_n,
        "WARP_M": knobs.warp_m,
        "WARP_N": knobs.warp_n,
        "STAGES": knobs.stages,
        "SHARED_BYTES": knobs.shared_bytes,
    }
    kernel = args.kernel(_SOURCE, "tensor_gemm", _Args, out.macros() | macros)
    return split_k_reduce.after(Pass(kernel, partial(_bind, task, out, knobs)), out)


def _tiles(task: Task[Conv], knobs: _Knobs) -> tuple[int, int]:
    *pixels, channels = task.y.shape
    across = args.ceil_div(channels, knobs.block_n)
    return args.ceil_div(math.prod(pixels), knobs.block_m), across


def _steps(task: Task[Conv]) -> int:
    return args.ceil_div(task.op.fan_in * task.dtype.itemsize, _ROW_BYTES)


def _bind(
    task: Task[Conv], out: Output, knobs: _Knobs, function: args.Loaded, tensors: TensorArgs
) -> Launch:
    conv, (down, across) = task.op, _tiles(task, knobs)
    rows, columns = args.windows(conv, task.shape)
    fields = _Args(
        x=args.pointer(tensors[0], "x"),
        weight=args.pointer(tensors[0], "weight"),
        rows=rows,
        columns=columns,
        pixels=args.pixels(out.shape),
        in_channels=args.divisor(conv.in_channels),
        kernel_columns=args.divisor(conv.columns.size),
        channel_tiles=args.divisor(across),
        fan_in=conv.fan_in,
        x_pitch=args.pitch(task, "x"),
        output=out.fields(tensors),
    )
    blocks, threads = down * across * knobs.split_k, knobs.warps * 32
    return args.launcher(
        function, blocks, threads, fields, out.table_slot(tensors), knobs.shared_bytes
    )


FAMILY = Family("tensor_gemm", _build, Tunable(_Knobs, _TABLE, _usual), Priority.LOW)
