"""Nested mappings flattened to dotted keys, in bounded time and memory."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from dnnwrap.io.checkpoints.lazy import Readers
from dnnwrap.io.faults import FileFault

MAX_DEPTH = 32
MAX_KEY_LENGTH = 512
MAX_TENSORS = 250_000
MAX_ENTRIES = 5_000_000  # a mapping that is shared counts each time that it is reached


@dataclass(frozen=True)
class Leaf:
    read: Callable[[], Any]


# A node's children by name: each is a Leaf, another node, or None where it is of no use.
Children = Callable[[Any], Iterable[tuple[str, object]]]


def flatten(root: object, children: Children) -> Readers:
    walk = _Walk(children)
    walk.visit(root, "")
    return walk.readers


class _Walk:
    def __init__(self, children: Children) -> None:
        self.readers: Readers = {}
        self._children = children
        self._entries = 0
        self._leaves = 0
        self._ancestors: set[int] = set()
        # Nodes with no leaf under them, and the depth at which that was found. The node is held
        # so that its id stays its own.
        self._barren: dict[int, tuple[int, object]] = {}

    def visit(self, node: object, prefix: str) -> None:
        depth, leaves_before = len(self._ancestors), self._leaves
        too_deep, _ = self._barren.get(id(node), (MAX_DEPTH, None))
        if depth >= too_deep or id(node) in self._ancestors:
            return
        self._ancestors.add(id(node))
        for name, child in self._children(node):
            self._entries += 1
            if self._entries > MAX_ENTRIES or self._leaves > MAX_TENSORS:
                raise FileFault(
                    f"flattens to more than {MAX_TENSORS} tensors or {MAX_ENTRIES} entries. "
                    "Use the model's state dict alone."
                )
            if child is None or len(prefix) + len(name) > MAX_KEY_LENGTH:
                continue
            if isinstance(child, Leaf):
                key = prefix + name
                self.readers[key] = _refuse_ambiguous if key in self.readers else child.read
                self._leaves += 1
            else:
                self.visit(child, f"{prefix}{name}.")
        self._ancestors.remove(id(node))
        if self._leaves == leaves_before:
            self._barren[id(node)] = depth, node


def _refuse_ambiguous() -> None:
    raise FileFault("names two values, once nested keys are joined with dots. Remove one.")
