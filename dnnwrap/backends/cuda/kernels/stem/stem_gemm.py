"""A one-channel convolution, recomputed inside the dense one that follows it, on sm_90."""

import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from dnnwrap.backends.cuda.driver import DeviceFacts
from dnnwrap.backends.cuda.kernels import args, pipeline
from dnnwrap.backends.cuda.kernels.family import Built, Family, Knob, Pass, Tunable
from dnnwrap.backends.cuda.kernels.output import Output
from dnnwrap.backends.cuda.kernels.pipeline import Pipeline
from dnnwrap.backends.cuda.kernels.stem import stem
from dnnwrap.lowering.protocols import Launch, TensorArgs
from dnnwrap.lowering.tasks import Problem

_SOURCE = Path(__file__).with_suffix(".cu")
_MOST_STEM_CHANNELS = 1024  # each 64 of them are unrolled
_CHANNELS_PER_MATRIX = 256  # of the stem's weights, in BLOCK_K rows of shared memory


class _Knobs(NamedTuple):
    block_n: int  # channels of a tile
    warpgroups: int  # each with 64 pixels of it
    stages: int = 2


_TABLE = {
    "channels": Knob("block_n", pipeline.BLOCK_N),
    "warpgroups": Knob("warpgroups", (1, 2)),
    "stages": Knob("stages", pipeline.STAGES),
}


class _Args(NamedTuple):
    scheduler: pipeline.TileScheduler
    reader: stem.StemReader


def _reading(problem: Problem, gpu: DeviceFacts) -> stem.Reading | None:
    found = stem.reading(problem)
    if not found or not pipeline.suits(found.reader, gpu) or found.reader.op.groups > 1:
        return None
    channels = found.reader.op.in_channels
    return None if channels % (2 * pipeline.BLOCK_K) or channels > _MOST_STEM_CHANNELS else found


def _pipeline(found: stem.Reading, knobs: _Knobs) -> Pipeline:
    matrices = args.ceil_div(found.reader.op.in_channels, _CHANNELS_PER_MATRIX)
    spare = matrices * pipeline.BLOCK_K * pipeline.ROW_BYTES
    tile = 64 * knobs.warpgroups, knobs.block_n
    return Pipeline(*tile, knobs.warpgroups, knobs.stages, spare_bytes=spare)


def _usual(problem: Problem, gpu: DeviceFacts) -> Iterator[_Knobs]:
    if not (found := _reading(problem, gpu)):
        return
    out = Output.of(found.reader)
    tile = partial(pipeline.widest_tile, out.shape.channels)
    settings = [_Knobs(tile(256), 2)]
    if 2 * math.prod(_pipeline(found, settings[0]).tiles(out)) < gpu.multiprocessors:
        settings = [_Knobs(tile(n), groups) for n, groups in ((256, 1), (128, 2), (96, 2), (64, 1))]
    for knobs in settings:
        yield knobs._replace(stages=_pipeline(found, knobs).most_stages(gpu))


def _build(problem: Problem, gpu: DeviceFacts, knobs: _Knobs) -> Built | None:
    found = _reading(problem, gpu)
    if not found or not (pipe := _pipeline(found, knobs)).fits(gpu):
        return None
    macros = Output.of(found.reader).macros() | found.macros() | pipe.macros(found.stem.dtype)
    macros["STEM_CHANNELS"] = found.reader.op.in_channels
    kernel = args.kernel(_SOURCE, "stem_gemm", _Args, macros, is_specific=True)
    return [Pass(kernel, partial(_bind, found, pipe, gpu))], 0


def _bind(
    found: stem.Reading,
    pipe: Pipeline,
    gpu: DeviceFacts,
    function: args.Loaded,
    tensors: TensorArgs,
) -> Launch:
    out, weight = Output.of(found.reader), tensors[-1]["weight"]
    fields = _Args(
        scheduler=pipe.scheduler(found.reader, out, tensors), reader=found.fields(tensors)
    )
    maps = [(pipe.weights(found.reader), weight)]
    return pipe.launcher(function, gpu, out, fields, tensors, maps)


FAMILY = Family("stem_gemm", _build, Tunable(_Knobs, _TABLE, _usual))
