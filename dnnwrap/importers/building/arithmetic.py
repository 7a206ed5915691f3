"""Pointwise ops. Each is a small layer, which the passes join to its neighbours."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from dnnwrap.importers.building import spelled_norms, statistics
from dnnwrap.importers.building.builder import Builder
from dnnwrap.importers.building.tensors import (
    Constant,
    Size,
    Step,
    Tensor,
    Unsupported,
    at_example,
    is_fixed,
    partial_step,
    same,
)
from dnnwrap.nn.layers.activations import SNAKE_EPS, LeakyReLU, Snake
from dnnwrap.nn.layers.branches import Combine
from dnnwrap.nn.layers.formula import Formula
from dnnwrap.nn.layers.frames import Activation, Normalize, Positions

Operand = Any  # a Tensor, a Constant, or a number, which may be samples as a size is

SELU = 1.6732632423543772, 1.0507009873554805  # its alpha and its scale
_FORMULAS = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "{} / {}",
    "pow": "{} ** {}",
    "maximum": "maximum({}, {})",
    "minimum": "minimum({}, {})",
    "prelu": "if_positive({0}, {0}, {0} * {1})",
}
_COMMUTING = ("add", "mul", "maximum", "minimum")
_IDLE = {
    "add": 0,
    "sub": 0,
    "mul": 1,
    "div": 1,
    "pow": 1,
    "maximum": -math.inf,
    "minimum": math.inf,
}


def activation(b: Builder, x: Tensor, name: str) -> Tensor:
    return x.holding(b.add(name, (x.step,), Activation(name, b.dtype), x.step))


def leaky_relu(b: Builder, x: Tensor, slope: float) -> Tensor:
    return x.holding(b.add("leaky_relu", (), LeakyReLU(slope, b.dtype), x.step))


def elu(b: Builder, x: Tensor, alpha: float, scale: float = 1, input_scale: float = 1) -> Tensor:
    if (alpha, scale, input_scale) == (1, 1, 1):
        return activation(b, x, "elu")
    if input_scale <= 0:
        raise Unsupported("its scale is not positive")
    negative = f"{alpha * scale!r} * elu({input_scale!r} * x)"
    return unary(b, x, "elu", f"if_positive(x, {scale!r} * x, {negative})")


def softplus(b: Builder, x: Tensor, beta: float, threshold: float) -> Tensor:
    curve = f"log1p(exp({beta!r} * x)) / {beta!r}"
    return unary(b, x, "softplus", f"if_positive({beta!r} * x - {threshold!r}, x, {curve})")


def unary(b: Builder, x: Tensor, op: str, formula: str = "") -> Tensor:
    """A formula of x, or else the function that `op` names."""
    if found := spelled_norms.continued(b, op, x):
        return found
    if op in ("sqrt", "rsqrt") and (deviation := statistics.deviation(b, x.step)):
        root = x.holding(deviation)
        return root if op == "sqrt" else unary(b, root, "reciprocal", "1 / x")
    layer = Formula(formula or f"{op}(x)", x.channels, b.dtype)
    return x.holding(b.add(op, (x.step,), layer, x.step))


def binary(b: Builder, op: str, one: Operand, other: Operand) -> Tensor:
    """They broadcast as in NumPy."""
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        return spelled_norms.continued(b, op, one, other) or _of_tensors(b, op, one, other)
    x, given = (one, other) if isinstance(one, Tensor) else (other, one)
    is_first = x is one or op in _COMMUTING
    if isinstance(given, Constant):
        return _with_constant(b, op, x, given, is_first)
    is_scaled = is_first and op in ("mul", "div") and np.all(given)
    if is_scaled and (scaled := statistics.scaled(x, given if op == "mul" else 1 / given)):
        return scaled
    if not is_fixed(given):
        raise Unsupported("one of its operands is a number that depends on the input's size")
    number = float(at_example(given))
    if is_first and number == _IDLE.get(op):
        return x
    if not math.isfinite(number):
        raise Unsupported(f"one of its operands is {number}")
    if is_first and (found := spelled_norms.continued(b, op, x, number)):
        return found
    if is_first and op == "div" and number:  # as on PyTorch's GPUs
        op, number = "mul", 1 / number
    if is_first and op == "pow" and number in (2, 0.5):
        return unary(b, x, "square", "x * x") if number == 2 else unary(b, x, "sqrt")
    text = f"({number!r})" if number < 0 else repr(number)
    formula = _FORMULAS[op].format(*("x", text)[:: 1 if is_first else -1])
    operands = (x.step, number) if is_first else (number, x.step)
    return x.holding(b.add(op, operands, Formula(formula, x.channels, b.dtype), x.step))


def _of_tensors(b: Builder, op: str, one: Tensor, other: Tensor) -> Tensor:
    rank = max(len(one.axes), len(other.axes))
    both = [_of_rank(x, rank) for x in (one, other)]
    flat, deep = sorted(both, key=lambda x: not x.step.is_flat)
    # A vector with more channels than the other operand was pooled from its flattened frames.
    if flat.step.is_flat and (
        all(x.step.type.is_ragged for x in both) or flat.channels > deep.channels
    ):
        both = [b.flattened(x) for x in both]
    wide, narrow = sorted(both, key=lambda x: (x.step.type.is_ragged, len(x.letters)), reverse=True)
    spread = str.maketrans("", "", "HW" * narrow.step.type.is_per_item)
    if any(
        own != axis and (own or axis.translate(spread))
        for own, axis in zip(narrow.axes, wide.axes, strict=True)
    ):
        raise Unsupported("its operands broadcast other than an item's vector over its frames")
    x, y = (each.step for each in both)
    if op == "mul" and x is y:
        return unary(b, wide, "square", "x * x")
    for values, rest in ((x, y), (y, x)):
        if op == "mul" and rest.op == "softmax" and values.type == rest.type:
            return wide.holding(partial_step("product", values, values, rest))
        if op == "add" and (snake := _snake(b, values, rest)):
            return wide.holding(snake)
    layer = (
        Combine("add" if op == "add" else "multiply", b.dtype)
        if op in ("add", "mul")
        else Formula(_FORMULAS[op].format("x", "y"), wide.channels, b.dtype)
    )
    return wide.holding(b.add(op, (x, y), layer, x, y))


def _snake(b: Builder, x: Step, term: Step) -> Step | None:
    match term:
        case Step("mul" | "div", (Step("square", (Step("sin", (angle,)),)), Constant() as factor)):
            match angle:
                case Step("mul", (source, Constant() as alpha)) if source is x:
                    power = -1.0 if term.op == "mul" else 1.0
                    beta = factor.mapped(lambda f: f.astype(np.float64) ** power - SNAKE_EPS)
                    layer = Snake(alpha.shape[0], True, False, b.dtype)
                    return b.add("snake", (), layer, x, alpha=alpha, beta=beta)
    return None


def add_positions(b: Builder, x: Tensor, table: Constant, shape: Sequence[Size]) -> Tensor:
    """The first rows of a table, which has the rank of `shape`. Nothing can follow this."""
    x, dims = _of_rank(x, len(shape)), range(-len(shape), 0)
    letters = [x.axes[dim] for dim in dims if not same(shape[dim], 1)]
    if sorted(letters) != ["C", "H"] or not x.step.is_flat or x.is_repeated:
        raise Unsupported("its constant varies along more than one axis")
    sizes = [table.shape[dim] for dim in dims if x.axes[dim] in letters]
    order = (0, 1) if letters[0] == "H" else (1, 0)
    rows = table.mapped(lambda w: w.reshape(sizes).transpose(order), *(sizes[n] for n in order))
    if rows.shape[1] != x.channels:
        raise Unsupported("it takes only some channels of its table")
    layer = Positions(rows.shape[0], x.channels, b.dtype)
    return x.holding(b.add("positions", (), layer, x.step, weight=rows))


def _with_constant(b: Builder, op: str, x: Tensor, given: Constant, is_first: bool) -> Tensor:
    x = _of_rank(x, len(given.shape))
    dims = [dim - len(given.shape) for dim, size in enumerate(given.shape) if size != 1]
    if len(dims) > 1 and op == "add":
        return add_positions(b, x, given, given.shape)
    if len(dims) > 1:
        raise Unsupported("its constant varies along more than one axis")
    if dims and is_first and (normalized := _normalized(b, op, x, dims[0], given)):
        return x.holding(normalized)
    if dims:
        x = x if x.axes[dims[0]] == "C" else b.along_channels(x, dims[0])
    channels = x.channels
    if math.prod(given.shape) not in (1, channels):
        raise Unsupported("its constant makes more channels")
    table = given.mapped(lambda values: np.resize(values, channels), channels)
    formula = _FORMULAS[op].format(*("x", "weight")[:: 1 if is_first else -1])
    operands = (x.step, table) if is_first else (table, x.step)
    return x.holding(b.add(op, operands, Formula(formula, channels, b.dtype), x.step, weight=table))


def _normalized(b: Builder, op: str, x: Tensor, dim: int, given: Constant) -> Step | None:
    """A shift and a scale of the input's features, which is done before they are rounded."""
    step, axis = x.step, x.axes[dim]
    is_features = axis == "C" if step.is_flat else axis == "W" and x.channels == 1
    if not is_features or not isinstance(step.type.columns, int):
        return None
    size = math.prod(given.shape)
    table = given.mapped(lambda values: values.astype(np.float32).ravel(), size)
    if op in ("add", "sub") and step.op == "input":
        mean, istd = table.mapped(np.negative) if op == "add" else table, table.mapped(np.ones_like)
    elif op in ("mul", "div") and step.op in ("input", "shift"):
        mean = step.weights.get("mean") or table.mapped(np.zeros_like)
        istd, step = table.mapped(np.reciprocal) if op == "div" else table, b.input.step
    else:
        return None
    kind = "shift" if op in ("add", "sub") else "normalize"
    if op == "mul" and step is x.step and axis == "C":
        return None  # it may begin a Snake
    return b.add(kind, (), Normalize(axis, size, b.dtype), step, mean=mean, istd=istd)


def _of_rank(x: Tensor, rank: int) -> Tensor:
    return replace(x, axes=("",) * (rank - len(x.axes)) + x.axes)
