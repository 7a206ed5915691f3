"""Device memory through which host arrays pass on their way to and from a GPU."""

import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import accumulate

import numpy as np

from dnnwrap.base import arrays
from dnnwrap.base.arrays import ArrayView
from dnnwrap.base.errors import closed_error
from dnnwrap.lowering.memory_plan import aligned
from dnnwrap.lowering.protocols import Backend

_MOST_KEPT = 64 << 20
_BUFFERS = 2


class StagingBuffer:
    """Its memory is kept between calls, since freeing it waits for the whole device."""

    def __init__(self, backend: Backend) -> None:
        self._backend, self.stream = backend, backend.create_stream()
        self._kept = ExitStack()
        self._address = self._size = 0

    def blocks(self, owner: ExitStack, sizes: Sequence[int]) -> list[int]:
        """An address for each size, until `owner` closes."""
        *offsets, total = accumulate(map(aligned, sizes), initial=0)
        if total > _MOST_KEPT:
            address = self._backend.allocate(owner, total)
        else:
            if total > self._size:
                self.free()
                size = 1 << (total - 1).bit_length()
                self._address, self._size = self._backend.allocate(self._kept, size), size
            address = self._address
        return [address + offset for offset in offsets]

    def free(self) -> None:
        self._size = 0
        self._kept.close()


class Staging:
    """Double buffering: one thread's arrays are copied while another's call runs.

    A buffer is taken before the device's locks, and never while one is held.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend, self._changed = backend, threading.Condition()
        # The last to be used is the next, so a single thread never fills a second.
        self._idle: list[StagingBuffer] = []
        self._holders, self._planning = set[int](), set[int]()  # threads
        self._is_closed = False

    @contextmanager
    def buffer(self) -> Iterator[StagingBuffer]:
        """The device is current within it, and the runtime cannot close."""
        thread = threading.get_ident()
        with self._changed:
            self._changed.wait_for(lambda: len(self._holders - self._planning) < _BUFFERS)
            if self._is_closed:
                raise closed_error()
            self._holders.add(thread)
            taken = self._idle.pop() if self._idle else None
        try:
            with self._backend.apart_from_streams():
                yield (taken := taken or StagingBuffer(self._backend))
                if len(self._holders) + len(self._idle) > _BUFFERS:
                    taken.free()
        finally:
            with self._changed:
                self._idle += [taken] if taken else []
                self._holders.remove(thread)
                self._changed.notify_all()

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Any buffer that this thread holds keeps no other waiting."""
        with self._changed:
            is_new = (thread := threading.get_ident()) not in self._planning
            self._planning.add(thread)
            self._changed.notify_all()
        try:
            yield
        finally:
            with self._changed:
                self._planning -= {thread} if is_new else set()

    def close(self) -> None:
        """It waits for each buffer that is out."""
        with self._changed:
            self._is_closed = True
            self._changed.wait_for(lambda: not self._holders)
        with self._backend.apart_from_streams():
            for each in self._idle:
                each.free()


def nbytes(view: ArrayView) -> int:
    return math.prod(view.meta[0]) * view.meta[2].itemsize


def on_device(view: ArrayView, device: int, address: int) -> ArrayView:
    """How a host array will lie once copied. Keeping its axes' order saves a pass on the host."""
    shape, _, dtype, _ = view.meta
    meta = (shape, arrays.dense_strides(shape, _order(view)), dtype, True)
    return view._replace(device=device, address=address, meta=meta)


def copy_in(backend: Backend, view: ArrayView, address: int, stream: int) -> None:
    if nbytes(view):
        dense = np.ascontiguousarray(view.host_array().transpose(_order(view)))
        backend.write(address, dense, stream)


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
