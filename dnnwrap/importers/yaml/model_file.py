"""A model's YAML file, with what it extends merged in and its parameters filled in."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from dnnwrap.base import checks, dtypes, settings, shipped, strict_yaml
from dnnwrap.base.dtypes import DType
from dnnwrap.base.errors import InputError
from dnnwrap.base.strict_yaml import Section
from dnnwrap.importers.yaml import activations, blocks, config_table, parameters
from dnnwrap.importers.yaml.parameters import Params
from dnnwrap.io import features
from dnnwrap.nn.elementwise import Elementwise

FORMAT = 1
MAX_ANCESTORS = 16
SAVED_NAME = "model.yaml"

_KEYS = (
    *("format", "description", "extends", "params", "weights", "prefix", "spellings"),
    *("features", "input", "activations", "blocks", "layers"),
    *("output", "outputs", "stops_before", config_table.KEY, "dtype", "from_audio"),
)


@dataclass(frozen=True)
class ModelFile:
    name: str
    description: str
    params: Params
    weights: str | Path | None
    prefix: str | None  # of the copy to take, where a checkpoint holds several
    spellings: list[dict[str, str]]  # other toolkits' names for its keys
    stops_before: list[str]  # the starts of keys that lie beside its own, and are not modelled
    config_rules: list[config_table.Rule]
    features: features.Recipe | None
    input: Section
    activations: dict[str, Elementwise]
    block_names: list[str]
    layers: list[blocks.Described]
    outputs: Section  # which holds the key `output` or `outputs`, if the file has either
    dtype: DType  # where the caller names none
    from_audio: int | None  # the rate of the samples that it takes in place of its input
    # With these parameters in place of the defaults. The file may be a pipe, so it is read once.
    with_defaults: Callable[[Params], "ModelFile"]


def read(
    source: str | os.PathLike[str], given_params: object = None, trust_source: object = False
) -> ModelFile:
    """A shipped model by name, a file, or the folder of a saved model."""
    files = _with_ancestors(_locate(source, Path()))
    return _merged(files, {} if given_params is None else given_params, trust_source, {})


def of(file: Section, trust_source: bool) -> ModelFile:
    """Of a file that extends none."""
    return _merged([file], {}, trust_source, {})


def _merged(files: list[Section], given: Any, trust_source: object, defaults: Params) -> ModelFile:
    path = files[0].path
    # A key comes whole from the nearest file that has it. Only named definitions are merged.
    owners = dict.fromkeys(_KEYS, files[0]) | {key: f for f in reversed(files) for key in f}
    for key in ("input", "layers"):
        if key not in owners[key]:
            raise files[0].error(f"the key {key!r} is missing.")
    own = {**_params(files), **defaults}
    with checks.blamed(path.stem):
        params = parameters.overridden(own, given)
    defined = [file.section("blocks") for file in reversed(files)]
    by_name = {name: each.section(name) for each in defined for name in each}
    recipe = parameters.filled(owners["features"].section("features"), params)
    with owners["dtype"].blamed("dtype"):
        dtype = dtypes.parse(owners["dtype"].get("dtype"))
    if (rate := owners["from_audio"].get("from_audio")) is not None:
        with owners["from_audio"].blamed("from_audio"):
            rate = checks.integer("from_audio", rate)
    return ModelFile(
        path.stem,
        _text(files[0], "description") or "",
        params,
        _weights(owners["weights"]),
        _text(owners["prefix"], "prefix"),
        _spellings(owners["spellings"].section("spellings")),
        [start for file in files for start in _stops_before(file)],
        config_table.rules(files, list(_pinned(files, given)), params),
        features.parse(recipe) if recipe else None,
        parameters.filled(owners["input"].section("input"), params),
        activations.defined(files, params, checks.boolean("trust_source", trust_source)),
        list(by_name),
        blocks.written_out(owners["layers"], by_name, params),
        _outputs(files, params),
        dtype,
        rate,
        partial(_merged, files, given, trust_source),
    )


def _outputs(files: list[Section], params: Params) -> Section:
    """Either key takes the place of both in a file that is extended."""
    file = next((each for each in files if {"output", "outputs"} & set(each)), files[0])
    found = parameters.filled(file, params, untouched=set(file))
    if "output" in file and "outputs" in file:
        raise file.error("give output or outputs, not both.", "outputs")
    if "output" in file:
        found["output"] = parameters.filled(file.section("output"), params)
    if isinstance(by_name := file.get("outputs"), Section):
        found["outputs"] = parameters.filled(by_name, params, untouched=set(by_name))
        found["outputs"] |= {k: parameters.filled(by_name.section(k), params) for k in by_name}
    return found


def _locate(source: object, folder: Path) -> Path:
    models = shipped.yaml_files("models")
    if isinstance(source, str) and source in models:
        return models[source]
    path = folder / settings.parse_path("a model", source)
    if not os.path.lexists(path) and path.suffix not in (".yaml", ".yml"):
        raise InputError(
            f"{checks.shown(str(source))} is neither a model's name nor a file. "
            f"{checks.suggestion(source, models)}"
        )
    return path / SAVED_NAME if os.path.isdir(path) else path  # noqa: PTH112 (is_dir can raise)


def _with_ancestors(path: Path) -> list[Section]:
    files = [_read_one(path)]
    while parent := _text(files[-1], "extends"):
        with files[-1].blamed("extends"):
            path = _locate(parent, path.parent)
            if os.path.realpath(path) in (os.path.realpath(file.path) for file in files):
                raise InputError(
                    f"{path} extends itself, directly or through other files. Remove one extends."
                )
            if len(files) > MAX_ANCESTORS:
                raise InputError(
                    f"{files[0].path} extends a chain of over {MAX_ANCESTORS} files, the limit. "
                    "Merge some of them."
                )
            if os.path.exists(path) and not path.is_file():  # noqa: PTH110 (Path.exists can raise)
                raise InputError(f"{path} is a folder, a pipe or a device. Name a YAML file.")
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


def _params(files: list[Section]) -> Params:
    params: dict[str, Any] = {}
    for file in reversed(files):
        own = parameters.declared(file)
        if params and not {"layers", "input", "blocks", "features", "activations"} & set(file):
            own.check_keys(params)  # a new name could only be a misspelt one
        params |= own
    return params


def _pinned(files: list[Section], given: Params) -> Iterator[set[str]]:
    """For each file, the parameters that the caller, or a file of the user's over it, has set."""
    ours = {os.path.realpath(path) for path in shipped.yaml_files("models").values()}
    names = set(given)
    for file in files:
        yield names
        if os.path.realpath(file.path) not in ours:
            names = names | set(file.section("params"))


def _stops_before(file: Section) -> list[str]:
    starts = file.get("stops_before", [])
    with file.blamed("stops_before"):
        if not isinstance(starts, list):
            raise InputError(f"stops_before must be a list of keys, not {checks.shown(starts)}.")
        return [checks.text("a key", blocks.as_key(start)) for start in starts]


def _text(file: Section, key: str) -> str | None:
    with file.blamed(key):
        return None if file.get(key) is None else checks.text(key, file[key])


def _weights(file: Section) -> str | Path | None:
    source = _text(file, "weights")
    if source is None or source == "random" or source.startswith("hf:"):
        return source
    with file.blamed("weights"):
        return file.path.absolute().parent / settings.parse_path("weights", source)


def _spellings(toolkits: Section) -> list[dict[str, str]]:
    spellings: list[dict[str, str]] = []
    for names in map(toolkits.section, toolkits):
        spellings.append({})
        for ours, theirs in names.items():
            with names.blamed(ours):
                spellings[-1][ours] = checks.text("a key's spelling", blocks.as_key(theirs))
    return spellings
