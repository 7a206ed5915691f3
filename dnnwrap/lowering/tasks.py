"""Tasks: steps with their sizes, as plain values. Equal tasks are tuned once."""

import enum
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from dnnwrap.base import dtypes
from dnnwrap.base.arrays import Dims, dense_strides
from dnnwrap.base.dtypes import DType
from dnnwrap.ir.function import Function
from dnnwrap.ir.ops import (
    ActivationFn,
    BatchNorm,
    Conv,
    GroupNorm,
    LayerNorm,
    Op,
    PartialStats,
    Shape,
    numbered,
)
from dnnwrap.ir.window import LengthRule, Window
from dnnwrap.lowering import segment_table


class MemoryFormat(enum.IntEnum):
    """What is known of a tensor's strides before a call gives them."""

    DENSE = 0  # channels-last, no holes, aligned
    PLANAR = 1  # channels are far apart and pixels are close, as in NCHW
    STRIDED = 2  # anything

    @classmethod
    def of(cls, shape: Shape, strides: Dims, aligned: bool) -> "MemoryFormat":
        dense = dense_strides(shape)
        if aligned and strides == dense:
            return cls.DENSE
        axes = list(zip(shape, strides, dense, strict=True))
        if aligned and all(size == 1 or stride == dense for size, stride, dense in axes):
            return cls.DENSE
        nearest_pixel = min((abs(stride) for size, stride, _ in axes[1:3] if size > 1), default=0)
        return cls.PLANAR if 0 < nearest_pixel < abs(strides[3]) else cls.STRIDED


class TensorSpec(NamedTuple):
    shape: Shape
    dtype: DType
    format: MemoryFormat = MemoryFormat.DENSE

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def table_spec(segments: int = 1) -> TensorSpec:
    """The copy of a round's table that the first launch leaves in the arena for the others."""
    return TensorSpec(Shape(1, 1, 1, segment_table.table_words(segments)), dtypes.INT64)


def _statistics(shape: Shape, is_wanted: bool) -> dict[str, TensorSpec]:
    table = TensorSpec(shape._replace(batch=1, rows=1), dtypes.FLOAT32)
    return {"mean": table, "scale": table} if is_wanted else {}


@dataclass(frozen=True)
class Epilogue:
    """activation(value + bias + residual)"""

    bias: bool = False
    residual: bool = False
    activation: ActivationFn | None = None

    def __bool__(self) -> bool:
        return self.bias or self.residual or self.activation is not None

    def operands(self, shape: Shape, dtype: DType) -> dict[str, TensorSpec]:
        operands = {}
        if self.bias:
            operands["bias"] = TensorSpec(Shape(1, 1, 1, shape.channels), dtype)
        if self.residual:
            operands["residual"] = TensorSpec(shape, dtype)
        return operands


@dataclass(frozen=True)
class ConvTask:
    """y = epilogue(conv(x, weight)), on dense tensors.

    With a `unit` they are packed, and the rows past the round's last unit may be left unwritten.
    """

    shape: Shape  # of x
    dtype: DType  # of x and the weight
    conv: Conv
    epilogue: Epilogue = Epilogue()
    unit: int = 0  # in rows of y

    def operands(self) -> dict[str, TensorSpec]:
        y = TensorSpec(self.conv.output_shape(self.shape), dtypes.of_sums(self.dtype))
        return {
            "x": TensorSpec(self.shape, self.dtype),
            "weight": TensorSpec(self.conv.weight_shape, self.dtype),
            **self.epilogue.operands(y.shape, y.dtype),
            **({"table": table_spec()} if self.unit else {}),
            "y": y,
        }

    def with_columns_as_channels(self) -> "ConvTask":
        """The same sums over the same memory. A Linear of flattened frames is then a 1x1 conv."""
        (batch, rows, columns, channels), conv = self.shape, self.conv
        spans_columns = conv.columns.size == columns and conv.columns.dilation == 1
        if not spans_columns or conv.columns.is_padded or conv.groups > 1:
            return self
        narrow = replace(conv, in_channels=columns * channels, columns=Window())
        return replace(self, shape=Shape(batch, rows, 1, columns * channels), conv=narrow)


@dataclass(frozen=True)
class MoveTask:
    """y = epilogue((x - mean) * scale), between any strides."""

    shape: Shape
    dtype: DType  # of y
    source_dtype: DType
    source: MemoryFormat = MemoryFormat.DENSE
    target: MemoryFormat = MemoryFormat.DENSE
    normalize: bool = False
    epilogue: Epilogue = Epilogue()

    def operands(self) -> dict[str, TensorSpec]:
        return {
            "x": TensorSpec(self.shape, self.source_dtype, self.source),
            **_statistics(self.shape, self.normalize),
            **self.epilogue.operands(self.shape, self.dtype),
            "y": TensorSpec(self.shape, self.dtype, self.target),
        }


@dataclass(frozen=True)
class PackTask:
    """y = (x - mean) * scale, packed, and zero between the items. x is a round's sources."""

    shape: Shape
    dtype: DType
    unit: int  # in rows
    normalize: bool = False

    def operands(self) -> dict[str, TensorSpec]:
        packed = TensorSpec(self.shape, self.dtype)
        statistics = _statistics(self.shape, self.normalize)
        return {"x": packed, **statistics, "table": table_spec(), "y": packed}


@dataclass(frozen=True)
class UnpackTask:
    """y = epilogue(x) + positions, from the packed x. y is a round's targets."""

    shape: Shape
    dtype: DType
    epilogue: Epilogue = Epilogue()
    positions: bool = False

    def operands(self) -> dict[str, TensorSpec]:
        packed = TensorSpec(self.shape, self.dtype)
        operands = {"x": packed, **self.epilogue.operands(self.shape, self.dtype)}
        if self.positions:
            operands["positions"] = packed
        return operands | {"table": table_spec(), "y": packed}


@dataclass(frozen=True)
class GapTask:
    """Fill the rows between the items of y with the padding that its reader wants, in place."""

    shape: Shape
    dtype: DType
    rule: LengthRule  # from a piece's length to its rows in y
    unit: int  # in rows of y
    value: float = 0.0

    def operands(self) -> dict[str, TensorSpec]:
        return {"table": table_spec(), "y": TensorSpec(self.shape, self.dtype)}


def _by_channel(shape: Shape, count: int = 1) -> TensorSpec:
    return TensorSpec(Shape(1, 1, count, shape.channels), dtypes.FLOAT32)


@dataclass(frozen=True)
class OpTask:
    """y = epilogue(op(x)), on dense tensors, for an op that reads a pixel or a window."""

    shape: Shape  # of x
    dtype: DType
    op: Op
    epilogue: Epilogue = Epilogue()

    def operands(self) -> dict[str, TensorSpec]:
        y, operands = self.op.output_shape(self.shape), {"x": TensorSpec(self.shape, self.dtype)}
        if isinstance(self.op, BatchNorm):
            operands |= {"statistics": _by_channel(y, 2), "shift": _by_channel(y)}
        elif isinstance(self.op, LayerNorm):
            operands |= {"scale": _by_channel(y), "shift": _by_channel(y)}
        return operands | self.epilogue.operands(y, self.dtype) | {"y": TensorSpec(y, self.dtype)}


CHUNK_PIXELS = 64


def _moments(x: Shape, items: int) -> TensorSpec:
    """Scratch for two numbers a channel for each chunk of pixels. No chunk spans two items."""
    chunks = math.prod(x[:3]) // CHUNK_PIXELS + items
    return TensorSpec(Shape(1, chunks, 2, x.channels), dtypes.FLOAT32)


@dataclass(frozen=True)
class GroupNormTask:
    """y = epilogue(op(x)). The items are those of the batch, or with a `rule` those of a round."""

    shape: Shape
    dtype: DType
    op: GroupNorm
    epilogue: Epilogue = Epilogue()
    rule: LengthRule | None = None  # from a piece's length to its rows in x
    unit: int = 0  # in rows of x

    @property
    def most_items(self) -> int:
        if self.rule is None:
            return self.shape.batch
        return min(-(-self.shape.rows // self.unit), segment_table.MOST_SEGMENTS)

    def operands(self) -> dict[str, TensorSpec]:
        x = TensorSpec(self.shape, self.dtype)
        return {
            "x": x,
            "scale": _by_channel(self.shape),
            "shift": _by_channel(self.shape),
            **({"table": table_spec()} if self.rule else {}),
            "moments": _moments(self.shape, self.most_items),
            **self.epilogue.operands(self.shape, self.dtype),
            "y": x,
        }


@dataclass(frozen=True)
class TallyTask:
    """Tally the valid rows of a round's one piece. One at position 0 starts the totals anew."""

    shape: Shape
    dtype: DType
    op: PartialStats

    def operands(self) -> dict[str, TensorSpec]:
        return {
            "x": TensorSpec(self.shape, self.dtype),
            "scale": _by_channel(self.shape),
            "totals": TensorSpec(Shape(1, 1, 2, self.op.groups), dtypes.FLOAT64),
            "table": table_spec(),
            "moments": _moments(self.shape, 1),
            "y": _by_channel(self.shape, 2),
        }


@dataclass(frozen=True)
class StatisticsTask:
    """y = each channel's sum, and squares = its sum of squares."""

    shape: Shape
    dtype: DType

    def operands(self) -> dict[str, TensorSpec]:
        sums = _by_channel(self.shape)
        return {"x": TensorSpec(self.shape, self.dtype), "squares": sums, "y": sums}


_NO_SHAPE = Shape(0, 0, 0, 0)


class Strided(NamedTuple):
    dtype: DType
    strides: Dims
    is_aligned: bool


@dataclass(frozen=True)
class MapTask:
    """A function of each element. It is never tuned, since made-up values could make it trap."""

    dtype: DType  # of its results
    function: Function
    dims: Dims = ()  # that all its tensors are walked in
    tensors: tuple[Strided, ...] = ()  # the inputs, then the results
    shape: Shape = _NO_SHAPE  # which no plan depends on

    @property
    def roles(self) -> list[str]:
        return numbered("x", self.function.inputs) + numbered("y", self.function.outputs)

    def operands(self) -> dict[str, TensorSpec]:
        shape, named = (
            Shape(1, 1, 1, math.prod(self.dims)),
            zip(self.roles, self.tensors, strict=True),
        )
        return {role: TensorSpec(shape, each.dtype, MemoryFormat.STRIDED) for role, each in named}


Task = (
    ConvTask
    | MoveTask
    | PackTask
    | UnpackTask
    | GapTask
    | OpTask
    | GroupNormTask
    | TallyTask
    | StatisticsTask
    | MapTask
)
# A run of tasks. Each one's y is the next one's x, or a GapTask's y. Nothing else reads it, unless
# the next is a StatisticsTask: then it is stored too.
Problem = tuple[Task, ...]


def with_input_shape(problem: Problem, shape: Shape) -> Problem:
    resized: list[Task] = []
    for task in problem:
        resized.append(replace(task, shape=shape))
        shape = resized[-1].operands()["y"].shape
    return tuple(resized)
