"""Ops that make each pixel from the same pixel. Fusion joins most of them to a neighbour."""

from dataclasses import dataclass

import numpy as np

from dnnwrap.base.errors import InputError
from dnnwrap.ir.graph import ActivationFn, Epilogue
from dnnwrap.ir.op import Array, Op
from dnnwrap.ir.types import TensorType
from dnnwrap.ops.movement import Copy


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
