"""Arrays on a GPU that are known only through DLPack. Their work runs on the legacy stream."""

import ctypes
import functools
import math
import sys
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dnnwrap.backends.cuda import compiler, driver
from dnnwrap.base import arrays
from dnnwrap.base.arrays import ArrayAdapter, ArrayView, Dims, Made
from dnnwrap.base.dtypes import BFLOAT16, FLOAT16, DType
from dnnwrap.base.errors import InputError

_LEGACY, _LEGACY_IN_DLPACK = 0, 1
_TYPE_CODE_OFFSETS, _BFLOAT_CODE = {b"dltensor": 20, b"dltensor_versioned": 52}, 4
_CAPSULE_NAME = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_CAPSULE_POINTER = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@contextmanager
def _on(device: int) -> Iterator[None]:
    with ExitStack() as owner, driver.using_context(driver.primary_context(owner, device)):
        yield


class _Memory:
    def __init__(self, device: int, nbytes: int) -> None:
        owner = ExitStack()
        context = driver.primary_context(owner, device)
        weakref.finalize(self, owner.close).atexit = False
        with driver.using_context(context), ExitStack() as block:
            self.address = driver.allocate(block, nbytes)
            owner.callback(self._free, device, block.pop_all())

    @staticmethod
    def _free(device: int, block: ExitStack) -> None:
        with _on(device):
            block.close()


class Result:
    """A result for a library that has no array API namespace to make one in."""

    def __init__(self, view: Any, dtype: DType) -> None:
        """A view cannot export bfloat16, so it holds that as float16."""
        self._view, self.shape, self.dtype = view, view.shape, dtype

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._view.__dlpack_device__()

    def __dlpack__(self, *, stream: int | None = None, **options: Any) -> Any:
        capsule = self._view.__dlpack__(**options)  # no stream need wait, since the call has
        if self.dtype == BFLOAT16:
            name = _CAPSULE_NAME(capsule)
            code = _CAPSULE_POINTER(capsule, name) + _TYPE_CODE_OFFSETS[name]
            ctypes.c_uint8.from_address(code).value = _BFLOAT_CODE
        return capsule


class Exported(ArrayAdapter):
    """Nothing can order such a library's later work after ours, so a call waits for its own."""

    def __init__(self, namespace: Any) -> None:
        self._namespace = namespace
        self._core = compiler.cuda_core()
        self.stream = lambda device: _LEGACY

    def view(self, array: Any) -> ArrayView:
        seen = self._core.utils.StridedMemoryView.from_dlpack(array, _LEGACY_IN_DLPACK)
        strides = seen.strides or arrays.dense_strides(seen.shape)
        meta = (seen.shape, strides, seen.dtype, seen.ptr % arrays.ALIGNMENT == 0)
        return ArrayView(self, seen, seen.device_id, seen.ptr, meta, is_plain=False)

    def empty(self, like: Any, device: int, shape: Dims, strides: Dims, dtype: DType) -> Made:
        nbytes = max(math.prod(shape), 1) * dtype.itemsize
        memory = _Memory(device, nbytes)
        with _on(device):
            buffer = self._core.Buffer.from_handle(memory.address, nbytes, owner=memory)
            made = self._core.utils.StridedMemoryView.from_buffer(
                buffer, tuple(shape), tuple(strides), dtype=FLOAT16 if dtype == BFLOAT16 else dtype
            )
        return Result(made, dtype), memory.address

    def conclude(self, inputs: Sequence[ArrayView], results: Sequence[Any]) -> list[Any]:
        with _on(inputs[0].device):
            driver.wait_for_stream(_LEGACY)
        return [*map(self._namespace.from_dlpack, results)] if self._namespace else [*results]

    def to_numpy(self, array: Any) -> NDArray[Any]:
        view = self.view(array)
        (shape, strides, dtype, _), (start, end) = view.meta, view.byte_range()
        if 0 in shape:
            return np.empty(shape, dtype)
        whole = np.empty(end - start, np.uint8)
        with _on(view.device):
            driver.copy_to_host(whole.ctypes.data, start, whole.nbytes, _LEGACY)
        steps = [stride * dtype.itemsize for stride in strides]
        return np.ndarray(shape, dtype, whole, view.address - start, steps)

    def from_numpy(self, like: Any, values: NDArray[Any]) -> Any:
        view = self.view(like)
        made, address = self.empty(like, view.device, values.shape, (1,), values.dtype)
        with _on(view.device):
            driver.copy_to_device(address, values.ctypes.data, values.nbytes, _LEGACY)
        return self.conclude([view], [made])[0]

    def is_writable(self, array: Any) -> bool:
        return False


class _Unfinished(NamedTuple):
    """A result, with its axes in the order of its memory, since JAX has no strides."""

    array: Any
    axes: tuple[int, ...]

    @property
    def device(self) -> Any:
        return self.array.device


class _Marker(NamedTuple):
    """An array that, imported, is ready once the work now on the legacy stream has ended."""

    array: Any

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.array.__dlpack_device__()

    def __dlpack__(self, *, stream: int | None = None, **options: Any) -> Any:
        with _on(self.__dlpack_device__()[1]):
            if stream is None:
                driver.wait_for_stream(_LEGACY)
            else:
                driver.order_after_stream(stream, _LEGACY)
        return self.array.__dlpack__(stream=stream, **options)


class Jax(Exported):
    """JAX allocates a result and we fill it. A computation that waits for that then hands it over.

    That computation takes the inputs too, so that JAX reuses their memory no sooner.
    """

    def __init__(self) -> None:
        super().__init__(None)
        jax = self._jax = sys.modules["jax"]
        self._markers = functools.cache(lambda device: _Marker(jax.device_put(False, device)))
        # It copies each result into JAX's row-major order, and is compiled for each shape.
        self._hand_over = jax.jit(
            lambda axes, results, *awaited: [*map(jax.numpy.transpose, results, axes)],
            static_argnums=0,
            keep_unused=True,
        )

    def view(self, array: Any) -> ArrayView:
        return super().view(array)._replace(array=array)  # an open export would bar its donation

    def empty(self, like: Any, device: int, shape: Dims, strides: Dims, dtype: DType) -> Made:
        if self._jax.dtypes.canonicalize_dtype(dtype) != dtype:
            raise InputError(f"JAX has no {dtype} unless jax_enable_x64 is set.")
        order = sorted(range(len(shape)), key=lambda axis: -strides[axis])
        array = self._jax.numpy.empty([shape[axis] for axis in order], dtype, device=like.device)
        axes = tuple([order.index(axis) for axis in range(len(shape))])
        return _Unfinished(array, axes), self.view(array).address

    def conclude(self, inputs: Sequence[ArrayView], results: Sequence[Any]) -> list[Any]:
        given = [view.array for view in inputs]
        marker = self._jax.dlpack.from_dlpack(self._markers(given[0].device))
        awaited = [each for each in given if not isinstance(each, _Unfinished)]
        # With no result, the marker is one, so that there is a computation to run.
        filled, axes = zip(*results or [(marker, ())], strict=True)
        return self._hand_over(axes, filled, marker, *awaited)[: len(results)]

    def to_numpy(self, array: Any) -> NDArray[Any]:
        return np.asarray(array)

    def from_numpy(self, like: Any, values: NDArray[Any]) -> Any:
        return self._jax.device_put(values, like.device)


def adapter_for(example: Any) -> ArrayAdapter:
    if isinstance(example, getattr(sys.modules.get("jax"), "Array", ())):
        return Jax()
    return Exported(getattr(example, "__array_namespace__", lambda: None)())
