"""Callers' arrays: where their data lies, and how to make a result of the same kind."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dnnwrap.base.dtypes import DType
from dnnwrap.base.errors import InputError

HOST = -1  # the device number of host memory; GPUs count from 0
ALIGNMENT = 16  # bytes; what vector loads and cuDNN's fast engines need

BYTE = np.dtype(np.uint8)

Dims = tuple[int, ...]
# Shape, strides in elements, dtype, and whether the address is aligned: all that planning reads.
ArrayMeta = tuple[Dims, Dims, DType, bool]
Recognizer = Callable[[Sequence[Any]], list[int] | None]
Made = tuple[Any, int]
Prepared = tuple[Any, int, int, int]  # a new result, the input's address and its own, and a stream
Preparer = Callable[[Any], Prepared | None]


class ArrayView(NamedTuple):
    adapter: "ArrayAdapter"
    array: Any  # keeps the memory alive
    device: int
    address: int
    meta: ArrayMeta
    is_plain: bool = True  # or else it may need a gradient, or its result a conversion

    def byte_range(self) -> tuple[int, int]:
        shape, strides, dtype, _ = self.meta
        low, high = _reach(shape, strides)
        return self.address + low * dtype.itemsize, self.address + high * dtype.itemsize

    def overlaps(self, other: "ArrayView") -> bool:
        (start, end), (other_start, other_end) = self.byte_range(), other.byte_range()
        is_within = self.device == other.device and start < other_end and other_start < end
        return is_within and 0 not in self.meta[0] and 0 not in other.meta[0]

    def host_array(self) -> NDArray[Any]:
        """The same host memory as a NumPy array, valid while this view lives."""
        return at_address(self.address, *self.meta[:3])


class ArrayAdapter:
    """The arrays of one library. This base serves NumPy, and others that live on the host."""

    stream: Callable[[int], int]  # the library's current stream on a GPU
    has_streams = True

    def view(self, array: Any) -> ArrayView:
        if not array.dtype.isnative or not array.flags.aligned:
            array = array.astype(array.dtype.newbyteorder("="))
        return self._strided(array, HOST, array.ctypes.data)

    def recognizer(self, views: Sequence[ArrayView]) -> Recognizer:
        """Gives the addresses of arrays that differ from these in no more, or else None."""
        known = [(each.adapter, each.device, each.meta, each.is_plain) for each in views]

        def addresses_of(given: Sequence[Any]) -> list[int] | None:
            addresses = []
            for array, facts in zip(given, known, strict=True):
                adapter, viewed, device, address, meta, is_plain = view(array)
                if viewed is not array or (adapter, device, meta, is_plain) != facts:
                    return None
                addresses.append(address)
            return addresses

        return addresses_of

    def empty(self, like: Any, device: int, shape: Dims, strides: Dims, dtype: DType) -> Made:
        """A new array on `like`'s device, and its address. The strides leave no holes."""
        array = permuted_empty(np, shape, strides, dtype)
        return array, array.ctypes.data

    def preparer(self, x: ArrayView, shape: Dims, strides: Dims, dtype: DType) -> Preparer:
        """Gives None for an array that differs from `x` in more than its address."""
        addresses_of, device = self.recognizer([x]), x.device

        def prepare(array: Any) -> Prepared | None:
            if not (addresses := addresses_of([array])):
                return None
            result, target = self.empty(array, device, shape, strides, dtype)
            return result, addresses[0], target, 0 if device == HOST else self.stream(device)

        return prepare

    def conclude(self, inputs: Sequence[ArrayView], results: Sequence[Any]) -> list[Any]:
        """End a call that has started on these. What `empty` made becomes of the caller's kind."""
        return [*results]

    def to_numpy(self, array: Any) -> NDArray[Any]:
        return self.view(array).array

    def from_numpy(self, like: Any, values: NDArray[Any]) -> Any:
        """Integers as an array on `like`'s device."""
        return values

    def is_writable(self, array: Any) -> bool:
        return array.flags.writeable and self.view(array).array is array

    def mark_written(self, array: Any) -> None:
        pass

    def needs_gradient(self, array: Any) -> bool:
        return False

    def _strided(self, array: Any, device: int, address: int) -> ArrayView:
        size = array.itemsize or 1
        # A complex number is aligned to half its size, so a record's field can step by less.
        if array.dtype.kind == "c" and any(stride % size for stride in array.strides):
            return self.view(array.copy())
        strides = tuple([stride // size for stride in array.strides])
        meta = (array.shape, strides, array.dtype, address % ALIGNMENT == 0)
        return ArrayView(self, array, device, address, meta)


_adapters: dict[type, ArrayAdapter] = {np.ndarray: ArrayAdapter()}
# Other libraries' kinds may need a device's driver, so a higher layer supplies them.
finders: list[Callable[[Any], ArrayAdapter | None]] = []


def adapter_of(array: Any) -> ArrayAdapter:
    adapter = _adapters.get(type(array))
    if adapter is None:
        adapter = _adapters[type(array)] = _find_adapter(array)
    return adapter


def _find_adapter(array: Any) -> ArrayAdapter:
    if isinstance(array, np.ndarray):
        return _adapters[np.ndarray]
    for find in finders:
        if adapter := find(array):
            return adapter
    raise InputError(
        f"expected a NumPy, PyTorch, CuPy or JAX array, not {type(array).__name__}. "
        "Convert it, for example with numpy.asarray(value, dtype='float32')."
    )


def view(array: Any) -> ArrayView:
    return (_adapters.get(type(array)) or adapter_of(array)).view(array)


def to_numpy(array: Any) -> NDArray[Any]:
    return adapter_of(array).to_numpy(array)


def concluded(
    inputs: Sequence[ArrayView], results: Sequence[tuple[ArrayAdapter, Any]]
) -> list[Any]:
    """Each library's `conclude`, for a call whose arrays may be of several."""
    done = {}
    for adapter in {view.adapter for view in inputs}:
        own = [result for maker, result in results if maker is adapter]
        done[adapter] = iter(
            adapter.conclude([view for view in inputs if view.adapter is adapter], own)
        )
    return [next(done[adapter]) for adapter, _ in results]


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> Dims:
    """Strides without holes. `order` lists the axes from the slowest to the fastest."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = step
        step *= max(shape[axis], 1)
    return tuple(strides)


def share_elements(first: ArrayView, second: ArrayView) -> bool:
    """Unlike `overlaps`, it tells interleaved arrays apart. No memory is read."""
    if not first.overlaps(second):
        return False
    effort: Any = 10_000  # past which they are taken to
    return bool(np.may_share_memory(first.host_array(), second.host_array(), max_work=effort))


def may_repeat_elements(shape: Dims, strides: Dims) -> bool:
    """Whether two indices can name the same element, as in a broadcast array."""
    reach = 0
    for stride, size in sorted((abs(st), n) for st, n in zip(strides, shape, strict=True) if n > 1):
        if stride <= reach:
            return 0 not in shape
        reach += stride * (size - 1)
    return False


def at_address(address: int, shape: Dims, strides: Dims, dtype: DType) -> NDArray[Any]:
    """A NumPy array over host memory that something else keeps alive."""
    if 0 in shape:
        return np.empty(shape, dtype)
    low, high = _reach(shape, strides)
    size = dtype.itemsize
    # One ctypes type for every size: ctypes keeps each array type that it ever made.
    memory = memoryview(_AllMemory.from_address(address + low * size))[: (high - low) * size]
    return np.ndarray(shape, dtype, memory, -low * size, [stride * size for stride in strides])


_AllMemory = ctypes.c_char * (1 << 48)


def _reach(shape: Dims, strides: Dims) -> tuple[int, int]:
    """The lowest element offset, and one past the highest."""
    ends = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    return sum(end for end in ends if end < 0), sum(end for end in ends if end > 0) + 1


def permuted_empty(library: Any, shape: Dims, strides: Dims, dtype: DType) -> Any:
    order = sorted(range(len(shape)), key=lambda axis: -strides[axis])
    array = library.empty([shape[axis] for axis in order], dtype)
    if order == sorted(order):
        return array
    return array.transpose([order.index(axis) for axis in range(len(shape))])
