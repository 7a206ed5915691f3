"""Pointwise expressions on their own."""

import math
from functools import partial
from pathlib import Path
from typing import NamedTuple

from dnnwrap.backends.cuda.driver import DeviceFacts
from dnnwrap.backends.cuda.kernels import args
from dnnwrap.backends.cuda.kernels.expression import Expression, ExpressionArgs, are_pointwise
from dnnwrap.backends.cuda.kernels.family import Built, Family, NoKnobs, Pass
from dnnwrap.lowering.protocols import Launch, TensorArgs
from dnnwrap.lowering.tasks import Problem
from dnnwrap.ops.pointwise import Pointwise

_SOURCE = Path(__file__).with_suffix(".cu")
_THREADS = 256


class _Args(NamedTuple):
    x: args.Pointer
    x_pitch: int
    pixels: int
    vectors: args.Divisor
    expression: ExpressionArgs


def _build(problem: Problem, gpu: DeviceFacts, knobs: NoKnobs) -> Built | None:
    first = problem[0]
    if not isinstance(first.op, Pointwise) or not are_pointwise(problem[1:]):
        return None
    vector = args.widest_vector(first.y.shape.channels, first.dtype)
    macros = args.epilogue_macros(first.dtype, first.epilogue) | Expression(problem).macros()
    macros |= {"VECTOR": vector, "READS_X": not first.op.channels}
    return [
        Pass(args.kernel(_SOURCE, "pointwise", _Args, macros), partial(_bind, problem, vector))
    ], 0


def _bind(problem: Problem, vector: int, function: args.Loaded, tensors: TensorArgs) -> Launch:
    *pixels, channels = problem[0].y.shape
    fields = _Args(
        x=args.pointer(tensors[0], "x"),
        x_pitch=args.pitch(problem[0], "x"),
        pixels=math.prod(pixels),
        vectors=args.divisor(channels // vector),
        expression=Expression(problem).fields(tensors),
    )
    blocks = args.ceil_div(fields.pixels * channels // vector, _THREADS)
    return args.launcher(function, blocks, _THREADS, fields)


FAMILY = Family("pointwise", _build)
