"""Each ONNX op that we have, as calls of a builder.

A row takes the builder, the node's inputs in order, and its attributes by name. So an attribute
that a row does not know is never ignored.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from dnnwrap.base import dtypes
from dnnwrap.importers.building import arithmetic, convolution, movement, norms, statistics
from dnnwrap.importers.building.arithmetic import activation, unary
from dnnwrap.importers.building.builder import Builder
from dnnwrap.importers.building.tensors import Constant, Size, Tensor, Unsupported, fixed, same
from dnnwrap.importers.onnx import pointwise, shapes, values, windows
from dnnwrap.importers.onnx.file import dtype_of
from dnnwrap.importers.onnx.values import Known, Reshaped, Value, constant, decimal, optional

Row = Callable[..., Any]

CONVOLUTIONS = ("Conv", "ConvTranspose")
_PAD_MODES = {"constant": "zeros", "reflect": "reflect", "edge": "replicate"}


def _gemm(
    b: Builder,
    x: Tensor,
    weight: Value,
    bias: Value = None,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    if transA:
        raise Unsupported("it transposes its input")
    matrix = constant(weight)
    matrix = matrix if transB else matrix.mapped(np.transpose, *matrix.shape[::-1])
    if alpha != 1:
        matrix = matrix.mapped(lambda w: w.astype(np.float64) * alpha)
    y = convolution.linear(b, x, matrix, None)
    if bias is not None and beta != 1:
        bias = Known.of(constant(bias).read(None).astype(np.float64) * beta)
    return y if bias is None else pointwise.binary("add", b, y, bias)


def _matmul(b: Builder, x: Tensor, weight: Value) -> Tensor:
    return _gemm(b, x, weight)


def _batch_norm(
    b: Builder,
    x: Tensor,
    *weights: Value,
    epsilon: float = 1e-5,
    momentum: float = 0,
    training_mode: int = 0,
) -> Tensor:
    if training_mode:
        raise Unsupported("it uses the statistics of the batch")
    scale, bias, mean, variance = map(constant, weights)
    return norms.batch_norm(b, x, scale, bias, mean, variance, decimal(epsilon))


def _group_norm(
    b: Builder,
    x: Tensor,
    scale: Value,
    bias: Value,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    channels = fixed(x.shape[1], "number of channels")

    def by_channel(given: Value, idle: float) -> Constant | None:
        """It may have a value for each group. An exporter applies the real ones afterwards."""
        table = constant(given)
        if table.shape not in ((num_groups,), (channels,)):
            raise Unsupported("its weights are not one for each channel")
        if (table.read(None) == idle).all():
            return None
        return table.mapped(lambda w: w.repeat(channels // len(w)), channels)

    weights = by_channel(scale, 1), by_channel(bias, 0)
    return norms.group_norm(b, x, num_groups, *weights, decimal(epsilon))


def _instance_norm(
    b: Builder, x: Tensor | Reshaped, scale: Value, bias: Value, epsilon: float = 1e-5
) -> Tensor | Reshaped:
    """On (batch, groups, the rest), it is how a group norm is exported."""
    shape, groups = x.shape, fixed(x.shape[1], "number of channels")
    if isinstance(x, Reshaped) or "C" in "".join(x.axes[2:]):
        whole = x.x if isinstance(x, Reshaped) else x
        rest = math.prod(shape[1:]) // whole.channels
        x = movement.reshape(b, whole, [shape[0], whole.channels, rest])
    return _reshaped(b, _group_norm(b, x, scale, bias, groups, epsilon), shape)


def _over_last(
    norm: Row,
    count: int,
    b: Builder,
    x: Tensor,
    *weights: Value,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    if shapes.axis_of(axis, len(x.axes)) != len(x.axes) - 1:
        raise Unsupported("it normalizes over more than the channels")
    given = [optional(each) for each in (*weights, None)[:count]]
    if any(
        each and not (len(each.shape) == 1 and same(*each.shape, x.shape[-1])) for each in given
    ):
        raise Unsupported("its weights are not one for each channel")
    return norm(b, x, *given, decimal(epsilon))


def _pad(
    b: Builder,
    x: Tensor,
    pads: Value,
    value: Value = None,
    axes: Value = None,
    mode: str = "constant",
) -> Tensor:
    if mode not in _PAD_MODES or not (value is None or same(values.number(value), 0)):
        raise Unsupported("it pads with something other than zeros, a reflection or the edge")
    sides, dims = values.sizes(pads), shapes.axes_of(axes, len(x.axes)) or range(len(x.axes))
    if mode != "constant" and any(np.any(each < 0) for each in sides):
        raise Unsupported("it crops, and also pads with the input's own values")
    pairs = zip(sides[: len(dims)], sides[len(dims) :], strict=True)
    return movement.pad(b, x, dict(zip(dims, pairs, strict=True)), _PAD_MODES[mode])


def _narrow(b: Builder, x: Tensor, dim: int, start: Size, stop: Size) -> Tensor:
    if np.any(start >= stop):
        raise Unsupported("its result is empty")
    return movement.narrow(b, x, dim, start, stop)


def _slice(
    b: Builder, x: Tensor, starts: Value, ends: Value, axes: Value = None, steps: Value = None
) -> Tensor:
    if any(step != 1 for step in values.integers(steps)):
        raise Unsupported("it has a step")
    bounds = list(zip(values.sizes(starts), values.sizes(ends), strict=True))
    dims = shapes.axes_of(axes, len(x.axes)) or range(len(bounds))
    for dim, pair in zip(dims, bounds, strict=True):
        x = _narrow(b, x, dim, *(shapes.index_within(each, x.shape[dim]) for each in pair))
    return x


def _gather(b: Builder, x: Tensor, indices: Value, axis: int = 0) -> Tensor:
    dim, chosen = shapes.axis_of(axis, len(x.axes)), values.integers(indices)
    size = fixed(x.shape[dim], "axis")
    start = shapes.axis_of(chosen[0], size)
    is_run = [shapes.axis_of(n, size) for n in chosen] == [*range(start, start + len(chosen))]
    if len(indices.shape) > 1 or not is_run:
        raise Unsupported("it picks other than neighbours")
    y = _narrow(b, x, dim, start, start + len(chosen))
    return y if indices.shape else replace(y, axes=y.axes[:dim] + y.axes[dim + 1 :])


def _split(
    b: Builder, x: Tensor, split: Value = None, axis: int = 0, num_outputs: int = 1
) -> list[Tensor]:
    dim = shapes.axis_of(axis, len(x.axes))
    total = fixed(x.shape[dim], "axis")
    bounds = [0, *itertools.accumulate(values.integers(split))]
    if split is None:
        bounds = [*range(0, total, math.ceil(total / num_outputs)), total]
    if bounds[-1] != total or len(bounds) != num_outputs + 1:
        raise Unsupported("its parts do not make up its axis")
    return [_narrow(b, x, dim, *pair) for pair in itertools.pairwise(bounds)]


def _concat(b: Builder, *parts: Value, axis: int) -> Tensor:
    if not all(isinstance(each, Tensor) for each in parts):
        raise Unsupported("one of the tensors that it joins does not depend on the input")
    return movement.concat(b, parts, shapes.axis_of(axis, len(parts[0].axes)))


def _transpose(b: Builder, x: Tensor, perm: Sequence[int] = ()) -> Tensor:
    dims = range(len(x.axes))
    if perm and sorted(perm) != [*dims]:
        raise Unsupported("its perm is not an order of its input's axes")
    return movement.permute(x, perm or dims[::-1])


def _reshaped(b: Builder, x: Tensor, shape: shapes.Shape) -> Tensor | Reshaped:
    try:
        return movement.reshape(b, x, shape)
    except Unsupported:
        return Reshaped(shape, x)


def _reshape(resize: Row, b: Builder, x: Tensor | Reshaped, *given: Value, **named: Any) -> Value:
    return _reshaped(b, x.x if isinstance(x, Reshaped) else x, resize(x.shape, *given, **named))


def _expand(resize: Row, b: Builder, x: Tensor, shape: Value) -> Tensor:
    return movement.expand(b, x, resize(x.shape, shape))


def _reduce(
    how: Row,
    b: Builder,
    x: Tensor,
    axes: Value = None,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Tensor:
    dims = shapes.reduced(x.shape, axes, noop_with_empty_axes)
    return how(b, x, dims, bool(keepdims)) if dims else x


def _cast(b: Builder, x: Tensor, to: int, **for_eight_bits: Any) -> Tensor:
    if (dtype := dtype_of(to)) not in dtypes.FLOATS:
        raise Unsupported(f"it gives {dtype}")
    return x


def _dropout(
    b: Builder, x: Tensor, ratio: Value = None, training_mode: Value = None, seed: int = 0
) -> Tensor:
    if training_mode is not None and not same(values.number(training_mode), 0):
        raise Unsupported("it is in training mode")
    return x


def _gelu(b: Builder, x: Tensor, approximate: str = "none") -> Tensor:
    return activation(b, x, {"none": "gelu", "tanh": "gelu_tanh"}[approximate])


def _selu(
    b: Builder, x: Tensor, alpha: float = arithmetic.SELU[0], gamma: float = arithmetic.SELU[1]
) -> Tensor:
    return arithmetic.elu(b, x, decimal(alpha), decimal(gamma))


def _swish(b: Builder, x: Tensor, alpha: float = 1) -> Tensor:
    formula = f"x * sigmoid({decimal(alpha)!r} * x)"
    return activation(b, x, "silu") if alpha == 1 else unary(b, x, "swish", formula)


def _named(row: Row, name: str, *more: Any) -> Row:
    return lambda b, x: row(b, x, name, *more)


# Any operand of these may be the one that depends on the input.
ARITHMETIC: dict[str, Row] = {
    **{op: partial(pointwise.binary, op.lower()) for op in ("Add", "Sub", "Mul", "Div", "Pow")},
    "Sum": partial(pointwise.variadic, "add"),
    "Max": partial(pointwise.variadic, "maximum"),
    "Min": partial(pointwise.variadic, "minimum"),
    "Mean": pointwise.mean,
    "Greater": pointwise.greater,
    "Less": lambda b, one, other: pointwise.greater(b, other, one),
    "Where": pointwise.where,
    "Concat": _concat,
}
# The first operand of these may also be a Reshaped.
OF_ANY_SHAPE: dict[str, Row] = {
    **{op: partial(_reshape, resize) for op, resize in shapes.RESHAPES.items()},
    "InstanceNormalization": _instance_norm,
}
OPS: dict[str, Row] = {
    **ARITHMETIC,
    **OF_ANY_SHAPE,
    "Conv": windows.conv,
    "ConvTranspose": windows.conv_transpose,
    "Gemm": _gemm,
    "MatMul": _matmul,
    "MaxPool": windows.max_pool,
    "AveragePool": windows.average_pool,
    "GlobalAveragePool": windows.global_average_pool,
    "BatchNormalization": _batch_norm,
    "GroupNormalization": _group_norm,
    "LayerNormalization": partial(_over_last, norms.layer_norm, 2),
    "RMSNormalization": partial(_over_last, norms.rms_norm, 1),
    "Pad": _pad,
    "Slice": _slice,
    "Gather": _gather,
    "Split": _split,
    "Transpose": _transpose,
    **{op: partial(_expand, resize) for op, resize in shapes.EXPANSIONS.items()},
    "ReduceMean": partial(_reduce, statistics.mean),
    "ReduceSum": partial(_reduce, statistics.total),
    "Softmax": lambda b, x, axis=-1: statistics.softmax(x, shapes.axis_of(axis, len(x.axes))),
    "Cast": _cast,
    "Dropout": _dropout,
    **{
        op: _named(activation, op.lower())
        for op in ("Relu", "Tanh", "Sigmoid", "HardSwish", "Mish")
    },
    "Gelu": _gelu,
    "Swish": _swish,
    "LeakyRelu": lambda b, x, alpha=0.01: arithmetic.leaky_relu(b, x, decimal(alpha)),
    "PRelu": partial(pointwise.binary, "prelu"),
    "Elu": lambda b, x, alpha=1: arithmetic.elu(b, x, decimal(alpha)),
    "Celu": lambda b, x, alpha=1: arithmetic.elu(b, x, decimal(alpha), 1, 1 / decimal(alpha)),
    "Selu": _selu,
    "Softplus": lambda b, x: arithmetic.softplus(b, x, 1, 20),
    "HardSigmoid": pointwise.hard_sigmoid,
    "Clip": pointwise.clip,
    **{op: _named(unary, op.lower()) for op in ("Sin", "Cos", "Exp", "Log", "Sqrt", "Abs", "Erf")},
    "Neg": _named(unary, "neg", "-x"),
    "Reciprocal": _named(unary, "reciprocal", "1 / x"),
}
