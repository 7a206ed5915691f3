"""The fusion groups that narrow_gemm.cu runs, taken apart."""

import functools
import math
from dataclasses import replace
from typing import Any, NamedTuple

from dnnwrap.backends.cuda import tensor_maps
from dnnwrap.backends.cuda.kernels import output
from dnnwrap.backends.cuda.kernels.expression import are_pointwise, lambda_of
from dnnwrap.backends.cuda.kernels.output import Output
from dnnwrap.base import dtypes
from dnnwrap.ir.function import Function
from dnnwrap.ir.types import Shape
from dnnwrap.lowering.tasks import Problem, Task
from dnnwrap.ops.conv import Conv
from dnnwrap.ops.padding import Pad, Padding
from dnnwrap.ops.pointwise import Extent, Pointwise
from dnnwrap.passes.rewrites import NARROW_CHANNELS

MOST_TABLES = 4
MOST_PADDING = 8  # beside a row


class Layer(NamedTuple):
    """A convolution, and the tasks between it and the stored tensor or the convolution before."""

    inlet: Problem
    conv: Task[Conv]
    place: int  # of the convolution, in the problem

    @property
    def pad(self) -> Pad | None:
        return next((task.op for task in self.inlet if isinstance(task.op, Pad)), None)

    @property
    def pointwise(self) -> Pointwise | None:
        return next((task.op for task in self.inlet if isinstance(task.op, Pointwise)), None)

    @property
    def packed(self) -> Task[Any] | None:
        return next((task for task in self.inlet if task.rule), None)

    @property
    def tables(self) -> int:
        return len(self.pointwise.extents) if self.pointwise else 0

    def function(self, activation: str | None = None) -> str:
        return lambda_of(self.pointwise, activation)


class Sizes(NamedTuple):
    """All that a tiling depends on."""

    convs: tuple[Conv, ...]
    y: Shape
    padding: int
    constant_bytes: int
    is_transformed: bool
    may_add_x: bool


class Layers(NamedTuple):
    first: Layer
    last: Layer  # which may be the same
    out: Output

    @property
    def is_unit(self) -> bool:
        return self.first.place != self.last.place

    @property
    def convs(self) -> list[Conv]:
        return [each.conv.op for each in (self.first, self.last)[: 1 + self.is_unit]]

    @property
    def padding(self) -> int:
        return max(max(conv.columns.before, conv.columns.after) for conv in self.convs)

    @property
    def pitch(self) -> int:
        return self.out.shape.columns + self.padding

    @property
    def may_add_x(self) -> bool:
        """Whether the residual could be x itself, and a tile of x then holds a tile's."""
        x = (*self.first.inlet, self.first.conv)[0].operands["x"]
        # With the shape of x, y is padded by as many rows as the tile's halo has.
        return self.is_unit and not self.first.pad and self.last.conv.operands.get("residual") == x

    @property
    def sizes(self) -> Sizes:
        kinds = self.first.pointwise is not None, self.may_add_x
        return Sizes(tuple(self.convs), self.out.shape, self.padding, self.constant_bytes, *kinds)

    @property
    def constant_bytes(self) -> int:
        """For the biases and the tables, in whole kibibytes."""
        first, last = self.first.conv.op, self.last.conv.op
        floats = first.in_channels * self.first.tables + first.out_channels + 4
        floats += last.in_channels * self.last.tables
        floats += last.out_channels * (1 + self.out.expression.tables)
        return -(-floats // 256) * 1024


@functools.lru_cache(256)
def layers_of(problem: Problem) -> Layers | None:
    found, start = [], 0
    for index, task in enumerate(problem):
        if isinstance(task.op, Conv):
            found.append(Layer(problem[start:index], task, index))
            start = index + 1
    if not 1 <= len(found) <= 2 or not all(_is_narrow(each.conv) for each in found):
        return None
    first, last = found[0], found[-1]
    if not (tail := output.dense_conv(problem[last.place :])):
        return None
    layers = Layers(first, last, replace(Output.of(*tail), others=problem[: last.place]))
    if layers.out.unpack or any(task.op.is_side_output for task in problem[1 : last.place]):
        return None
    if not layers.is_unit:
        return layers if not first.inlet or _is_padding(first.inlet) else None
    if any(task.op.is_side_output for task in layers.out.rest):
        return None  # the next unit applies that activation itself, and saves a tensor
    epilogue = first.conv.epilogue
    is_plain = not (epilogue.residual or isinstance(epilogue.activation, Function))
    can_start = _is_padding(first.inlet) or _is_by_channel(first.inlet)
    return layers if is_plain and can_start and _is_by_channel(last.inlet) else None


def _is_narrow(task: Task[Conv]) -> bool:
    conv, x, y = task.op, task.shape, task.y.shape
    return (
        task.dtype in dtypes.HALVES
        and conv.groups == conv.rows.stride == conv.columns.stride == 1
        and all(n in NARROW_CHANNELS for n in (x.channels, y.channels))
        and x.columns == y.columns
        and max(conv.columns.before, conv.columns.after) <= MOST_PADDING
        and max(math.prod(x[:3]), math.prod(y[:3])) <= tensor_maps.MOST_PIXELS
    )


def _is_padding(tasks: Problem) -> bool:
    """Of the rows alone, with copies."""
    match tasks:
        case (Task(op=Pad() as pad, epilogue=epilogue),):
            is_simple = pad.rows.is_plain and pad.columns == Padding()
            return is_simple and pad.mode != "zeros" and not epilogue
    return False


def _is_by_channel(tasks: Problem) -> bool:
    """At most one function of each value and its channel, and then the halo."""
    return are_pointwise(tasks) and all(
        index == 0 and set(op.extents) <= {Extent.CHANNEL} and len(op.extents) <= MOST_TABLES
        for index, task in enumerate(tasks)
        if isinstance(op := task.op, Pointwise)
    )
