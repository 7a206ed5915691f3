"""Fusion of nodes that always run as one. Joins that only timing can decide are left to tuning."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dnnwrap.base import dtypes
from dnnwrap.ir.function import ADD, MUL
from dnnwrap.ir.graph import Constant, Epilogue, Graph, Node, Value
from dnnwrap.ir.op import Op
from dnnwrap.ir.window import Window
from dnnwrap.ops.conv import Conv
from dnnwrap.ops.elementwise import Elementwise
from dnnwrap.ops.movement import Copy, Flatten, Pack, Unpack
from dnnwrap.ops.norms import BatchNorm
from dnnwrap.ops.padding import Pad
from dnnwrap.ops.pointwise import Activation, Add, AddPositions, Bias, EpilogueOp, Normalize
from dnnwrap.passes import pointwise


def fuse(graph: Graph) -> Graph:
    """A node takes in the producer of an operand that nothing else reads, in its own place."""
    readers = graph.readers()
    places = {node.y: index for index, node in enumerate(graph.nodes)}
    fused: dict[Value, Node] = {}  # by result, in running order

    def rank(x: Value) -> tuple[bool, int]:
        """A sum prefers a convolution, and then its later operand, since that moves nothing."""
        return x in fused and fused[x].op.convolves, places.get(x, -1)

    def merges(node: Node) -> Iterator[tuple[Value, Node | None]]:
        for each in _operand_orders(node, rank):
            if each.x in fused and readers[each.x] == 1:
                yield from ((each.x, pattern(fused[each.x], each)) for pattern in _PATTERNS)

    for node in _side_outputs_early(graph.nodes, places):
        if isinstance(node.op, EpilogueOp):
            node = replace(node, labels=(), epilogue=node.op.epilogue, epilogue_labels=node.labels)
        while found := next(((x, merged) for x, merged in merges(node) if merged), None):
            del fused[found[0]]
            node = found[1]
        fused[node.y] = node
    merged = pointwise.merged(graph.with_nodes(fused.values()))
    return merged.with_nodes(map(_lowered, merged.nodes))


def as_epilogue(
    op: Elementwise, operands: Sequence[Value], producers: Mapping[Value, Op]
) -> tuple[Op, Sequence[Value]]:
    """The same work as a part of a convolution's epilogue, where it is one, with its operands."""
    if any(each.type.dtype != op.dtype for each in operands) or op.function.outputs > 1:
        return op, operands
    is_open = [isinstance(producers.get(each), Conv | Bias | Add) for each in operands]
    if op.function == ADD:
        for x, other in ((0, 1),) if op.by_channel else ((1, 0), (0, 1)):
            dims, ordered = op.dims[x], (operands[x], operands[other])
            if is_open[x] and op.dims[other] == dims:
                return Add(), ordered
            per_channel = (1, *dims[1:2], *[1] * (len(dims) - 2))
            if is_open[x] and (op.by_channel or op.dims[other] == per_channel):
                return Bias(), ordered
    # As an activation, a sum or a product with a number would need a compiler on the CPU.
    elif is_open == [True] and op.function.source not in (ADD.source, MUL.source):
        return Activation(op.function) if op.dtype in dtypes.COMPUTED else op, operands
    return op, operands


def _lowered(node: Node) -> Node:
    op = node.op.lowered(node.x.type)
    return node if op is node.op else replace(node, op=op)


def _side_outputs_early(nodes: Sequence[Node], places: Mapping[Value, int]) -> list[Node]:
    """Each right after the node that it reads, with which tuning may then join it."""

    def place(node: Node) -> float:
        own = places[node.y]
        return places.get(node.x, own) + 0.5 if node.op.is_side_output else own

    return sorted(nodes, key=place)


def _operand_orders(node: Node, rank: Callable[[Value], Any]) -> list[Node]:
    """A sum joins either of its operands."""
    if not isinstance(node.op, Add):
        return [node]
    swapped = {**node.operands, "x": node.operands["residual"], "residual": node.x}
    both = [node, replace(node, operands=swapped)]
    return sorted(both, key=lambda each: rank(each.x), reverse=True)


def _with_epilogue(first: Node, second: Node) -> Node | None:
    if not (first.op.takes_epilogue and isinstance(second.op, EpilogueOp)):
        return None
    if (epilogue := first.epilogue.then(second.epilogue)) is None:
        return None
    return replace(
        first,
        operands={**second.operands, **first.operands},
        results=second.results,
        epilogue=epilogue,
        epilogue_labels=first.epilogue_labels + second.epilogue_labels,
    )


def _with_batch_norm(first: Node, second: Node) -> Node | None:
    """A batch norm after a conv is the same conv with other weights."""
    if not (isinstance(first.op, Conv) and isinstance(second.op, BatchNorm)):
        return None
    operands = {**second.operands, **first.operands}
    given = {role: each for role, each in operands.items() if isinstance(each, Constant)}
    if first.epilogue.activation or len(given) < len(operands) - 1:
        return None
    exact = {role: each.precise.astype(np.float64) for role, each in given.items()}
    mean, scale = exact["statistics"][0, 0]
    dtype = given["weight"].data.dtype
    with np.errstate(all="ignore"):
        weight = exact["weight"] * scale[:, None, None, None]
        bias = (exact.get("bias", 0) - mean) * scale + exact["shift"]
        folded = {"weight": Constant(weight.astype(dtype)), "bias": Constant(bias.astype(dtype))}
        # Not np.linalg.norm, whose BLAS wakes threads for each layer.
        lost = np.square(folded["weight"].data.astype(np.float64) - weight).sum()
        is_in_range = lost <= float(np.spacing(dtype.type(1))) ** 2 * np.square(weight).sum()
    if not is_in_range or not np.isfinite(folded["bias"].data).all():
        return None  # they overflow or underflow, which the norm's own float32 does not
    return replace(
        first,
        operands={"x": first.x, **folded},
        results=second.results,
        epilogue=Epilogue(bias=True),
        epilogue_labels=first.epilogue_labels + second.labels,
    )


def _within(first: Node, second: Node, op: Op, **operands: Value) -> Node:
    """The second node as `op`, which reads what the first did."""
    merged = {**second.operands, **first.operands, **operands}
    return replace(second, op=op, operands=merged, labels=first.labels + second.labels)


def _with_pad(first: Node, second: Node) -> Node | None:
    pad, conv = first.op, second.op
    if not (isinstance(pad, Pad) and isinstance(conv, Conv)) or first.epilogue:
        return None
    if pad.mode != "zeros" or not (pad.rows.is_plain and pad.columns.is_plain):
        return None
    rows, columns = (
        replace(own, before=own.before + more.before, after=own.after + more.after)
        for own, more in zip(conv.windows(), pad.windows(), strict=True)
    )
    return _within(first, second, replace(conv, rows=rows, columns=columns))


def _with_flatten(first: Node, second: Node) -> Node | None:
    """A dense conv of flattened frames is a conv whose kernel spans all the columns."""
    flatten, conv, weight = first.op, second.op, second.operands.get("weight")
    if not (isinstance(flatten, Flatten) and isinstance(conv, Conv)):
        return None
    if not isinstance(weight, Constant) or conv.groups != 1 or conv.columns != Window():
        return None
    channels = conv.in_channels // flatten.columns

    def permuted(values: NDArray[Any]) -> NDArray[Any]:
        by_channel = values.reshape(conv.out_channels, conv.rows.size, channels, flatten.columns)
        return np.ascontiguousarray(by_channel.transpose(0, 1, 3, 2))

    unrounded = None if weight.unrounded is None else permuted(weight.unrounded)
    wide = replace(conv, in_channels=channels, columns=Window(flatten.columns))
    return _within(first, second, wide, weight=Constant(permuted(weight.data), unrounded))


def _pack_with_normalize(first: Node, second: Node) -> Node | None:
    if first.op != Pack() or not isinstance(second.op, Normalize):
        return None
    return replace(_within(first, second, Pack(True)), labels=second.labels + first.labels)


def _cast_with_normalize(first: Node, second: Node) -> Node | None:
    """Features are normalized before they are rounded, as when they are packed."""
    cast = Copy(second.x.type.dtype)
    if first.op != cast or first.epilogue or not isinstance(second.op, Normalize):
        return None
    merged = _within(first, second, replace(cast, normalize=True))
    return replace(merged, labels=second.labels + first.labels)


def _unpack_with_positions(first: Node, second: Node) -> Node | None:
    if not isinstance(first.op, AddPositions) or not isinstance(unpack := second.op, Unpack):
        return None
    if unpack != Unpack(is_planar=unpack.is_planar):
        return None
    return replace(_within(first, second, replace(unpack, positions=True)), layer=first.layer)


_PATTERNS = (
    *(_with_epilogue, _with_batch_norm, _with_pad, _with_flatten),
    *(_pack_with_normalize, _cast_with_normalize, _unpack_with_positions),
)
