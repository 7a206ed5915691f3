"""Activations with parameters, and learned scales. Their tables stay in float32."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dnnwrap import runtime as runtimes
from dnnwrap.base import checks, dtypes
from dnnwrap.base.dtypes import DType
from dnnwrap.ir import expression as e
from dnnwrap.ir.expression import Expr
from dnnwrap.ir.graph import Constant, Graph, Value
from dnnwrap.ir.op import with_channels
from dnnwrap.lowering.io_spec import IOSpec
from dnnwrap.nn import geometry
from dnnwrap.nn.layer import Layer, Weight
from dnnwrap.nn.module import Module
from dnnwrap.ops.activations import leaky_relu
from dnnwrap.ops.pointwise import Extent, Pointwise
from dnnwrap.runtime import Runtime

_X, _X1, _X2, _T0 = map(Expr, ("x", "x1", "x2", "t0"))
SNAKE_EPS = 1e-9


def _vector(channels: int, typical: float, shape: tuple[int, ...] = ()) -> Weight:
    axes = "NCH" if shape else "C"
    return Weight(axes, shape or (channels,), dtypes.FLOAT32, typical, fan_in=0, is_vector=True)


def _loaded(layer: Layer) -> list[NDArray[Any]]:
    """Its tables in float64, or none while any is missing."""
    constants = [weight.constant for weight in layer.weights().values()]
    return [each.data.astype(np.float64) for each in constants if each] if all(constants) else []


def _add(
    graph: Graph, name: str, label: str, x: Value, steps: Sequence[Expr], *tables: NDArray[Any]
) -> Value:
    count = len({role for step in steps for role in step.operands if role[0] == "x"}) - 1
    op, shape = Pointwise(tuple(steps), (Extent.CHANNEL,) * count), (1, 1, 1, x.type.channels or 1)
    with np.errstate(over="ignore"):
        given = [Constant(np.broadcast_to(t, shape).astype(np.float32, order="C")) for t in tables]
    return graph.add(name, op, x, *given, *[None] * (count - len(given)), label=label)


class PReLU(Module):
    """x where it is positive, and else weight * x. See docs/layers.md."""

    def __init__(
        self,
        num_parameters: int = 1,
        init: float = 0.25,
        device: object = None,
        dtype: object = None,
        *,
        layout: str = "NCHW",
        runtime: Runtime | None = None,
    ) -> None:
        with checks.blamed("PReLU"):
            self.num_parameters = checks.integer("num_parameters", num_parameters)
            slope = checks.number("init", init)
            self._is_channels_last = geometry.is_channels_last(layout)
            super().__init__(dtype, runtimes.choose(runtime, device))
            self._weights["weight"] = _vector(self.num_parameters, slope)
            self.load_state_dict({"weight": np.full(self.num_parameters, slope)})

    def io_specs(self, rank: int) -> tuple[IOSpec, IOSpec]:
        channels = self.num_parameters if self.num_parameters > 1 else None
        return geometry.io_specs_of_any_rank("PReLU", rank, self._is_channels_last, channels)

    def add_to(self, graph: Graph, name: str, x: Value, residual: Value | None = None) -> Value:
        if self.num_parameters > 1 and x.type.channels != self.num_parameters:
            with checks.blamed(f"layer {name!r}"):
                x = Value(with_channels(x.type, self.num_parameters))  # only before the first call
        y = _add(graph, name, "prelu", x, [leaky_relu(_X1)], *_loaded(self))
        return geometry.add_epilogue(graph, name, y, residual, None)

    def __repr__(self) -> str:
        return f"PReLU(num_parameters={self.num_parameters}, dtype={self.dtype.name!r})"


class LeakyReLU(Layer):
    def __init__(self, negative_slope: float, dtype: DType) -> None:
        super().__init__(dtype)
        self._slope = checks.number("negative_slope", negative_slope)

    def add_to(self, graph: Graph, name: str, x: Value, residual: Value | None = None) -> Value:
        return _add(graph, name, "leaky_relu", x, [leaky_relu(self._slope)])


class Snake(Layer):
    """x + sin(alpha * x)^2 / (beta + 1e-9), where beta is alpha unless it has its own."""

    def __init__(self, channels: int, has_beta: bool, log_scale: bool, dtype: DType) -> None:
        super().__init__(dtype)
        self._is_log = checks.boolean("log_scale", log_scale)
        shape = () if has_beta else (1, channels, 1)  # as BigVGAN and DAC have them
        for key in ("alpha", "beta")[: 1 + has_beta]:
            self._weights[key] = _vector(channels, 0 if log_scale else 1, shape)

    def add_to(self, graph: Graph, name: str, x: Value, residual: Value | None = None) -> Value:
        with np.errstate(all="ignore"):
            given = [np.exp(each) if self._is_log else each for each in _loaded(self)]
            tables = [given[0], 1 / (given[-1] + SNAKE_EPS)] if given else []
        return _add(graph, name, "snake", x, [e.sin(_X * _X1), _X + _X2 * _T0 * _T0], *tables)


class Scale(Layer):
    """x times one learned number for each channel, or one for all."""

    def __init__(self, key: str, channels: int, dtype: DType) -> None:
        super().__init__(dtype)
        self._weights[checks.text("key", key)] = _vector(channels, typical=1)

    def add_to(self, graph: Graph, name: str, x: Value, residual: Value | None = None) -> Value:
        return _add(graph, name, "scale", x, [_X * _X1], *_loaded(self))
