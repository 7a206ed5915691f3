"""Pooling and padding, channel by channel."""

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
        return x.windowed(self.rows, self.columns)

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
class Pad(Pool):
    """Zeros around the input. Its windows have size one, so nothing is pooled."""

    name = "pad"

    def reference(self, x: Array, **parameters: Array) -> Array:
        return self._reduced(np.add, x)
