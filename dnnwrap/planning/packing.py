"""The packed layout: a batch's items lie end to end along time, as one long item.

Each item starts at a multiple of the total stride, so it starts on a row of every tensor. After it
comes a gap, which is kept zero in the tensors that a padded layer reads. Every layer can then run
on the packed tensor as it would on one input, and no item reaches another.
"""

import math
from collections import defaultdict
from typing import NamedTuple

from dnnwrap.graph.graph import Graph, Value
from dnnwrap.graph.window import LengthRule


class Items(NamedTuple):
    """Where the items lie in one tensor, in rows. Also the layout of the table in the arena."""

    number: int
    pitch: int  # from one item's start to the next one's
    length: int

    @property
    def rows(self) -> int:
        return self.number * self.pitch

    def after(self, rule: LengthRule) -> "Items":
        return Items(self.number, self.pitch // rule.stride, rule(self.length))


class Packer:
    def __init__(self, graph: Graph) -> None:
        self.rules = graph.length_rules()
        self._stride = math.lcm(*(rule.stride for rule in self.rules.values()))
        # One gap serves as the padding after an item and before the next.
        self._gaps: dict[Value, int] = defaultdict(int)
        for node in graph.nodes:
            x, window = node.operands["x"], node.op.windows()[0]
            self._gaps[x] = max(self._gaps[x], window.before, window.after)

    def pack(self, batch: int, length: int) -> Items:
        """Where the items of a dense batch lie in the packed input."""
        needed = max(
            (rule(length) + self._gaps.get(value, 0)) * rule.stride
            for value, rule in self.rules.items()
        )
        return Items(batch, -(-needed // self._stride) * self._stride, length)
