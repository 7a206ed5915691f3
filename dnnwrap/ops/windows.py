"""What the ops that slide a window share."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from dnnwrap.ir.op import Array, Op
from dnnwrap.ir.window import Window


@dataclass(frozen=True)
class WindowOp(Op):
    def taps(self, x: Array) -> Iterator[tuple[int, int, Array]]:
        """Each position of the window, with what every output reads there."""
        rows, columns = self.windows()
        x = padded(x, (rows.before, rows.after), columns, self.padding_value)
        for row, column in np.ndindex(rows.size, columns.size):
            yield row, column, x[:, _reads(rows, row), _reads(columns, column)]


def _reads(window: Window, tap: int) -> slice:
    later = (window.size - 1 - tap) * window.dilation
    return slice(tap * window.dilation, -later or None, window.stride)


def padded(x: Array, rows: tuple[int, int], columns: Window, value: float) -> Array:
    """np.pad takes many times as long on a small array."""
    if not any(rows) and not columns.is_padded:
        return x
    items, height, width, channels = x.shape
    shape = (items, height + sum(rows), width + columns.before + columns.after, channels)
    result = np.full(shape, value, x.dtype)
    result[:, rows[0] : rows[0] + height, columns.before : columns.before + width] = x
    return result
