"""Tasks: steps with their sizes, as plain values. Equal tasks are tuned once."""

import enum
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from dnnwrap import dtypes
from dnnwrap.arrays import Dims, dense_strides
from dnnwrap.dtypes import DType
from dnnwrap.graph.ops import Conv, Shape
from dnnwrap.graph.window import LengthRule
from dnnwrap.planning.packing import Items


class Access(enum.IntEnum):
    """What is known of a tensor's strides before a call gives them."""

    DENSE = 0  # channels-last, no holes, aligned
    PLANAR = 1  # channels are far apart and pixels are close, as in NCHW
    STRIDED = 2  # anything

    @classmethod
    def of(cls, shape: Shape, strides: Dims, aligned: bool) -> "Access":
        axes = list(zip(shape, strides, dense_strides(shape), strict=True))
        if aligned and all(size == 1 or stride == dense for size, stride, dense in axes):
            return cls.DENSE
        nearest_pixel = min((abs(stride) for size, stride, _ in axes[1:3] if size > 1), default=0)
        return cls.PLANAR if 0 < nearest_pixel < abs(strides[3]) else cls.STRIDED


class Spec(NamedTuple):
    shape: Shape
    dtype: DType
    access: Access = Access.DENSE

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


# The first launch leaves the call's `Items` here, for launches that a replay cannot pass them to.
ITEM_TABLE = Spec(Shape(1, 1, 1, len(Items._fields)), dtypes.INT64)


@dataclass(frozen=True)
class Epilogue:
    """activation(value + bias + residual)"""

    bias: bool = False
    residual: bool = False
    activation: str | None = None

    def __bool__(self) -> bool:
        return self.bias or self.residual or self.activation is not None

    def operands(self, shape: Shape, dtype: DType) -> dict[str, Spec]:
        operands = {}
        if self.bias:
            operands["bias"] = Spec(Shape(1, 1, 1, shape.channels), dtype)
        if self.residual:
            operands["residual"] = Spec(shape, dtype)
        return operands


@dataclass(frozen=True)
class ConvTask:
    """y = epilogue(conv(x, weight)), on dense tensors."""

    shape: Shape  # of x
    dtype: DType
    conv: Conv
    epilogue: Epilogue = Epilogue()

    def operands(self) -> dict[str, Spec]:
        y = self.conv.output_shape(self.shape)
        return {
            "x": Spec(self.shape, self.dtype),
            "weight": Spec(self.conv.weight_shape, self.dtype),
            **self.epilogue.operands(y, self.dtype),
            "y": Spec(y, self.dtype),
        }


@dataclass(frozen=True)
class MoveTask:
    """y = epilogue((x - mean) * scale) + positions, between any strides, item by item.

    It packs and unpacks: rows of y past the end of an item of x become zero.
    """

    shape: Shape
    dtype: DType  # of y
    source_dtype: DType
    source: Access = Access.DENSE
    target: Access = Access.DENSE
    normalize: bool = False
    epilogue: Epilogue = Epilogue()
    positions: bool = False
    writes_items: bool = False

    def operands(self) -> dict[str, Spec]:
        operands = {"x": Spec(self.shape, self.source_dtype, self.source)}
        if self.normalize:
            table = Spec(self.shape._replace(batch=1, rows=1), dtypes.FLOAT32)
            operands |= {"mean": table, "scale": table}
        operands |= self.epilogue.operands(self.shape, self.dtype)
        if self.positions:
            operands["positions"] = Spec(self.shape._replace(batch=1), self.dtype)
        if self.writes_items:
            operands["items"] = ITEM_TABLE
        return operands | {"y": Spec(self.shape, self.dtype, self.target)}


@dataclass(frozen=True)
class GapTask:
    """Zero the rows between the items of y, in place."""

    shape: Shape
    dtype: DType
    rule: LengthRule  # from the items in the table to those of y

    def operands(self) -> dict[str, Spec]:
        return {"items": ITEM_TABLE, "y": Spec(self.shape, self.dtype)}


Task = ConvTask | MoveTask | GapTask
# A run of tasks. Each one's y is the next one's x, and nothing else reads it.
Problem = tuple[Task, ...]


def with_input_shape(problem: Problem, shape: Shape) -> Problem:
    resized: list[Task] = []
    for task in problem:
        resized.append(replace(task, shape=shape))
        shape = resized[-1].operands()["y"].shape
    return tuple(resized)
