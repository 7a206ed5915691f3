"""Layers that can be called on arrays."""

from abc import abstractmethod
from typing import Any

from dnnwrap.base import arrays, dtypes
from dnnwrap.execution.calls.static import StaticShapeCall
from dnnwrap.ir.graph import Graph, Value
from dnnwrap.ir.outline import Outline
from dnnwrap.lowering.program import IOSpec, Program
from dnnwrap.nn.layer import Layer
from dnnwrap.runtime import Runtime


class Module(Layer):
    def __init__(self, dtype: object, runtime: Runtime, rank: int | None = None) -> None:
        """`rank` is that of its input, where it takes only one."""
        super().__init__(dtypes.parse(dtype))
        self._names_dtype = dtype is not None
        self._rank = rank
        self.runtime = runtime
        self._programs: dict[tuple[int, bool], StaticShapeCall] = {}

    @abstractmethod
    def ports(self, rank: int) -> tuple[IOSpec, IOSpec]:
        """The input and the result, for an input of this rank if the layer takes it. Not public."""

    @abstractmethod
    def outline(self, x: Outline) -> Outline:
        """What it makes of such an input. Not public."""

    def __call__(self, x: Any, residual: Any = None, *, out: Any = None) -> Any:
        """activation(layer(x) + residual), as a new array of x's kind or else in `out`."""
        inputs = [arrays.view(x)]
        if residual is not None:
            inputs.append(arrays.view(residual))
        key = (len(inputs[0].meta[0]), residual is not None)
        known = self._programs
        work = known.get(key) or known.setdefault(key, StaticShapeCall(self._program(*key)))
        return self.runtime.execute(work, inputs, out)[0]

    def _program(self, rank: int, has_residual: bool) -> Program:
        name, graph = type(self).__name__, Graph()
        source, result = self.ports(rank)
        inputs = {graph.x: source}
        residual = Value() if has_residual else None
        if residual:
            inputs[residual] = result.as_residual()
        self.add_to(graph, name, graph.x, residual)
        return Program(name, graph, inputs, result, self.dtype)

    def _forget_programs(self) -> None:
        self._programs = {}  # a new one, so that a call in flight cannot put a stale program back
