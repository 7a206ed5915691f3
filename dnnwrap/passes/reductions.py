"""A graph with reductions over time, as passes that can each run in windows."""

from collections.abc import Container
from dataclasses import replace
from typing import NamedTuple

from dnnwrap.ir.graph import Graph, Node, Value
from dnnwrap.ops.reductions import Reduction


class Pass(NamedTuple):
    """Its inputs after the first are what earlier passes have saved.

    Its outputs are what it gathers, if anything; then what it saves, or in the last the model's.
    """

    graph: Graph
    gathers: bool


def global_reduction(graph: Graph) -> str | None:
    """The first, in words. With one, the receptive field holds only for a whole item."""
    for node in graph.nodes:
        if isinstance(node.op, Reduction):
            return f"layer {node.layer!r} is a {node.op.label} over all of time"
    return None


def in_passes(graph: Graph) -> list[Pass]:
    """One for each reduction, and one more if an output with rows follows the last.

    The second pass repeats the first's work, so one reduction needs no memory. From then on each
    saves what later ones need, so that time stays linear in the depth.
    """
    whole, gathers = _with_gathers(graph)
    goals = [[each] for each in gathers]
    if any(y.type.is_ragged for y in whole.outputs):
        goals.append([])
    goals[-1] += whole.outputs
    passes, saved, gathered = [], dict[Value, None](), set[Value]()
    for index, own in enumerate(goals):
        nodes = whole.leading_to(own, saved.keys() | gathered).nodes
        gathered.update(gathers[index : index + 1])
        made = {node.y for node in nodes if node.y.type.is_ragged and index}
        later = [value for each in goals[index + 1 :] for value in each]
        kept = _read(whole.leading_to(later, saved.keys() | gathered | made), made)
        part = Graph([], nodes, own + kept)
        part.inputs = [graph.inputs[0], *_read(part, saved)]
        passes.append(Pass(part, index < len(gathers)))
        saved |= dict.fromkeys(kept)
    return passes


def _with_gathers(graph: Graph) -> tuple[Graph, list[Value]]:
    nodes, gathers, replaced = list[Node](), list[Value](), dict[Value, Value]()
    for node in graph.nodes:
        node = replace(node, operands={r: replaced.get(v, v) for r, v in node.operands.items()})
        if not isinstance(node.op, Reduction):
            nodes.append(node)
            continue
        gather, second = node.op.in_two_passes(node)
        nodes += [gather, second] if second else [gather]
        gathers.append(gather.y)
        replaced[node.y] = node.y if second else gather.y
    return Graph(graph.inputs, nodes, [replaced.get(y, y) for y in graph.outputs]), gathers


def _read(graph: Graph, among: Container[Value]) -> list[Value]:
    return [value for value in graph.readers() if value in among]
