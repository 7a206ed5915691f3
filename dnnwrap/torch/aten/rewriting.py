"""A copy of a graph in which each region is one node. Its results are channels-last."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from dnnwrap.torch.aten.graph import AtenGraph
from dnnwrap.torch.aten.nodes import DTYPES, Node, Tensor, descendants, value_of
from dnnwrap.torch.aten.regions import Region
from dnnwrap.torch.aten.tracing import memory_order

_aten = torch.ops.aten
_RESHAPES = {
    _aten.view.default: _aten.reshape.default,
    _aten.view_as.default: _aten.reshape_as.default,
}

# Adds a region's node to the new graph, given its input, its index, and the inputs' copies.
Caller = Callable[[Any, Node, int, Sequence[Node]], Node]


def rewritten(graph: AtenGraph, regions: Sequence[Region], call: Caller) -> Any:
    """What the caller gets has PyTorch's own layout, since its `view` may depend on that."""
    new, copies = fx.Graph(), dict[Node, Node]()
    firsts = {region.nodes[0]: index for index, region in enumerate(regions)}
    sees_strides, ours = graph.sees_strides, dict[Node, Node]()
    relaid = descendants(graph.graph, {node for region in regions for node in region.outputs})
    for node in graph.graph.nodes:
        if node in firsts:
            region = regions[firsts[node]]
            results = call(new, copies[region.root], firsts[node], [*map(copies.get, graph.inputs)])
            for index, output in enumerate(region.outputs):
                ours[output] = new.call_function(operator.getitem, (results, index))
        if node in ours:
            copies[node] = _laid_out(new, ours[node], node) if sees_strides else ours[node]
        elif node.op == "output":
            returned = {
                each: _laid_out(new, copies[each], each) if each in relaid else copies[each]
                for each in node.all_input_nodes
            }
            new.node_copy(node, returned.__getitem__)
        else:
            copies[node] = new.node_copy(node, copies.__getitem__)
            if not sees_strides:
                copies[node].target = _RESHAPES.get(node.target, node.target)
    module = fx.GraphModule(graph.module, new)
    new.eliminate_dead_code()
    module.recompile()
    return module


def calling(function: Callable[[Tensor, int], list[Tensor]]) -> Caller:
    return lambda new, x, index, _: new.call_function(function, (x, index))


def dtype_of(region: Region) -> Any:
    return next(theirs for theirs, own in DTYPES.items() if own == region.builder.dtype)


def empty_result(like: Tensor, shape: Sequence[int], axes: str, dtype: Any) -> Tensor:
    order = [axes.index(axis) for axis in "NHWC" if axis in axes]
    return torch.empty_permuted(shape, order, dtype=dtype, device=like.device)


def _laid_out(new: Any, y: Node, original: Node) -> Node:
    value = value_of(original)
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
        return y
    order = memory_order(value)
    if order == sorted(order):
        return new.call_function(_aten.contiguous.default, (y,))
    dense = new.call_function(
        _aten.contiguous.default, (new.call_function(_aten.permute.default, (y, order)),)
    )
    back = [order.index(dim) for dim in range(len(order))]
    return new.call_function(_aten.permute.default, (dense, back))
