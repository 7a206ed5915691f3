"""Layers made of layers, which run as one plan."""

from collections.abc import Iterator, Mapping
from itertools import pairwise

from dnnwrap import runtime as runtimes
from dnnwrap.base import checks
from dnnwrap.base.errors import InputError
from dnnwrap.ir.graph import Graph, Value
from dnnwrap.lowering.io_spec import IOSpec
from dnnwrap.nn import geometry
from dnnwrap.nn.module import Module
from dnnwrap.runtime import Runtime


class _Container(Module):
    def __init__(self, children: Mapping[str, Module], runtime: Runtime | None) -> None:
        layers = list(children.values())
        for layer in layers:
            if not isinstance(layer, Module):
                raise InputError(f"expected a dnnwrap layer such as Conv2d, not {type(layer)}.")
        # A layer without weights takes the others' dtype, unless it was given one.
        typed = [layer for layer in layers if layer._names_dtype or layer.weights()]
        for before, after in pairwise(typed):
            if before.dtype != after.dtype:
                raise InputError(
                    f"{before!r} computes in {before.dtype}, but the next in {after.dtype}. Give "
                    "them one dtype."
                )
        rank = next((layer._rank for layer in layers if layer._rank), None)
        super().__init__(typed[0].dtype if typed else None, _common_runtime(layers, runtime), rank)
        self._may_lack_batch = all(layer._may_lack_batch for layer in layers)
        self._adopt(children)

    def _check_fit(self) -> None:
        """Where the layers take any rank, their layouts are checked by the first call."""
        self._graph(self.io_specs(self._rank)[0].channels if self._rank else None)


class Sequential(_Container):
    """The layers in order. Its keys are "0.weight" and so on; a residual joins the last layer."""

    def __init__(self, *layers: Module, runtime: Runtime | None = None) -> None:
        with checks.blamed("Sequential"):
            if not layers:
                raise InputError("give at least one layer.")
            super().__init__({str(index): layer for index, layer in enumerate(layers)}, runtime)
        self._layers = layers
        self._check_fit()

    def io_specs(self, rank: int) -> tuple[IOSpec, IOSpec]:
        io_specs = [layer.io_specs(self._rank or rank) for layer in self._layers]
        for layer, ((_, result), (source, _)) in zip(
            self._layers, pairwise(io_specs), strict=False
        ):
            _check_layouts(f"Sequential: {layer!r} gives", result, "the next takes", source)
        return io_specs[0][0], io_specs[-1][1]

    def add_to(self, graph: Graph, name: str, x: Value, residual: Value | None = None) -> Value:
        for index, layer in enumerate(self._layers):
            x = layer.add_to(
                graph, f"{name}[{index}]", x, residual if index == len(self) - 1 else None
            )
        return x

    def __len__(self) -> int:
        return len(self._layers)

    def __iter__(self) -> Iterator[Module]:
        return iter(self._layers)

    def __getitem__(self, index: int) -> Module:
        return self._layers[index]

    def __repr__(self) -> str:
        return f"Sequential({', '.join(map(repr, self._layers))})"


class Residual(_Container):
    """activation(body(x) + shortcut(x)). Its keys start with "body." and "shortcut."."""

    def __init__(
        self,
        body: Module,
        shortcut: Module | None = None,
        *,
        activation: geometry.AnyActivation = None,
        runtime: Runtime | None = None,
    ) -> None:
        with checks.blamed("Residual"):
            projection = {} if shortcut is None else {"shortcut": shortcut}
            super().__init__({"body": body, **projection}, runtime)
            self.activation = geometry.parse_activation(activation)
        self.body, self.shortcut = body, shortcut
        self._check_fit()

    def io_specs(self, rank: int) -> tuple[IOSpec, IOSpec]:
        source, result = self.body.io_specs(self._rank or rank)
        others = self.shortcut.io_specs(self._rank or rank) if self.shortcut else (source, source)
        _check_layouts("Residual: the body takes", source, "the shortcut takes", others[0])
        _check_layouts("Residual: the body gives", result, "the shortcut gives", others[1])
        return source, result

    def add_to(self, graph: Graph, name: str, x: Value, residual: Value | None = None) -> Value:
        skip = self.shortcut.add_to(graph, f"{name}.shortcut", x) if self.shortcut else x
        y = self.body.add_to(graph, f"{name}.body", x)
        if residual:
            y, skip = geometry.add_epilogue(graph, name, y, skip, None), residual
        return geometry.add_epilogue(graph, name, y, skip, self.activation)

    def __repr__(self) -> str:
        return f"Residual({self.body!r}, {self.shortcut!r}, activation={self.activation!r})"


def _common_runtime(layers: list[Module], runtime: Runtime | None) -> Runtime:
    chosen = {layer.runtime for layer in layers} - {runtimes.choose(None)}
    if runtime is None and len(chosen) > 1:
        raise InputError("the layers have different runtimes. Say which to use, with runtime=.")
    return runtimes.choose(runtime or next(iter(chosen), None))


def _check_layouts(one: str, spec: IOSpec, other: str, other_spec: IOSpec) -> None:
    if spec.axes != other_spec.axes:
        raise InputError(
            f"{one} ({', '.join(spec.axis_names)}), but {other} "
            f"({', '.join(other_spec.axis_names)}). Set layout or out_layout so that they agree."
        )
