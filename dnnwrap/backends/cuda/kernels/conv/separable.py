"""A depthwise convolution of packed halves, inside the pointwise one after it, on sm_90."""

import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from dnnwrap.backends.cuda import tensor_maps
from dnnwrap.backends.cuda.driver import DeviceFacts
from dnnwrap.backends.cuda.kernels import args, output, pipeline
from dnnwrap.backends.cuda.kernels.family import Built, Family, Knob, Pass, Tunable
from dnnwrap.backends.cuda.kernels.output import Output
from dnnwrap.backends.cuda.kernels.pipeline import Pipeline
from dnnwrap.ir.function import Function
from dnnwrap.ir.window import Window
from dnnwrap.lowering.protocols import Launch, TensorArgs
from dnnwrap.lowering.tasks import Problem, Task
from dnnwrap.ops.conv import Conv

_SOURCE = Path(__file__).with_suffix(".cu")
_MOST_TAPS = 32  # that are unrolled
_SWIZZLED_ROWS = 8
_TERM_BYTES, _BARRIER_BYTES = 4, 16


class Knobs(NamedTuple):
    block_n: int  # channels of a tile
    warpgroups: int  # each with 64 pixels of it
    stages: int = 2


TABLE = {
    "channels": Knob("block_n", pipeline.BLOCK_N),
    "warpgroups": Knob("warpgroups", (1, 2)),
    "stages": Knob("stages", pipeline.STAGES),
}


class _Args(NamedTuple):
    scheduler: pipeline.TileScheduler
    rows: args.Window
    columns: args.Window
    depthwise_weight: args.Pointer
    depthwise_bias: args.Pointer


def is_pair(depthwise: Task[Conv], pointwise: Task[Conv], gpu: DeviceFacts) -> bool:
    conv = depthwise.op
    activations = {task.epilogue.activation for task in (depthwise, pointwise)}
    return (
        pipeline.suits(pointwise, gpu)
        and conv.groups == conv.in_channels == conv.out_channels
        and not conv.groups % pipeline.BLOCK_K
        and not depthwise.epilogue.residual
        and pointwise.op.groups == 1
        and pointwise.op.rows == pointwise.op.columns == Window()
        and sum(isinstance(each, Function) for each in activations) < 2
    )


def depthwise_macros(task: Task[Conv]) -> args.Macros:
    return {
        "IN_CHANNELS": task.op.in_channels,
        "DEPTHWISE_BIAS": task.epilogue.bias,
        "DEPTHWISE_ACTIVATION": args.activation(task.epilogue, for_halves=True),
    }


class _Separable(NamedTuple):
    depthwise: Task[Conv]
    pointwise: Task[Conv]
    out: Output

    def boxes(self, pixels: int) -> tuple[int, int]:
        """How many copies take the rows of x under any tile, and the pixels of each."""
        width, window = self.out.shape.columns, self.depthwise.op.rows
        latest_start = width - math.gcd(width, pixels)
        rows = (latest_start + pixels - 1) // width * window.stride + window.extent
        total = rows * self.depthwise.shape.columns
        count = args.ceil_div(total, tensor_maps.MOST_BOX)
        return count, args.ceil_div(total, count * _SWIZZLED_ROWS) * _SWIZZLED_ROWS

    def pipeline(self, knobs: Knobs) -> Pipeline:
        """With room for the struct `Shared`."""
        conv, pixels = self.depthwise.op, 64 * knobs.warpgroups
        terms = (conv.fan_in + 1) * conv.groups * _TERM_BYTES
        return Pipeline(
            pixels,
            **knobs._asdict(),
            stage_rows=math.prod(self.boxes(pixels)),
            spare_bytes=pipeline.ROW_BYTES + terms + _BARRIER_BYTES,
        )


def _separable(problem: Problem, gpu: DeviceFacts) -> _Separable | None:
    first, last = problem[0], output.dense_conv(problem[1:])
    if not isinstance(first.op, Conv) or not last or not is_pair(first, last[0], gpu):
        return None
    x, rows = first.shape, first.op.rows
    between, y = (task.y.nbytes for task in (first, last[0]))
    is_fit = (
        first.alignment > 0  # packed, so that x is one item of a fixed width
        and first.op.fan_in <= _MOST_TAPS
        and (x.rows + rows.before + rows.after) * x.columns < 2**30
        and output.has_32_bit_positions(first)
        # Or else x and y, side by side, would need more arena than the steps apart.
        and min(first.operands["x"].nbytes, y) <= between
    )
    return _Separable(first, last[0], Output.of(*last)) if is_fit else None


def _usual(problem: Problem, gpu: DeviceFacts) -> Iterator[Knobs]:
    if not (found := _separable(problem, gpu)):
        return
    for warpgroups in TABLE["warpgroups"].values:
        knobs = Knobs(pipeline.widest_tile(found.out.shape.channels, 256), warpgroups)
        pipe = found.pipeline(knobs)
        if warpgroups == 1 or 2 * math.prod(pipe.tiles(found.out)) >= gpu.multiprocessors:
            yield knobs._replace(stages=pipe.most_stages(gpu))


def _build(problem: Problem, gpu: DeviceFacts, knobs: Knobs) -> Built | None:
    found = _separable(problem, gpu)
    if not found or not (pipe := found.pipeline(knobs)).fits(gpu):
        return None
    depthwise, pointwise, out = found
    conv, (boxes, box_pixels) = depthwise.op, found.boxes(pipe.block_m)
    stride = conv.columns.stride if out.shape.columns > 1 else conv.rows.stride
    macros = out.macros() | pipe.macros(pointwise.dtype) | depthwise_macros(depthwise)
    macros |= {"KERNEL_ROWS": conv.rows.size, "KERNEL_COLUMNS": conv.columns.size}
    macros |= {"BOXES": boxes, "BOX_PIXELS": box_pixels, "EVEN_STRIDE": stride % 2 == 0}
    kernel = args.kernel(_SOURCE, "separable", _Args, macros, is_specific=True)
    return [Pass(kernel, partial(_bind, found, pipe, gpu))], 0


def _bind(
    found: _Separable, pipe: Pipeline, gpu: DeviceFacts, function: args.Loaded, tensors: TensorArgs
) -> Launch:
    depthwise, pointwise, out = found
    x, box_pixels = depthwise.shape, found.boxes(pipe.block_m)[1]
    boxes = tensor_maps.Tiled(
        (x.channels, 1, 1, 1, x.rows * x.columns),
        (x.channels,) * 4,
        (pipeline.BLOCK_K, 1, 1, 1, box_pixels),
    )
    rows, columns = args.windows(depthwise.op, x)
    fields = _Args(
        scheduler=pipe.scheduler(pointwise, out, tensors),
        rows=rows,
        columns=columns,
        depthwise_weight=args.pointer(tensors[0], "weight"),
        depthwise_bias=args.pointer(tensors[0], "bias"),
    )
    maps = [(pipe.weights(pointwise), tensors[1]["weight"]), (boxes, tensors[0]["x"])]
    return pipe.launcher(function, gpu, out, fields, tensors, maps)


FAMILY = Family("separable", _build, Tunable(Knobs, TABLE, _usual))
