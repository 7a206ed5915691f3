"""The nodes that let a graph run on items packed end to end."""

from collections import defaultdict
from collections.abc import Container

from dnnwrap.ir.graph import Graph, Node, Stored, Value
from dnnwrap.ops.movement import FillHalo, Pack, Unpack


def with_packing(graph: Graph, planar: Container[Value] = ()) -> Graph:
    """Its inputs come from the segments' sources, and its outputs go to their targets.

    `planar` has the outputs whose targets are channels-first.
    """
    packed = Graph()
    for index, x in enumerate(graph.inputs):
        pack = Pack(has_own_table=index > 0)
        packed.nodes.append(Node("input", pack, {"x": packed.input(x.type)}, {"y": x}, ("pack",)))
    packed.nodes += graph.nodes
    for index, y in enumerate(graph.outputs):
        unpack = Unpack(
            has_own_table=index > 0, is_per_item=y.type.is_per_item, is_planar=y in planar
        )
        is_gathered = isinstance(y, Stored) and any(node.y is y for node in graph.nodes)
        if index or not is_gathered:  # which stays where it is
            target = Value(y.type)
            packed.nodes.append(Node("output", unpack, {"x": y}, {"y": target}, ("unpack",)))
            packed.outputs.append(target)
    return packed


def with_halos(graph: Graph) -> Graph:
    """Before a padded op reads packed items, the rows between them get its padding."""
    writers = {node.y: node for node in graph.nodes}
    before, after = defaultdict[Node, list[Node]](list), defaultdict[Node, list[Node]](list)
    halos = {node.y: node.op.halo_value for node in graph.nodes}
    # Views share their rows, so once some memory has held other padding, nothing is known of it.
    spoiled: set[Value] = set()
    for node in graph.nodes:
        x, wanted = node.x, node.op.padding_value
        if not node.op.halo or not x.type.is_ragged:
            continue
        if wanted != 0:
            spoiled.add(graph.root(x))
        is_clean = graph.root(x) not in spoiled
        if not (is_clean and halos.get(x) == 0):
            fill = Node(node.layer, FillHalo(wanted), {}, {"y": x}, ("fill gaps",))
            # Beside its writer, one kernel may do both.
            (after[writers[x]] if is_clean and x in writers else before[node]).append(fill)
            halos[x] = wanted
    return graph.with_nodes(
        each for node in graph.nodes for each in (*before[node], node, *after[node])
    )
