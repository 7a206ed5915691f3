"""Each ATen op that we have, as calls of a builder.

A row takes the builder and the op's arguments in its schema's order.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from dnnwrap.importers.building import arithmetic, convolution, movement, norms, statistics
from dnnwrap.importers.building.arithmetic import activation, binary, unary
from dnnwrap.importers.building.builder import Builder
from dnnwrap.importers.building.tensors import (
    Constant,
    Size,
    Tensor,
    Unsupported,
    at_example,
    fixed,
    is_fixed,
    same,
)
from dnnwrap.ir.window import Window

Row = Callable[..., Any]

IDENTITIES = ("alias", "detach", "clone", "contiguous", "lift_fresh_copy")
CASTS = ("to", "_to_copy", "type_as")
# These need only the shape of their result.
RESHAPES = (
    *("view", "reshape", "_unsafe_view", "view_as", "reshape_as"),
    *("flatten", "unflatten", "squeeze", "unsqueeze"),
)
EXPANSIONS = ("expand", "expand_as", "broadcast_to")
_PAD_MODES = {"constant": "zeros", "reflect": "reflect", "replicate": "replicate"}


def _each(values: Sequence[int], rank: int) -> list[int]:
    return [fixed(values[dim % len(values)], "window") for dim in range(rank)]


def _windows(kernel: Sequence[int], stride: Any, padding: Any, dilation: Any) -> list[Window]:
    rank = len(kernel)
    windows = [*map(Window, kernel, _each(stride or kernel, rank), _each(dilation, rank))]
    if isinstance(padding, str):
        totals = [(each.extent - 1) * (padding == "same") for each in windows]
    else:
        totals = [2 * each for each in _each(padding, rank)]
    return [
        replace(each, before=total // 2, after=total - total // 2)
        for each, total in zip(windows, totals, strict=True)
    ]


def _conv(b: Builder, x: Tensor, weight: Constant, bias: Any, *sizes: Any) -> Tensor:
    stride, padding, dilation, groups = sizes
    return _convolution(b, x, weight, bias, stride, padding, dilation, False, (), groups)


def _conv_transpose(b: Builder, x: Tensor, weight: Constant, bias: Any, *sizes: Any) -> Tensor:
    stride, padding, extra, groups, dilation = sizes
    return _convolution(b, x, weight, bias, stride, padding, dilation, True, extra, groups)


def _convolution(b: Builder, x: Tensor, weight: Constant, bias: Any, *sizes: Any) -> Tensor:
    stride, padding, dilation, is_transposed, extra, groups = sizes[:6]
    windows = _windows(weight.shape[2:], stride, padding, dilation)
    output_padding = _each(extra, len(windows)) if is_transposed else None
    return convolution.conv(b, x, weight, bias, windows, fixed(groups, "groups"), output_padding)


def _matmul(b: Builder, x: Tensor, weight: Constant) -> Tensor:
    return convolution.linear(b, x, weight.mapped(np.transpose, *weight.shape[::-1]), None)


def _max_pool(rank: int, b: Builder, x: Tensor, kernel: Any, *sizes: Any) -> Tensor:
    *geometry, ceil_mode = sizes
    windows = _windows(_each(kernel, rank), *geometry)
    return convolution.pool(b, x, "max", windows, ceil_mode=ceil_mode)


def _avg_pool(rank: int, b: Builder, x: Tensor, kernel: Any, *sizes: Any) -> Tensor:
    windows = _windows(_each(kernel, rank), sizes[0], sizes[1], [1])
    names = ("ceil_mode", "count_include_pad", "divisor_override")
    return convolution.pool(b, x, "avg", windows, **dict(zip(names, sizes[2:], strict=False)))


def _adaptive_pool(b: Builder, x: Tensor, size: Sequence[Size]) -> Tensor:
    dims = [dim for dim in range(-len(size), 0) if not same(size[dim], x.shape[dim])]
    if not all(same(size[dim], 1) for dim in dims):
        raise Unsupported("it pools to a size other than one")
    return statistics.mean(b, x, dims, True)


def _batch_norm(b: Builder, x: Tensor, *given: Any) -> Tensor:
    weight, bias, mean, var, is_training, _, eps, _ = given
    if is_training or mean is None:
        raise Unsupported("it uses the statistics of the batch")
    return norms.batch_norm(b, x, weight, bias, mean, var, eps)


def _instance_norm(b: Builder, x: Tensor, *given: Any) -> Tensor:
    weight, bias, mean, var, uses_input, _, eps, _ = given
    if not uses_input:
        return norms.batch_norm(b, x, weight, bias, mean, var, eps)
    return norms.group_norm(b, x, fixed(x.shape[1], "number of channels"), weight, bias, eps)


def _over_last(norm: Row, count: int, b: Builder, x: Tensor, shape: Any, *given: Any) -> Tensor:
    if len(shape) != 1:
        raise Unsupported("it normalizes over more than the channels")
    return norm(b, x, *given[:count])


def _pad(b: Builder, x: Tensor, sides: Sequence[Size], mode: str, value: Any = None) -> Tensor:
    if mode not in _PAD_MODES or (value is not None and not same(value, 0)):
        raise Unsupported("it pads with something other than zeros, a reflection or the edge")
    pairs = zip(sides[::2], sides[1::2], strict=True)
    return movement.pad(b, x, {-1 - dim: pair for dim, pair in enumerate(pairs)}, _PAD_MODES[mode])


def _slice(b: Builder, x: Tensor, dim: int, start: Any, stop: Any, step: Size) -> Tensor:
    size = x.shape[dim]

    def within(index: Any, default: Size) -> Size:
        if index is None or at_example(index) >= 2**62:
            return default if index is None else size
        index = index + size if at_example(index) < 0 else index
        return np.clip(index, 0, size) if is_fixed(size) else index

    if not same(step, 1):
        raise Unsupported("it has a step")
    return movement.narrow(b, x, dim, within(start, 0), within(stop, size))


def _select(b: Builder, x: Tensor, dim: int, index: Size) -> Tensor:
    start = fixed(index, "index") % fixed(x.shape[dim], "axis")
    y, dim = movement.narrow(b, x, dim, start, start + 1), x.index(dim)
    return replace(y, axes=y.axes[:dim] + y.axes[dim + 1 :])


def _split(b: Builder, x: Tensor, sizes: Any, dim: int) -> list[Tensor]:
    total = fixed(x.shape[dim], "axis")
    if isinstance(sizes, list):
        bounds = [0, *itertools.accumulate(sizes)]
    else:
        bounds = [*range(0, total, fixed(sizes, "size")), total]
    return [movement.narrow(b, x, dim, *pair) for pair in itertools.pairwise(bounds)]


def _chunk(b: Builder, x: Tensor, count: int, dim: int) -> list[Tensor]:
    return _split(b, x, math.ceil(fixed(x.shape[dim], "axis") / count), dim)


def _swap(b: Builder, x: Tensor, one: int = -2, other: int = -1) -> Tensor:
    dims = list(range(len(x.axes)))
    dims[one], dims[other] = dims[other], dims[one]
    return movement.permute(x, dims)


def _movedim(b: Builder, x: Tensor, source: Any, target: Any) -> Tensor:
    sizes = np.moveaxis(np.empty(range(len(x.axes))), source, target).shape
    return movement.permute(x, sizes)


def _repeat(b: Builder, x: Tensor, counts: Sequence[Size]) -> Tensor:
    shape = [1] * (len(counts) - len(x.axes)) + x.shape
    return movement.expand(b, x, [size * n for size, n in zip(shape, counts, strict=True)])


def _dims(x: Tensor, dims: Any) -> Sequence[int]:
    return dims if isinstance(dims, list) and dims else range(len(x.axes))


def _reduce(how: Row, b: Builder, x: Tensor, dims: Any = None, keeps: Any = False, *_: Any) -> Any:
    return how(b, x, _dims(x, dims), keeps)


def _variance(b: Builder, x: Tensor, *given: Any) -> Tensor:
    dims, correction, keeps = given if len(given) == 3 else (None, *given, False)
    correction = 1 if correction is None else correction
    return statistics.variance(b, x, _dims(x, dims), bool(keeps), correction)


def _std(b: Builder, x: Tensor, *given: Any) -> Tensor:
    return unary(b, _variance(b, x, *given), "sqrt")


def _with_mean(row: Row, b: Builder, x: Tensor, *given: Any) -> list[Tensor]:
    return [row(b, x, *given), statistics.mean(b, x, _dims(x, given[0]), given[-1])]


def _sum(op: str, b: Builder, one: Any, other: Any, alpha: Any = 1) -> Tensor:
    if isinstance(other, Tensor):
        other = binary(b, "mul", other, alpha)
    elif alpha != 1:
        other = other.mapped(lambda w: w * alpha) if isinstance(other, Constant) else other * alpha
    return binary(b, op, one, other)


def _div(b: Builder, one: Any, other: Any, rounding: str | None = None) -> Tensor:
    if rounding:
        raise Unsupported("it rounds")
    return binary(b, "div", one, other)


def _clamp(b: Builder, x: Any, low: Any, high: Any) -> Tensor:
    x = x if low is None else binary(b, "maximum", x, low)
    return x if high is None else binary(b, "minimum", x, high)


def _masked_fill(b: Builder, x: Any, mask: Any, value: Any) -> Tensor:
    if isinstance(mask, Tensor | Constant) or np.any(mask) or not isinstance(x, Tensor):
        raise Unsupported("it has a mask")
    return x


def _prelu(b: Builder, x: Tensor, weight: Constant) -> Tensor:
    shape = (math.prod(weight.shape), *[1] * (len(x.axes) - 2))
    return binary(b, "prelu", x, weight.mapped(lambda w: w.reshape(shape), *shape))


def _named(row: Row, name: str, *more: Any) -> Row:
    return lambda b, x: row(b, x, name, *more)


def _binary(op: str) -> Row:
    return lambda b, one, other: binary(b, op, one, other)


# Any operand of these may be a tensor, a constant or a number.
ARITHMETIC: dict[str, Row] = {
    "add": partial(_sum, "add"),
    "sub": partial(_sum, "sub"),
    "rsub": lambda b, one, other, alpha: _sum("sub", b, other, one, alpha),
    **dict.fromkeys(("div", "divide", "true_divide"), _div),
    **{name: _binary(name) for name in ("mul", "pow", "maximum", "minimum")},
    "multiply": _binary("mul"),
    **dict.fromkeys(("clamp", "clip", "hardtanh"), _clamp),
    "clamp_min": _binary("maximum"),
    "clamp_max": _binary("minimum"),
    "masked_fill": _masked_fill,
}
# The first operand of these is the tensor, and any others are constants.
LAYERS: dict[str, Row] = {
    **dict.fromkeys(("conv1d", "conv2d"), _conv),
    **dict.fromkeys(("conv_transpose1d", "conv_transpose2d"), _conv_transpose),
    **dict.fromkeys(("convolution", "_convolution"), _convolution),
    "linear": convolution.linear,
    "matmul": _matmul,
    **{f"max_pool{rank}d": partial(_max_pool, rank) for rank in (1, 2)},
    **{f"avg_pool{rank}d": partial(_avg_pool, rank) for rank in (1, 2)},
    **dict.fromkeys(("adaptive_avg_pool1d", "adaptive_avg_pool2d"), _adaptive_pool),
    "batch_norm": _batch_norm,
    "instance_norm": _instance_norm,
    "group_norm": lambda b, x, *given: norms.group_norm(b, x, *given[:4]),
    "layer_norm": partial(_over_last, norms.layer_norm, 3),
    "rms_norm": partial(_over_last, norms.rms_norm, 2),
    "glu": norms.glu,
    "pad": _pad,
    "constant_pad_nd": lambda b, x, sides, value: _pad(b, x, sides, "constant", value),
    "slice": _slice,
    "narrow": lambda b, x, dim, start, n: _slice(
        b, _slice(b, x, dim, start, None, 1), dim, 0, n, 1
    ),
    "select": _select,
    **dict.fromkeys(("split", "split_with_sizes"), _split),
    "chunk": _chunk,
    **dict.fromkeys(("cat", "concat", "concatenate"), movement.concat),
    "hstack": lambda b, parts: movement.concat(b, parts, 1),
    **dict.fromkeys(("transpose", "swapaxes", "swapdims", "mT", "t"), _swap),
    "permute": lambda b, x, dims: movement.permute(x, dims),
    **dict.fromkeys(("movedim", "moveaxis"), _movedim),
    "repeat": _repeat,
    "mean": partial(_reduce, statistics.mean),
    "sum": partial(_reduce, statistics.total),
    "var": _variance,
    "std": _std,
    "var_mean": partial(_with_mean, _variance),
    "std_mean": partial(_with_mean, _std),
    **dict.fromkeys(("softmax", "_softmax"), lambda b, x, dim, _: statistics.softmax(x, dim)),
    **{
        name: _named(activation, name)
        for name in ("relu", "silu", "tanh", "sigmoid", "hardswish", "mish")
    },
    "gelu": lambda b, x, form: activation(b, x, "gelu" if form == "none" else "gelu_tanh"),
    "leaky_relu": arithmetic.leaky_relu,
    "prelu": _prelu,
    "elu": arithmetic.elu,
    "celu": lambda b, x, alpha: arithmetic.elu(b, x, alpha, 1, 1 / alpha),
    "selu": lambda b, x: arithmetic.elu(b, x, *arithmetic.SELU),
    "relu6": lambda b, x: _clamp(b, x, 0, 6),
    "hardsigmoid": _named(unary, "hardsigmoid", "minimum(maximum(x + 3, 0), 6) / 6"),
    "softplus": arithmetic.softplus,
    **{name: _named(unary, name) for name in ("sin", "cos", "exp", "log", "log1p", "sqrt")},
    **{name: _named(unary, name) for name in ("abs", "erf")},
    "neg": _named(unary, "neg", "-x"),
    "square": _named(unary, "square", "x * x"),
    "reciprocal": _named(unary, "reciprocal", "1 / x"),
    "rsqrt": _named(unary, "rsqrt", "1 / sqrt(x)"),
}
