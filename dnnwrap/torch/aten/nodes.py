"""Reading the nodes of an FX graph."""

import operator
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

import torch
from torch import fx

from dnnwrap.base import dtypes

Node = Any  # mypy is not shown PyTorch
Tensor = Any
Module = Any

DTYPES = {getattr(torch, each.name): each for each in dtypes.COMPUTED}
CONVOLUTIONS = (
    *("convolution", "_convolution"),
    *(f"{kind}{rank}d" for kind in ("conv", "conv_transpose") for rank in (1, 2, 3)),
)


def name_of(node: Node) -> str:
    """An ATen op's, without its overload. Any other op has its namespace."""
    target = node.target
    if isinstance(target, torch._ops.OpOverload):
        return target._schema.name.removeprefix("aten::")
    return f"python::{getattr(target, '__name__', target)}" if node.op == "call_function" else ""


def value_of(node: Node) -> Any:
    """A fake tensor, a symbolic number, or a list of them."""
    if node.op == "get_attr":
        return operator.attrgetter(node.target)(node.graph.owning_module)
    return node.meta.get("val")


def arguments(node: Node) -> list[Any]:
    """All of an ATen op's, in its schema's order."""
    if not isinstance(node.target, torch._ops.OpOverload):
        return list(node.args)
    later = node.target._schema.arguments[len(node.args) :]
    return [*node.args, *(node.kwargs.get(each.name, each.default_value) for each in later)]


def ancestors(nodes: Iterable[Node], follows: Callable[[Node], bool] = bool) -> set[Node]:
    """With the nodes themselves, and through those that it `follows`."""
    found, stack = set(), list(nodes)
    while stack:
        if (node := stack.pop()) not in found:
            found.add(node)
            stack += node.all_input_nodes if follows(node) else ()
    return found


def descendants(graph: Any, sources: Container[Node]) -> set[Node]:
    """By their values, and not only their sizes."""
    found: set[Node] = set()
    for node in graph.nodes:
        if node in sources or not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


def extracted(module: Any, inputs: Sequence[Node], outputs: Sequence[Node]) -> Any:
    """A part of a graph module, as a function that returns a list."""
    graph, given = fx.Graph(), set(inputs)
    copies = {node: graph.placeholder(f"input{index}") for index, node in enumerate(inputs)}
    for node in sorted(ancestors(outputs, lambda node: node not in given) - given):
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output([copies[node] for node in outputs])
    return fx.GraphModule(module, graph).forward
