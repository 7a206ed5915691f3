"""Pooling over an item's frames, found in the sums and products that spell it out."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dnnwrap.importers.building import spelled_norms
from dnnwrap.importers.building.builder import Builder
from dnnwrap.importers.building.tensors import (
    Step,
    Tensor,
    Unsupported,
    at_example,
    is_fixed,
    partial_step,
    same,
)
from dnnwrap.nn.layers.branches import StatsPool
from dnnwrap.nn.layers.formula import Formula


class _Pooled(NamedTuple):
    x: Step
    logits: Step | None = None  # whose softmax weights the frames


def softmax(x: Tensor, dim: int) -> Tensor:
    if x.axes[dim] != "H" or "W" in x.letters or x.is_repeated:
        raise Unsupported("dnnwrap has it only over time, as the weights of a pooling")
    return x.holding(partial_step("softmax", x.step, x.step))


def mean(b: Builder, x: Tensor, dims: Sequence[int], keeps_dims: bool) -> Tensor:
    if [x.axes[dim] for dim in dims] == ["C"]:
        return spelled_norms.mean(x, x.index(dims[0]), keeps_dims)
    flat, axes = _reduced(b, x, dims, keeps_dims)
    if flat is None:
        return Tensor.of(x.step, axes, x.sizes)
    return _result(b, flat, axes, _mean(b, _Pooled(flat.step)))


def total(b: Builder, x: Tensor, dims: Sequence[int], keeps_dims: bool) -> Tensor:
    """A sum is a mean where its terms have weights that add up to one."""
    count = x.sizes["H"] * x.sizes["W"]
    match x.step:
        case Step("product", (values, Step("softmax", (logits,)))):
            pooled = _Pooled(values, logits)
        case Step("product", (values, factor)) if _cancel(factor, count):
            pooled = _Pooled(values)
        case Step("mul", (values, float(factor))) if _cancel(factor, count):
            pooled = _Pooled(values)
        case _:
            averaged = mean(b, x, dims, keeps_dims)
            terms = math.prod(x.shape[dim] for dim in dims)
            return averaged.holding(partial_step("sum", averaged.step, averaged.step, terms))
    flat, axes = _reduced(b, x, dims, keeps_dims)
    if flat is not x:
        raise Unsupported("its weights are not over the same axes as its sum")
    return _result(b, x, axes, _mean(b, pooled))


def variance(
    b: Builder, x: Tensor, dims: Sequence[int], keeps_dims: bool, correction: float
) -> Tensor:
    if [x.axes[dim] for dim in dims] == ["C"]:
        return spelled_norms.variance(x, x.index(dims[0]), keeps_dims, correction)
    flat, axes = _reduced(b, x, dims, keeps_dims)
    if flat is None or correction != int(correction):
        raise Unsupported("it is over one value, or its correction is a fraction")
    return _result(b, flat, axes, _variance(b, _Pooled(flat.step), int(correction)))


def scaled(x: Tensor, factor: Any) -> Tensor | None:
    """By a number that may depend on the input's size. None for a plain product."""
    match x.step:
        case Step("sum", (averaged, count)) if _cancel(factor, count):
            return x.holding(averaged)
    return None if is_fixed(factor) else x.holding(partial_step("product", x.step, x.step, factor))


def corrected(b: Builder, x: Tensor, divisor: Any) -> Tensor | None:
    """A variance times its count, over that count less a correction. None for anything else."""
    match x.step:
        case Step("product", (Step("variance", (_Pooled(source, None) as pooled, 0)), count)):
            sizes, correction = b.tensor(source, ()).sizes, count - divisor
            is_whole = is_fixed(correction) and same(correction % 1, 0) and np.all(correction >= 0)
            if is_whole and same(count, sizes["H"] * sizes["W"]):
                return x.holding(_variance(b, pooled, int(at_example(correction))))
    return None


def deviation(b: Builder, squared: Step) -> Step | None:
    """The root of a step, if that is a variance with any floor and any epsilon."""
    options = {}
    for op, option in (("add", "eps"), ("maximum", "min_variance")):
        match squared:
            case Step(found, (inner, float(number))) if found == op and 0 <= number <= 1:
                squared, options[option] = inner, number
    if squared.op != "variance":
        return None
    pooled, correction = squared.operands
    return _pool(b, ("std",), pooled, correction=correction, **options)


def joined(b: Builder, parts: Sequence[Step]) -> list[Step]:
    """The parts of a concatenation, with a mean and the deviation after it as one."""
    steps: list[Step] = []
    for part in parts:
        match *steps[-1:], part:
            case Step("mean", (one, _)), Step("std", (other, options)) if one == other:
                steps[-1] = _pool(b, ("mean", "std"), one, **options)
            case _:
                steps.append(part)
    return steps


def _cancel(factor: Any, count: Any) -> bool:
    return np.allclose(factor * count, 1, rtol=1e-12, atol=0)


def _mean(b: Builder, pooled: _Pooled) -> Step:
    match pooled.x:
        case Step("square", (Step("sub", (x, Step("mean", (centre, _)))),)):
            if centre == (own := pooled._replace(x=x)):
                return _variance(b, own, 0)
    return _pool(b, ("mean",), pooled)


def _variance(b: Builder, pooled: _Pooled, correction: int) -> Step:
    std = _pool(b, ("std",), pooled, correction=correction)
    return b.add(
        "variance", (pooled, correction), Formula("x * x", std.type.channels or 1, b.dtype), std
    )


def _pool(b: Builder, statistics: tuple[str, ...], pooled: _Pooled, **options: Any) -> Step:
    layer = StatsPool(statistics, b.dtype, **options)
    return b.add("_".join(statistics), (pooled, options), layer, *filter(None, pooled))


def _reduced(
    b: Builder, x: Tensor, dims: Sequence[int], keeps_dims: bool
) -> tuple[Tensor | None, list[str]]:
    """The tensor in which the axes are all of an item's pixels, or None if they hold one value."""
    chosen = [x.index(dim) for dim in dims]
    letters = {letter for dim in chosen for letter in x.axes[dim]}
    if letters == {"H"} and "W" in x.letters:
        x = b.flattened(x)
    if letters and (letters != set(x.letters) & {"H", "W"} or x.is_repeated):
        raise Unsupported("it is not over time alone, or over all of an item's pixels")
    kept = [(dim, axis) for dim, axis in enumerate(x.axes) if keeps_dims or dim not in chosen]
    return x if letters else None, ["" if dim in chosen else axis for dim, axis in kept]


def _result(b: Builder, x: Tensor, axes: Sequence[str], step: Step) -> Tensor:
    return b.tensor(step, axes, **{letter: x.sizes[letter] for letter in "cw" if letter in x.sizes})
