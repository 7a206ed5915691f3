"""What each output of a tile reads."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from dnnwrap.backends.cpu.epilogue import Array, Tile
from dnnwrap.ir.ops import Op


def windows_of(op: Op, x: Array, tile: Tile) -> Array:
    """A view of (item, row, column, channel, window row, window column)."""
    items, outputs = tile
    rows, columns = op.windows()
    start = outputs.start * rows.stride - rows.before
    stop = (outputs.stop - 1) * rows.stride - rows.before + rows.extent
    slab = x[items, max(start, 0) : max(stop, 0)]
    if slab.shape[1] < stop - start or columns.is_padded:
        before = min(max(-start, 0), stop - start)
        after = stop - start - before - slab.shape[1]
        widths = ((0, 0), (before, after), (columns.before, columns.after), (0, 0))
        slab = np.pad(slab, widths, constant_values=op.padding_value)
    windows = sliding_window_view(slab, (rows.extent, columns.extent), axis=(1, 2))
    strided = windows[:, :: rows.stride, :: columns.stride]
    return strided[..., :: rows.dilation, :: columns.dilation]
