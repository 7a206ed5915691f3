"""The layers that a model file describes, each sized by what comes before it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from dnnwrap.base import checks
from dnnwrap.base.dtypes import DType
from dnnwrap.base.errors import InputError
from dnnwrap.base.strict_yaml import Section
from dnnwrap.importers.yaml import activations, limits
from dnnwrap.importers.yaml.blocks import Described
from dnnwrap.importers.yaml.layer_types import TYPES, Frame
from dnnwrap.importers.yaml.model_file import ModelFile
from dnnwrap.ir.graph import Graph
from dnnwrap.ir.op import Op
from dnnwrap.lowering.io_spec import IOSpec
from dnnwrap.nn import geometry
from dnnwrap.nn.layer import Layer
from dnnwrap.nn.model import Interface
from dnnwrap.nn.topology import ResidualNode, Topology
from dnnwrap.ops.pointwise import Add

# An item's axes, and the graph's name for each.
_INPUTS: dict[tuple[str, ...], str] = {
    ("time", "freq"): "HW",
    ("channels", "time"): "CH",
    ("time", "channels"): "HC",
    ("time",): "H",
    ("channels", "height", "width"): "CHW",
}
_KEYS = {kind: (each.required, each.others) for kind, each in TYPES.items()}
_KEYS["residual"] = ("layers",), ("name", "shortcut", "projection", "activation")


class Assembly(NamedTuple):
    interface: Interface
    layers: dict[str, Layer]  # without weights
    topology: Topology
    optional: set[str]  # layers that are left out where a checkpoint lacks their weights


def assemble(file: ModelFile, dtype: DType) -> Assembly:
    source, assembler = _source(file.input), _Assembler(file)
    first = Frame(source.type_in(dtype), "W" not in source.axes, _is_freq_first(file.input))
    topology, last = assembler.chain(file.layers, first)
    if len(assembler.optional) == len(assembler.layers):
        raise file.layers[0].section.error("a model needs a layer that is not optional.")

    if last.is_flat:
        result = IOSpec("output", "NHC", ("batch", "time", "features"))
    else:
        result = IOSpec("output", "NCHW", ("batch", "channels", *source.axis_names[-2:]))
    if file.features and len(source.axes) != 2 + file.features.needs_bins:
        wanted = "time and one more axis" if file.features.needs_bins else "time alone"
        raise file.input.error(f"these features need an input with {wanted}.", "axes")
    interface = Interface(source, result, file.features)
    return Assembly(interface, assembler.layers, topology, assembler.optional)


def _source(section: Section) -> IOSpec:
    section.check_keys(("axes", "freq", "channels", "kernel_axes"), required=["axes"])
    axes = section["axes"]
    names = _names(axes)
    if names not in _INPUTS:
        choices = ", ".join(f"[{', '.join(each)}]" for each in _INPUTS)
        raise section.error(f"axes must be one of {choices}, not {checks.shown(axes)}.", "axes")
    sized = [name for name in names if name in ("freq", "channels")]
    section.check_keys(("axes", *sized, *["kernel_axes"] * ("freq" in names)), required=sized)
    sizes = {}
    for name in sized:
        with section.blamed(name):
            sizes[name] = checks.integer(name, section[name])
            limits.check_frame(sizes[name], None)
    axes = "N" + _INPUTS[names]
    return IOSpec("input", axes, ("batch", *names), sizes.get("channels"), sizes.get("freq"))


def _is_freq_first(section: Section) -> bool:
    axes = section.get("kernel_axes", ["time", "freq"])
    if _names(axes) not in (("time", "freq"), ("freq", "time")):
        message = f"kernel_axes must be [time, freq] or [freq, time], not {checks.shown(axes)}."
        raise section.error(message, "kernel_axes")
    return _names(axes)[0] == "freq"


def _names(axes: object) -> tuple[str, ...]:
    return tuple(str(axis).lower() for axis in axes) if isinstance(axes, list) else ()


class _Assembler:
    def __init__(self, file: ModelFile) -> None:
        self.layers: dict[str, Layer] = {}
        self.optional: set[str] = set()
        self._file = file
        self._weight_count = 0

    def chain(self, layers: Sequence[Described], frame: Frame) -> tuple[Topology, Frame]:
        topology: list[str | ResidualNode] = []
        for described in layers:
            kind = self._kind(described.section)
            name = described.name or f"{kind} {len(self.layers)}"
            if kind == "residual":
                residual, frame = self._residual(described, name, frame)
                topology.append(residual)
            else:
                frame = self._add(described, kind, name, frame)
                topology.append(name)
        return topology, frame

    def _kind(self, section: Section) -> str:
        if "type" not in section:
            known = {key: None for groups in _KEYS.values() for keys in groups for key in keys}
            section.check_keys(("type", *known), required=["type"])
        with section.blamed("type"):
            kind = checks.choice("layer type", section["type"], [*_KEYS, *self._file.block_names])
            if kind not in _KEYS:
                raise InputError(f"a block's name keeps its case. Write {kind!r}.")
        required, others = _KEYS[kind]
        section.check_keys(("type", *required, *others, "repeat", "start"), required)
        return kind

    def _add(self, described: Described, kind: str, name: str, frame: Frame) -> Frame:
        section = described.section
        if name in self.layers:
            raise section.error(f"two layers are named {name!r}. Give each its own name.", "name")
        options = {key: value for key, value in section.items() if key not in ("type", "name")}
        with section.blamed(), checks.blamed(f"layer {name!r}"):
            if checks.boolean("optional", options.pop("optional", False)):
                self.optional.add(name)
            if kind == "positions" and described is not self._file.layers[-1]:
                raise InputError("positions must be the last layer.")
            if "activation" in options:
                options["activation"] = self._activation(section)
            self.layers[name] = TYPES[kind].build(frame, **options)
            self._weight_count = limits.weights_with(self.layers[name], self._weight_count)
        graph = Graph()
        with section.blamed():
            y = self.layers[name].add_to(graph, name, graph.input(frame.type))
        result = replace(frame, type=y.type, is_flat=frame.is_flat or kind == "flatten")
        with section.blamed(), checks.blamed(f"layer {name!r}"):
            _check_sizes(graph.nodes[0].op, frame, result)
        return result

    def _residual(self, described: Described, name: str, x: Frame) -> tuple[ResidualNode, Frame]:
        section, _, branches = described
        if "shortcut" in branches and "projection" in branches:
            raise section.error("give shortcut or projection, not both.", "projection")
        body, y = self.chain(branches["layers"], x)
        projection = branches.get("projection", []) if y != x else []
        shortcut, skip = self.chain(branches.get("shortcut", projection), x)
        with section.blamed(), checks.blamed(f"layer {name!r}"):
            if y.frequencies != skip.frequencies:
                raise InputError(
                    f"its layers give {y.frequencies or 'no'} frequencies, but its shortcut gives "
                    f"{skip.frequencies or 'none'}. Make their strides and padding agree."
                )
            Add().infer(y.type, skip.type)
            activation = geometry.parse_activation(self._activation(section))
        return ResidualNode(name, body, shortcut, activation), y

    def _activation(self, section: Section) -> object:
        return activations.resolved(section.get("activation"), self._file.activations)


def _check_sizes(op: Op, x: Frame, y: Frame) -> None:
    limits.check_windows(op.windows(), x.type)
    if y.frequencies is not None and y.frequencies < 1:
        raise InputError(
            f"it receives {x.frequencies} frequencies, but its kernel needs "
            f"{op.windows()[1].shortest_input()}. Raise the input's freq, or pad the layer."
        )
    limits.check_frame(y.channels, y.frequencies)
