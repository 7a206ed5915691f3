"""How a model's layers follow each other. They are known by name.

Each part takes the result of the one before it, unless it says otherwise.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from dnnwrap.ir.graph import Graph, Value
from dnnwrap.nn import geometry
from dnnwrap.nn.layer import Layer
from dnnwrap.nn.layers.branches import Join

Slot = int | str  # where a tensor is kept: a number, or one of several outputs' names


class ResidualNode(NamedTuple):
    """activation(body(x) + shortcut(x))"""

    name: str
    body: "Topology"
    shortcut: "Topology"
    activation: geometry.AnyActivation


class Keep(NamedTuple):
    slot: Slot


class Recall(NamedTuple):
    slot: Slot


class JoinNode(NamedTuple):
    layer: str
    slots: tuple[Slot, ...]


Part = str | ResidualNode | Keep | Recall | JoinNode
Topology = Sequence[Part]


def add_to(
    graph: Graph, topology: Topology, layers: Mapping[str, Layer], x: Value, kept: dict[Slot, Value]
) -> Value:
    for part in topology:
        match part:
            case ResidualNode():
                # The shortcut runs first, unless it may read what the body keeps.
                is_plain = all(isinstance(each, str) for each in part.shortcut)
                skip = add_to(graph, part.shortcut, layers, x, kept) if is_plain else None
                y = add_to(graph, part.body, layers, x, kept)
                skip = skip or add_to(graph, part.shortcut, layers, x, kept)
                x = geometry.add_epilogue(graph, part.name, y, skip, part.activation)
            case Keep():
                kept[part.slot] = x
            case Recall():
                x = kept[part.slot]
            case JoinNode():
                layer = layers[part.layer]
                assert isinstance(layer, Join)
                x = layer.join(graph, part.layer, [kept[slot] for slot in part.slots])
            case _ if part in layers:  # an optional one may have been left out
                x = layers[part].add_to(graph, part, x)
    return x
