"""YAML as plain data that remembers its lines, without PyYAML's surprises.

Scalars follow YAML 1.2 (`1e-5` is a number, `010` is ten, `no` is text), a duplicate key is an
error, tags build no objects, and aliases cannot expand without bound.
"""

import re
from collections.abc import Collection
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import yaml

from dnnwrap import checks
from dnnwrap.errors import InputError

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 100_000

_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
_INTEGER = re.compile(r"[-+]?[0-9]{1,30}")
_FLOAT = re.compile(r"[-+]?([0-9]+\.[0-9]*|\.[0-9]+|[0-9]+(?=[eE]))([eE][-+]?[0-9]+)?")
_PLAIN_TAGS = {f"tag:yaml.org,2002:{kind}" for kind in ("str", "seq", "map")}


class Section(dict[str, Any]):
    """A YAML mapping that knows where it and each of its keys were written."""

    def __init__(self, path: Path, line: int) -> None:
        super().__init__()
        self.path = path
        self.line = line
        self.lines: dict[str, int] = {}

    def error(self, message: str, key: str = "") -> InputError:
        return InputError(f"{self._place(key)}: {message}")

    def blamed(self, key: str = "") -> AbstractContextManager[None]:
        return checks.blamed(self._place(key))

    def _place(self, key: str) -> str:
        return f"{self.path}, line {self.lines.get(key, self.line)}"

    def check_keys(self, allowed: Collection[str], required: Collection[str] = ()) -> None:
        for key in self:
            if key not in allowed:
                raise self.error(f"unknown key {key!r}. {checks.suggestion(key, allowed)}", key)
        for key in required:
            if key not in self:
                raise self.error(f"the key {key!r} is missing.")

    def section(self, key: str) -> "Section":
        """The mapping under `key`, empty if there is none."""
        value = self.get(key)
        if value is None:
            return Section(self.path, self.lines.get(key, self.line))
        if not isinstance(value, Section):
            raise self.error(f"{key} must be a mapping of keys to values, not {value!r}.", key)
        return value


def read(path: Path) -> Section:
    """Read a file whose top level is a mapping. An empty file is an empty one."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from None
    if len(content) > MAX_BYTES:
        raise InputError(f"{path} is larger than {MAX_BYTES} bytes, the limit for a YAML file.")
    try:
        root = yaml.compose(content, Loader=yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = ", ".join(part for part in (error.context, error.problem) if part)
        if (at := content.find("\N{NO-BREAK SPACE}".encode())) >= 0:
            number = len(content[: at + 1].splitlines())
            problem += f" (line {number} holds a no-break space, which is not a space in YAML)"
        raise InputError(f"{path}, line {line}: not valid YAML: {problem}.") from None
    except yaml.YAMLError:
        raise InputError(f"{path} is not text in UTF-8 or UTF-16. Save it as UTF-8.") from None
    except RecursionError:
        raise InputError(f"{path} is nested deeper than the limit of {MAX_DEPTH}.") from None
    data = None if root is None else _Converter(path).convert(root, depth=0)
    if data is None:
        return Section(path, 1)
    if not isinstance(data, Section):
        raise InputError(f"{path} must hold a mapping of keys to values.")
    return data


def value(text: str, place: str) -> Any:
    """One value, as a file would spell it."""
    try:
        root = yaml.compose(text, Loader=yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError):
        raise InputError(f"{place}: {text!r} is not a YAML value, such as 3 or [3, 1].") from None
    return None if root is None else _Converter(Path(place)).convert(root, depth=0)


class _Converter:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._values = 0

    def convert(self, node: yaml.Node, depth: int) -> Any:
        self._values += 1
        if depth > MAX_DEPTH:
            raise self._error(node, f"nested deeper than the limit of {MAX_DEPTH}.")
        if self._values > MAX_VALUES:
            raise self._error(node, f"the file expands to over {MAX_VALUES} values, the limit.")
        if node.tag not in _PLAIN_TAGS:
            raise self._error(node, f"the tag {node.tag!r} is not supported. Remove it.")
        if isinstance(node, yaml.ScalarNode):
            return node.value if node.style else _plain_scalar(node.value)
        if isinstance(node, yaml.SequenceNode):
            return [self.convert(item, depth + 1) for item in node.value]
        section = Section(self._path, node.start_mark.line + 1)
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise self._error(key, "a key must be text.")
            if key.value in section:
                first = section.lines[key.value]
                raise self._error(key, f"duplicate key {key.value!r}, first on line {first}.")
            section[key.value] = self.convert(value, depth + 1)
            section.lines[key.value] = key.start_mark.line + 1
        return section

    def _error(self, node: yaml.Node, message: str) -> InputError:
        return InputError(f"{self._path}, line {node.start_mark.line + 1}: {message}")


def _plain_scalar(text: str) -> Any:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if _INTEGER.fullmatch(text):
        return int(text)
    return float(text) if _FLOAT.fullmatch(text) else text
