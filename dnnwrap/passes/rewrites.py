"""Rewrites that save work, or that let fusion find more."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from dnnwrap.base import dtypes
from dnnwrap.ir.expression import Expr
from dnnwrap.ir.graph import Constant, Graph, Node, Stored, Value
from dnnwrap.ir.window import Window
from dnnwrap.ops.conv import Conv
from dnnwrap.ops.movement import Pack
from dnnwrap.ops.pointwise import Activation, Add, Extent, Pointwise
from dnnwrap.ops.views import Concat, DepthToTime

# Up to here a residual unit of halves is bound by memory, and a tile of it fits on the chip.
NARROW_CHANNELS = range(32, 193, 32)


def simplified(graph: Graph) -> Graph:
    for rewrite in (
        _without_repeats,
        _with_own_activations,
        _with_vectors_apart,
        _with_pointwise_before_reshapes,
    ):
        graph = graph.with_nodes(rewrite(graph))
    # A pack leaves the table for all, and what a pass gathers is not among its outputs.
    kept = [n.y for n in graph.nodes if isinstance(n.op, Pack) or isinstance(n.y, Stored)]
    return graph.with_nodes(graph.leading_to([*graph.outputs, *kept]).nodes)


def _inputs_of_narrow_units(graph: Graph) -> set[Value]:
    """An activation of one stays with its convolution, whose kernel then reads a single tensor."""
    added = (x for node in graph.nodes if isinstance(node.op, Add) for x in node.operands.values())
    reshaped = {node.y for node in graph.nodes if isinstance(node.op, DepthToTime)}
    halves = (x for x in added if x in reshaped and x.type.dtype in dtypes.HALVES)
    return {x for x in halves if x.type.channels in NARROW_CHANNELS}


def _without_repeats(graph: Graph) -> Iterator[Node]:
    """Branches that begin with the same activation share it."""
    seen, same = dict[object, Value](), dict[Value, Value]()
    kept = _inputs_of_narrow_units(graph)
    for node in graph.nodes:
        if not same.keys().isdisjoint(node.operands.values()):
            node = replace(node, operands={r: same.get(v, v) for r, v in node.operands.items()})
        is_free = node.y not in graph.outputs and node.x not in kept
        if isinstance(node.op, Activation | Pointwise) and is_free:
            first = seen.setdefault((node.op, *node.operands.values()), node.y)
            if first is not node.y:
                same[node.y] = first
                continue
        yield node


def _with_own_activations(graph: Graph) -> Iterator[Node]:
    """Narrow units do not share one, even where the model does, as after an export to ONNX."""
    kept, activations, taken = _inputs_of_narrow_units(graph), dict[Value, Node](), set[Value]()
    for node in graph.nodes:
        if isinstance(node.op, Conv) and node.x in taken:
            own = Value(node.x.type)
            yield replace(activations[node.x], results={"y": own})
            node = replace(node, operands={**node.operands, "x": own})
        elif isinstance(node.op, Conv) and node.x in activations:
            taken.add(node.x)
        elif isinstance(node.op, Activation | Pointwise) and node.x in kept:
            activations[node.y] = node
        yield node


def _with_vectors_apart(graph: Graph) -> Iterator[Node]:
    """A 1x1 convolution of frames joined with each item's vector takes the vector only once."""
    writers = {node.y: node for node in graph.nodes}
    for node in graph.nodes:
        conv, concat, weight = node.op, writers.get(node.x), node.operands.get("weight")
        is_dense = isinstance(conv, Conv) and conv.windows() == (Window(),) * 2 and conv.groups == 1
        if not (is_dense and isinstance(weight, Constant) and concat and type(concat.op) is Concat):
            yield node
            continue
        parts = [_broadcast_of(writers.get(x)) or x for x in concat.operands.values()]
        if len({x.type.is_ragged for x in parts}) == 1:
            yield node
            continue
        is_timed = np.repeat(
            [x.type.is_ragged for x in parts], [x.type.channels or 0 for x in parts]
        )
        new, sums = Graph(), []
        for has_rows in (True, False):
            some = [x for x in parts if x.type.is_ragged == has_rows]
            x = new.add(concat.layer, Concat(len(some)), *some) if len(some) > 1 else some[0]
            own = Constant(np.ascontiguousarray(weight.data[..., is_timed == has_rows]))
            assert isinstance(conv, Conv)
            sums.append((replace(conv, in_channels=own.data.shape[3]), x, own))
        vector, frames = (new.add(node.layer, *each) for each in reversed(sums))
        new.add(node.layer, _ADD_VECTOR, frames, vector, label="add")
        yield from (*new.nodes[:-1], replace(new.nodes[-1], results=node.results))


_ADD_VECTOR = Pointwise((Expr("x") + Expr("x1"),), (Extent.ITEM,))


def _broadcast_of(node: Node | None) -> Value | None:
    is_one = node and isinstance(node.op, Pointwise) and node.op.channels
    return node.operands["x1"] if node and is_one else None


def _with_pointwise_before_reshapes(graph: Graph) -> Iterator[Node]:
    """An activation after a transposed convolution goes to the convolution that computes it."""
    reshapes, kept = dict[Value, Node](), _inputs_of_narrow_units(graph)
    for node in graph.nodes:
        reshape, op = reshapes.get(node.x), node.op
        is_unary = isinstance(op, Activation) or (
            isinstance(op, Pointwise) and set(op.extents) <= {Extent.CHANNEL}
        )
        if reshape and is_unary and isinstance(reshape.op, DepthToTime):
            tables = {
                role: Constant(np.tile(value.data, reshape.op.factor))
                for role, value in node.operands.items()
                if isinstance(value, Constant)
            }
            wide = Value(reshape.x.type)
            yield replace(node, operands={"x": reshape.x, **tables}, results={"y": wide})
            node = replace(reshape, operands={"x": wide}, results=node.results)
        if isinstance(node.op, DepthToTime) and node.y not in kept:
            reshapes[node.y] = node
        yield node
