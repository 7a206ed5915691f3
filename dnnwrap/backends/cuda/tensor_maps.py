"""Tensor maps, which tell sm_90's TMA how a tensor of halves lies and what to take.

Axes are listed from the fastest. Each copy lands as rows of 128 or 64 swizzled bytes, and
what lies outside the tensor reads as zero.
"""

import ctypes
import functools
from ctypes import c_int, c_uint32, c_uint64, c_void_p
from typing import Any, NamedTuple

from dnnwrap.backends.cuda import driver

MOST_BOX = 256  # along one axis
MOST_PIXELS = 1 << 30  # a coordinate has 32 bits
MOST_STEP, MOST_CORNER, MOST_OFFSET = 8, 127, 255  # of windows over a tensor with four axes

_BYTES, _ALIGNMENT, _ELEMENT_BYTES = 128, 64, 2
_UINT16 = 1
_SWIZZLES = {32: 2, 64: 3}  # by the elements in a row


class Tiled(NamedTuple):
    sizes: tuple[int, ...]
    strides: tuple[int, ...]  # in elements, of all axes but the first
    box: tuple[int, ...]


class Im2col(NamedTuple):
    """Of (channel, column, row, item). The pairs are (column, row)."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    first_corner: tuple[int, int]
    last_corner: tuple[int, int]  # counted from the tensor's last pixel
    steps: tuple[int, int]
    channels: int  # of one copy
    pixels: int


Layout = Tiled | Im2col


class TensorMap:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._memory = ctypes.create_string_buffer(_BYTES + _ALIGNMENT)
        self._data: int | None = None
        self.address = -(-ctypes.addressof(self._memory) // _ALIGNMENT) * _ALIGNMENT

    def point_at(self, data: int) -> None:
        if data != self._data:
            self._data = None
            encode(self.address, self._layout, data)
            self._data = data


def encode(target: int, layout: Layout, data: int) -> None:
    name, rest = _arguments(layout)
    # cuda.bindings would make each map in memory that is not aligned as the driver asks.
    function = getattr(driver.library(), name)
    if status := function(c_void_p(target), _UINT16, len(layout.sizes), c_void_p(data), *rest):
        raise driver.launch_failure(function, status)


@functools.lru_cache(256)
def _arguments(layout: Layout) -> tuple[str, tuple[Any, ...]]:
    strides = [stride * _ELEMENT_BYTES for stride in layout.strides]
    tensor = _array(c_uint64, *layout.sizes), _array(c_uint64, *strides)
    if isinstance(layout, Tiled):
        box = _array(c_uint32, *layout.box), _array(c_uint32, *[1] * len(layout.box))
        return "cuTensorMapEncodeTiled", (*tensor, *box, *_options(layout.box[0]))
    corners = _array(c_int, *layout.first_corner), _array(c_int, *layout.last_corner)
    copy = layout.channels, layout.pixels, _array(c_uint32, 1, *layout.steps, 1)
    return "cuTensorMapEncodeIm2col", (*tensor, *corners, *copy, *_options(layout.channels))


def _options(row: int) -> tuple[int, ...]:
    return 0, _SWIZZLES[row], 2, 0  # no interleave, 128-byte L2 fetches, zero fill


def _array(element: Any, *values: int) -> Any:
    return (element * len(values))(*values)
