"""The sizes of input that a graph takes, and the input rows that each output depends on."""

import math
import sys
from collections.abc import Iterator
from typing import NamedTuple

from dnnwrap.base.errors import InputError
from dnnwrap.ir.graph import Graph, Node, Value, Variable
from dnnwrap.ir.receptive_field import ReceptiveField
from dnnwrap.ir.types import Shape
from dnnwrap.ir.window import LengthRule, Rational


def shortest_input(graph: Graph, axis: int = 0) -> int:
    """The fewest rows (axis 0) or columns (axis 1) that leave every node an output."""
    sizes = (value.type[2 + axis] for value in graph.inputs)
    given = (size.shortest_input(1) for size in sizes if isinstance(size, LengthRule))
    return max([1, *given, *(size for _, size, _ in _shortest_inputs(graph, axis))])


def longest_input(graph: Graph) -> int:
    return min((size for _, size in _longest_inputs(graph)), default=sys.maxsize)


def check_size(graph: Graph, x: Shape, units: tuple[str, str]) -> None:
    """Refuse an input that some node cannot take. `units` names its rows and its columns."""
    for axis, (size, unit) in enumerate(zip((x.rows, x.columns), units, strict=True)):
        for node, needed, fault in _shortest_inputs(graph, axis):
            if size < max(needed, 1):
                shortest = shortest_input(graph, axis)
                raise InputError(
                    f"layer {node.layer!r}: an input of {size} {unit} is {fault}; at least "
                    f"{shortest} are needed. Pad the input to {shortest}."
                )
    for node, longest in _longest_inputs(graph):
        if x.rows > longest:
            raise InputError(
                f"layer {node.layer!r}: the input has {x.rows} {units[0]}, but the "
                f"{node.op.most_rows} {node.op.label} allow at most {longest}. Split the input."
            )


def unit(graph: Graph) -> int:
    """The least shift of the input that shifts every tensor by whole rows."""
    values = (*graph.inputs, *(node.y for node in graph.nodes))
    return math.lcm(*(value.type.rule.period for value in values if value.type.is_ragged))


class Spans(NamedTuple):
    """Row j of a tensor depends on the input's rows from j * step - before to j * step + after."""

    of: dict[Value, tuple[Rational, Rational]]  # each ragged one's before and after
    gathered: dict[Value, tuple[LengthRule, Rational, Rational]]  # those of what each is from
    head: int  # as in a ReceptiveField
    edge: int


def receptive_fields(graph: Graph) -> list[ReceptiveField]:
    """Of each output or, if that is gathered, of what it is gathered from.

    They do not count a reduction over time. A vector for each item has that of the input.
    """
    of, gathered, head, edge = spans(graph)
    own = (
        (y.type.rule, *of[y]) if y in of else gathered.get(y, (LengthRule(), 0, 0))
        for y in graph.outputs
    )
    common = shortest_input(graph), unit(graph), head, edge
    return [ReceptiveField(*each, *common) for each in own]


def spans(graph: Graph) -> Spans:
    spans: dict[Value, tuple[Rational, Rational]] = {
        value: (0, value.type.rule.lookahead) for value in graph.inputs if value.type.is_ragged
    }
    gathered: dict[Value, tuple[LengthRule, Rational, Rational]] = {}
    head = edge = 0
    for node in graph.nodes:
        if not (read := [spans[value] for value in node.operands.values() if value in spans]):
            continue
        before, after = map(max, zip(*read, strict=True))
        x = node.x.type.rule
        if isinstance(node.y, Variable):
            gathered[node.y] = x, before, after
        if not node.y.type.is_ragged:
            continue
        if least := node.op.copied_rows:
            head = max(head, math.floor((least - 1) * x.step + after) + 1)
            edge = max(edge, head, math.ceil(x.lookahead + least * x.step + before))
        window, y = node.op.windows()[0], node.y.type.rule
        step = min(x.step, y.step)
        before += window.before * step + x.step - step
        after += (window.extent - 1 - window.before) * step
        # A crop's rows need more of the input to exist than they read.
        spans[node.y] = max(before, 0), max(after, y.lookahead)
    return Spans(spans, gathered, head, edge)


def _shortest_inputs(graph: Graph, axis: int) -> Iterator[tuple[Node, int, str]]:
    for node in graph.nodes:
        x, y = node.x.type[2 + axis], node.y.type[2 + axis]
        if (least := node.op.least_size[axis]) and isinstance(x, LengthRule):
            fault = f"too short for its {node.op.label}, which needs {least} there"
            yield node, x.shortest_input(least), fault
        if isinstance(y, LengthRule):
            window = node.op.windows()[axis]
            is_crop = min(window.before, window.after) < 0
            yield node, y.shortest_input(1), f"shorter than the {'crop' if is_crop else 'kernel'}"


def _longest_inputs(graph: Graph) -> Iterator[tuple[Node, int]]:
    for node in graph.nodes:
        if node.op.most_rows is not None:
            yield node, node.x.type.rule.shortest_input(node.op.most_rows + 1) - 1
