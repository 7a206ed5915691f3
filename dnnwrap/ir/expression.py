"""Pointwise work as a small expression, which evaluates in NumPy and prints as CUDA."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def _normal_cdf(x: Array) -> Array:
    from scipy.special import ndtr

    return ndtr(x)


def _erf(x: Array) -> Array:
    from scipy.special import erf

    return erf(x)


def _if_positive(x: Array, yes: Array, no: Array) -> Array:
    # Of two numbers, np.where makes float64.
    return np.where(x > 0, yes, no).astype(np.result_type(x, yes, no), copy=False)


class _Primitive(NamedTuple):
    numpy: Callable[..., Array]
    cuda: str


# Each gives NaN for NaN, unless the result does not depend on it (pow) or it is a condition.
_PRIMITIVES = {
    "add": _Primitive(np.add, "({} + {})"),
    "sub": _Primitive(np.subtract, "({} - {})"),
    "mul": _Primitive(np.multiply, "({} * {})"),
    "div": _Primitive(np.divide, "({} / {})"),
    "pow": _Primitive(np.power, "powf({}, {})"),
    "sqrt": _Primitive(np.sqrt, "sqrtf({})"),
    "abs": _Primitive(np.abs, "fabsf({})"),
    "neg": _Primitive(np.negative, "(-{})"),
    "maximum": _Primitive(np.maximum, "larger({}, {})"),
    "minimum": _Primitive(np.minimum, "(-larger(-({}), -({})))"),
    "exp": _Primitive(np.exp, "expf({})"),
    "elu": _Primitive(lambda x: _if_positive(x, x, np.expm1(x)), "exponential_linear({})"),
    "log": _Primitive(np.log, "logf({})"),
    "log1p": _Primitive(np.log1p, "log1pf({})"),
    "sin": _Primitive(np.sin, "sine({})"),
    "cos": _Primitive(np.cos, "cosf({})"),
    "erf": _Primitive(_erf, "erff({})"),
    "tanh": _Primitive(np.tanh, "tanhf({})"),
    "normal_cdf": _Primitive(_normal_cdf, "(0.5f * (1.0f + erff({} * 0.70710678f)))"),
    "if_positive": _Primitive(_if_positive, "({} > 0 ? {} : {})"),
}


@dataclass(frozen=True)
class Expr:
    """A primitive of its arguments or, with none, the operand of that name."""

    name: str
    arguments: tuple["Expr | float", ...] = ()

    def evaluate(self, operands: Mapping[str, Array]) -> Array:
        """In the operands' dtype. They broadcast."""
        if not self.arguments:
            return operands[self.name]
        values = (a.evaluate(operands) if isinstance(a, Expr) else a for a in self.arguments)
        return _PRIMITIVES[self.name].numpy(*values)

    @property
    def cuda(self) -> str:
        """On floats that are named as the operands are."""
        if not self.arguments:
            return self.name
        texts = (a.cuda if isinstance(a, Expr) else f"({float(a)!r}f)" for a in self.arguments)
        return _PRIMITIVES[self.name].cuda.format(*texts)

    @property
    def operands(self) -> list[str]:
        parts = (a.operands for a in self.arguments if isinstance(a, Expr))
        return [name for part in parts for name in part] if self.arguments else [self.name]

    def renamed(self, names: Mapping[str, str]) -> "Expr":
        """With other names for its operands."""
        if not self.arguments:
            return Expr(names[self.name])
        arguments = (a.renamed(names) if isinstance(a, Expr) else a for a in self.arguments)
        return Expr(self.name, tuple(arguments))

    def __sub__(self, other: "Expr | float") -> "Expr":
        return Expr("sub", (self, other))

    def __add__(self, other: "Expr | float") -> "Expr":
        return Expr("add", (self, other))

    def __mul__(self, other: "Expr | float") -> "Expr":
        return Expr("mul", (self, other))

    def __rtruediv__(self, other: float) -> "Expr":
        return Expr("div", (other, self))

    def __neg__(self) -> "Expr":
        return Expr("neg", (self,))

    __radd__, __rmul__ = __add__, __mul__


def _primitive(name: str) -> Callable[..., Expr]:
    return lambda *arguments: Expr(name, arguments)


maximum, minimum, if_positive = map(_primitive, ("maximum", "minimum", "if_positive"))
exp, elu, log1p = map(_primitive, ("exp", "elu", "log1p"))
sin, tanh, normal_cdf = map(_primitive, ("sin", "tanh", "normal_cdf"))
