"""Normalization. The tables are float32, with one row of channels unless it says otherwise."""

import math
from dataclasses import dataclass, replace

import numpy as np

from dnnwrap.base import dtypes
from dnnwrap.ir.graph import Node, Variable
from dnnwrap.ir.op import Array, Op, with_channels
from dnnwrap.ir.types import Shape, TensorSpec, TensorType
from dnnwrap.ops.reductions import Reduction

CHUNK_PIXELS = 64


@dataclass(frozen=True)
class Norm(Op):
    channels: int

    def infer(self, x: TensorType, *others: TensorType) -> TensorType:
        return with_channels(x, self.channels)

    def _table(self, rows: int = 1) -> TensorSpec:
        return TensorSpec(Shape(1, 1, rows, self.channels), dtypes.FLOAT32)

    def _moments(self, x: TensorSpec, items: int) -> TensorSpec:
        """Two numbers a channel for each chunk of pixels. No chunk spans two items."""
        chunks = math.prod(x.shape[:3]) // CHUNK_PIXELS + items
        return TensorSpec(Shape(1, chunks, 2, self.channels), dtypes.FLOAT32)


@dataclass(frozen=True)
class BatchNorm(Norm):
    """(x - mean) * scale + shift, where `statistics` has two rows: mean, then scale."""

    name = "batch_norm"
    inputs = ("x", "statistics", "shift")

    def parameters(self, x: TensorSpec, items: int) -> dict[str, TensorSpec]:
        return {"statistics": self._table(2), "shift": self._table()}

    def reference(self, x: Array, **parameters: Array) -> Array:
        mean, scale = parameters["statistics"][0, 0]
        return (x - mean) * scale + parameters["shift"]


@dataclass(frozen=True)
class LayerNorm(Norm):
    """Standardize each pixel's channels, then scale and shift them."""

    name = "layer_norm"
    inputs = ("x", "scale", "shift")

    eps: float

    def parameters(self, x: TensorSpec, items: int) -> dict[str, TensorSpec]:
        return {"scale": self._table(), "shift": self._table()}

    def reference(self, x: Array, **parameters: Array) -> Array:
        y = x - x.mean(axis=-1, keepdims=True)
        y /= np.sqrt(np.square(y).mean(axis=-1, keepdims=True) + self.eps)
        return y * parameters["scale"] + parameters["shift"]


@dataclass(frozen=True)
class RmsNorm(Norm):
    """x * scale, over the root mean square of each pixel's x - center."""

    name = "rms_norm"
    inputs = ("x", "scale", "center")

    eps: float

    def parameters(self, x: TensorSpec, items: int) -> dict[str, TensorSpec]:
        return {"scale": self._table(), "center": self._table()}

    def reference(self, x: Array, **parameters: Array) -> Array:
        squares = np.square(x - parameters["center"]).mean(axis=-1, keepdims=True)
        return x / np.sqrt(squares + self.eps) * parameters["scale"]


@dataclass(frozen=True)
class GroupNorm(Norm, Reduction):
    """Standardize each group of channels over a whole item, then scale and shift them."""

    name = "group_norm"
    inputs = ("x", "scale", "shift")
    scratch = ("moments",)

    groups: int
    eps: float

    def parameters(self, x: TensorSpec, items: int) -> dict[str, TensorSpec]:
        return {"scale": self._table(), "shift": self._table(), "moments": self._moments(x, items)}

    def in_two_passes(self, node: Node) -> tuple[Node, Node | None]:
        x, scale, shift = node.operands.values()
        totals = Variable(np.zeros((1, 1, 2, self.groups), np.float64))
        statistics = Variable(np.zeros((1, 1, 2, self.channels), np.float32))
        first, second = PartialStats(self.channels, self.groups, self.eps), BatchNorm(self.channels)
        gathered = {"x": x, "scale": scale, "totals": totals}
        applied = {"x": x, "statistics": statistics, "shift": shift}
        return (
            Node(node.layer, first, gathered, {"y": statistics}, (first.label,)),
            replace(node, op=second, operands=applied, labels=(second.label,)),
        )


@dataclass(frozen=True)
class PartialStats(Norm):
    """A group norm's first pass, over one window of an item.

    It adds the window's valid rows to `totals`: sums, then sums of squares, in float64. A window at
    position 0 starts them anew. Its result is the `statistics` of the second pass.
    """

    name = "group_statistics"
    inputs = ("x", "scale", "totals")
    scratch = ("moments",)
    reads_table = True
    takes_epilogue = False

    groups: int
    eps: float

    def infer(self, x: TensorType, *others: TensorType) -> TensorType:
        return TensorType.static(self._table(2).shape, dtypes.FLOAT32)

    def parameters(self, x: TensorSpec, items: int) -> dict[str, TensorSpec]:
        totals = TensorSpec(Shape(1, 1, 2, self.groups), dtypes.FLOAT64)
        return {"scale": self._table(), "totals": totals, "moments": self._moments(x, 1)}
