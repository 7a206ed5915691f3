"""A model as the text of a model file."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path
from typing import Any

from dnnwrap.base import checks, dtypes, strict_yaml
from dnnwrap.base.strict_yaml import Section
from dnnwrap.importers.yaml import interface, layer_keys
from dnnwrap.importers.yaml.layer_keys import Keys
from dnnwrap.importers.yaml.layer_types import TYPES, Frame
from dnnwrap.importers.yaml.model_file import FORMAT
from dnnwrap.io import features
from dnnwrap.ir.function import Function
from dnnwrap.ir.graph import Graph
from dnnwrap.lowering.io_spec import IOSpec
from dnnwrap.nn import topology
from dnnwrap.nn.elementwise import Elementwise
from dnnwrap.nn.layer import Layer
from dnnwrap.nn.layers.branches import Join, Slice
from dnnwrap.nn.layers.frames import Flatten, Standardize
from dnnwrap.nn.model import Model

_PLAIN = re.compile(r"[A-Za-z_]([\w.*/+() -]*[\w)])?", re.ASCII)

_Reads = dict[str, Sequence["_Entry | None"]]  # by key, with None for the result before a layer


@dataclass(eq=False)
class _Entry:
    """A layer of the file, which stands for its result too."""

    frame: Frame
    kind: str = ""
    name: str | None = None  # None where the file gives it by default
    keys: Keys = field(default_factory=dict)
    reads: _Reads = field(default_factory=dict)
    branches: dict[str, list["_Entry"]] = field(default_factory=dict)
    output: str | None = None

    def names_within(self) -> Iterator[str]:
        for each in (entry for entries in self.branches.values() for entry in entries):
            yield from filter(None, (each.name, *each.names_within()))


class Writer:
    """Has the file's `text`, and in `layers` the model's own for each that the file makes."""

    def __init__(self, model: Model, weights: str) -> None:
        self.layers: list[Layer] = []
        self._model, audio = model, model._audio
        own = audio.of if audio else model.interface
        source = own.source
        results = [source] if audio and audio.is_features_only else own.results
        self._kept: dict[topology.Slot, _Entry] = {}
        self._names: set[str] = set()
        self._functions: dict[Function, str] = {}
        self._params: dict[str, str] = {}
        taken = {each.name for each in results}
        self._fresh = (name for number in count(1) if (name := f"t{number}") not in taken)

        # So that the weights keep their layout, where the file can say it.
        layouts = {each.axes for each in model.weights().values() if len(each.axes) == 4}
        is_freq_first = layouts == {"NCWH"} and own.has_time and "W" in source.axes
        frame = Frame(source.type_in(model.dtype), "W" not in source.axes, is_freq_first)
        first, entries = _Entry(frame, output="input"), list[_Entry]()
        last = self._chain(entries, model._order, first)
        outputs = self._outputs(entries, first, last, source, results)
        self._name_tensors(entries)
        layers = list(self._lines(entries, "  ", ""))

        sizes = {"channels": source.channels or 1} if "C" in source.axes else {}
        sizes = {"freq": source.columns or 1} if own.has_time and "W" in source.axes else sizes
        sizes |= {k: n for k, n in (("height", source.height), ("width", source.width)) if n}
        kernels = {"kernel_axes": ["freq", "time"]} if is_freq_first else {}
        keys = {
            "format": FORMAT,
            "description": model.name,
            "params": self._params,
            "weights": weights,
            "dtype": model.dtype != dtypes.FLOAT32 and model.dtype.name,
            "features": features.in_a_file(own.features),
            "from_audio": audio and audio.sample_rate,
            "input": {"axes": _axis_names(source, source), **sizes, **kernels},
            **outputs,
            "activations": {
                name: {"source": f.source, "scalars": {s.name: s.value for s in f.scalars}}
                for f, name in self._functions.items()
            },
        }
        lines = (f"{key}: {_flow(value)}" for key, value in keys.items() if value)
        self.text = "\n".join([*lines, "layers:", *layers, ""])

    def _chain(self, entries: list[_Entry], order: topology.Topology, first: _Entry) -> _Entry:
        x, layers = first, self._model._children
        for part in order:
            previous = entries[-1] if entries else first
            match part:
                case topology.Keep():
                    self._kept[part.slot] = x
                case topology.Recall():
                    x = self._kept[part.slot]
                case topology.ResidualNode():
                    entries.append(x := self._residual(part, x, previous))
                case topology.JoinNode():
                    inputs = [self._kept[slot] for slot in part.slots]
                    entries.append(
                        x := self._layer(part.layer, layers[part.layer], inputs, previous)
                    )
                # An optional layer may have been left out, and flat frames need no flattening.
                case _ if part in layers:
                    if not (isinstance(layers[part], Flatten) and x.frame.is_flat):
                        entries.append(x := self._layer(part, layers[part], [x], previous))
        return x

    def _layer(self, name: str, layer: Layer, inputs: Sequence[_Entry], previous: _Entry) -> _Entry:
        frames, graph = [each.frame for each in inputs], Graph()
        values = [graph.input(each.type) for each in frames]
        if isinstance(layer, Join):
            y = layer.join(graph, name, values)
        else:
            y = layer.add_to(graph, name, values[0])
        with checks.blamed(f"layer {name!r}"):
            kind, keys = layer_keys.described(layer, frames[0])
        like = next((each for each in frames if each.type.is_ragged), frames[0])
        is_flat = like.is_flat or y.type.is_per_item or kind == "flatten"

        default = f"{kind} {len(self.layers)}"
        uses = (f"{name} #{number}" if number > 1 else name for number in count(1))
        unique = next(each for each in uses if each not in self._names)  # a layer may run twice
        is_unnamed = isinstance(layer, Standardize) and not layer._is_named
        is_unnamed |= unique == default and "name" not in TYPES[kind].required
        self._names.add(default if is_unnamed else unique)
        self.layers.append(layer)
        frame = replace(like, type=y.type, is_flat=is_flat)
        return _Entry(
            frame, kind, None if is_unnamed else unique, keys, _reads(kind, inputs, previous)
        )

    def _residual(self, node: topology.ResidualNode, x: _Entry, previous: _Entry) -> _Entry:
        name = None if node.name == f"residual {len(self.layers)}" else node.name
        keys: Keys = {"activation": node.activation} if node.activation else {}
        reads: _Reads = {} if x is previous else {"input": [x]}
        body, shortcut = list[_Entry](), list[_Entry]()
        for entries, order in ((body, node.body), (shortcut, node.shortcut)):
            y = self._chain(entries, order, x)
            if y is not (last := entries[-1] if entries else x):
                entries.append(self._alias(y, last))
        branches = {"layers": body, **({"shortcut": shortcut} if shortcut else {})}
        return _Entry((body[-1] if body else x).frame, "residual", name, keys, reads, branches)

    def _alias(self, x: _Entry, previous: _Entry) -> _Entry:
        """A layer that passes a tensor on, and is no work."""
        whole = Slice(0, x.frame.channels, x.frame.dtype)
        return self._layer(f"slice {len(self.layers)}", whole, [x], previous)

    def _outputs(
        self,
        entries: list[_Entry],
        first: _Entry,
        last: _Entry,
        source: IOSpec,
        results: Sequence[IOSpec],
    ) -> Keys:
        found = {}
        for spec in results:
            y, previous = self._kept.get(spec.name, last), entries[-1] if entries else first
            is_in_place = y is previous if len(results) == 1 else y.output in (None, spec.name)
            if not is_in_place or (not entries and len(results) == 1):
                entries.append(y := self._alias(y, previous))
            options = Section(Path("model.yaml"), 1)
            options |= {"sample_rate": spec.sample_rate} if spec.sample_rate else {}
            if interface.result(spec.name, options, y.frame, source).axes != spec.axes:
                options["axes"] = _axis_names(spec, source)
            if len(results) == 1:
                return {"output": options}
            y.output, found[spec.name] = spec.name, options
        return {"outputs": found if any(found.values()) else list(found)}

    def _name_tensors(self, entries: Sequence[_Entry]) -> None:
        def name_of(x: _Entry) -> str:
            x.output = x.output or next(self._fresh)
            return x.output

        for entry in entries:
            for key, value in entry.reads.items():
                names = ["previous" if each is None else name_of(each) for each in value]
                entry.keys[key] = names if key == "inputs" else names[0]
            for branch in entry.branches.values():
                self._name_tensors(branch)

    def _lines(self, entries: Sequence[_Entry], indent: str, prefix: str) -> Iterator[str]:
        for entry in entries:
            # A residual's name goes in front of those within it, so it must fit them.
            name, own = entry.name, f"{entry.name}."
            if not all(each.startswith(own) and each != own for each in entry.names_within()):
                name = None
            keys = {"type": entry.kind, "name": name and name.removeprefix(prefix), **entry.keys}
            keys["output"] = entry.output
            given = {key: self._value(value) for key, value in keys.items() if value is not None}
            if not entry.branches:
                yield f"{indent}- {_flow(given)}"
                continue
            for number, (key, value) in enumerate(given.items()):
                yield f"{indent}{'  ' if number else '- '}{key}: {_flow(value)}"
            for key, branch in entry.branches.items():
                yield f"{indent}  {key}:{'' if branch else ' []'}"
                yield from self._lines(branch, f"{indent}    ", own if name else prefix)

    def _value(self, value: Any) -> Any:
        if isinstance(value, Elementwise):
            name = f"{value.function.name}_{len(self._functions) + 1}"  # which hides no built-in
            return self._functions.setdefault(value.function, name)
        if isinstance(value, str) and "$" in value:  # in a parameter's value, it is only text
            self._params[name := f"text{len(self._params) + 1}"] = value
            return f"${name}"
        return value


def _axis_names(spec: IOSpec, source: IOSpec) -> list[str]:
    names = dict(zip("HWC", (*interface.axis_names(source), "channels"), strict=True))
    return [names[axis] for axis in spec.axes[1:]]


def _flow(value: Any) -> str:
    """Not by PyYAML, which decides by YAML 1.1 what to quote."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_flow(k)}: {_flow(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_flow, value))}]"
    if not isinstance(value, str):
        return "null" if value is None else str(value).lower()
    if _PLAIN.fullmatch(value) and isinstance(strict_yaml.plain_scalar(value), str):
        return value
    escaped = (
        c if c.isprintable() and c != "\\" else c.encode("unicode_escape").decode() for c in value
    )
    return '"' + "".join(escaped).replace('"', '\\"') + '"'


def _reads(kind: str, inputs: Sequence[_Entry], previous: _Entry) -> _Reads:
    first, *others = given = [None if each is previous else each for each in inputs]
    if "inputs" in TYPES[kind].others and (others or kind != "formula"):
        return {"inputs": given}
    if first is None:
        return {"logits": others} if others else {}
    # Beside `input`, `previous` would be the tensor that it names.
    return {"input": [first], **({"logits": inputs[1:]} if others else {})}
