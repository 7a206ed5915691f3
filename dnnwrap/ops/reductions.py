"""Ops that read all of an item, or all of a batch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from dnnwrap.base import dtypes
from dnnwrap.base.errors import InputError
from dnnwrap.ir.graph import Node, Variable
from dnnwrap.ir.op import Op, check_aligned
from dnnwrap.ir.types import Shape, TensorSpec, TensorType

STATS_CHUNK = 32  # pixels whose moments one thread finds
MOMENTS = 4


@dataclass(frozen=True)
class Reduction(Op):
    """Every output row depends on every row of its item, so it can neither stream nor be cut."""

    reads_lengths = True

    def in_two_passes(self, node: Node) -> tuple[Node, Node | None]:
        """For an item that comes in windows: a node that gathers, and one that takes its place.

        Without the second, what the first gathers is the result.
        """
        raise NotImplementedError


@dataclass(frozen=True)
class ItemStats(Reduction):
    """Each channel's mean over an item's pixels, its standard deviation, or one and then the other.

    The deviation is sqrt(max(variance, least_variance) + eps).
    """

    name = "item_stats"
    scratch = ("moments",)
    takes_epilogue = False

    has_mean: bool = True
    has_std: bool = False
    is_weighted: bool = False  # it pools `values`, by each channel's softmax of x over the pixels
    correction: int = 0
    eps: float = 0.0
    least_variance: float = 0.0
    # It adds the valid rows of one window to `totals`, and gives the result so far.
    is_partial: bool = False

    @property
    def label(self) -> str:
        names = ["mean"] * self.has_mean + ["standard deviation"] * self.has_std
        return "weighted " * self.is_weighted + " and ".join(names)

    @property
    def inputs(self) -> Sequence[str]:
        return ["x", *["values"] * self.is_weighted, *["totals"] * self.is_partial]

    @property
    def pooled(self) -> str:
        return "values" if self.is_weighted else "x"

    @property
    def is_side_output(self) -> bool:
        return not self.is_weighted  # what is pooled is mostly read again, and logits are not

    @property
    def least_size(self) -> tuple[int, int]:
        return 0 if self.is_partial or not self.correction else self.correction + 1, 0

    @property
    def planes(self) -> int:
        """Of its moments: the mean, the squared deviations, the weight, the largest logit."""
        return MOMENTS if self.is_weighted else 1 + self.has_std

    def infer(self, x: TensorType, *others: TensorType) -> TensorType:
        if not x.is_ragged:
            raise InputError("it receives one vector for each item, so there is no time to pool.")
        for values in others:
            check_aligned(values, x)
            if values.channels != x.channels:
                raise InputError(
                    f"it receives {values.channels} channels, but its logits have {x.channels}."
                )
        channels = x.channels and x.channels * (self.has_mean + self.has_std)
        return TensorType(x.dtype, None, 1, 1, channels)

    def tensors(self, x: TensorSpec, items: int) -> dict[str, TensorSpec]:
        channels, chunks = x.shape.channels, math.prod(x.shape[:3]) // STATS_CHUNK + items
        # Around a large mean, a deviation needs more digits than x has.
        wider = dtypes.FLOAT64 if x.dtype == dtypes.FLOAT32 else dtypes.FLOAT32
        specs = {
            "x": x,
            "values": x,
            "totals": TensorSpec(Shape(1, 1, MOMENTS, channels), dtypes.FLOAT64),
            "moments": TensorSpec(Shape(1, chunks, self.planes, channels), wider),
            "y": TensorSpec(Shape(items, 1, 1, channels * (self.has_mean + self.has_std)), x.dtype),
        }
        return {role: specs[role] for role in (*self.inputs, "moments", "y")}

    def in_two_passes(self, node: Node) -> tuple[Node, Node | None]:
        x, y = node.x.type, node.y.type
        totals = Variable(np.zeros((1, 1, MOMENTS, x.channels or 0), np.float64))
        result = Variable(np.zeros((1, 1, 1, y.channels or 0), y.dtype))
        result.type = y
        operands, partial = {**node.operands, "totals": totals}, replace(self, is_partial=True)
        return replace(node, op=partial, operands=operands, results={"y": result}), None


@dataclass(frozen=True)
class Statistics(Op):
    """Each channel's sum over a whole batch, and its sum of squares, in float32."""

    name = "genstats"
    outputs = ("y", "squares")
    is_side_output = True
    takes_epilogue = False

    def infer(self, x: TensorType, *others: TensorType) -> TensorType:
        return TensorType(dtypes.FLOAT32, 1, 1, 1, x.channels)
