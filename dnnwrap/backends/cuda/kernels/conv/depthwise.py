"""Convolution in which each channel has a kernel of its own."""

import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from dnnwrap.backends.cuda.driver import DeviceFacts
from dnnwrap.backends.cuda.kernels import args
from dnnwrap.backends.cuda.kernels.family import Built, Family, Knob, Pass, Tunable
from dnnwrap.base import dtypes
from dnnwrap.ir.types import Shape
from dnnwrap.lowering.protocols import Launch, TensorArgs
from dnnwrap.lowering.tasks import Problem, Task
from dnnwrap.ops.conv import Conv

_SOURCE = Path(__file__).with_suffix(".cu")
_THREADS = 128
_MOST_WEIGHTS = 81  # that a thread can keep in registers beside its accumulators
_MOST_LOADS = 256  # that are unrolled, counting those that dilation skips
_SHAPES = ((4, 4), (4, 2), (4, 8), (8, 4))  # the most channels of a thread, and its rows


class _Knobs(NamedTuple):
    vector: int
    rows: int  # of a strip
    strips: int  # of a thread


_TABLE = {
    "vector": Knob("vector", (1, 2, 4, 8)),
    "rows": Knob("rows", (1, 2, 4, 8)),
    "strips": Knob("strips", (1, 2, 4, 8, 16)),
}


class _Args(NamedTuple):
    x: args.Pointer
    weight: args.Pointer
    epilogue: args.EpilogueArgs
    y: args.Tensor
    rows: args.Window
    columns: args.Window
    shares: args.Pixels
    vectors: args.Divisor
    share_rows: int
    output_rows: int


def _depthwise(problem: Problem) -> Task[Conv] | None:
    match problem:
        case (Task(op=Conv() as conv) as task,) if task.dtype in dtypes.COMPUTED:
            return task if 1 < conv.groups == conv.in_channels == conv.out_channels else None
    return None


def _widest_vector(task: Task[Conv]) -> int:
    """Zero if not even one channel's weights fit."""
    vector = args.widest_vector(task.op.groups, task.dtype)
    while vector * task.op.fan_in > _MOST_WEIGHTS:
        vector //= 2
    return vector


def _usual(problem: Problem, gpu: DeviceFacts) -> Iterator[_Knobs]:
    task = _depthwise(problem)
    if not task or not (widest := _widest_vector(task)):
        return
    for most, rows in _SHAPES:
        for strips in (1, 4):
            knobs = _Knobs(min(most, widest), rows, strips)
            if strips == 1 or _blocks(task, knobs) >= 4 * gpu.multiprocessors:
                yield knobs


def _build(problem: Problem, gpu: DeviceFacts, knobs: _Knobs) -> Built | None:
    task = _depthwise(problem)
    if not task or knobs.vector > _widest_vector(task):
        return None
    conv = task.op
    if ((knobs.rows - 1) * conv.rows.stride + conv.rows.extent) * conv.columns.size > _MOST_LOADS:
        return None
    macros = args.epilogue_macros(task.dtype, task.epilogue)
    macros |= {"KERNEL_ROWS": conv.rows.size, "KERNEL_COLUMNS": conv.columns.size}
    macros |= {"ROW_STRIDE": conv.rows.stride, "ROW_DILATION": conv.rows.dilation}
    macros |= {"VECTOR": knobs.vector, "ROWS": knobs.rows}
    return [Pass(args.kernel(_SOURCE, "depthwise", _Args, macros), partial(_bind, task, knobs))], 0


def _shares(task: Task[Conv], knobs: _Knobs) -> Shape:
    """With a thread for each element."""
    y = task.y.shape
    rows = args.ceil_div(y.rows, knobs.rows * knobs.strips)
    return y._replace(rows=rows, channels=y.channels // knobs.vector)


def _blocks(task: Task[Conv], knobs: _Knobs) -> int:
    return args.ceil_div(math.prod(_shares(task, knobs)), _THREADS)


def _bind(task: Task[Conv], knobs: _Knobs, function: args.Loaded, tensors: TensorArgs) -> Launch:
    [by_role], shares = tensors, _shares(task, knobs)
    rows, columns = args.windows(task.op, task.shape)
    fields = _Args(
        x=args.pointer(by_role, "x"),
        weight=args.pointer(by_role, "weight"),
        epilogue=args.epilogue(by_role),
        y=args.tensor(by_role, "y"),
        rows=rows,
        columns=columns,
        shares=args.pixels(shares),
        vectors=args.divisor(shares.channels),
        share_rows=knobs.rows * knobs.strips,
        output_rows=task.y.shape.rows,
    )
    return args.launcher(function, _blocks(task, knobs), _THREADS, fields)


FAMILY = Family("depthwise", _build, Tunable(_Knobs, _TABLE, _usual))
