"""A task is an op with its sizes, as a plain value. Equal tasks are tuned once."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Generic, TypeVar

from dnnwrap.base import dtypes
from dnnwrap.base.dtypes import DType
from dnnwrap.ir.graph import Epilogue
from dnnwrap.ir.op import Op
from dnnwrap.ir.types import MemoryFormat, Shape, TensorSpec
from dnnwrap.ir.window import LengthRule, Window
from dnnwrap.lowering import segment_table
from dnnwrap.ops.conv import Conv

Kind = TypeVar("Kind", bound=Op, covariant=True)
_Wanted = TypeVar("_Wanted", bound=Op)


def table_spec(segments: int = 1) -> TensorSpec:
    """The copy of the segment table that the first launch leaves in the arena for the others."""
    return TensorSpec(Shape(1, 1, 1, segment_table.table_words(segments)), dtypes.INT64)


@dataclass(frozen=True)
class Task(Generic[Kind]):
    """y = epilogue(op(x))"""

    op: Kind
    shape: Shape  # of x
    dtype: DType  # of x
    epilogue: Epilogue = Epilogue()
    # On packed items, and only for an op that reads them:
    alignment: int = 0  # the rows of x in a unit
    rule: LengthRule | None = None  # from a segment's length to its rows in x
    items: int = 0  # the most, in a program with a vector for each
    pitches: tuple[tuple[str, int], ...] = ()  # of the operands that are views, by role

    @cached_property
    def operands(self) -> Mapping[str, TensorSpec]:
        """All that it reads and writes, by role."""
        tensors = self.op.tensors(TensorSpec(self.shape, self.dtype), self.most_items)
        y = tensors.pop("y")
        table = {"table": table_spec()} if self.alignment else {}
        specs = {**tensors, **self.epilogue.tensors(y), **table, "y": y}
        return specs | {role: specs[role]._replace(pitch=pitch) for role, pitch in self.pitches}

    @property
    def y(self) -> TensorSpec:
        return self.operands["y"]

    @property
    def y_alignment(self) -> int:
        return self.alignment // self.op.rules()[0].step

    @property
    def most_items(self) -> int:
        if not self.alignment:
            return self.shape.batch
        return self.items or min(-(-self.shape.rows // self.alignment), segment_table.MOST_SEGMENTS)

    def is_segmented(self, role: str) -> bool:
        """Whether this operand is the caller's items, wherever the segment table says they lie."""
        return role in self.operands and self.operands[role].format is MemoryFormat.SEGMENTED


# The tasks of a fusion group. Each one's y is the next one's x, or its y if that works in place.
# Nothing else reads it, unless its reader is a side output: then it is stored too.
Problem = tuple[Task[Any], ...]


def only(problem: Problem, kind: type[_Wanted]) -> Task[_Wanted] | None:
    """The problem's task, if it has just one and that is of this op."""
    return problem[0] if len(problem) == 1 and isinstance(problem[0].op, kind) else None


def convolves(problem: Problem) -> bool:
    return any(task.op.convolves for task in problem)


def is_link(problem: Problem, index: int, role: str) -> bool:
    """Whether an operand only passes between the tasks, and so needs no memory."""
    if role == "y":
        reader = next((each for each in problem[index + 1 :] if not each.op.is_in_place), None)
        return reader is not None and not reader.op.is_side_output
    return role == "x" and index > 0


def is_shortcut(problem: Problem, index: int, role: str) -> bool:
    """Whether an operand is a residual around a convolution, which is mostly the group's own x."""
    is_around = role == "residual" and convolves(problem[:index])
    return is_around and problem[index].operands[role] == problem[0].operands["x"]


def with_columns_as_channels(task: Task[Conv]) -> Task[Conv]:
    """The same sums over the same memory. A Linear of flattened frames is then a 1x1 conv."""
    (batch, rows, columns, channels), conv = task.shape, task.op
    spans_columns = conv.columns.size == columns and conv.columns.dilation == 1
    if not spans_columns or conv.columns.is_padded or conv.groups > 1:
        return task
    if columns > 1 and task.operands["x"].pitch:
        return task
    narrow = replace(conv, in_channels=columns * channels, columns=Window())
    return replace(task, op=narrow, shape=Shape(batch, rows, 1, columns * channels))


def with_input_shape(problem: Problem, shape: Shape) -> Problem:
    resized = []
    for task in problem:
        resized.append(replace(task, shape=shape))
        shape = resized[-1].y.shape
    return tuple(resized)
