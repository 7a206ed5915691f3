"""Layers of a model that split its channels, join branches, or pool an item into a vector."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import reduce

from dnnwrap.base import checks
from dnnwrap.base.dtypes import DType
from dnnwrap.base.errors import InputError
from dnnwrap.ir.expression import Expr
from dnnwrap.ir.graph import Graph, Value
from dnnwrap.nn.layer import Layer
from dnnwrap.ops import views
from dnnwrap.ops.pointwise import Add, Extent, Pointwise
from dnnwrap.ops.reductions import ItemStats

_X, _X1 = Expr("x"), Expr("x1")


class Join(Layer):
    """A layer of several inputs."""

    @abstractmethod
    def join(self, graph: Graph, name: str, inputs: Sequence[Value]) -> Value: ...

    def add_to(self, graph: Graph, name: str, x: Value, residual: Value | None = None) -> Value:
        return self.join(graph, name, [x])


class Combine(Join):
    """The sum, the mean or the product. An item's vector counts at each of its frames."""

    def __init__(self, how: str, dtype: DType) -> None:
        super().__init__(dtype)
        self._how = checks.choice("how", how, ("add", "average", "multiply"))

    def join(self, graph: Graph, name: str, inputs: Sequence[Value]) -> Value:
        def combined(x: Value, other: Value) -> Value:
            x, other = (x, other) if x.type.is_ragged else (other, x)
            extent, is_product = Extent.of(other.type, x.type), self._how == "multiply"
            if x.type == other.type and not is_product:
                return graph.add(name, Add(), x, other, label="add")  # which an epilogue can take
            op = Pointwise((_X * _X1 if is_product else _X + _X1,), (extent,))
            return graph.add(name, op, x, other, label="multiply" if is_product else "add")

        y = reduce(combined, inputs)
        if self._how == "average" and len(inputs) > 1:
            return graph.add(name, Pointwise((_X * (1 / len(inputs)),)), y, label="average")
        return y


class Concat(Join):
    """Along the channels. An item's vector is repeated at each of its frames."""

    def join(self, graph: Graph, name: str, inputs: Sequence[Value]) -> Value:
        frames = next((x for x in inputs if x.type.is_ragged), None)

        def stretched(x: Value) -> Value:
            if frames is None or x.type.is_ragged:
                return x
            op = Pointwise((_X1,), (Extent.ITEM,), x.type.channels)
            return graph.add(name, op, frames, x, label="broadcast")

        if len(inputs) == 1:
            return inputs[0]
        return graph.add(name, views.Concat(len(inputs)), *map(stretched, inputs))


class Slice(Layer):
    def __init__(self, start: int, stop: int, dtype: DType) -> None:
        super().__init__(dtype)
        self._op = views.Slice(start, stop)

    def add_to(self, graph: Graph, name: str, x: Value, residual: Value | None = None) -> Value:
        is_whole = (self._op.start, self._op.stop) == (0, x.type.channels)
        return x if is_whole else graph.add(name, self._op, x)


class StatsPool(Join):
    """Statistics over each item's own frames. A second input holds the logits of their weights."""

    def __init__(
        self,
        statistics: Sequence[str],
        dtype: DType,
        correction: int = 0,
        eps: float = 0.0,
        min_variance: float = 0.0,
    ) -> None:
        super().__init__(dtype)
        self._has = "mean" in statistics, "std" in statistics
        self._correction = checks.integer("correction", correction, least=0)
        self._floors = checks.fraction("eps", eps), checks.fraction("min_variance", min_variance)

    def join(self, graph: Graph, name: str, inputs: Sequence[Value]) -> Value:
        is_weighted = len(inputs) > 1
        if is_weighted and self._correction:
            raise InputError(f"layer {name!r}: a softmax's weights take no correction. Remove it.")
        op = ItemStats(*self._has, is_weighted, self._correction, *self._floors)
        return graph.add(name, op, *reversed(inputs))
