"""From a model's name or file, and its weights, to a Model."""

import os
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from dnnwrap import checks, dtypes, shipped
from dnnwrap import runtime as runtimes
from dnnwrap.errors import InputError
from dnnwrap.formats import model_file
from dnnwrap.formats.assembly import Assembly, assemble
from dnnwrap.formats.checkpoints import open_checkpoint
from dnnwrap.formats.weights import find_optional, find_prefix, random_state
from dnnwrap.nn.model import Model, Origin
from dnnwrap.planning.program import Port
from dnnwrap.runtime import Runtime

PathLike = str | os.PathLike[str]


def load(
    model: PathLike,
    weights: Mapping[str, Any] | PathLike | None = None,
    dtype: object = None,
    runtime: Runtime | None = None,
    *,
    device: object = None,
    prefix: str | None = None,
) -> Model:
    """A shipped model by name, or a YAML file, with its weights. See docs/models.md."""
    file, parsed = model_file.read(model), dtypes.parse(dtype)
    assembly = assemble(file, parsed)
    chosen = runtimes.choose(runtime, device)
    source = file.weights if weights is None else weights
    with checks.blamed(file.name), ExitStack() as owner:
        if source is None:
            raise InputError(
                "its file names no weights. Pass weights: a file, a folder, 'hf:org/repo', or "
                "'random' to try the model out."
            )
        if not isinstance(prefix, str | None):
            raise InputError(f"prefix must be text, not {prefix!r}.")
        is_random = isinstance(source, str) and source == "random"
        checkpoint = {} if is_random else open_checkpoint(owner, source)
        prefixes = _prefixes(assembly, None if is_random else checkpoint, prefix)
        layers = {name: layer for name, layer in assembly.layers.items() if name in prefixes}
        left_out = [name for name in assembly.layers if name not in layers]
        origin = Origin("a mapping" if isinstance(source, Mapping) else str(source), left_out)
        loaded = Model(file.name, assembly.interface, layers, parsed, chosen, origin)
        state = {
            key: checkpoint[prefixes[name] + key]
            for name in ([] if is_random else layers)
            for key in _keys(assembly, name)
        }
        loaded.load_state_dict(random_state(loaded.weights()) if is_random else state)
    return loaded


def _keys(assembly: Assembly, layer: str) -> list[str]:
    return [f"{layer}.{key}" for key in assembly.layers[layer].weights()]


def _prefixes(
    assembly: Assembly, checkpoint: Mapping[str, Any] | None, given: str | None
) -> dict[str, str]:
    """For each layer that the model will have, what stands before its keys in the checkpoint."""
    required = [name for name in assembly.layers if name not in assembly.optional]
    if checkpoint is None:
        return dict.fromkeys(required, "")
    keys = [key for name in required for key in _keys(assembly, name)]
    prefix = find_prefix(checkpoint, keys, given)
    prefixes = dict.fromkeys(required, prefix)
    for name in assembly.optional:
        found = find_optional(checkpoint, _keys(assembly, name), prefix, given is None)
        if found is not None:
            prefixes[name] = found
    return prefixes


@dataclass(frozen=True)
class ModelSummary:
    name: str
    input: str
    weights: str | None  # that are used where none are given
    description: str


def list_models() -> list[ModelSummary]:
    """The models that ship with dnnwrap."""
    summaries = []
    for name in shipped.yaml_files("models"):
        file = model_file.read(name)
        source = _described(assemble(file, dtypes.FLOAT32).interface.source)
        weights = None if file.weights is None else str(file.weights)
        summaries.append(ModelSummary(name, source, weights, file.description))
    return summaries


def _described(port: Port) -> str:
    sizes = {"C": port.channels, "W": port.columns}
    axes = (sizes.get(axis) or name for axis, name in zip(port.axes, port.axis_names, strict=True))
    return f"({', '.join(map(str, axes))})"
