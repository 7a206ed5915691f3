"""Padding that no convolution has taken in, cropping, and the insertion of zeros."""

import math
from functools import partial
from pathlib import Path
from typing import NamedTuple

from dnnwrap.backends.cuda.driver import DeviceFacts
from dnnwrap.backends.cuda.kernels import args
from dnnwrap.backends.cuda.kernels.family import Built, Family, NoKnobs, Pass
from dnnwrap.lowering.protocols import Launch, TensorArgs
from dnnwrap.lowering.tasks import Problem, Task, only
from dnnwrap.ops.padding import Pad

_SOURCE = Path(__file__).with_suffix(".cu")
_THREADS = 256


class _Axis(NamedTuple):
    length: int
    before: int
    dilation: args.Divisor


class _Args(NamedTuple):
    x: args.Tensor
    y: args.Tensor
    pixels: args.Pixels
    vectors: args.Divisor
    rows: _Axis
    columns: _Axis
    packing: args.Packing
    y_alignment: args.Divisor
    growth: int
    multiple: args.Divisor
    epilogue: args.EpilogueArgs


def _build(problem: Problem, gpu: DeviceFacts, knobs: NoKnobs) -> Built | None:
    if not (task := only(problem, Pad)):
        return None
    vector = args.widest_vector(task.shape.channels, task.dtype)
    macros = args.epilogue_macros(task.dtype, task.epilogue) | args.packing_macros(task)
    macros |= {"MODE": task.op.mode.upper(), "RAGGED": task.rule is not None, "VECTOR": vector}
    return [Pass(args.kernel(_SOURCE, "pad", _Args, macros), partial(_bind, task, vector))], 0


def _bind(task: Task[Pad], vector: int, function: args.Loaded, tensors: TensorArgs) -> Launch:
    [by_role], y, along = tensors, task.y.shape, task.op.rows
    rows, columns = (
        _Axis(length, each.before, args.divisor(each.dilation))
        for length, each in zip(task.shape[1:3], (along, task.op.columns), strict=True)
    )
    fields = _Args(
        x=args.tensor(by_role, "x"),
        y=args.tensor(by_role, "y"),
        pixels=args.pixels(y),
        vectors=args.divisor(y.channels // vector),
        rows=rows,
        columns=columns,
        packing=args.packing(by_role, task),
        y_alignment=args.divisor(task.y_alignment or 1),
        growth=along.before + along.after - along.dilation + along.multiple,
        multiple=args.divisor(along.multiple),
        epilogue=args.epilogue(by_role),
    )
    return args.launcher(
        function, args.ceil_div(math.prod(y) // vector, _THREADS), _THREADS, fields
    )


FAMILY = Family("pad", _build)
