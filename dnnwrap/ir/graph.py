"""The graph that every way into dnnwrap builds. It has no sizes until it is given an input's."""

import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

from numpy.typing import NDArray

from dnnwrap.base import checks
from dnnwrap.base.errors import InputError
from dnnwrap.ir.ops import AddPositions, Op, Shape
from dnnwrap.ir.outline import Outline
from dnnwrap.ir.window import LengthRule, ReceptiveField


@dataclass(eq=False)
class Value:
    """A tensor in a graph, known by its identity."""


@dataclass(eq=False)
class Stored(Value):
    """A tensor that stays on the device, in the layout and the dtype that its op reads."""

    data: NDArray[Any]


@dataclass(eq=False)
class Constant(Stored):
    """A weight. It never changes."""

    unrounded: NDArray[Any] | None = None  # for folding, where `data` has lost precision

    @property
    def precise(self) -> NDArray[Any]:
        return self.data if self.unrounded is None else self.unrounded


@dataclass(eq=False)
class Variable(Stored):
    """What one program leaves for the next, within a call."""


@dataclass(frozen=True, eq=False)
class Node:
    layer: str
    op: Op
    operands: Mapping[str, Value]  # "x", and the op's roles
    y: Value = field(default_factory=Value)
    other_results: Mapping[str, Value] = field(default_factory=dict)  # by role


class Graph:
    """Nodes in running order, from the first input to the last node's result."""

    def __init__(self) -> None:
        self.x = Value()
        self.nodes: list[Node] = []

    @property
    def y(self) -> Value:
        return self.nodes[-1].y if self.nodes else self.x

    def add(self, layer: str, op: Op, x: Value, *others: Value) -> Value:
        node = Node(layer, op, dict(zip(("x", *op.roles), (x, *others), strict=True)))
        self.nodes.append(node)
        return node.y

    def shapes(self, x: Shape) -> dict[Value, Shape]:
        shapes = {self.x: x}
        for node in self.nodes:
            shapes[node.y] = node.op.output_shape(shapes[node.operands["x"]])
        return shapes

    def length_rules(self) -> dict[Value, LengthRule]:
        """Each tensor's number of rows, as a function of the input's."""
        rules = {self.x: LengthRule()}
        for node in self.nodes:
            rules[node.y] = rules[node.operands["x"]].then(node.op.windows()[0])
        return rules

    def shortest_input(self, axis: int = 0) -> int:
        """The fewest rows (axis 0) or columns (axis 1) that leave every node an output."""
        return max((size for _, size in self._shortest_inputs(axis)), default=1)

    def check_size(self, x: Shape, units: tuple[str, str]) -> None:
        """Refuse an input that some node cannot take. `units` names its rows and its columns."""
        for axis, (size, unit) in enumerate(zip((x.rows, x.columns), units, strict=True)):
            for node, needed in self._shortest_inputs(axis):
                if size < needed:
                    shortest = self.shortest_input(axis)
                    raise InputError(
                        f"layer {node.layer!r}: an input of {size} {unit} is shorter than the "
                        f"kernel; at least {shortest} are needed. Pad the input to {shortest}."
                    )
        for node, longest in self._longest_inputs():
            if x.rows > longest:
                assert isinstance(node.op, AddPositions)
                raise InputError(
                    f"layer {node.layer!r}: the input has {x.rows} {units[0]}, but the "
                    f"{node.op.count} positions allow at most {longest}. Split the input."
                )

    def check_channels(self, channels: int) -> None:
        outlines = {self.x: Outline(channels)}
        for node in self.nodes:
            with checks.blamed(f"layer {node.layer!r}"):
                x, *others = (outlines[each] for each in node.operands.values() if each in outlines)
                outlines[node.y] = reduce(Outline.plus, others, x.through(node.op))

    def longest_input(self) -> int:
        return min((size for _, size in self._longest_inputs()), default=sys.maxsize)

    def reach(self) -> ReceptiveField:
        """Which of the input's rows an output depends on, which windows and streams rest on."""
        rules, spans = self.length_rules(), {self.x: (0, 0)}
        for node in self.nodes:
            window, step = node.op.windows()[0], rules[node.operands["x"]].stride
            read = [spans[value] for value in node.operands.values() if value in spans]
            before, after = map(max, zip(*read, strict=True))
            trailing = window.extent - 1 - window.before
            spans[node.y] = before + window.before * step, after + trailing * step
        return ReceptiveField(rules[self.y], *spans[self.y], self.shortest_input())

    def why_not_in_parts(self) -> str | None:
        """Where there is a reason, `reach` holds only for a whole input."""
        for node in self.nodes:
            if node.op.spans_time:
                return f"layer {node.layer!r} is a {node.op.label} over all of time"
        return None

    def _longest_inputs(self) -> Iterator[tuple[Node, int]]:
        for node in self.nodes:
            if isinstance(node.op, AddPositions):
                rule = self.length_rules()[node.y]
                yield node, (node.op.count + 1) * rule.stride - rule.offset - 1

    def _shortest_inputs(self, axis: int) -> Iterator[tuple[Node, int]]:
        producers = {node.y: node for node in self.nodes}
        for node in self.nodes:
            size, value = 1, node.y
            while value in producers:
                size = producers[value].op.windows()[axis].shortest_input(size)
                value = producers[value].operands["x"]
            yield node, size
