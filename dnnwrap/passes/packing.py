"""The nodes that let a graph run on items packed end to end."""

from dnnwrap.ir.graph import Graph, Node, Value
from dnnwrap.ops.movement import FillHalo, Pack, Unpack


def with_packing(graph: Graph) -> Graph:
    """Its input comes from the segments' sources, and a ragged output goes to their targets."""
    [x], [y] = graph.inputs, graph.outputs
    source = Value(x.type)
    pack = Node("input", Pack(), {"x": source}, {"y": x}, (Pack().label,))
    packed = Graph([source], [pack, *graph.nodes])
    packed.outputs = [] if y.type.is_static else [packed.add("output", Unpack(), y)]
    return packed


def with_halos(graph: Graph) -> Graph:
    """Before a padded op reads packed items, the rows between them get its padding."""
    nodes = []
    halos: dict[Value, float | None] = {}
    for node in graph.nodes:
        wanted = node.op.padding_value
        if node.op.windows()[0].is_padded and halos.get(node.x) != wanted:
            fill = FillHalo(wanted)
            nodes.append(Node(node.layer, fill, {}, {"y": node.x}, ("fill gaps",)))
            halos[node.x] = fill.halo_value
        nodes.append(node)
        halos[node.y] = node.op.halo_value
    return graph.with_nodes(nodes)
