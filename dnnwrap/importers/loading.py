"""From a model's name or file, and its weights, to a Model."""

import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

from dnnwrap import runtime as runtimes
from dnnwrap.base import checks, dtypes, settings, shipped
from dnnwrap.base.errors import InputError
from dnnwrap.importers import configuration
from dnnwrap.importers.keys import Finder
from dnnwrap.importers.weights import random_state, read, stored_keys
from dnnwrap.importers.yaml import model_file
from dnnwrap.importers.yaml.assembly import Assembly, assemble
from dnnwrap.importers.yaml.model_file import ModelFile
from dnnwrap.io import cmvn as cmvn_files
from dnnwrap.io.checkpoints import open_checkpoint
from dnnwrap.io.faults import within_memory
from dnnwrap.io.features import Refused
from dnnwrap.lowering.io_spec import IOSpec
from dnnwrap.nn.layer import Layer
from dnnwrap.nn.layers.frames import Normalize
from dnnwrap.nn.model import Model, Origin
from dnnwrap.runtime import Runtime

PathLike = str | os.PathLike[str]
_States = dict[str, dict[str, Any]]  # for each layer that the model will have, its tensors by key


def load(
    model: PathLike,
    weights: Mapping[str, Any] | PathLike | None = None,
    dtype: object = None,
    runtime: Runtime | None = None,
    *,
    device: object = None,
    params: Mapping[str, Any] | None = None,
    prefix: str | None = None,
    cmvn: PathLike | None = None,
    trust_source: bool = False,
    checkpoint_config: bool = True,
    inputs: str | Sequence[str] | None = None,
    outputs: str | Sequence[str] | None = None,
    time_axis: int | None = None,
) -> Model:
    """A shipped model by name, a YAML file, a saved model's folder or an ONNX file.

    See docs/models.md, and docs/onnx.md for the last three arguments.
    """
    if is_onnx(model):
        given = {"weights": weights, "params": params or None, "prefix": prefix, "cmvn": cmvn}
        _refuse_any(given, f"{model} is an ONNX file, which holds its whole model")
        return _from_onnx(
            model, dtype, runtimes.choose(runtime, device), inputs, outputs, time_axis
        )
    selection = {"inputs": inputs, "outputs": outputs, "time_axis": time_axis}
    _refuse_any(selection, f"{model} is not an ONNX file")
    file = model_file.read(model, params, trust_source)
    parsed = file.dtype if dtype is None else dtypes.parse(dtype)
    assembly = assemble(file, parsed)  # a mistake in the file shows before any download
    chosen = runtimes.choose(runtime, device)
    source = file.weights if weights is None else weights
    with checks.blamed(file.name), within_memory(file.name), ExitStack() as owner:
        if source is None:
            raise InputError(
                "its file names no weights. Pass weights: a file, a folder, 'hf:org/repo', or "
                "'random' to try the model out."
            )
        if not isinstance(prefix, str | None):
            raise InputError(f"prefix must be text, not {prefix!r}.")
        is_random = isinstance(source, str) and source == "random"
        checkpoint = None if is_random else open_checkpoint(owner, source)
        name = "a mapping" if isinstance(source, Mapping) else str(source)
        loader = _Loader(checkpoint, name, prefix, cmvn, parsed, chosen)
        found = configuration.Findings()
        if checks.boolean("checkpoint_config", checkpoint_config) and checkpoint is not None:
            found = configuration.consult(file, checkpoint)
        loaded, notes = loader.configured(file, assembly, found)
    for note in (*found.warnings, *notes):
        warnings.warn(note, stacklevel=2)
    return _as_called(loaded, file)


def is_onnx(model: object) -> bool:
    name = str(os.fspath(model)) if isinstance(model, str | os.PathLike) else ""
    return name.lower().endswith(".onnx") and not os.path.isdir(name)  # noqa: PTH112 (it can raise)


def _refuse_any(arguments: Mapping[str, object], why: str) -> None:
    if given := [name for name, value in arguments.items() if value is not None]:
        raise InputError(f"{why}, so it takes no {given[0]}. Leave that out.")


def _from_onnx(model: PathLike, dtype: object, runtime: Runtime, *selection: object) -> Model:
    path, parsed = (
        settings.parse_path("a model", model),
        None if dtype is None else dtypes.parse(dtype),
    )
    try:
        from dnnwrap.importers.onnx import loading
    except ImportError as error:
        raise InputError(
            f"reading {path} needs the onnx package ({error}). Install it: pip install "
            "'dnnwrap[onnx]'"
        ) from None
    return loading.load(path, parsed, runtime, *selection)


def _as_called(model: Model, file: ModelFile) -> Model:
    return model.from_audio(file.from_audio) if file.from_audio else model


@dataclass(frozen=True)
class _Loader:
    """Its methods give a model and the warnings about it."""

    checkpoint: Mapping[str, Any] | None  # None for random weights
    source: str
    prefix: str | None
    cmvn: PathLike | None
    dtype: dtypes.DType
    runtime: Runtime

    def configured(
        self, file: ModelFile, own: Assembly, found: configuration.Findings
    ) -> tuple[Model, list[str]]:
        """`own` is the file's assembly with its own parameters."""
        with found.blamed():
            changed = file.with_defaults(found.params) if found.params else file
            assembly = assemble(changed, self.dtype) if found.params else own
        if found.audio_refusal:
            refused = Refused("refused", reason=found.audio_refusal)
            interface = replace(assembly.interface, features=refused)
            assembly = assembly._replace(interface=interface)
        try:
            with found.blamed():
                return self._filled(changed, assembly)
        except InputError as misfit:
            if not found.params:
                raise
            # A folder's configuration may be that of another checkpoint in it.
            try:
                model, notes = self._filled(file, own)
            except InputError:
                raise misfit from misfit.__cause__
        note = f"{found.summary}, but the weights fit only the model's own parameters"
        return model, [f"{note}, so that configuration is ignored, for the features too.", *notes]

    def _filled(self, file: ModelFile, assembly: Assembly) -> tuple[Model, list[str]]:
        states = {} if self.cmvn is None else _cmvn_state(assembly, self.cmvn)
        wanted = {name: layer for name, layer in assembly.layers.items() if name not in states}
        if self.checkpoint is None:
            found = {name: _random(name, wanted[name]) for name in set(wanted) - assembly.optional}
            notes: list[str] = []
        else:
            found, notes = _found(file, assembly, wanted, self.checkpoint, self.prefix)
        states |= found
        layers = {name: layer for name, layer in assembly.layers.items() if name in states}
        origin = Origin(self.source, [name for name in assembly.layers if name not in layers])
        parts = (assembly.interface, layers, assembly.topology)
        model = Model(file.name, *parts, self.dtype, self.runtime, origin)
        with _naming_params(file):
            model.load_state_dict({key: v for name in layers for key, v in states[name].items()})
        return model, notes


def stand_ins(
    model: PathLike,
    dtype: object,
    params: Mapping[str, Any] | None,
    trust_source: bool,
    runtime: Runtime | None = None,
) -> list[Model]:
    """The model with random weights: with its optional layers, and then without if it has any."""
    if is_onnx(model):
        return [load(model, dtype=dtype, runtime=runtime, params=params)]
    file = model_file.read(model, params, trust_source)
    parsed = file.dtype if dtype is None else dtypes.parse(dtype)
    assembly, made = assemble(file, parsed), []
    for name, layer in assembly.layers.items():
        with within_memory(file.name):
            values = _random(name, layer).values()
            layer.load_state_dict(dict(zip(layer.weights(), values, strict=True)))
    for left_out in dict.fromkeys([(), tuple(sorted(assembly.optional))]):
        layers = {name: layer for name, layer in assembly.layers.items() if name not in left_out}
        parts = (assembly.interface, layers, assembly.topology, parsed, runtimes.choose(runtime))
        made.append(Model(file.name, *parts, Origin("random", list(left_out))))
    return [_as_called(each, file) for each in made]


def _keys(name: str, layer: Layer) -> list[str]:
    return [layer.key_under(name, key) for key in layer.weights()]


def _random(name: str, layer: Layer) -> dict[str, Any]:
    return random_state(dict(zip(_keys(name, layer), layer.weights().values(), strict=True)))


def _found(
    file: ModelFile,
    assembly: Assembly,
    layers: Mapping[str, Layer],
    checkpoint: Mapping[str, Any],
    prefix: str | None,
) -> tuple[_States, list[str]]:
    stored, optional = stored_keys(checkpoint), assembly.optional
    required = {name: layer for name, layer in layers.items() if name not in optional}
    keys = [key for name, layer in required.items() for key in _keys(name, layer)]
    with _naming_params(file):
        finder = Finder(stored, file.spellings, keys, prefix, file.prefix)
        finder.check_variant({name: each.weights() for name, each in required.items()})
    states = {}
    for name, layer in layers.items():
        own = _keys(name, layer)
        if place := finder.optional(own) if name in optional else finder.place:
            states[name] = {k: read(checkpoint, place.key(k), stored[place.key(k)]) for k in own}
    every_key = [key for name, layer in assembly.layers.items() for key in _keys(name, layer)]
    finder.warn_of_unused(every_key, file.stops_before)
    return states, finder.warnings


@contextmanager
def _naming_params(file: ModelFile) -> Iterator[None]:
    """Weights that do not fit are most often those of another width or variant."""
    try:
        yield
    except InputError as error:
        values = ", ".join(f"{name}={value}" for name, value in file.params.items())
        hint = f" The model has {values}; params or --param sets these." if values else ""
        raise InputError(f"{error}{hint}") from None


def _cmvn_state(assembly: Assembly, source: PathLike) -> _States:
    name = next((n for n, layer in assembly.layers.items() if isinstance(layer, Normalize)), None)
    if name is None:
        raise InputError("it has no normalize layer, so it takes no cmvn.")
    path, layer = settings.parse_path("cmvn", source), assembly.layers[name]
    mean, istd = cmvn_files.read(path)
    if mean.shape != (shape := layer.weights()["mean"].shape):
        raise InputError(f"{path} has {len(mean)} bins, but layer {name!r} takes {shape[0]}.")
    return {name: dict(zip(_keys(name, layer), (mean, istd), strict=True))}


@dataclass(frozen=True)
class ModelSummary:
    name: str
    input: str
    weights: str | None  # that are used where none are given
    description: str
    params: dict[str, Any]  # with their defaults


def list_models() -> list[ModelSummary]:
    """The models that ship with dnnwrap."""
    summaries = []
    for name in shipped.yaml_files("models"):
        file = model_file.read(name)
        source = _described(assemble(file, dtypes.FLOAT32).interface.source)
        weights = None if file.weights is None else str(file.weights)
        summaries.append(ModelSummary(name, source, weights, file.description, {**file.params}))
    return summaries


def _described(port: IOSpec) -> str:
    sizes = {"C": port.channels, "W": port.columns}
    axes = (sizes.get(axis) or name for axis, name in zip(port.axes, port.axis_names, strict=True))
    return f"({', '.join(map(str, axes))})"
