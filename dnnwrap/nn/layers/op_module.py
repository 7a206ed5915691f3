"""A layer that is one op and its epilogue."""

from collections.abc import Sequence
from typing import ClassVar

from dnnwrap import runtime as runtimes
from dnnwrap.ir.graph import Graph, Value
from dnnwrap.ir.op import Op
from dnnwrap.lowering.io_spec import IOSpec
from dnnwrap.nn import geometry
from dnnwrap.nn.module import Module
from dnnwrap.runtime import Runtime


class OpModule(Module):
    _SHOWN: tuple[str, ...] = ()  # the attributes in its repr

    def __init__(
        self,
        op: Op,
        activation: object,
        device: object,
        dtype: object,
        runtime: Runtime | None,
        rank: int | None = None,
    ) -> None:
        super().__init__(dtype, runtimes.choose(runtime, device), rank)
        self.op = op
        self.activation = geometry.parse_activation(activation)

    def add_to(self, graph: Graph, name: str, x: Value, residual: Value | None = None) -> Value:
        is_loaded = all(weight.constant for weight in self._weights.values())
        operands = self._operands() if is_loaded else [None] * (len(self.op.inputs) - 1)
        y = graph.add(name, self.op, x, *operands)
        return geometry.add_epilogue(graph, name, y, residual, self.activation)

    def _operands(self) -> Sequence[Value]:
        return ()

    def __repr__(self) -> str:
        names = (*self._SHOWN, *["activation"] * bool(self.activation))
        shown = "".join(f"{name}={getattr(self, name)!r}, " for name in names)
        return f"{type(self).__name__}({shown}dtype={self.dtype.name!r})"


class SpatialModule(OpModule):
    """One that takes any channels, in one or two dimensions."""

    _SPACE: ClassVar[geometry.Space]
    _may_lack_batch = True

    def __init__(
        self,
        op: Op,
        activation: object,
        layout: object,
        device: object,
        dtype: object,
        runtime: Runtime | None,
    ) -> None:
        super().__init__(op, activation, device, dtype, runtime, self._SPACE.rank + 2)
        self._io_specs = self._SPACE.io_specs(layout, None, None)

    def io_specs(self, rank: int) -> tuple[IOSpec, IOSpec]:
        return self._io_specs
