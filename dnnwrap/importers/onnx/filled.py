"""Tensors whose shape follows the input's and whose values do not: masks and positions."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dnnwrap.base import dtypes
from dnnwrap.importers.building.tensors import Unsupported, same
from dnnwrap.importers.onnx import folding, shapes, values
from dnnwrap.importers.onnx.file import File, Node, dtype_of
from dnnwrap.importers.onnx.values import Filled, Known, Rows, Sampled, Value

_BOUNDS = {"Less": True, "GreaterOrEqual": False}  # of a range against its own end
_HOLD_SIZES = (dtypes.INT32, dtypes.INT64, *dtypes.FLOATS)


def result(file: File, folder: folding.Folder, node: Node, operands: Sequence[Value]) -> Value:
    """None where the node is not of this kind."""
    op, has_sizes = node.op, any(isinstance(each, Sampled) for each in operands)
    if op == "ConstantOfShape" and has_sizes:
        given = node.attributes.get("value")
        fill = np.float32(0) if given is None else file.known(given, node.outputs[0]).array
        return Filled(values.sizes(operands[0]), Known.of(np.reshape(fill, ())))
    if op == "Range" and has_sizes:
        return _range(*operands)
    if op == "Slice" and has_sizes and isinstance(operands[0], Known):
        return _rows(*operands)
    is_spread = op in shapes.EXPANSIONS and isinstance(operands[1], Sampled)
    if not is_spread and not any(isinstance(each, Filled) for each in operands):
        return None
    x, *others = given = [values.uniform(each) for each in operands]
    if x and (resize := (shapes.RESHAPES | shapes.EXPANSIONS).get(op)):
        return replace(x, shape=resize(x.shape, *operands[1:], **node.attributes))
    if x and op == "ReduceSum" and not x.is_range:
        return _total(x, *operands[1:], **node.attributes)
    if x and op in folding.ELEMENTWISE and len(parts := [*filter(None, given)]) == len(given):
        shape = shapes.broadcast(*(each.shape for each in parts))
        is_widened = op == "Cast" and dtype_of(node.attributes["to"]) in _HOLD_SIZES
        if is_widened or not any(each.is_range for each in parts):
            [value] = folder.fold(node, [each.value for each in parts])
            return Filled(shape, value, x.is_range)
        if op in _BOUNDS and x.is_range and same(values.number(x.value), values.number(*others)):
            return Filled(shape, Known.of(np.array(_BOUNDS[op])))
    raise Unsupported("dnnwrap cannot follow it at every length")


def _range(start: Value, limit: Value, delta: Value) -> Filled:
    [end] = values.sizes(limit)
    if not (same(values.number(start), 0) and same(values.number(delta), 1) and same(end % 1, 0)):
        raise Unsupported("it counts other than from zero to a size")
    return Filled([end.astype(np.int64)], limit, is_range=True)


def _rows(
    table: Known, starts: Value, ends: Value, axes: Value = None, steps: Value = None
) -> Rows:
    shape: list[Value] = list(table.shape)
    first, *others = values.sizes(ends)
    is_start = values.integers(starts) == [0] and values.integers(steps) in ([], [1])
    if others or not is_start or np.any(first < 1):
        raise Unsupported("it takes other than the first rows of a table")
    [axis] = shapes.axes_of(axes, len(shape)) or [0]
    shape[axis] = first
    return Rows(shape, table)


def _total(
    x: Filled, axes: Value = None, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Filled:
    dims = shapes.reduced(x.shape, axes, noop_with_empty_axes)
    total = values.samples(x.value) * math.prod(x.shape[dim] for dim in dims)
    kept = [(n, size) for n, size in enumerate(x.shape) if keepdims or n not in dims]
    return Filled([1 if n in dims else size for n, size in kept], values.sampled(total, x.dtype))
