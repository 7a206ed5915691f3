"""The built-in activations. Each is one row, from which both backends take it."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dnnwrap.ir import expression as e
from dnnwrap.ir.expression import Array, Expr


@dataclass(frozen=True)
class BuiltIn:
    expression: Expr
    cudnn: str | None = None  # its pointwise mode. Without one, cuDNN leaves it to a second launch.

    def __call__(self, x: Array) -> Array:
        return self.expression.evaluate({"x": x})

    @cached_property
    def keeps_zero(self) -> bool:
        """A fused stem needs this. It is not known of a user's function, so that is not fused."""
        return not self(np.zeros(1, np.float32))[0]


def _sigmoid(x: Expr) -> Expr:
    return 1 / (1 + e.exp(-x))


def _softplus(x: Expr) -> Expr:
    return e.maximum(x, 0) + e.log1p(e.exp(e.minimum(x, -x)))


def leaky_relu(slope: Expr | float) -> Expr:
    return e.if_positive(x, x, x * slope)


x = Expr("x")

ACTIVATIONS = {
    "relu": BuiltIn(e.maximum(x, 0), "RELU_FWD"),
    "gelu": BuiltIn(x * e.normal_cdf(x), "GELU_FWD"),
    # 0.5 * (1 + tanh(u)) is sigmoid(2u), which does not cancel for negative u.
    "gelu_tanh": BuiltIn(
        x * _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x)), "GELU_APPROX_TANH_FWD"
    ),
    "silu": BuiltIn(x * _sigmoid(x), "SWISH_FWD"),
    "tanh": BuiltIn(e.tanh(x), "TANH_FWD"),
    "sigmoid": BuiltIn(_sigmoid(x), "SIGMOID_FWD"),
    "leaky_relu": BuiltIn(leaky_relu(0.01)),
    "elu": BuiltIn(e.elu(x)),
    "hardswish": BuiltIn(x * (e.minimum(e.maximum(x + 3, 0), 6) * (1 / 6))),
    "mish": BuiltIn(x * e.tanh(e.log1p(e.exp(x)))),
    "swoosh_l": BuiltIn(_softplus(x - 4) - 0.08 * x - 0.035),
    "swoosh_r": BuiltIn(_softplus(x - 1) - 0.08 * x - 0.313261687),
}
