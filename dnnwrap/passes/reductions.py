"""A graph with reductions over time, as passes that can each run in windows."""

from dnnwrap.ir.graph import Graph
from dnnwrap.ops.reductions import Reduction


def global_reduction(graph: Graph) -> str | None:
    """The first, in words. With one, the receptive field holds only for a whole item."""
    for node in graph.nodes:
        if isinstance(node.op, Reduction):
            return f"layer {node.layer!r} is a {node.op.label} over all of time"
    return None


def in_passes(graph: Graph) -> list[Graph]:
    """One pass for each reduction, which stops there and gathers; then the whole."""
    passes, nodes = [], list(graph.nodes)
    for index, node in enumerate(nodes):
        if isinstance(node.op, Reduction):
            gather, nodes[index] = node.op.in_two_passes(node)
            passes.append(graph.with_nodes([*nodes[:index], gather]).leading_to([gather.y]))
    return [*passes, graph.with_nodes(nodes)]
