"""Arithmetic. What an exporter has spelled out becomes one layer again, as cuDNN can fuse that."""

import math
from functools import reduce

import numpy as np

from dnnwrap.base import dtypes
from dnnwrap.importers.building import arithmetic, convolution, movement, norms, statistics
from dnnwrap.importers.building.builder import Builder
from dnnwrap.importers.building.tensors import Constant, Step, Tensor, Unsupported, is_fixed
from dnnwrap.importers.onnx import shapes, values
from dnnwrap.importers.onnx.values import Known, Positive, Rows, Value, decimal
from dnnwrap.nn.layers.formula import INPUTS, Formula

_NO_BOUND = 3.4e38  # some exporters write the largest float for that


def binary(op: str, b: Builder, one: Value, other: Value) -> Tensor:
    x, given = (one, other) if isinstance(one, Tensor) else (other, one)
    if op == "add" and isinstance(given, Known) and sum(size > 1 for size in given.shape) > 1:
        # A whole table fits one length. A shorter input takes its first rows.
        return arithmetic.add_positions(b, x, values.constant(given), given.shape)
    shape = shapes.broadcast(one.shape, other.shape)
    if op == "add" and isinstance(given, Rows):
        return arithmetic.add_positions(b, x, values.constant(given.table), given.shape)
    one, other = _operand(one), _operand(other)
    y = _joined(b, op, one, other) or arithmetic.binary(b, op, one, other)
    return movement.expand(b, y, shape)


def variadic(op: str, b: Builder, *operands: Value) -> Tensor:
    first, *others = sorted(operands, key=lambda each: not isinstance(each, Tensor))
    return reduce(lambda x, each: binary(op, b, x, each), others, first)


def mean(b: Builder, *operands: Value) -> Tensor:
    return arithmetic.binary(b, "div", variadic("add", b, *operands), len(operands))


def clip(b: Builder, x: Tensor, low: Value = None, high: Value = None) -> Tensor:
    for op, bound, sign in (("maximum", low, -1), ("minimum", high, 1)):
        if bound is not None and not np.all(sign * _number(bound) >= _NO_BOUND):
            x = binary(op, b, x, bound)
    return x


def hard_sigmoid(b: Builder, x: Tensor, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    formula = f"minimum(maximum({decimal(alpha)!r} * x + {decimal(beta)!r}, 0), 1)"
    is_usual = _is_near(b, alpha, 1 / 6) and beta == 0.5
    return arithmetic.unary(b, x, "hardsigmoid" if is_usual else "formula", formula)


def greater(b: Builder, one: Value, other: Value) -> Positive:
    return Positive(binary("sub", b, one, other))


def where(b: Builder, condition: Value, yes: Value, no: Value) -> Tensor:
    shape = shapes.broadcast(condition.shape, yes.shape, no.shape)
    if not isinstance(condition, Positive):
        holds = values.number(condition)
        chosen = None if holds is None or not is_fixed(holds) else yes if holds else no
        if not isinstance(chosen, Tensor):
            raise Unsupported("it has a mask")
        return movement.expand(b, chosen, shape)
    x, steps, terms = condition.x, list[Step](), list[str]()
    for each in map(_operand, (x, yes, no)):
        if isinstance(each, Tensor) and (each.axes, each.step.type) == (x.axes, x.step.type):
            steps += [each.step] * (each.step not in steps)
            terms.append(INPUTS[steps.index(each.step)])
        elif isinstance(each, float) and math.isfinite(each):
            terms.append(repr(each))
        else:
            raise Unsupported(
                "it chooses other than finite numbers and tensors of its condition's shape"
            )
    layer = Formula(f"if_positive({', '.join(terms)})", x.channels, b.dtype)
    return movement.expand(b, x.holding(b.add("where", (), layer, *steps)), shape)


def _number(value: Value) -> Value:
    if (number := values.number(value)) is None:
        raise Unsupported("its bound is not a number")
    return number


def _operand(value: Value) -> arithmetic.Operand:
    if isinstance(value, Tensor):
        return value
    if (number := values.number(value)) is not None:
        return number
    if not isinstance(value, Known):
        raise Unsupported("one of its operands depends on the input's size")
    return values.constant(value)


def _joined(b: Builder, op: str, one: Value, other: Value) -> Tensor | None:
    """The layer that this op completes, if there is one."""
    if op in ("add", "mul") and not isinstance(one, Tensor):
        one, other = other, one
    match op, one, other:
        case "div", float(number), Tensor() if number == 1:
            return arithmetic.unary(b, other, "reciprocal", "1 / x")
        case "div", Tensor(), np.ndarray():
            return statistics.corrected(b, one, other)
        case "mul", Tensor(step=Step("mul", (x, float(factor)))), float() if factor * other == 1:
            return one.holding(x)
        case "mul", Tensor(), Tensor() if one.axes == other.axes:
            return _gated(b, one, other.step) or _gated(b, other, one.step)
        case "add" | "mul", Tensor(), Constant() if _is_for_each_channel(one, other):
            vector = other.mapped(np.ravel, one.channels)
            step = norms.with_affine(b, one.step, op, vector)
            step = step or (convolution.with_bias(b, one.step, vector) if op == "add" else None)
            return one.holding(step) if step else None
    return None


def _is_for_each_channel(x: Tensor, given: Constant) -> bool:
    varying = [dim - len(given.shape) for dim, size in enumerate(given.shape) if size != 1]
    return len(given.shape) <= len(x.axes) and [x.axes[dim] for dim in varying] == ["C"]


def _gated(b: Builder, x: Tensor, gate: Step) -> Tensor | None:
    """x times a function of x, as an activation. Either of them may have a factor."""
    factor = 1.0
    match gate:
        case Step("mul", (inner, float(number))):
            gate, factor = inner, number
    if not (found := _activation(b, gate)):
        return None
    name, source, scale = found
    match x.step:
        case Step("mul", (inner, float(number))) if inner is source:
            x, factor = x.holding(inner), factor * number
    if x.step is not source:
        return None
    return arithmetic.binary(b, "mul", arithmetic.activation(b, x, name), factor * scale)


def _activation(b: Builder, gate: Step) -> tuple[str, Step, float] | None:
    """Its name, its x, and how many times the activation x times this gate is."""
    match gate:
        case Step("sigmoid", (x,)):
            return "silu", x, 1
        case Step("hardsigmoid", (x,)):
            return "hardswish", x, 1
        case Step("tanh", (Step("softplus", (x,)),)):
            return "mish", x, 1
        case Step("add", (Step("erf", (Step("mul", (x, float(factor))),)), 1.0)):
            return ("gelu", x, 2) if _is_near(b, factor, math.sqrt(0.5)) else None
        case Step("add", (Step("tanh", (Step("mul", (inner, float(factor))),)), 1.0)):
            x = _with_its_cube(b, inner)
            return ("gelu_tanh", x, 2) if x and _is_near(b, factor, (2 / math.pi) ** 0.5) else None
    return None


def _with_its_cube(b: Builder, step: Step) -> Step | None:
    match step:
        case Step("add", (x, Step("mul", (cube, float(factor))))) if _is_near(b, factor, 0.044715):
            match cube:
                case Step("pow", (base, 3.0)) if base is x:
                    return x
                case Step("mul", (base, Step("square", (again,)))) if base is x is again:
                    return x
    return None


def _is_near(b: Builder, number: float, wanted: float) -> bool:
    """As the model's dtype holds it."""
    return math.isclose(number, wanted, rel_tol=1e-6 if b.dtype == dtypes.FLOAT32 else 1e-3)
