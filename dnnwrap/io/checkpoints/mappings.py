"""A mapping that the caller has made or loaded, which may be nested."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from dnnwrap.io.checkpoints.lazy import Checkpoint
from dnnwrap.io.checkpoints.nesting import Leaf, flatten
from dnnwrap.io.faults import reading

_NAME = "the mapping of weights"


def open_mapping(source: Mapping[Any, Any]) -> Checkpoint:
    with reading(_NAME):
        return Checkpoint(_NAME, flatten(source, _children))


def _children(mapping: Mapping[Any, Any]) -> Iterator[tuple[str, object]]:
    for key in mapping:
        yield (str(key), _child(mapping, key)) if isinstance(key, str | int) else ("", None)


def _child(mapping: Mapping[Any, Any], key: str | int) -> object:
    leaf = Leaf(partial(mapping.__getitem__, key))
    # To look at a value of a lazy mapping, such as numpy.load's, is to read it from disk.
    if not isinstance(mapping, dict) and "." in str(key):
        return leaf
    try:
        value = mapping[key]
    except Exception:  # such as an unset OmegaConf value, which matters only if it is asked for
        return leaf
    if isinstance(value, str | int | float | None):
        return None
    return value if isinstance(value, Mapping) else leaf
