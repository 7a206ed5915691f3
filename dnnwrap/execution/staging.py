"""Device memory through which host arrays pass on their way to and from a GPU."""

import math
from collections.abc import Sequence
from contextlib import ExitStack

import numpy as np

from dnnwrap.base import arrays
from dnnwrap.base.arrays import ArrayView
from dnnwrap.lowering.memory_plan import aligned
from dnnwrap.lowering.protocols import Backend

_MOST_KEPT = 64 << 20


class Staging:
    """Memory is kept between calls, since freeing it waits for the whole device."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._kept = ExitStack()
        self._address = self._size = 0

    def blocks(self, owner: ExitStack, sizes: Sequence[int]) -> list[int]:
        """An address for each size, until `owner` closes. It then waits for the device."""
        *offsets, total = np.cumsum([0, *map(aligned, sizes)]).tolist()
        if total > _MOST_KEPT:
            address = self._backend.allocate(owner, total)
        else:
            if total > self._size:
                self.close()
                size = 1 << (total - 1).bit_length()
                self._address, self._size = self._backend.allocate(self._kept, size), size
            address = self._address
        owner.callback(self._backend.synchronize)
        return [address + offset for offset in offsets]

    def close(self) -> None:
        self._size = 0
        self._kept.close()


def nbytes(view: ArrayView) -> int:
    return math.prod(view.meta[0]) * view.meta[2].itemsize


def on_device(view: ArrayView, device: int, address: int) -> ArrayView:
    """How a host array will lie once copied. Keeping its axes' order saves a pass on the host."""
    shape, _, dtype, _ = view.meta
    meta = (shape, arrays.dense_strides(shape, _order(view)), dtype, True)
    return view._replace(device=device, address=address, meta=meta)


def copy_in(backend: Backend, view: ArrayView, address: int) -> None:
    if nbytes(view):
        backend.write(address, np.ascontiguousarray(view.host_array().transpose(_order(view))))


def copy_out(backend: Backend, address: int, view: ArrayView, stream: int) -> None:
    if not nbytes(view):
        return
    target = view.host_array().transpose(_order(view))
    dense = target if target.flags.c_contiguous else np.empty(target.shape, target.dtype)
    backend.read(address, dense, stream)
    if dense is not target:
        target[...] = dense


def _order(view: ArrayView) -> list[int]:
    strides = view.meta[1]
    return sorted(range(len(strides)), key=lambda axis: -abs(strides[axis]))
