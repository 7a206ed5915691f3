"""Dense convolution of float32 on sm_90's tensor cores, by splitting its operands."""

import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from dnnwrap.backends.cuda import tensor_maps
from dnnwrap.backends.cuda.driver import DeviceFacts
from dnnwrap.backends.cuda.kernels import args, im2col, output, pipeline
from dnnwrap.backends.cuda.kernels.family import Built, Family, Knob, Pass, Tunable
from dnnwrap.backends.cuda.kernels.output import SPAN, Output
from dnnwrap.backends.cuda.kernels.pipeline import ROW_BYTES, Pipeline
from dnnwrap.lowering.protocols import Launch, Priority, TensorArg, TensorArgs
from dnnwrap.lowering.tasks import Problem, Task
from dnnwrap.ops.conv import Conv

_SOURCE = Path(__file__).with_suffix(".cu")
_BAND, _SPLIT_THREADS = 64, 256
_FLOATS = ROW_BYTES // 4
_SHORTEST_SUM = 128  # below which plain float32 is bound by memory too


class _Knobs(NamedTuple):
    block_n: int
    warpgroups: int
    stages: int = 2

    @property
    def pipeline(self) -> Pipeline:
        block_m = _BAND * self.warpgroups
        return Pipeline(block_m, **self._asdict(), stage_rows=block_m + self.block_n)


_TABLE = {
    "channels": Knob("block_n", (32, 64, 96, 128)),
    "warpgroups": Knob("warpgroups", (1, 2)),
    "stages": Knob("stages", pipeline.STAGES),
}


class _Args(NamedTuple):
    scheduler: pipeline.TileScheduler
    windows: im2col.Im2col
    weight: args.Pointer
    split: args.Pointer
    in_channels: int


def _suited(problem: Problem, gpu: DeviceFacts) -> tuple[Task[Conv], Output] | None:
    if gpu.capability != (9, 0) or not (found := output.dense_conv(problem, in_float32=True)):
        return None
    task = im2col.restated(found[0])
    is_whole = not (found[0].op.in_channels % 4 or task.op.out_channels % SPAN)
    return (task, Output.of(*found)) if is_whole and im2col.can_gather(task.op) else None


def _usual(problem: Problem, gpu: DeviceFacts) -> Iterator[_Knobs]:
    if not (found := _suited(problem, gpu)) or found[0].op.fan_in < _SHORTEST_SUM:
        return
    out = found[1]
    settings = [_Knobs(pipeline.widest_tile(out.shape.channels, 128), 2)]
    if math.prod(settings[0].pipeline.tiles(out)) < gpu.multiprocessors:
        settings += [_Knobs(pipeline.widest_tile(out.shape.channels, n), 1) for n in (64, 32)]
    for knobs in settings:
        yield knobs._replace(stages=knobs.pipeline.most_stages(gpu))


def _build(problem: Problem, gpu: DeviceFacts, knobs: _Knobs) -> Built | None:
    if not (found := _suited(problem, gpu)) or not knobs.pipeline.fits(gpu):
        return None
    (task, out), pipe = found, knobs.pipeline
    macros = out.macros(knobs.block_n) | pipe.macros(task.dtype)
    passes = [
        Pass(args.kernel(_SOURCE, name, _Args, macros, True), partial(bind, task, out, pipe, gpu))
        for name, bind in (("split_weights", _bind_split), ("split_gemm", _bind))
    ]
    return passes, 2 * task.op.out_channels * pipeline.steps(task) * ROW_BYTES


def _fields(task: Task[Conv], out: Output, pipe: Pipeline, tensors: TensorArgs) -> _Args:
    return _Args(
        scheduler=pipe.scheduler(task, out, tensors),
        windows=im2col.fields(task),
        weight=args.pointer(tensors[0], "weight"),
        split=args.pointer(tensors[-1], "workspace"),
        in_channels=task.op.in_channels,
    )


def _bind_split(
    task: Task[Conv],
    out: Output,
    pipe: Pipeline,
    gpu: DeviceFacts,
    function: args.Loaded,
    tensors: TensorArgs,
) -> Launch:
    blocks = args.ceil_div(task.op.out_channels * pipeline.steps(task) * _FLOATS, _SPLIT_THREADS)
    return args.launcher(function, blocks, _SPLIT_THREADS, _fields(task, out, pipe, tensors))


def _bind(
    task: Task[Conv],
    out: Output,
    pipe: Pipeline,
    gpu: DeviceFacts,
    function: args.Loaded,
    tensors: TensorArgs,
) -> Launch:
    line = 2 * pipeline.steps(task) * pipeline.BLOCK_K
    maps: list[tuple[tensor_maps.Layout, TensorArg]] = [
        (pipeline.weight_boxes(line, task.op.out_channels, pipe.block_n), tensors[-1]["workspace"]),
        (im2col.tensor_map(task, pipe.block_m), tensors[0]["x"]),
    ]
    return pipe.launcher(function, gpu, out, _fields(task, out, pipe, tensors), tensors, maps)


FAMILY = Family("split_gemm", _build, Tunable(_Knobs, _TABLE, _usual), Priority.LOW)
