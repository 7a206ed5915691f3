"""The parts of a graph that we take: around convolutions, each with one input."""

import math
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from dnnwrap.base.errors import InputError
from dnnwrap.importers.building.builder import WITH_TIME, Builder, are_compatible
from dnnwrap.importers.building.tensors import Step, Tensor, at_example, is_fixed, same
from dnnwrap.lowering.io_spec import IOSpec
from dnnwrap.torch.aten.graph import AtenGraph
from dnnwrap.torch.aten.importer import DENSE, Importer, is_in_table, reason
from dnnwrap.torch.aten.nodes import (
    CONVOLUTIONS,
    DTYPES,
    Node,
    ancestors,
    arguments,
    name_of,
    value_of,
)
from dnnwrap.torch.aten.tracing import memory_order
from dnnwrap.torch.aten.uniform import Uniform

_MOST_BEFORE, _MOST_AFTER = 24, 128  # nodes before a region's first convolution, and after its last
_IMAGES = {3: ["NHW"], 4: ["NCHW", "NHWC"]}

Refusal = Callable[[Node], str | None]  # why a node must stay with PyTorch, if it must


@dataclass(frozen=True)
class Region:
    root: Node
    builder: Builder
    nodes: list[Node]
    outputs: dict[Node, tuple[Step, IOSpec]]
    constants: list[Node]


@dataclass(frozen=True)
class Partition:
    regions: list[Region] = field(default_factory=list)
    left: dict[Node, str] = field(default_factory=dict)  # why, for each other convolution


def uniform_in(graph: AtenGraph) -> Uniform:
    uniform = Uniform(graph.sizes, lambda node: graph.bases[node] in graph.written)
    for node in graph.graph.nodes:
        if node.op == "call_function":
            uniform.add(node)
    return uniform


def convolutions(nodes: Any) -> list[Node]:
    return [node for node in nodes if name_of(node) in CONVOLUTIONS]


def multiply_adds(conv: Node) -> Any:
    """An int or a SymInt."""
    x, weight, *others = arguments(conv)
    is_transposed = "transpose" in name_of(conv) or (len(others) > 6 and others[4])
    return value_of(x if is_transposed else conv).numel() * math.prod(value_of(weight).shape[1:])


def partition(graph: AtenGraph, refusal: Refusal) -> Partition:
    finder, found = _Finder(graph, refusal), Partition()
    for conv in convolutions(graph.graph.nodes):
        if conv not in finder.taken:
            try:
                found.regions.append(finder.around(conv))
            except InputError as error:
                found.left[conv] = reason(error)
    return found


class _Finder:
    def __init__(self, graph: AtenGraph, refusal: Refusal) -> None:
        self._graph, self._uniform, self._refusal = graph, uniform_in(graph), refusal
        self._nodes = list(graph.graph.nodes)
        self._written = {node: graph.written_by(node) for node in self._nodes}
        self._sees_strides = graph.sees_strides
        self._returned = {graph.bases[node] for node in graph.graph.output_node().all_input_nodes}
        self.taken: set[Node] = set()

    def around(self, conv: Node) -> Region:
        """From the earliest root that leads to it, on the axes that then take the most."""
        dtype, x = value_of(conv).dtype, conv.args[0]
        if why := self._refusal(conv):
            raise InputError(why)
        if dtype not in DTYPES:
            raise InputError(f"it is in {dtype}")
        refusal = InputError("it is not on a batch in one or two dimensions")
        for root in self._roots(x):
            regions = []
            for axes, has_time in self._layouts(root):
                try:
                    importer = Importer(self._graph, self._uniform, root, axes, dtype, has_time)
                    self._grow(importer, conv)
                except InputError as error:
                    is_telling = root is x and axes in ("NCH", "NCHW")
                    refusal = error if is_telling else refusal
                else:
                    regions.append(self._region(importer))
            if regions:
                best = max(regions, key=lambda region: len(region.nodes))
                self.taken.update(best.nodes)
                return best
        raise refusal

    def _roots(self, x: Node) -> list[Node]:
        def may_join(node: Node) -> bool:
            return node not in self.taken and is_in_table(node) and name_of(node) not in DENSE

        def is_data(node: Node) -> bool:
            value = value_of(node)
            is_float = isinstance(value, torch.Tensor) and value.dtype in DTYPES
            return is_float and not self._graph.is_constant(node)

        return sorted(filter(is_data, ancestors([x], may_join)))[-_MOST_BEFORE:] or [x]

    def _layouts(self, root: Node) -> Iterator[tuple[str, bool]]:
        """Where nothing else decides, time is the longer axis."""
        shape = [*map(self._graph.sizes, value_of(root).shape)]
        choices = WITH_TIME.get(len(shape), [])
        for axes in sorted(choices, key=lambda axes: -at_example(shape[axes.index("H")])):
            if all(is_fixed(size) for size, a in zip(shape, axes, strict=True) if a in "CW"):
                yield axes, True
        yield from ((axes, False) for axes in _IMAGES.get(len(shape), []))

    def _grow(self, importer: Importer, conv: Node) -> None:
        """Raises InputError if it does not come to the convolution."""
        bases, written = self._graph.bases, self._graph.written
        readable = {importer.root}
        for node in self._nodes[self._nodes.index(importer.root) + 1 :]:
            if changed := self._written[node]:
                readable = {each for each in readable if bases[each] not in changed}
            read = importer.values.keys() & node.all_input_nodes
            # A view of memory that is written to must stay a view.
            is_free = not changed and (bases[node] is node or bases[node] not in written)
            is_free &= bool(read) and node not in self.taken and not self._refusal(node)
            try:
                if not (is_free and read <= readable and node.op == "call_function"):
                    if node is conv:
                        raise InputError("its input is written to in place")
                    continue
                importer.add(node)
                readable.add(node)
            except InputError:
                if node is conv:
                    raise

    def _region(self, importer: Importer) -> Region:
        """What the convolutions need, and the longest tail that has the fewest outputs."""
        _, *nodes = importer.values
        needed = ancestors(convolutions(nodes), lambda node: node is not importer.root)
        tail = [node for node in nodes if node not in needed][:_MOST_AFTER]
        results, members = self._results(importer), needed.intersection(nodes)
        best = set(members), _outputs(members, results)
        for node in tail:
            members.add(node)
            outputs = _outputs(members, results)
            if len(outputs) <= len(best[1]) and are_compatible([results[y][0] for y in outputs]):
                best = set(members), outputs
        kept = sorted(ancestors(best[1], best[0].__contains__) & best[0])
        constants = dict.fromkeys(each for node in kept for each in importer.constants[node])
        named = {
            node: (results[node][0], self._laid_out(node, IOSpec(f"output{n}", *results[node][1])))
            for n, node in enumerate(best[1])
        }
        return Region(importer.root, importer.builder, kept, named, list(constants))

    def _laid_out(self, output: Node, spec: IOSpec) -> IOSpec:
        """Channels-first where it would otherwise be copied to that at once."""
        shape, graph = [*map(self._graph.sizes, value_of(output).shape)], self._graph
        order = [
            spec.axes[dim] for dim in memory_order(value_of(output)) if not same(shape[dim], 1)
        ]
        is_planar = "C" in order[:-1] and order == sorted(order, key="NCHW".index)
        is_seen = self._sees_strides or graph.bases[output] in self._returned
        return replace(spec, memory_format="NCHW") if is_planar and is_seen else spec

    def _results(self, importer: Importer) -> dict[Node, tuple[Step, tuple[Any, ...]]]:
        """The nodes that we could hand back. PyTorch makes any other from these, or the root."""
        results, seen = {}, {importer.builder.input.step}
        for node, value in importer.values.items():
            is_own = self._graph.bases[node] is not self._graph.bases[importer.root]
            is_new = isinstance(value, Tensor) and value.step not in seen
            if is_new and is_own and value_of(node).dtype == importer.dtype:
                with suppress(InputError):
                    step, spec = importer.builder.result(value)
                    results[node] = step, (spec.axes, spec.axis_names)
                    seen.add(value.step)
        return results


def _outputs(members: set[Node], results: Container[Node]) -> Sequence[Node]:
    read = (node for node in members if not members.issuperset(node.users))
    needed = ancestors(read, lambda node: node in members and node not in results)
    return sorted(node for node in needed if node in members and node in results)
