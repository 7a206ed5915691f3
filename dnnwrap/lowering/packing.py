"""The packed layout: a batch's items lie end to end along time, as one long item.

Room is counted in units of the total stride, so that each item starts on a row of every tensor.
After an item comes a halo, which is the padding in tensors that a padded layer reads. Every layer
can then run on the packed tensor as it would on one input, and no item reaches another.
"""

from bisect import bisect_left
from collections import defaultdict

import numpy as np

from dnnwrap.ir.graph import Graph
from dnnwrap.ir.op import Array
from dnnwrap.ir.types import TensorType
from dnnwrap.ir.window import LengthRule
from dnnwrap.passes import extents

# From this many units up, each doubling has this many buckets. Small work is bound by its
# launches and not by its size, so it can afford more waste.
_BUCKETS_A_DOUBLING = ((4096, 8), (256, 4), (16, 2), (1, 1))


def _buckets() -> list[int]:
    sizes = [1]
    while sizes[-1] < 2**31:
        steps = next(steps for start, steps in _BUCKETS_A_DOUBLING if sizes[-1] >= start)
        sizes.append(sizes[-1] + 2 ** (sizes[-1].bit_length() - 1) // steps)
    return sizes


_BUCKETS = _buckets()


class Packer:
    def __init__(self, source: Graph, graph: Graph) -> None:
        """For a graph as it was built, and after the passes."""
        self.stride = extents.unit(source)
        # One halo serves as the padding after an item and before the next.
        halos: dict[LengthRule, int] = defaultdict(int)
        for node in graph.nodes:
            for value, halo in ((node.x, node.op.halo), (node.y, 0)):
                if value.type.is_ragged:
                    halos[value.type.rule] = max(halos[value.type.rule], halo)
        # The tensor with the most rows and halo for its stride decides an item's room.
        self._margin = self.stride - min(r.shortest_input(1 - halo) for r, halo in halos.items())
        least = self.units(extents.shortest_input(source))
        self.buckets = _BUCKETS[bisect_left(_BUCKETS, least) :] or [least]

    def alignment(self, tensor: TensorType) -> int:
        """Its rows in a unit."""
        return self.stride // tensor.rule.step

    def units(self, length: int) -> int:
        """The room that an item takes, with its halo."""
        return (length + self._margin) // self.stride if length else 1

    def units_of_each(self, lengths: list[int]) -> list[int]:
        margin, stride = self._margin, self.stride
        return [(length + margin) // stride if length else 1 for length in lengths]

    def units_of_array(self, lengths: Array) -> Array:
        return np.where(lengths, (lengths + self._margin) // self.stride, 1)

    def longest_item(self, units: int) -> int:
        return (units + 1) * self.stride - 1 - self._margin

    def bucket(self, units: int) -> int:
        return self.buckets[min(bisect_left(self.buckets, units), len(self.buckets) - 1)]
