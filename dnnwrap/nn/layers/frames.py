"""Layers of a model that work on each frame by itself."""

import numpy as np

from dnnwrap.base import dtypes
from dnnwrap.base.dtypes import DType
from dnnwrap.base.errors import InputError
from dnnwrap.ir.graph import Constant, Graph, Value
from dnnwrap.nn import geometry
from dnnwrap.nn.layer import Layer, Weight
from dnnwrap.ops import movement, pointwise


class Flatten(Layer):
    def __init__(self, columns: int, dtype: DType) -> None:
        super().__init__(dtype)
        self._op = movement.Flatten(columns)

    def add_to(self, graph: Graph, name: str, x: Value, residual: Value | None = None) -> Value:
        return graph.add(name, self._op, x)


class Normalize(Layer):
    """(x - mean) * istd along the frequencies ("W") or along the channels ("C")."""

    def __init__(self, axis: str, size: int, dtype: DType) -> None:
        super().__init__(dtype)
        # In half precision, the mean's rounding error would be magnified by istd.
        self._weights = {
            key: Weight(axis, (size,), dtypes.FLOAT32, typical)
            for key, typical in (("mean", 0), ("istd", 1))
        }

    def add_to(self, graph: Graph, name: str, x: Value, residual: Value | None = None) -> Value:
        tables = (weight.constant for weight in self._weights.values())
        return graph.add(name, pointwise.Normalize(), x, *tables)


class Standardize(Layer):
    """(x - mean) / scale along the channels. Without a name, its keys have nothing before them."""

    def __init__(self, channels: int, is_named: bool, dtype: DType) -> None:
        super().__init__(dtype)
        self._is_named = is_named
        for key, typical in (("mean", 0), ("scale", 1)):
            self._weights[key] = Weight("C", (channels,), dtypes.FLOAT32, typical)

    def key_under(self, name: str, key: str) -> str:
        return super().key_under(name, key) if self._is_named else key

    def add_to(self, graph: Graph, name: str, x: Value, residual: Value | None = None) -> Value:
        mean, scale = (weight.constant for weight in self._weights.values())
        with np.errstate(all="ignore"):
            return graph.add(
                name, pointwise.Normalize(), x, mean, scale and Constant(1 / scale.data)
            )


class Positions(Layer):
    """Add row t of a table to frame t."""

    def __init__(self, count: int, channels: int, dtype: DType) -> None:
        super().__init__(dtype)
        self._op = pointwise.AddPositions(count)
        self._weights = {"weight": Weight("HC", (count, channels), dtype)}

    def add_to(self, graph: Graph, name: str, x: Value, residual: Value | None = None) -> Value:
        return graph.add(name, self._op, x, self._weights["weight"].constant)


class Activation(Layer):
    def __init__(self, activation: object, dtype: DType) -> None:
        super().__init__(dtype)
        self._name = geometry.parse_activation(activation)
        if self._name is None:
            raise InputError("it names no activation. Remove the layer.")

    def add_to(self, graph: Graph, name: str, x: Value, residual: Value | None = None) -> Value:
        return geometry.add_epilogue(graph, name, x, residual, self._name)
