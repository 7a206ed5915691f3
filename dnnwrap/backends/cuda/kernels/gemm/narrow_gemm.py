"""Dense convolution of few channels on sm_90, which loads each tile of x once for all its taps."""

import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from dnnwrap.backends.cuda import tensor_maps
from dnnwrap.backends.cuda.driver import DeviceFacts
from dnnwrap.backends.cuda.kernels import args, output, pipeline
from dnnwrap.backends.cuda.kernels.family import Built, Family, Knob, Pass, Tunable
from dnnwrap.backends.cuda.kernels.output import Output
from dnnwrap.backends.cuda.kernels.pipeline import BLOCK_K, ROW_BYTES, Pipeline
from dnnwrap.lowering.protocols import Launch, Priority, TensorArgs
from dnnwrap.lowering.tasks import Problem, Task
from dnnwrap.ops.conv import Conv

_SOURCE = Path(__file__).with_suffix(".cu")
_BAND, _SLICE = 64, 16
_MOST_CHANNELS = {2: 128, 3: 128, 4: 64}  # of y, for which so many warpgroups have the registers
_MOST_PIXELS = 1 << 30  # TMA takes 32-bit coordinates
# A tile's halo is rounded up to this, so that layers and sizes share their kernels.
_HALO_STEP = 32


class _Knobs(NamedTuple):
    warpgroups: int
    bands: int  # of a tile, for each warpgroup
    stages: int


_TABLE = {
    "warpgroups": Knob("warpgroups", tuple(_MOST_CHANNELS)),
    "bands": Knob("bands", (1, 2, 4)),
    "stages": Knob("stages", (2, 3, 4)),
}


class _Args(NamedTuple):
    scheduler: pipeline.TileScheduler
    rows: args.Window
    columns: args.Window
    pixels: args.Pixels


def _suited(problem: Problem, gpu: DeviceFacts) -> tuple[Task[Conv], Output] | None:
    found = output.dense_conv(problem)
    if not found or not pipeline.suits(found[0], gpu) or Output.of(*found).unpack:
        return None
    conv, x, y = found[0].op, found[0].shape, found[0].y.shape
    is_alike = x.columns == y.columns and (x.batch == 1 or x.rows == y.rows)
    is_small = max(math.prod(x[:3]), math.prod(y[:3])) <= _MOST_PIXELS
    if conv.rows.stride * conv.columns.stride > 1 or conv.in_channels % _SLICE:
        return None
    return (found[0], Output.of(*found)) if is_alike and is_small else None


def _boxes(task: Task[Conv], block_m: int) -> tuple[int, int]:
    """How many of TMA's make a tile of x, and the rows of each."""
    halo = (task.op.rows.extent - 1) * task.shape.columns + task.op.columns.extent - 1
    rows = block_m + args.ceil_div(halo, _HALO_STEP) * _HALO_STEP
    count = args.ceil_div(rows, tensor_maps.MOST_BOX)
    return count, args.ceil_div(rows, 8 * count) * 8


def _pipeline(task: Task[Conv], knobs: _Knobs) -> Pipeline:
    conv, block_m = task.op, _BAND * knobs.bands * knobs.warpgroups
    weight_rows = args.ceil_div(conv.fan_in, BLOCK_K) * conv.out_channels
    return Pipeline(
        block_m,
        conv.out_channels,
        knobs.warpgroups,
        knobs.stages,
        stage_rows=args.ceil_div(conv.in_channels, BLOCK_K) * math.prod(_boxes(task, block_m)),
        spare_bytes=(weight_rows + 1) * ROW_BYTES,
        keeps_weights=True,
    )


def _fits(task: Task[Conv], knobs: _Knobs, gpu: DeviceFacts) -> bool:
    is_narrow = task.op.out_channels <= _MOST_CHANNELS[knobs.warpgroups]
    return is_narrow and _pipeline(task, knobs).fits(gpu)


def _usual(problem: Problem, gpu: DeviceFacts) -> Iterator[_Knobs]:
    found = _suited(problem, gpu)
    # With less work, fetching all the weights for each block takes longer than it saves.
    if not found or found[1].pixels < 2 * _BAND * gpu.multiprocessors:
        return
    offered = 0
    for warpgroups in sorted(_MOST_CHANNELS, reverse=True):
        sizes = (_Knobs(warpgroups, *each) for each in ((2, 3), (1, 4), (1, 3), (1, 2)))
        if offered < 2 and (knobs := next((k for k in sizes if _fits(found[0], k, gpu)), None)):
            offered += 1
            yield knobs


def _build(problem: Problem, gpu: DeviceFacts, knobs: _Knobs) -> Built | None:
    if not (found := _suited(problem, gpu)) or not _fits(found[0], knobs, gpu):
        return None
    (task, out), pipe = found, _pipeline(found[0], knobs)
    conv, (boxes, rows) = task.op, _boxes(task, pipe.block_m)
    macros = out.macros() | pipe.macros(task.dtype)
    macros |= {"IN_CHANNELS": conv.in_channels, "BOXES": boxes, "TILE_ROWS": boxes * rows}
    macros |= {"KERNEL_ROWS": conv.rows.size, "KERNEL_COLUMNS": conv.columns.size}
    macros["MASKS_ROWS"] = conv.rows.is_padded and task.shape.batch > 1
    macros["MASKS_COLUMNS"] = conv.columns.is_padded
    kernel = args.kernel(_SOURCE, "narrow_gemm", _Args, macros, is_specific=True)
    return [Pass(kernel, partial(_bind, task, out, pipe, gpu))], 0


def _bind(
    task: Task[Conv],
    out: Output,
    pipe: Pipeline,
    gpu: DeviceFacts,
    function: Any,
    tensors: TensorArgs,
) -> Launch:
    x = tensor_maps.Tiled(
        sizes=(task.op.in_channels, 1, 1, 1, math.prod(task.shape[:3])),
        strides=(args.pitch(task, "x"),) * 4,
        box=(BLOCK_K, 1, 1, 1, _boxes(task, pipe.block_m)[1]),
    )
    rows, columns = args.windows(task.op, task.shape)
    fields = _Args(pipe.scheduler(task, out, tensors), rows, columns, args.pixels(out.shape))
    weight, maps = tensors[0]["weight"], [(x, tensors[0]["x"])]
    return pipe.launcher(function, gpu, task, out, fields, tensors, weight, maps)


FAMILY = Family("narrow_gemm", _build, Tunable(_Knobs, _TABLE, _usual), Priority.LOW)
