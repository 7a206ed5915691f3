"""A checkpoint's configuration files, in JSON or YAML, read as leniently as their toolkits do."""

import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, Any

from dnnwrap.base import strict_yaml
from dnnwrap.io import texts
from dnnwrap.io.faults import FileFault, reading

ENDINGS = (".json", ".yaml", ".yml")
MAX_BYTES = 16 << 20
ABSENT = object()

_MAX_HOPS = 8
# OmegaConf's, and HyperPyYAML's. A .nemo holds only what its recipe has under `model`.
_INTERPOLATION = re.compile(r"\$\{(?:model\.)?([\w.]+)\}|<(\w+)>")


class Config:
    def __init__(self, name: str, content: bytes, is_json: bool) -> None:
        self.name = name
        self._is_json = is_json
        with reading(name):
            text = texts.decode(content)
            try:
                self._root = json.loads(text) if self._is_json else strict_yaml.as_text(text)
            except ValueError as error:
                raise FileFault(
                    f"cannot be parsed: {error}. Correct it, or get it again."
                ) from None

    def get(self, path: str) -> Any:
        """The value at a dotted path, or ABSENT."""
        value = self._resolved(self._at(path))
        if isinstance(value, list):
            return [self._typed(self._resolved(item)) for item in value]
        return self._typed(value)

    def has_parent(self, path: str) -> bool:
        return isinstance(self._at(path.rpartition(".")[0]) if "." in path else self._root, dict)

    def _resolved(self, value: Any) -> Any:
        for _ in range(_MAX_HOPS):
            match = _INTERPOLATION.fullmatch(value) if isinstance(value, str) else None
            if match and (target := self._at(match[1] or match[2])) is not ABSENT:
                value = target
        return value

    def _at(self, path: str) -> Any:
        node = self._root
        for key in path.split("."):
            if not isinstance(node, dict):
                return ABSENT
            merged = node.get("<<")
            node = (merged | node if isinstance(merged, dict) else node).get(key, ABSENT)
        return node

    def _typed(self, value: Any) -> Any:
        if isinstance(value, str) and not self._is_json:
            value = strict_yaml.plain_scalar(value)
        return int(value) if isinstance(value, float) and value.is_integer() else value


FindConfig = Callable[[str], Config | None]  # by a file's name; None where there is no such file


def read(path: Path | None) -> Config | None:
    with reading(path):
        if path is None or not path.is_file():
            return None
        return Config(str(path), texts.read(path, MAX_BYTES), path.suffix == ".json")


def read_member(archive: Path, members: Mapping[str, IO[bytes]], name: str) -> Config | None:
    if name not in members:
        return None
    with reading(place := f"{name} in {archive}"):
        members[name].seek(0)
        content = members[name].read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise FileFault(f"is over the limit of {MAX_BYTES} bytes.")
    return Config(place, content, name.endswith(".json"))
