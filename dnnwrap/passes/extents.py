"""The sizes of input that a graph takes, and the input rows that each output depends on."""

import sys
from collections.abc import Iterator

from dnnwrap.base.errors import InputError
from dnnwrap.ir.graph import Graph, Node, Value
from dnnwrap.ir.types import Shape
from dnnwrap.ir.window import LengthRule, ReceptiveField


def last_ragged(graph: Graph) -> Value:
    """The output or, where the graph ends by gathering statistics, what they are of."""
    y = graph.outputs[0]
    return graph.nodes[-1].x if y.type.is_static else y


def shortest_input(graph: Graph, axis: int = 0) -> int:
    """The fewest rows (axis 0) or columns (axis 1) that leave every node an output."""
    return max([1, *(size for _, size in _shortest_inputs(graph, axis))])


def longest_input(graph: Graph) -> int:
    return min((size for _, size in _longest_inputs(graph)), default=sys.maxsize)


def check_size(graph: Graph, x: Shape, units: tuple[str, str]) -> None:
    """Refuse an input that some node cannot take. `units` names its rows and its columns."""
    for axis, (size, unit) in enumerate(zip((x.rows, x.columns), units, strict=True)):
        for node, needed in _shortest_inputs(graph, axis):
            if size < max(needed, 1):
                shortest = shortest_input(graph, axis)
                raise InputError(
                    f"layer {node.layer!r}: an input of {size} {unit} is shorter than the "
                    f"kernel; at least {shortest} are needed. Pad the input to {shortest}."
                )
    for node, longest in _longest_inputs(graph):
        if x.rows > longest:
            raise InputError(
                f"layer {node.layer!r}: the input has {x.rows} {units[0]}, but the "
                f"{node.op.most_rows} {node.op.label} allow at most {longest}. Split the input."
            )


def receptive_field(graph: Graph) -> ReceptiveField:
    """What windows and streams rest on. It does not count a reduction over time."""
    spans = {graph.inputs[0]: (0, 0)}
    for node in graph.nodes:
        window, step = node.op.windows()[0], node.x.type.rule.stride
        read = [spans[value] for value in node.operands.values() if value in spans]
        before, after = map(max, zip(*read, strict=True))
        trailing = window.extent - 1 - window.before
        spans[node.y] = before + window.before * step, after + trailing * step
    y = last_ragged(graph)
    return ReceptiveField(y.type.rule, *spans[y], shortest_input(graph))


def _shortest_inputs(graph: Graph, axis: int) -> Iterator[tuple[Node, int]]:
    for node in graph.nodes:
        size = node.y.type.columns if axis else node.y.type.rows
        if isinstance(size, LengthRule):
            yield node, size.shortest_input(1)


def _longest_inputs(graph: Graph) -> Iterator[tuple[Node, int]]:
    for node in graph.nodes:
        if node.op.most_rows is not None:
            yield node, node.x.type.rule.shortest_input(node.op.most_rows + 1) - 1
