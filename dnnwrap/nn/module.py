"""Layers that can be called on arrays."""

from abc import abstractmethod
from typing import Any

from dnnwrap.base import arrays, dtypes
from dnnwrap.base.arrays import ArrayMeta
from dnnwrap.base.caches import Memo
from dnnwrap.base.errors import InputError
from dnnwrap.base.tracers import untraced
from dnnwrap.execution.calls.static import StaticShapeCall
from dnnwrap.ir.graph import Graph
from dnnwrap.ir.types import TensorType
from dnnwrap.lowering.io_spec import IOSpec
from dnnwrap.lowering.program import Program
from dnnwrap.nn.layer import Layer
from dnnwrap.runtime import Runtime


class Module(Layer):
    _may_lack_batch = False  # as in PyTorch's layer of its name

    def __init__(self, dtype: object, runtime: Runtime, rank: int | None = None) -> None:
        """`rank` is that of its input, where it takes only one."""
        super().__init__(dtypes.parse(dtype))
        self._names_dtype = dtype is not None
        self._rank = rank
        self.runtime = runtime
        self._calls: Memo[tuple[int, ...], StaticShapeCall] = Memo()

    @abstractmethod
    def io_specs(self, rank: int) -> tuple[IOSpec, IOSpec]:
        """The input and the result, for an input of this rank if the layer takes it. Not public."""

    @untraced
    def __call__(self, x: Any, residual: Any = None, *, out: Any = None) -> Any:
        """activation(layer(x) + residual), as a new array of x's kind or else in `out`."""
        inputs = [arrays.view(x)]
        if residual is not None:
            inputs.append(arrays.view(residual))
        meta, has_residual = inputs[0].meta, residual is not None
        call = self._calls.get((len(meta[0]), has_residual)) or self._call_for(meta, has_residual)
        return self.runtime.execute(call, inputs, () if out is None else [out])[0]

    def _call_for(self, x: ArrayMeta, has_residual: bool) -> StaticShapeCall:
        name, known = type(self).__name__, self._calls
        if self._may_lack_batch and len(x[0]) + 1 == self._rank:
            source, output = (each.without_batch() for each in self.io_specs(len(x[0]) + 1))
        else:
            source, output = self.io_specs(len(x[0]))
        key: tuple[int, ...] = (len(x[0]), has_residual)
        if (channels := source.channels) is None:  # it takes any number, each in its own program
            source.check(name, x)
            if not (channels := source.shape_from(x[0]).channels):
                raise InputError(f"{name}: the input has no channels.")
            key += (channels,)
        if found := known.get(key):
            return found
        graph, io = self._graph(channels), [source, output]
        if has_residual:
            graph = self._graph(channels, residual=graph.outputs[0].type)
            io.insert(1, output.as_residual())
        return known.remember(key, StaticShapeCall(Program(name, graph, io)))

    def _graph(self, channels: int | None, residual: TensorType | None = None) -> Graph:
        graph = Graph()
        x, added = graph.input(TensorType(self.dtype, channels=channels)), None
        if residual:
            added = graph.input(residual)
        graph.outputs = [self.add_to(graph, type(self).__name__, x, added)]
        return graph

    def _forget_programs(self) -> None:
        self._calls = Memo()  # a new one, so that a call in flight cannot put a stale program back
