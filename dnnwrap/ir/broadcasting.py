"""Static tensors as their callers have them: NumPy's broadcasting, and PyTorch's order of axes."""

import math
from collections.abc import Sequence

from dnnwrap.base.arrays import ArrayMeta, Dims, dense_strides
from dnnwrap.base.errors import InputError
from dnnwrap.ir.types import Shape

AXES = ("", "C", "NC", "NCH", "NCHW")  # by rank


def shape_of(dims: Dims) -> Shape:
    """One of more axes is only ever walked by its strides, so it counts as a row."""
    if len(dims) >= len(AXES):
        return Shape(1, 1, 1, math.prod(dims))
    sizes = dict(zip(AXES[len(dims)], dims, strict=True))
    return Shape(*(sizes.get(axis, 1) for axis in "NHWC"))


def strides_of(strides: Dims) -> Dims:
    """Along the axes of `shape_of`. Those of a tensor that counts as a row are never read."""
    by_axis = (
        dict(zip(AXES[len(strides)], strides, strict=True)) if len(strides) < len(AXES) else {}
    )
    return tuple([by_axis.get(axis, 0) for axis in "NHWC"])


def channels_last(dims: Dims) -> Dims:
    """The strides of a dense tensor."""
    axes = AXES[len(dims)]
    return dense_strides(dims, [axes.index(axis) for axis in "NHWC" if axis in axes])


def broadcast(shapes: Sequence[Dims]) -> Dims:
    dims = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, start=len(dims) - len(shape)):
            if size != 1 and dims[axis] not in (1, size):
                listed = ", ".join(str(tuple(each)) for each in shapes)
                raise InputError(f"the shapes {listed} cannot be broadcast together.")
            dims[axis] = dims[axis] if size == 1 else size
    return tuple(dims)


def result_strides(dims: Dims, inputs: Sequence[ArrayMeta]) -> Dims:
    """In the order of the first input that is not broadcast, so that both are walked in order."""
    for meta in inputs:
        strides = stretched(meta, dims)
        if all(stride or size == 1 for stride, size in zip(strides, dims, strict=True)):
            axes = [axis for axis, size in enumerate(dims) if size > 1]
            ranked = iter(sorted(axes, key=lambda axis: -abs(strides[axis])))
            return dense_strides(dims, [next(ranked) if n > 1 else a for a, n in enumerate(dims)])
    return dense_strides(dims)


def stretched(meta: ArrayMeta, dims: Dims) -> Dims:
    """Its strides along these axes."""
    shape, strides, _, _ = meta
    own = (stride if size > 1 else 0 for size, stride in zip(shape, strides, strict=True))
    return (0,) * (len(dims) - len(shape)) + tuple(own)
