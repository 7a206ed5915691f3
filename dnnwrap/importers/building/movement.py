"""Ops that move values. Most only change which of our axes each of theirs is."""

from collections.abc import Sequence
from dataclasses import replace

from dnnwrap.importers.building import convolution, statistics
from dnnwrap.importers.building.builder import Builder
from dnnwrap.importers.building.tensors import (
    Size,
    Tensor,
    Unsupported,
    at_example,
    fixed,
    is_fixed,
    same,
)
from dnnwrap.nn.layers.branches import Concat, Slice
from dnnwrap.nn.layers.padding import Resize


def permute(x: Tensor, dims: Sequence[int]) -> Tensor:
    return replace(x, axes=tuple(x.axes[dim] for dim in dims))


def reshape(b: Builder, x: Tensor, shape: Sequence[Size]) -> Tensor:
    letters, axes = list(x.letters), []
    for size in shape:
        axis, covered = "", size * 0 + 1
        while not same(covered, size):
            if not letters:
                raise Unsupported("it splits time, the channels or the frequencies")
            axis += letters.pop(0)
            covered = covered * x.sizes[axis[-1]]
        axes.append(axis)
    return Tensor.of(x.step, axes, x.sizes)


def expand(b: Builder, x: Tensor, shape: Sequence[Size]) -> Tensor:
    """Only an item's vector can be repeated, and only over time."""
    x = replace(x, axes=("",) * (len(shape) - len(x.axes)) + x.axes)
    grown = [dim for dim, size in enumerate(x.shape) if not same(size, shape[dim])]
    if not grown:
        return x
    dim = grown[0]
    if len(grown) > 1 or x.axes[dim] or x.is_repeated or not x.step.type.is_per_item:
        raise Unsupported("it repeats something other than an item's vector over time")
    return Tensor(x.step, (*x.axes[:dim], "H", *x.axes[dim + 1 :]), {**x.sizes, "H": shape[dim]})


def narrow(b: Builder, x: Tensor, dim: int, start: Size, stop: Size) -> Tensor:
    """From `start` up to `stop`, which lie within the axis."""
    size = x.shape[dim]
    if same(start, 0) and same(stop, size):
        return x
    if x.axes[dim] in ("H", "W"):
        return pad(b, x, {dim: (-start, stop - size)}, "zeros")
    x = b.along_channels(x, dim)
    bounds = fixed(start, "start"), fixed(stop, "end")
    if bounds[0] >= bounds[1]:
        raise Unsupported("it leaves no channels")
    return b.tensor(b.add("slice", (), Slice(*bounds, b.dtype), x.step), x.axes)


def concat(b: Builder, parts: Sequence[Tensor], dim: int) -> Tensor:
    if len(parts) == 1:
        return parts[0]
    parts = [b.flattened(x) if "W" in x.axes[dim] else x for x in parts]
    others = {(*x.axes[:dim], "C", *x.axes[dim:][1:]) for x in parts}
    if len(others) > 1 or any(x.axes[dim] != "C" * (x.channels > 1) for x in parts):
        raise Unsupported("it joins along an axis that is not the channels")
    if all(x.is_repeated for x in parts):
        raise Unsupported("it joins only vectors that are repeated over time")
    steps = statistics.joined(b, [x.step for x in parts])
    step = steps[0] if len(steps) == 1 else b.add("concat", (), Concat(b.dtype), *steps)
    return b.tensor(step, others.pop())


def pad(b: Builder, x: Tensor, amounts: dict[int, tuple[Size, Size]], mode: str) -> Tensor:
    """Before and after some axes. A negative amount crops."""
    sides, axes = {"H": (0, 0, 1), "W": (0, 0, 1)}, list(x.axes)
    for dim, (before, after) in amounts.items():
        if same(before, 0) and same(after, 0):
            continue
        if not axes[dim] and "H" not in axes:
            axes[dim] = "H"
        if axes[dim] not in sides or x.is_repeated:
            raise Unsupported("it pads an axis that is neither time nor the frequencies")
        sides[axes[dim]] = _padding(x.shape[dim], fixed(before, "padding"), after)
    if set(sides.values()) == {(0, 0, 1)}:
        return x
    rows, columns = sides.values()
    step = convolution.cropped(b, x.step, rows, columns) or b.add(
        "pad", (x.step, rows, columns, mode), Resize((rows, columns), mode, b.dtype), x.step
    )
    return b.tensor(step, axes)


def _padding(length: Size, before: int, after: Size) -> tuple[int, int, int]:
    """Before, after, and the multiple up to which it then pads."""
    if is_fixed(after):
        return before, at_example(after), 1
    assert not isinstance(after, int)
    least, multiple = int(after.min()), int(after.max() - after.min()) + 1
    if not same(after, least + -(length + before + least) % multiple):
        raise Unsupported("its amount depends on the length, other than to reach a multiple")
    return before, least, multiple
