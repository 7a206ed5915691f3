"""A one-channel convolution and a depthwise one, inside the pointwise one after them, on sm_90."""

import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from dnnwrap.backends.cuda.driver import DeviceFacts
from dnnwrap.backends.cuda.kernels import args, pipeline
from dnnwrap.backends.cuda.kernels.conv import separable
from dnnwrap.backends.cuda.kernels.conv.separable import Knobs
from dnnwrap.backends.cuda.kernels.family import Built, Family, Pass, Tunable
from dnnwrap.backends.cuda.kernels.output import Output
from dnnwrap.backends.cuda.kernels.pipeline import Pipeline
from dnnwrap.backends.cuda.kernels.stem import stem
from dnnwrap.lowering.protocols import Launch, TensorArgs
from dnnwrap.lowering.tasks import Problem, Task
from dnnwrap.ops.conv import Conv

_SOURCE = Path(__file__).with_suffix(".cu")
_MOST_TAPS = 9  # whose patches a thread can keep in registers beside its accumulators
_BARRIER_BYTES = 32


class _Args(NamedTuple):
    scheduler: pipeline.TileScheduler
    reader: stem.StemReader
    depthwise_weight: args.Pointer
    depthwise_bias: args.Pointer


class _Separable(NamedTuple):
    depthwise: stem.Reading
    pointwise: Task[Conv]

    def pipeline(self, knobs: Knobs) -> Pipeline:
        """With room for the struct `Shared`."""
        conv, pixels = self.depthwise.reader.op, 64 * knobs.warpgroups
        diagonals = conv.groups // 16 * 9 * (conv.fan_in // 2 + 1) * 16
        weights = conv.groups * stem.PATCH_BYTES + diagonals
        spare = weights + conv.fan_in * pixels * stem.PATCH_BYTES + _BARRIER_BYTES
        return Pipeline(pixels, knobs.block_n, knobs.warpgroups, knobs.stages, spare_bytes=spare)


def _separable(problem: Problem, gpu: DeviceFacts) -> _Separable | None:
    found, last = stem.reading(problem[:-1]), problem[-1]
    if not found or not isinstance(last.op, Conv):
        return None
    is_fit = (
        separable.is_pair(found.reader, last, gpu)
        and found.reader.op.fan_in <= _MOST_TAPS
        # The arena was sized for the steps apart, where this lies beside the result and x does not.
        and found.stem.operands["x"].nbytes <= last.operands["x"].nbytes
    )
    return _Separable(found, last) if is_fit else None


def _usual(problem: Problem, gpu: DeviceFacts) -> Iterator[Knobs]:
    if not (found := _separable(problem, gpu)):
        return
    out = Output.of(found.pointwise)
    knobs = Knobs(pipeline.widest_tile(out.shape.channels, 256), 2)
    if 2 * math.prod(found.pipeline(knobs).tiles(out)) < gpu.multiprocessors:
        knobs = knobs._replace(warpgroups=1)
    yield knobs._replace(stages=found.pipeline(knobs).most_stages(gpu))


def _build(problem: Problem, gpu: DeviceFacts, knobs: Knobs) -> Built | None:
    found = _separable(problem, gpu)
    if not found or not (pipe := found.pipeline(knobs)).fits(gpu):
        return None
    depthwise, pointwise = found
    macros = Output.of(pointwise).macros() | depthwise.macros() | pipe.macros(pointwise.dtype)
    macros |= separable.depthwise_macros(depthwise.reader)
    kernel = args.kernel(_SOURCE, "stem_separable", _Args, macros, is_specific=True)
    return [Pass(kernel, partial(_bind, found, pipe, gpu))], 0


def _bind(
    found: _Separable, pipe: Pipeline, gpu: DeviceFacts, function: args.Loaded, tensors: TensorArgs
) -> Launch:
    depthwise, pointwise = found
    out, weight = Output.of(pointwise), tensors[-1]["weight"]
    fields = _Args(
        scheduler=pipe.scheduler(pointwise, out, tensors),
        reader=depthwise.fields(tensors),
        depthwise_weight=args.pointer(tensors[-2], "weight"),
        depthwise_bias=args.pointer(tensors[-2], "bias"),
    )
    return pipe.launcher(function, gpu, out, fields, tensors, [(pipe.weights(pointwise), weight)])


FAMILY = Family("stem_separable", _build, Tunable(Knobs, separable.TABLE, _usual))
