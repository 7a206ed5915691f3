"""The shapes that ops give, at each sample of the input's size."""

import math
from collections.abc import Callable, Sequence
from itertools import zip_longest

import numpy as np

from dnnwrap.importers.building.tensors import Size, Unsupported, is_fixed, same
from dnnwrap.importers.onnx.values import Value, integers, sizes

Shape = Sequence[Size]

_TO_THE_END = 2**31 - 1  # and any larger index


def axis_of(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise Unsupported(f"it names axis {axis} of {rank}")
    return axis % rank


def axes_of(axes: Value, rank: int) -> list[int]:
    found = [axis_of(axis, rank) for axis in integers(axes)]
    if len(set(found)) < len(found):
        raise Unsupported("it names an axis twice")
    return found


def broadcast(*shapes: Shape) -> list[Size]:
    found: list[Size] = []
    for column in zip_longest(*map(reversed, shapes), fillvalue=1):
        first, *others = [size for size in column if not same(size, 1)] or [1]
        if not all(same(size, first) for size in others):
            raise Unsupported("the shapes of its operands do not agree at every length")
        found.insert(0, first)
    return found


def reduced(shape: Shape, axes: Value, noop_with_empty_axes: int) -> list[int]:
    """The axes of a reduction."""
    return axes_of(axes, len(shape)) or ([] if noop_with_empty_axes else [*range(len(shape))])


def index_within(index: Size, size: Size) -> Size:
    """A slice's start or end, counted from the start."""
    if is_fixed(index) and np.all(index >= _TO_THE_END):
        return size
    found = np.clip(np.where(index < 0, index + size, index), 0, size)
    return found if found.ndim else int(found)


def _reshape(own: Shape, shape: Value, allowzero: int = 0) -> Shape:
    wanted, total = sizes(shape), math.prod(own)
    wanted = [own[n] if same(size, 0) and not allowzero else size for n, size in enumerate(wanted)]
    if any(same(size, 0) for size in wanted):
        raise Unsupported("its result is empty")
    rest = math.prod(size for size in wanted if not same(size, -1))
    found = [total // rest if same(size, -1) else size for size in wanted]
    if not same(math.prod(found), total) or any(np.any(size < 1) for size in found):
        raise Unsupported("its shape does not fit every length. Export it with a dynamic axis")
    return found


def _flatten(own: Shape, axis: int = 1) -> Shape:
    return [math.prod(own[:axis]), math.prod(own[axis:])]


def _squeeze(own: Shape, axes: Value = None) -> Shape:
    ones = [n for n, size in enumerate(own) if same(size, 1)]
    dropped = axes_of(axes, len(own)) or ones
    if not set(dropped) <= set(ones):
        raise Unsupported("its axis does not have a size of one")
    return [size for n, size in enumerate(own) if n not in dropped]


def _unsqueeze(own: Shape, axes: Value) -> Shape:
    found = list(own)
    for axis in sorted(axes_of(axes, len(own) + len(integers(axes)))):
        found.insert(axis, 1)
    return found


def _tile(own: Shape, repeats: Value) -> Shape:
    return [size * count for size, count in zip(own, sizes(repeats), strict=True)]


RESHAPES: dict[str, Callable[..., Shape]] = {
    "Reshape": _reshape,
    "Flatten": _flatten,
    "Squeeze": _squeeze,
    "Unsqueeze": _unsqueeze,
}
EXPANSIONS: dict[str, Callable[..., Shape]] = {
    "Expand": lambda own, shape: broadcast(own, sizes(shape)),
    "Tile": _tile,
}
