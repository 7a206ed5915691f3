"""How a model's layers follow each other. They are known by name."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from dnnwrap.ir.graph import Graph, Value
from dnnwrap.nn import geometry
from dnnwrap.nn.layer import Layer


class ResidualNode(NamedTuple):
    """activation(body(x) + shortcut(x))"""

    name: str
    body: "Topology"
    shortcut: "Topology"
    activation: geometry.AnyActivation


Topology = Sequence[str | ResidualNode]


def add_to(graph: Graph, topology: Topology, layers: Mapping[str, Layer], x: Value) -> Value:
    for part in topology:
        if isinstance(part, ResidualNode):
            skip = add_to(graph, part.shortcut, layers, x)
            y = add_to(graph, part.body, layers, x)
            x = geometry.add_epilogue(graph, part.name, y, skip, part.activation)
        elif part in layers:  # an optional one may have been left out
            x = layers[part].add_to(graph, part, x)
    return x
