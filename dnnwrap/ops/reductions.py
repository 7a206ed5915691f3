"""Ops that read all of an item, or all of a batch."""

from dataclasses import dataclass

from dnnwrap.base import dtypes
from dnnwrap.ir.graph import Node
from dnnwrap.ir.op import Op
from dnnwrap.ir.types import TensorType


@dataclass(frozen=True)
class Reduction(Op):
    """Every output row depends on every row of its item, so it can neither stream nor be cut."""

    reads_lengths = True

    def in_two_passes(self, node: Node) -> tuple[Node, Node]:
        """For an item that comes in windows: a node that gathers, and one that takes its place."""
        raise NotImplementedError


@dataclass(frozen=True)
class Statistics(Op):
    """Each channel's sum over a whole batch, and its sum of squares, in float32."""

    name = "genstats"
    outputs = ("y", "squares")
    is_side_output = True
    takes_epilogue = False

    def infer(self, x: TensorType, *others: TensorType) -> TensorType:
        return TensorType(dtypes.FLOAT32, 1, 1, 1, x.channels)
