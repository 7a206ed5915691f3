"""A graph with norms over all of time, as passes that can each run in windows."""

from dataclasses import replace

import numpy as np

from dnnwrap.ir.graph import Graph, Node, Variable
from dnnwrap.ir.ops import BatchNorm, GroupNorm, PartialStats


def in_passes(graph: Graph) -> list[Graph]:
    """One pass for each norm, which stops there and gathers its statistics; then the whole."""
    passes, nodes = [], list(graph.nodes)
    for index, node in enumerate(nodes):
        if not isinstance(op := node.op, GroupNorm):
            continue
        x, scale, shift = node.operands.values()
        totals = Variable(np.zeros((1, 1, 2, op.groups), np.float64))
        statistics = Variable(np.zeros((1, 1, 2, op.channels), np.float32))
        operands = {"x": x, "scale": scale, "totals": totals}
        tally = Node(node.layer, PartialStats(op.channels, op.groups, op.eps), operands, statistics)
        passes.append(_leading_to(graph, [*nodes[:index], tally]))
        operands = {"x": x, "statistics": statistics, "shift": shift}
        nodes[index] = replace(node, op=BatchNorm(op.channels), operands=operands)
    return [*passes, _leading_to(graph, nodes)]


def _leading_to(source: Graph, nodes: list[Node]) -> Graph:
    """The nodes that the last one needs, on the same input."""
    graph, needed = Graph(), {nodes[-1].y}
    graph.x = source.x
    for node in reversed(nodes):
        if node.y in needed:
            needed.update(node.operands.values())
            graph.nodes.insert(0, node)
    return graph
