"""Ops that make each pixel from the same pixel. Fusion joins most of them to a neighbour."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dnnwrap.base import dtypes
from dnnwrap.base.errors import InputError
from dnnwrap.ir.expression import Expr
from dnnwrap.ir.graph import ActivationFn, Epilogue
from dnnwrap.ir.op import Array, Op, check_aligned, numbered
from dnnwrap.ir.types import Shape, TensorSpec, TensorType
from dnnwrap.ops.movement import Copy


class Extent(enum.IntEnum):
    """How much of x an operand's values cover."""

    FULL = 0  # one for each value
    CHANNEL = 1  # a float32 table, with one for each channel
    ITEM = 2  # one for each channel of each item

    @classmethod
    def of(cls, operand: TensorType, x: TensorType) -> "Extent":
        if operand.is_static:
            return cls.CHANNEL
        return cls.ITEM if operand.is_per_item and x.is_ragged else cls.FULL


@dataclass(frozen=True)
class Pointwise(Op):
    """The last of its steps. Each is a function of x, x1, x2... and of earlier steps t0, t1..."""

    name = "pointwise"
    takes_views = writes_halo = True
    takes_epilogue = False  # later work joins its expression

    steps: tuple[Expr, ...]
    extents: tuple[Extent, ...] = ()  # of the operands after x
    channels: int | None = None  # of y, where x gives only its rows and columns
    is_side_output: bool = False

    @property
    def inputs(self) -> Sequence[str]:
        return numbered("x", 1 + len(self.extents))

    @property
    def reads_lengths(self) -> bool:
        return Extent.ITEM in self.extents

    def infer(self, x: TensorType, *others: TensorType) -> TensorType:
        y = x._replace(channels=self.channels or x.channels)
        for other in others:
            if other.channels != y.channels:
                raise InputError(
                    f"one of its inputs has {y.channels} channels, but another has "
                    f"{other.channels}. Project one with a convolution."
                )
            if Extent.of(other, x) is Extent.FULL:
                check_aligned(x, other)
        return y

    def parameters(self, x: TensorSpec, items: int) -> dict[str, TensorSpec]:
        channels = self.channels or x.shape.channels
        specs = {
            Extent.FULL: x,
            Extent.CHANNEL: TensorSpec(Shape(1, 1, 1, channels), dtypes.FLOAT32),
            Extent.ITEM: TensorSpec(Shape(items, 1, 1, channels), x.dtype),
        }
        return {role: specs[e] for role, e in zip(self.inputs[1:], self.extents, strict=True)}

    def reference(self, x: Array, **parameters: Array) -> Array:
        known = {"x": x, **parameters}
        for number, step in enumerate(self.steps):
            y = known[f"t{number}"] = step.evaluate(known)
        return np.broadcast_to(y, (*x.shape[:3], y.shape[3]))


@dataclass(frozen=True)
class EpilogueOp(Op):
    """One part of an epilogue. By itself, it runs as that of a copy."""

    @property
    def epilogue(self) -> Epilogue:
        raise NotImplementedError

    def lowered(self, x: TensorType) -> Op:
        return Copy(x.dtype)


@dataclass(frozen=True)
class Bias(EpilogueOp):
    """Add one value for each channel."""

    name = "bias"
    inputs = ("x", "bias")
    epilogue = Epilogue(bias=True)


@dataclass(frozen=True)
class Add(EpilogueOp):
    """The sum of two branches, which have to agree whatever the input's size."""

    name = "residual"
    inputs = ("x", "residual")
    epilogue = Epilogue(residual=True)

    def infer(self, x: TensorType, *others: TensorType) -> TensorType:
        [shortcut] = others
        if x.channels and shortcut.channels and x.channels != shortcut.channels:
            raise InputError(
                f"its layers give {x.channels} channels, but its shortcut gives "
                f"{shortcut.channels}. Project the shortcut with a convolution."
            )
        for own, other in ((x.rows, shortcut.rows), (x.columns, shortcut.columns)):
            if own != other:
                raise InputError(
                    f"for an input of size n, its layers give {own}, but its shortcut gives "
                    f"{other}. Make their strides and padding agree."
                )
        return x._replace(channels=x.channels or shortcut.channels)


@dataclass(frozen=True)
class Activation(EpilogueOp):
    name = "activation"

    function: ActivationFn

    @property
    def label(self) -> str:
        return str(self.function)

    @property
    def epilogue(self) -> Epilogue:
        return Epilogue(activation=self.function)


@dataclass(frozen=True)
class Normalize(Op):
    """(x - mean) * scale, with float32 tables of (1, 1, columns, channels)."""

    name = "normalize"
    inputs = ("x", "mean", "scale")
    takes_epilogue = False

    def lowered(self, x: TensorType) -> Op:
        return Copy(x.dtype, normalize=True)


@dataclass(frozen=True)
class AddPositions(Op):
    """Add row t of a (1, count, columns, channels) table to frame t. It runs within Unpack."""

    name = "positions"
    inputs = ("x", "positions")
    takes_epilogue = False

    count: int

    @property
    def most_rows(self) -> int:
        return self.count


@dataclass(frozen=True)
class Glu(Op):
    """The first half of the channels, times the sigmoid of the second half."""

    name = "glu"

    def infer(self, x: TensorType, *others: TensorType) -> TensorType:
        if x.channels and x.channels % 2:
            raise InputError(f"it receives {x.channels} channels, but a GLU needs an even number.")
        return x._replace(channels=x.channels and x.channels // 2)

    def reference(self, x: Array, **parameters: Array) -> Array:
        values, gates = np.split(x, 2, axis=-1)
        return values / (1 + np.exp(-gates))
