"""A copy of a graph in which each region is one node."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from dnnwrap.torch.aten.graph import VIEWS, AtenGraph
from dnnwrap.torch.aten.nodes import DTYPES, Node, Tensor, descendants, value_of
from dnnwrap.torch.aten.regions import Region
from dnnwrap.torch.aten.sizes import SYMBOLIC
from dnnwrap.torch.aten.tracing import memory_order

_aten = torch.ops.aten
_METHODS = {  # those whose arguments are the op's own
    _aten.sym_size.int: "size",
    **{
        operator.attrgetter(op)(_aten): op.partition(".")[0]
        for op in (
            *("permute.default", "transpose.int", "unsqueeze.default", "squeeze.dim"),
            *("reshape.default", "view.default", "contiguous.default", "matmul.default"),
            *("bitwise_not.default", "masked_fill.Scalar", "floor_divide.default"),
            *("add.Tensor", "sub.Tensor", "mul.Tensor", "div.Tensor", "lt.Tensor"),
        )
    },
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
                copies[node].target = VIEWS.get(node.target, node.target)
    module = fx.GraphModule(graph.module, new)
    new.eliminate_dead_code()
    module.recompile()
    return module


def calling(function: Callable[[Tensor, int], list[Tensor]]) -> Caller:
    return lambda new, x, index, _: new.call_function(function, (x, index))


def dtype_of(region: Region) -> Any:
    return next(theirs for theirs, own in DTYPES.items() if own == region.builder.dtype)


def empty_result(like: Tensor, shape: Sequence[int], order: Sequence[int], dtype: Any) -> Tensor:
    return torch.empty_permuted(shape, order, dtype=dtype, device=like.device)


def eager(module: Any) -> Callable[..., Any]:
    """Its forward, from now on by tensors' own methods, which take half the host's time."""
    for node in module.graph.nodes:
        first = node.args[0] if node.op == "call_function" and node.target in _METHODS else None
        if isinstance(first, fx.Node) and not isinstance(value_of(first), SYMBOLIC):
            node.op, node.target = "call_method", _METHODS[node.target]
    module.recompile()
    return module.forward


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
