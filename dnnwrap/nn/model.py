"""A whole front-end. Along time, the items of a batch run packed end to end."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from dnnwrap import arrays
from dnnwrap.dtypes import DType
from dnnwrap.errors import InputError
from dnnwrap.graph.graph import Graph, Value
from dnnwrap.nn.layer import Layer
from dnnwrap.planning.program import Port, Program
from dnnwrap.runtime import Runtime


@dataclass(frozen=True)
class Interface:
    """What a model takes and gives."""

    source: Port
    result: Port
    features: str | None  # how its input is made from audio

    @property
    def has_time(self) -> bool:
        return "time" in self.source.axis_names


@dataclass(frozen=True)
class Origin:
    """Where a model's weights were loaded from."""

    source: str
    left_out: list[str]  # optional layers that had none there


class Model(Layer):
    """Made by `dnnwrap.load`."""

    def __init__(
        self,
        name: str,
        interface: Interface,
        layers: Mapping[str, Layer],
        dtype: DType,
        runtime: Runtime,
        origin: Origin,
    ) -> None:
        super().__init__(dtype)
        self.name = name
        self.runtime = runtime
        self.interface = interface
        self.origin = origin
        self._adopt(layers)
        self._forget_programs()

    def __call__(self, x: Any, *, out: Any = None) -> Any:
        """The output for a dense batch, as a new array of x's kind or else in `out`."""
        return self.runtime.execute(self.program(), [arrays.view(x)], out)

    def program(self) -> Program:
        """Not public."""
        programs = self._programs
        if not programs:
            graph, interface = Graph(), self.interface
            self.add_to(graph, self.name, graph.x)
            in_time = {"packed": True, "units": ("frames", "frequencies")}
            options: dict[str, Any] = in_time if interface.has_time else {}
            inputs = {graph.x: interface.source}
            programs.append(
                Program(self.name, graph, inputs, interface.result, self.dtype, **options)
            )
        return programs[0]

    def add_to(self, graph: Graph, name: str, x: Value, residual: Value | None = None) -> Value:
        for key, layer in self._children.items():
            x = layer.add_to(graph, key, x)
        return x

    def __repr__(self) -> str:
        return f"<dnnwrap.Model {self.name!r} in {self.dtype}: {', '.join(self._children)}>"

    def _forget_programs(self) -> None:
        self._programs: list[Program] = []


def checked(model: object) -> Model:
    if not isinstance(model, Model):
        raise InputError(f"expected a model from dnnwrap.load, not {type(model).__name__}.")
    return model
