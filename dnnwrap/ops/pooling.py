"""Pooling, channel by channel."""

import math
from dataclasses import dataclass

import numpy as np

from dnnwrap.ir.op import Array
from dnnwrap.ir.types import TensorType
from dnnwrap.ir.window import Window
from dnnwrap.ops.windows import WindowOp


@dataclass(frozen=True)
class Pool(WindowOp):
    rows: Window = Window()
    columns: Window = Window()

    def windows(self) -> tuple[Window, Window]:
        return self.rows, self.columns

    def infer(self, x: TensorType, *others: TensorType) -> TensorType:
        return x.resized(*self.rules())

    def _reduced(self, combine: np.ufunc, x: Array) -> Array:
        taps = (tap for _, _, tap in self.taps(x))
        y = next(taps).copy()
        for tap in taps:
            combine(y, tap, out=y)
        return y


@dataclass(frozen=True)
class MaxPool(Pool):
    name = "max_pool"
    padding_value = -math.inf

    def reference(self, x: Array, **parameters: Array) -> Array:
        return self._reduced(np.maximum, x)


@dataclass(frozen=True)
class AvgPool(Pool):
    """Each window's sum, over how many of its taps lie in the input or its counted padding."""

    name = "avg_pool"
    counted: tuple[tuple[int, int], ...] = ((0, 0), (0, 0))  # before and after, along each axis
    divisor: int = 0  # or else this, for every window

    @property
    def reads_lengths(self) -> bool:
        return not self.divisor and self.counted[0] != (self.rows.before, self.rows.after)

    def reference(self, x: Array, **parameters: Array) -> Array:
        rows, columns = map(_counts, self.windows(), self.counted, x.shape[1:3])
        return self._reduced(np.add, x) / (self.divisor or np.outer(rows, columns)[..., None])


def _counts(window: Window, counted: tuple[int, int], length: int) -> Array:
    starts = np.arange(window.output_length(length)) * window.stride - window.before
    ends = np.minimum(starts + window.size, length + counted[1])
    return (ends - np.maximum(starts, -counted[0])).astype(np.float32)
