"""A C++ function of each element, with broadcasting, between any strides and dtypes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from dnnwrap.base import dtypes
from dnnwrap.base.arrays import ArrayMeta, Dims, dense_strides
from dnnwrap.base.dtypes import DType
from dnnwrap.ir import broadcasting
from dnnwrap.ir.function import COPY, Function
from dnnwrap.ir.op import Array, Op, numbered
from dnnwrap.ir.types import MemoryFormat, Shape, TensorSpec, TensorType
from dnnwrap.ops.movement import Copy

_COPIED = (*dtypes.COMPUTED, dtypes.INT8, dtypes.INT32)  # what Copy can write


@dataclass(frozen=True)
class _FunctionOp(Op):
    name = "elementwise"
    takes_epilogue = False
    is_timed = False  # made-up values could make it trap

    function: Function
    dtype: DType  # of its results

    @property
    def label(self) -> str:
        return self.function.name

    @property
    def inputs(self) -> list[str]:
        return numbered("x", self.function.inputs)

    @property
    def outputs(self) -> list[str]:
        return numbered("y", self.function.outputs)


@dataclass(frozen=True)
class Elementwise(_FunctionOp):
    dims: tuple[Dims, ...]  # of its inputs, as their callers have them
    by_channel: bool = False  # the last one lies along the channels, and not along the last axis

    @property
    def result_dims(self) -> Dims:
        return self.dims[0] if self.by_channel else broadcasting.broadcast(self.dims)

    @property
    def strided_dims(self) -> list[Dims]:
        return [*self.dims, *[self.result_dims] * self.function.outputs]

    def infer(self, x: TensorType, *others: TensorType) -> TensorType:
        return TensorType.static(broadcasting.shape_of(self.result_dims), self.dtype)

    def with_strides(self, tensors: Sequence[ArrayMeta]) -> Op:
        metas, last = list(tensors), self.function.inputs - 1
        if self.by_channel:
            (channels,), (stride,), dtype, is_aligned = metas[last]
            later = len(self.result_dims) - 2
            metas[last] = (channels, *[1] * later), (stride, *[0] * later), dtype, is_aligned
        return StridedLoop.over(self.function, metas)


class Strided(NamedTuple):
    dtype: DType
    strides: Dims
    is_aligned: bool


@dataclass(frozen=True)
class StridedLoop(_FunctionOp):
    """Elementwise, once its tensors' strides are known."""

    dims: Dims = ()  # that all its tensors are walked in
    walks: tuple[Strided, ...] = ()  # of the inputs, then the results
    start: int = 0  # the element of x at which its walk begins

    @classmethod
    def over(cls, function: Function, metas: Sequence[ArrayMeta]) -> "StridedLoop":
        """For its inputs and then its results, with as few axes as their strides allow."""
        dims, _, dtype, _ = metas[-1]
        by_axis = zip(*(broadcasting.stretched(meta, dims) for meta in metas), strict=True)
        axes = [(size, strides) for size, strides in zip(dims, by_axis, strict=True) if size > 1]
        merged: list[tuple[int, Dims]] = []
        for size, strides in sorted(axes, key=lambda axis: -abs(axis[1][function.inputs])):
            if merged and merged[-1][1] == tuple([size * stride for stride in strides]):
                size *= merged.pop()[0]
            merged.append((size, strides))
        sizes, steps = zip(*merged or [(1, (1,) * len(metas))], strict=True)
        tensors = zip(metas, zip(*steps, strict=True), strict=True)
        return cls(function, dtype, sizes, tuple(Strided(m[2], own, m[3]) for m, own in tensors))

    @property
    def roles(self) -> list[str]:
        return self.inputs + self.outputs

    def tensors(self, x: TensorSpec, items: int) -> dict[str, TensorSpec]:
        shape, named = (
            Shape(1, 1, 1, math.prod(self.dims)),
            zip(self.roles, self.walks, strict=True),
        )
        return {role: TensorSpec(shape, each.dtype, MemoryFormat.STRIDED) for role, each in named}

    def without_size(self) -> Op:
        return StridedLoop(COPY, self.dtype)  # each has only one way to run


@dataclass(frozen=True)
class AsStrided(Op):
    """A dense tensor of `shape`, which is a static x walked in these axes and strides."""

    name = "as_strided"
    label = "repack"
    takes_epilogue = False

    shape: Shape
    dims: Dims
    strides: Dims
    start: int = 0

    def infer(self, x: TensorType, *others: TensorType) -> TensorType:
        return TensorType.static(self.shape, x.dtype)

    def lowered(self, x: TensorType) -> Op:
        source = (self.dims, self.strides, x.dtype, False)
        target = (self.dims, dense_strides(self.dims), x.dtype, True)
        return replace(StridedLoop.over(COPY, (source, target)), start=self.start)

    def reference(self, x: Array, **parameters: Array) -> Array:
        steps = [stride * x.itemsize for stride in self.strides]
        walked = np.lib.stride_tricks.as_strided(x.ravel()[self.start :], self.dims, steps)
        y = np.empty(walked.shape, x.dtype)
        if not self.dims or abs(self.strides[-1]) < 64:
            y[...] = walked
        else:  # a transposition, in strips that stay in the cache
            for at in range(0, self.dims[-1], 16):
                y[..., at : at + 16] = walked[..., at : at + 16]
        return y.reshape(self.shape)


def copy_between(x: TensorSpec, y: TensorSpec, dims: Dims | None) -> Op:
    """A copy into any dtype. Only those that convolutions lack need the caller's `dims`."""
    if y.dtype in _COPIED:
        return Copy(y.dtype, x.format, y.format)
    assert dims is not None
    return Elementwise(COPY, y.dtype, (dims,))
