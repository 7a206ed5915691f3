"""A model's YAML file, with what it extends merged in and its parameters filled in."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dnnwrap import checks, settings, shipped, strict_yaml
from dnnwrap.errors import InputError
from dnnwrap.formats import features
from dnnwrap.strict_yaml import Section

FORMAT = 1
MAX_LAYERS = 1000

_KEYS = ("format", "description", "extends", "params", "weights", "features", "input", "layers")


@dataclass(frozen=True)
class ModelFile:
    name: str
    path: Path
    description: str
    weights: str | Path | None
    features: str | None
    input: Section
    layers: list[Section]


def read(source: str | os.PathLike[str]) -> ModelFile:
    """A shipped model by name, or a file."""
    path = _locate(source, Path())
    files = _with_ancestors(path)
    # A key comes whole from the nearest file that has it. Only parameters are merged.
    owners = {key: file for file in reversed(files) for key in file}
    params = _params(files)
    for key in ("input", "layers"):
        if key not in owners:
            raise files[0].error(f"the key {key!r} is missing.")
    return ModelFile(
        path.stem,
        path,
        _text(files[0], "description") or "",
        _weights(owners.get("weights", files[0])),
        _features(owners.get("features", files[0])),
        _filled(owners["input"].section("input"), params),
        [_filled(layer, params) for layer in _layers(owners["layers"])],
    )


def _locate(source: object, folder: Path) -> Path:
    models = shipped.yaml_files("models")
    if isinstance(source, str) and source in models:
        return models[source]
    path = folder / settings.parse_path("a model", source)
    if not os.path.lexists(path) and path.suffix not in (".yaml", ".yml"):
        raise InputError(
            f"{str(source)!r} is neither a model's name nor a file. "
            f"{checks.suggestion(source, models)}"
        )
    return path


def _with_ancestors(path: Path) -> list[Section]:
    files = [_read_one(path)]
    while parent := _text(files[-1], "extends"):
        with files[-1].blamed("extends"):
            path = _locate(parent, path.parent)
            if any(path.resolve() == file.path.resolve() for file in files):
                raise InputError(f"{path} extends itself, directly or through other files.")
            files.append(_read_one(path))
    return files


def _read_one(path: Path) -> Section:
    file = strict_yaml.read(path)
    with file.blamed("format"):
        version = checks.integer("format", file.get("format", FORMAT))
    if version != FORMAT:
        raise file.error(
            f"format is {version!r}, but this dnnwrap reads format {FORMAT}. Upgrade dnnwrap, or "
            "correct the number.",
            "format",
        )
    file.check_keys(_KEYS, required=["format"])
    return file


def _params(files: list[Section]) -> dict[str, Any]:
    params: dict[str, Any] = {}
    for file in reversed(files):
        own = file.section("params")
        if params and "layers" not in file and "input" not in file:
            own.check_keys(params)  # a new name could only be a misspelt one
        params |= own
    return params


def _filled(section: Section, params: dict[str, Any]) -> Section:
    def fill(value: Any) -> Any:
        if isinstance(value, list):
            return [fill(item) for item in value]
        if not isinstance(value, str) or not value.startswith("$"):
            return value
        name = value[1:]
        if name not in params:
            raise InputError(f"unknown parameter {name!r}. {checks.suggestion(name, params)}")
        return params[name]

    for key, value in section.items():
        with section.blamed(key):
            section[key] = fill(value)
    return section


def _text(file: Section, key: str) -> str | None:
    with file.blamed(key):
        return None if file.get(key) is None else checks.text(key, file[key])


def _weights(file: Section) -> str | Path | None:
    source = _text(file, "weights")
    if source is None or source == "random" or source.startswith("hf:"):
        return source
    with file.blamed("weights"):
        return file.path.absolute().parent / settings.parse_path("weights", source)


def _features(file: Section) -> str | None:
    section = file.section("features")
    if not section:
        return None
    section.check_keys(["type"])
    with section.blamed("type"):
        return checks.choice("feature type", section["type"], features.RECIPES)


def _layers(file: Section) -> list[Section]:
    layers = file["layers"]
    if not isinstance(layers, list) or not 0 < len(layers) <= MAX_LAYERS:
        raise file.error(f"layers must be a list of 1 to {MAX_LAYERS} layers.", "layers")
    for layer in layers:
        if not isinstance(layer, Section):
            message = f"a layer must be a mapping such as {{type: flatten}}, not {layer!r}."
            raise file.error(message, "layers")
    return layers
