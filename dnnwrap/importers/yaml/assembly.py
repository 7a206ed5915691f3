"""The layers that a model file describes, each sized by what comes before it."""

from collections import ChainMap
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from dnnwrap.base import checks
from dnnwrap.base.dtypes import DType
from dnnwrap.base.errors import InputError
from dnnwrap.base.strict_yaml import Section
from dnnwrap.importers.yaml import activations, blocks, interface, limits
from dnnwrap.importers.yaml.blocks import Described
from dnnwrap.importers.yaml.layer_types import TYPES, Frame
from dnnwrap.importers.yaml.model_file import ModelFile
from dnnwrap.ir.graph import Graph, Node
from dnnwrap.ir.window import Window
from dnnwrap.nn import geometry
from dnnwrap.nn.interface import Interface
from dnnwrap.nn.layer import Layer
from dnnwrap.nn.layers.branches import Join, Slice
from dnnwrap.nn.topology import JoinNode, Keep, Part, Recall, ResidualNode, Topology
from dnnwrap.ops.pointwise import Add

_KEYS = {kind: (each.required, each.others) for kind, each in TYPES.items()}
_KEYS["residual"] = ("layers",), ("name", "shortcut", "projection", "activation")
_KEYS["sequential"] = ("layers",), ("name",)
_KEYS["split"] = ("outputs",), ("name", "sizes")
_NOT_OPTIONS = ("type", "name", *blocks.WIRING_KEYS, "inputs", "branches", "logits")
_INPUT, _PREVIOUS = "input", "previous"  # names that a file need not make


class Assembly(NamedTuple):
    interface: Interface
    layers: dict[str, Layer]  # without weights
    topology: Topology
    optional: set[str]  # layers that are left out where a checkpoint lacks their weights


class _Kept(NamedTuple):
    slot: int
    frame: Frame


def assemble(file: ModelFile, dtype: DType) -> Assembly:
    source, assembler, order = interface.source(file.input), _Assembler(file), list[Part]()
    first = Frame(
        source.type_in(dtype), "W" not in source.axes, interface.is_freq_first(file.input)
    )
    assembler.names[_INPUT] = assembler.keep(order, first)
    last = assembler.chain(order, file.layers, first)
    if len(assembler.optional) == len(assembler.layers):
        raise file.layers[0].section.error("a model needs a layer that is not optional.")

    results = [interface.result("output", file.outputs.section("output"), last, source)]
    if "outputs" in file.outputs:
        results = []
        for name, options in interface.outputs(file.outputs):
            kept = assembler.named(file.outputs, "outputs", name)
            order += [Recall(kept.slot), Keep(name)]
            results.append(interface.result(name, options, kept.frame, source))
    whole = Interface(source, tuple(results), file.features)
    if file.features:
        needs_bins = file.features.needs_bins
        fits = len(source.axes) > 2 if needs_bins else "W" not in source.axes and whole.bins == 1
        if not (fits and whole.has_time):
            wanted = "time and one more axis" if needs_bins else "time alone"
            raise file.input.error(f"these features need an input with {wanted}.", "axes")
    return Assembly(whole, assembler.layers, assembler.pruned(order), assembler.optional)


class _Assembler:
    """Its methods append to an order, and return the last result's frame."""

    def __init__(self, file: ModelFile) -> None:
        self.layers: dict[str, Layer] = {}
        self.optional: set[str] = set()
        self.names: ChainMap[str, _Kept] = ChainMap()  # a block's own, then those around it
        self._file = file
        *_, self._last = blocks.leaves(file.layers)
        self._keys: set[str] = set()
        self._read: set[int] = set()
        self._slots = self._weight_count = 0
        self._unit = 1

    def chain(self, order: list[Part], layers: Sequence[Described], frame: Frame) -> Frame:
        for described in layers:
            section = described.section
            kind = "" if described.is_block else self._kind(section)
            if "input" in section:
                frame = self._recall(order, self._operand(order, section, "input", frame))
            frame = self._part(order, described, kind, frame)
            if "output" in section:
                self._bind(section, "output", section["output"], self.keep(order, frame))
        return frame

    def keep(self, order: list[Part], frame: Frame) -> _Kept:
        self._slots += 1
        order.append(Keep(self._slots))
        return _Kept(self._slots, frame)

    def named(self, section: Section, key: str, name: object) -> _Kept:
        with section.blamed(key):
            text = checks.text("a tensor's name", blocks.as_key(name))
            if text not in self.names:
                raise InputError(
                    f"the tensor {text!r} is used before it is made. Give an earlier layer "
                    f"output: {text}, outside any block that has ended. "
                    f"{checks.suggestion(text, [*self.names])}"
                )
        self._read.add(self.names[text].slot)
        return self.names[text]

    def pruned(self, order: Topology) -> Topology:
        """Without keeping what nothing reads, so that a plain list of layers stays one."""
        return [
            part._replace(body=self.pruned(part.body), shortcut=self.pruned(part.shortcut))
            if isinstance(part, ResidualNode)
            else part
            for part in order
            if not (isinstance(part, Keep) and isinstance(part.slot, int))
            or part.slot in self._read
        ]

    def _bind(self, section: Section, key: str, name: object, kept: _Kept) -> None:
        with section.blamed(key):
            if (text := checks.text("a tensor's name", blocks.as_key(name))) in (_INPUT, _PREVIOUS):
                raise InputError(f"{text!r} already names a tensor. Choose another name.")
        self.names[text] = kept

    def _operand(
        self, order: list[Part], section: Section, key: str, frame: Frame, name: object = None
    ) -> _Kept:
        name = section[key] if name is None else name
        return self._used(order, frame) if name == _PREVIOUS else self.named(section, key, name)

    def _used(self, order: list[Part], frame: Frame) -> _Kept:
        kept = self.keep(order, frame)
        self._read.add(kept.slot)
        return kept

    def _recall(self, order: list[Part], kept: _Kept) -> Frame:
        order.append(Recall(kept.slot))
        return kept.frame

    def _kind(self, section: Section) -> str:
        if "type" not in section:
            known = {key: None for groups in _KEYS.values() for keys in groups for key in keys}
            section.check_keys(("type", *known, *blocks.WIRING_KEYS), required=["type"])
        with section.blamed("type"):
            kind = checks.choice("layer type", section["type"], [*_KEYS, *self._file.block_names])
            if kind not in _KEYS:
                raise InputError(f"a block's name keeps its case. Write {kind!r}.")
        required, others = _KEYS[kind]
        section.check_keys(
            ("type", *required, *others, *blocks.WIRING_KEYS, "repeat", "start"), required
        )
        return kind

    def _part(self, order: list[Part], described: Described, kind: str, frame: Frame) -> Frame:
        name = described.name or f"{kind} {len(self.layers)}"
        if described.is_block:
            self.names = self.names.new_child({_INPUT: self.keep(order, frame)})
            frame = self.chain(order, described.branches["layers"], frame)
            self.names = self.names.parents
            return frame
        if kind == "sequential":
            return self.chain(order, described.branches["layers"], frame)
        if kind == "residual":
            return self._residual(order, described, name, frame)
        if kind == "split":
            return self._split(order, described.section, name, frame)
        inputs = self._inputs(order, described, kind, frame)
        name = described.name or f"{kind} {len(self.layers)}"  # after those of its branches
        frames = [each.frame for each in inputs] or [frame]
        layer = self._built(described, kind, name, frames[0])
        order.append(JoinNode(name, tuple(each.slot for each in inputs)) if inputs else name)
        result = self._add(described.section, name, layer, frames)
        return replace(result, is_flat=True) if kind == "flatten" else result

    def _inputs(self, order: list[Part], described: Described, kind: str, x: Frame) -> list[_Kept]:
        """None for a layer that takes just the result before it."""
        section = described.section
        if "logits" in section:
            return [self._used(order, x), self._operand(order, section, "logits", x)]
        if "inputs" not in _KEYS[kind][1] or (kind == "formula" and "inputs" not in section):
            return []
        names = section.get("inputs", [])
        if not isinstance(names, list) or None in names:
            raise section.error(
                f"inputs must be tensors' names, not {checks.shown(names)}.", "inputs"
            )
        inputs = [self._operand(order, section, "inputs", x, name) for name in names]
        start = self._used(order, x)
        for branch in described.branches.get("branches", ()):
            inputs.append(
                self._used(order, self.chain(order, [branch], self._recall(order, start)))
            )
        if not inputs:
            others = " or branches to join" * ("branches" in _KEYS[kind][1])
            raise section.error(f"{kind} needs inputs{others}.")
        return inputs

    def _built(self, described: Described, kind: str, name: str, frame: Frame) -> Layer:
        section = described.section
        options = {key: value for key, value in section.items() if key not in _NOT_OPTIONS}
        with section.blamed(), checks.blamed(f"layer {name!r}"):
            if checks.boolean("optional", options.pop("optional", False)):
                self.optional.add(name)
            if kind == "positions" and (
                described is not self._last or "outputs" in self._file.outputs
            ):
                raise InputError("positions must be the last layer, of a model with one output.")
            if kind == "standardize":
                options["is_named"] = described.name is not None
            if "activation" in options:
                options["activation"] = self._activation(section)
            return TYPES[kind].build(frame, **options)

    def _add(self, section: Section, name: str, layer: Layer, frames: Sequence[Frame]) -> Frame:
        keys = {layer.key_under(name, key) for key in layer.weights()}
        if name in self.layers or keys & self._keys:
            raise section.error(f"two layers are named {name!r}. Give each its own name.", "name")
        self.layers[name], graph = layer, Graph()
        self._keys |= keys
        inputs = [graph.input(frame.type) for frame in frames]
        with section.blamed(), checks.blamed(f"layer {name!r}"):
            self._weight_count = limits.weights_with(layer, self._weight_count)
            if len({frame.frequencies or 1 for frame in frames if frame.type.is_ragged}) > 1:
                found = " and ".join(str(frame.frequencies or "no") for frame in frames)
                raise InputError(f"its inputs have {found} frequencies. Make them agree.")
        with section.blamed():
            if isinstance(layer, Join):
                y = layer.join(graph, name, inputs)
            else:
                y = layer.add_to(graph, name, inputs[0])
        like = next((frame for frame in frames if frame.type.is_ragged), frames[0])
        result = replace(like, type=y.type, is_flat=like.is_flat or y.type.is_per_item)
        with section.blamed(), checks.blamed(f"layer {name!r}"):
            _check_sizes(graph.nodes, like, result)
            self._unit = limits.unit_with(y.type, self._unit)
        return result

    def _split(self, order: list[Part], section: Section, name: str, x: Frame) -> Frame:
        """Its result is its last part."""
        names, whole = section["outputs"], self._used(order, x)
        with section.blamed(), checks.blamed(f"layer {name!r}"):
            sizes = _split_sizes(names, section.get("sizes"), x.channels)
        for index, part in enumerate(names):
            start, own = sum(sizes[:index]), f"{name}[{index}]"
            order += [Recall(whole.slot), own]
            y = self._add(section, own, Slice(start, start + sizes[index], x.dtype), [x])
            self._bind(section, "outputs", part, self.keep(order, y))
        return y

    def _residual(self, order: list[Part], described: Described, name: str, x: Frame) -> Frame:
        section, _, branches, _ = described
        if "shortcut" in branches and "projection" in branches:
            raise section.error("give shortcut or projection, not both.", "projection")
        body, shortcut = list[Part](), list[Part]()
        y = self.chain(body, branches["layers"], x)
        projection = branches.get("projection", []) if y != x else []
        skip = self.chain(shortcut, branches.get("shortcut", projection), x)
        with section.blamed(), checks.blamed(f"layer {name!r}"):
            if (y.frequencies or 1) != (skip.frequencies or 1):
                raise InputError(
                    f"its layers give {y.frequencies or 'no'} frequencies, but its shortcut gives "
                    f"{skip.frequencies or 'none'}. Make their strides and padding agree."
                )
            Add().infer(y.type, skip.type)
            activation = geometry.parse_activation(self._activation(section))
        order.append(ResidualNode(name, body, shortcut, activation))
        return y

    def _activation(self, section: Section) -> object:
        return activations.resolved(section.get("activation"), self._file.activations)


def _split_sizes(names: object, sizes: object, channels: int) -> list[int]:
    if not isinstance(names, list) or not names:
        raise InputError(f"outputs must be a name for each part, not {checks.shown(names)}.")
    sizes = [max(channels // len(names), 1)] * len(names) if sizes is None else sizes
    if not isinstance(sizes, list | tuple) or len(sizes) != len(names):
        raise InputError(f"sizes must be {len(names)} numbers, not {checks.shown(sizes)}.")
    counts = [checks.integer("a size", size) for size in sizes]
    if sum(counts) != channels:
        raise InputError(
            f"it receives {channels} channels, but its parts have {counts}. Give sizes."
        )
    return counts


def _check_sizes(nodes: Sequence[Node], x: Frame, y: Frame) -> None:
    for node in nodes:
        op = node.op
        needs_time = op.reads_lengths or op.most_rows or op.windows() != (Window(), Window())
        if node.x.type.is_per_item and (needs_time or op.rules()[0].step != 1):
            raise InputError(
                f"it receives one vector for each item, but its {op.label} needs frames."
            )
        limits.check_node(node)
    if y.frequencies is not None and y.frequencies < 1:
        needed = max(node.op.rules()[1].shortest_input(1) for node in nodes)
        raise InputError(
            f"it receives {x.frequencies} frequencies, but its kernel needs {needed}. Raise the "
            "input's freq, or pad the layer."
        )
    limits.check_frame(y.channels, y.frequencies)
