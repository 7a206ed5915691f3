"""YAML as plain data that remembers its lines, without PyYAML's surprises.

Scalars follow YAML 1.2 (`1e-5` is a number, `010` is ten, `no` is text), a duplicate key is an
error, tags build no objects, and aliases cannot expand without bound.
"""

import json
import re
from collections.abc import Collection
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import yaml

from dnnwrap.base import checks, files
from dnnwrap.base.errors import InputError

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 100_000
MAX_KEYS = 1000  # in one mapping

# libyaml is many times faster, and takes a tab between words, as YAML does.
_LOADER = yaml.CBaseLoader if yaml.__with_libyaml__ else yaml.BaseLoader
_UNDECODED = "\N{REPLACEMENT CHARACTER}"
_TOO_DEEP = f"it is nested deeper than the limit of {MAX_DEPTH}. Flatten it."
_TOO_MANY = f"it expands to over {MAX_VALUES} values, the limit. Use fewer values or aliases."
# What a parser's own message leaves unsaid, by the first line that shows it.
_CAUSES = {
    r"\A\s*<(!doctype|html)": "is HTML. Download the file itself, from its raw link",
    r"^```": "is a Markdown fence. Remove it",
    r"^ *\t": "is indented with a tab. Use spaces",
    r"^[^#\n]*\xa0": "holds a no-break space, which is not a space in YAML. Type it again",
    r'"[a-z]:\\': "has a backslash in double quotes, which starts an escape. Use single quotes",
}

_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
_INTEGER = re.compile(r"[-+]?[0-9]{1,30}")
_FLOAT = re.compile(r"[-+]?([0-9]+\.[0-9]*|\.[0-9]+|[0-9]+(?=[eE]))([eE][-+]?[0-9]+)?")
_BLANK_LINE = re.compile(r"^[ \t\xa0]+(?=\r?$)", re.MULTILINE)  # a parser trips on its tabs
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
                raise self.error(f"unknown key {checks.shown(key)}. {_cure(key, allowed)}", key)
        for key in required:
            if key not in self:
                raise self.error(f"the key {key!r} is missing.")

    def section(self, key: str) -> "Section":
        """The mapping under `key`, empty if there is none."""
        value = self.get(key)
        if value is None:
            return Section(self.path, self.lines.get(key, self.line))
        if not isinstance(value, Section):
            given = checks.shown(value)
            raise self.error(f"{key} must be a mapping of keys to values, not {given}.", key)
        return value


def _cure(key: str, allowed: Collection[str]) -> str:
    """Inside {...}, a comma or a missing space turns a part of a value into a key."""
    if re.fullmatch(r"[0-9]{1,30}\)?", key):
        return "A comma ends a value here: write a pair as [3, 3], and a number as 0.5 or 1024."
    if ":" in key:
        return "Put a space after the colon."
    return checks.suggestion(key, allowed)


def read(path: Path) -> Section:
    """Read a file whose top level is a mapping. An empty file is an empty one."""
    try:
        content = files.read_start(path, MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. Check the path.") from None
    return parse(content, path)


def parse(content: bytes, path: Path) -> Section:
    """The content of such a file."""
    if len(content) > MAX_BYTES:
        raise InputError(
            f"{path} is larger than {MAX_BYTES} bytes, the limit for a YAML file. "
            "Check that it is the right file."
        )
    # YAML tells its encodings apart as JSON does. A comment may be in any other.
    text = content.decode(json.detect_encoding(content), "replace")
    text = _BLANK_LINE.sub("", text)
    try:
        data = _parsed(text, path)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = ", ".join(part for part in (error.context, error.problem) if part)
        message = f"not valid YAML: {problem}.{_cause(text)}"
        if "nesting depth" in problem:  # libyaml reads ahead, and can meet its own limit first
            message = _TOO_DEEP
        raise InputError(f"{path}, line {line}: {message}") from None
    except yaml.YAMLError:
        raise InputError(
            f"{path} is not YAML: it holds control characters. Check that it is the right file, "
            "and save it as plain text."
        ) from None
    if data is None:
        return Section(path, 1)
    if not isinstance(data, Section):
        raise InputError(
            f"{path} must hold a mapping of keys to values, not {checks.shown(data)}.{_cause(text)}"
        )
    return data


def value(text: str, place: str) -> Any:
    """One value, as a file would spell it."""
    try:
        return _parsed(text, Path(place))
    except (yaml.YAMLError, UnicodeEncodeError):
        raise InputError(f"{place}: {text!r} is not a YAML value, such as 3 or [3, 1].") from None


class _TextLoader(_LOADER):  # type: ignore[misc, valid-type]
    """Of the tags, it reads only HyperPyYAML's for a function, which has the value within it."""


_TextLoader.add_multi_constructor("!name:", lambda loader, name, node: name)


def as_text(text: str) -> Any:
    """Another program's YAML, with each scalar left as text, or a ValueError."""
    text = _BLANK_LINE.sub("", text)
    try:
        depth = 0
        for event in yaml.parse(text, _LOADER):  # composing in C would overflow the stack
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_DEPTH:
                raise ValueError(f"it is nested deeper than the limit of {MAX_DEPTH}")
        return yaml.load(text, _TextLoader)
    except yaml.YAMLError as error:
        raise ValueError(
            " ".join(str(error).replace('in "<unicode string>",', "at").split())
        ) from None


def _cause(text: str) -> str:
    lines = "\n".join(text.splitlines())
    for pattern, cause in _CAUSES.items():
        if match := re.search(pattern, lines, re.IGNORECASE | re.MULTILINE):
            line = lines.count("\n", 0, match.end()) + 1
            return f" Its line {line} {cause}."
    return ""


def _parsed(text: str, path: Path) -> Any:
    # Composing cannot be stopped at a limit, and in C it would overflow the stack.
    depth = count = 0
    for event in yaml.parse(text, _LOADER):
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        count += isinstance(event, yaml.NodeEvent)
        if depth > MAX_DEPTH or count > MAX_VALUES:
            raise _error(path, event, _TOO_DEEP if depth > MAX_DEPTH else _TOO_MANY)
    root = yaml.compose(text, _LOADER)
    return None if root is None else _Converter(path).convert(root, depth=0)


def _error(path: Path, culprit: Any, message: str) -> InputError:
    return InputError(f"{path}, line {culprit.start_mark.line + 1}: {message}")


class _Converter:
    """Writes out each alias, within the limits."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._values = self._characters = 0

    def convert(self, node: yaml.Node, depth: int) -> Any:
        self._values += 1
        if depth > MAX_DEPTH:
            raise self._error(node, f"{_TOO_DEEP} Does an alias lie inside its own anchor?")
        if self._values > MAX_VALUES:
            raise self._error(node, _TOO_MANY)
        if node.tag not in _PLAIN_TAGS:
            tag = checks.shown(node.tag)
            raise self._error(node, f"the tag {tag} is not supported. Remove it.")
        if isinstance(node, yaml.ScalarNode):
            text = self._text(node)
            return text if node.style else plain_scalar(text)
        if isinstance(node, yaml.SequenceNode):
            return [self.convert(item, depth + 1) for item in node.value]
        return self._section(node, depth)

    def _section(self, node: yaml.Node, depth: int) -> Section:
        if (count := len(node.value)) > MAX_KEYS:
            message = f"a mapping has {count} keys, over the limit of {MAX_KEYS}. Remove some."
            raise self._error(node, message)
        section = Section(self._path, node.start_mark.line + 1)
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise self._error(key, "a key must be text.")
            name = self._text(key)
            if name == "<<":
                message = "merge keys (<<) are not supported. Write the keys out, or use a block."
                raise self._error(key, message)
            if name in section:
                first = section.lines[name]
                message = f"duplicate key {checks.shown(name)}, first on line {first}. Keep one."
                raise self._error(key, message)
            section[name] = self.convert(value, depth + 1)
            section.lines[name] = key.start_mark.line + 1
        return section

    def _text(self, node: yaml.ScalarNode) -> str:
        self._characters += len(node.value)
        if self._characters > MAX_BYTES:
            message = f"it expands to over {MAX_BYTES} characters, the limit. Use fewer aliases."
            raise self._error(node, message)
        if _UNDECODED in node.value:
            text = checks.shown(node.value)
            raise self._error(node, f"{text} is not in UTF-8 or UTF-16. Save the file as UTF-8.")
        return node.value

    def _error(self, node: yaml.Node, message: str) -> InputError:
        return _error(self._path, node, message)


def plain_scalar(text: str) -> Any:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if _INTEGER.fullmatch(text):
        return int(text)
    return float(text) if _FLOAT.fullmatch(text) else text
