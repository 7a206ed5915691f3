"""Convolution."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from dnnwrap.base import dtypes
from dnnwrap.ir.op import Array, with_channels
from dnnwrap.ir.types import Shape, TensorSpec, TensorType
from dnnwrap.ir.window import Window
from dnnwrap.ops.windows import WindowOp

_FLOAT16_ROUNDING = 2.0**-11  # of each step of a sum in float16


@dataclass(frozen=True)
class Conv(WindowOp):
    """Cross-correlation with a weight of (out_channels, rows, columns, in_channels / groups).

    On packed items, the rows past the last one may be left unwritten.
    """

    name = "conv"
    inputs = ("x", "weight")
    convolves = reads_table = True

    in_channels: int
    out_channels: int
    rows: Window = Window()
    columns: Window = Window()
    groups: int = 1
    may_sum_in_float16: bool = False

    @property
    def details(self) -> str:
        rows, columns = self.windows()
        kernel = f"{rows.size}x{columns.size}/{rows.stride}x{columns.stride}"
        return f"to {self.out_channels} {kernel}" + f" in {self.groups} groups" * (self.groups > 1)

    @property
    def weight_shape(self) -> Shape:
        depth = self.in_channels // self.groups
        return Shape(self.out_channels, self.rows.size, self.columns.size, depth)

    @property
    def fan_in(self) -> int:
        return self.rows.size * self.columns.size * self.in_channels // self.groups

    @property
    def rounding_error(self) -> float:
        return _FLOAT16_ROUNDING * math.sqrt(self.fan_in) * self.may_sum_in_float16

    @property
    def takes_views(self) -> bool:
        return self.groups == 1

    def windows(self) -> tuple[Window, Window]:
        return self.rows, self.columns

    def infer(self, x: TensorType, *others: TensorType) -> TensorType:
        dtype, batch, rows, columns, _ = with_channels(x, self.in_channels).resized(*self.rules())
        return TensorType(dtypes.of_sums(dtype), batch, rows, columns, self.out_channels)

    def parameters(self, x: TensorSpec, items: int) -> dict[str, TensorSpec]:
        return {"weight": TensorSpec(self.weight_shape, x.dtype)}

    def reference(self, x: Array, **parameters: Array) -> Array:
        weight = parameters["weight"].reshape(self.groups, -1, *self.weight_shape[1:])
        y: Any = 0
        for row, column, tap in self.taps(x):
            by_group = tap.reshape(*tap.shape[:3], self.groups, -1)
            y += np.einsum("nhwgc,gkc->nhwgk", by_group, weight[:, :, row, column])
        return y.reshape(*y.shape[:3], -1)
