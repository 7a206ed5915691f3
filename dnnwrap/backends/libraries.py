"""The arrays of libraries other than NumPy.

No framework is imported here. One that made an array is already in `sys.modules`.
"""

import functools
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dnnwrap.backends import devices, extras
from dnnwrap.base import dtypes
from dnnwrap.base.arrays import (
    ALIGNMENT,
    HOST,
    ArrayAdapter,
    ArrayView,
    Dims,
    Made,
    Prepared,
    Preparer,
    Recognizer,
    permuted_empty,
)
from dnnwrap.base.dtypes import DType
from dnnwrap.base.errors import Error, InputError

_UNREADABLE = (
    "an array on the GPU cannot be read while a CUDA graph is captured. Give lengths on the host, "
    "and load weights before the capture."
)


class _Torch(ArrayAdapter):
    def __init__(self) -> None:
        torch = self._torch = sys.modules["torch"]
        names = ("bool", "uint8", "int8", "int16", "int32", "int64", "complex64", "complex128")
        known = (*dtypes.FLOATS, *map(np.dtype, names))
        self._to_numpy = {getattr(torch, dtype.name): dtype for dtype in known}
        self._to_torch = {ours: theirs for theirs, ours in self._to_numpy.items()}
        # The public call builds a Stream object, which costs as much as a launch.
        self.stream = getattr(torch._C, "_cuda_getCurrentRawStream", None) or (
            lambda device: torch.cuda.current_stream(device).cuda_stream
        )
        # What torch.compile's code allocates with, since it skips the dispatcher. It takes plain
        # tuples only, and uses the current device.
        guards = getattr(getattr(torch._C, "_dynamo", None), "guards", None)
        self._current_device: Any = getattr(torch._C, "_cuda_getDevice", None)
        self._empty_cuda: Any = self._current_device and getattr(
            guards, "_empty_strided_cuda", None
        )
        self._guards: Any = getattr(guards, "TensorGuards", None)  # and what it checks with

    def view(self, array: Any) -> ArrayView:
        try:
            address = array.data_ptr()
            aligned = address % ALIGNMENT == 0
            meta = (array.shape, array.stride(), self._to_numpy[array.dtype], aligned)
        except KeyError:
            raise InputError(f"a tensor of {array.dtype} is not supported.") from None
        except RuntimeError as error:
            raise InputError(f"only a plain, dense tensor is supported: {error}") from None
        if array.is_neg() or array.is_conj():
            return self.view(array.resolve_neg().resolve_conj())
        if not array.is_cuda and not array.is_cpu:
            raise InputError(f"a tensor is on {array.device}. Move it to the CPU or a CUDA device.")
        # The device number of a CPU tensor is HOST too. View() itself takes three times as long.
        fields = (self, array, array.get_device(), address, meta, not array.requires_grad)
        return tuple.__new__(ArrayView, fields)

    def recognizer(self, views: Sequence[ArrayView]) -> Recognizer:
        if self._guards is None or not all(each.meta[3] for each in views):
            return super().recognizer(views)
        are_alike, address_of = self._guard(views), self._torch.Tensor.data_ptr

        def addresses_of(given: Sequence[Any]) -> list[int] | None:
            if not are_alike(*given):
                return None
            addresses = [*map(address_of, given)]
            return addresses if math.gcd(ALIGNMENT, *addresses) == ALIGNMENT else None

        return addresses_of

    def empty(self, like: Any, device: int, shape: Dims, strides: Dims, dtype: DType) -> Made:
        theirs = self._to_torch[dtype]
        if device != HOST and self._empty_cuda and device == self._current_device():
            array = self._empty_cuda(shape, strides, theirs)
        else:
            array = like.new_empty_strided(shape, strides, dtype=theirs)
        return array, array.data_ptr()

    def preparer(self, x: ArrayView, shape: Dims, strides: Dims, dtype: DType) -> Preparer:
        """The same steps in one function, since calling each takes as long as its work."""
        usual, device, theirs = (
            super().preparer(x, shape, strides, dtype),
            x.device,
            self._to_torch[dtype],
        )
        if device == HOST or not (self._guards and self._empty_cuda and x.meta[3]):
            return usual
        is_alike, empty = self._guard([x]), self._empty_cuda
        current_device, stream = self._current_device, self.stream

        def prepare(array: Any) -> Prepared | None:
            if not is_alike(array) or (source := array.data_ptr()) % ALIGNMENT:
                return None
            if current_device() != device:
                return usual(array)
            result = empty(shape, strides, theirs)
            return result, source, result.data_ptr(), stream(device)

        return prepare

    def _guard(self, views: Sequence[ArrayView]) -> Callable[..., bool]:
        tensors = [each.array for each in views]
        return self._guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check

    def to_numpy(self, array: Any) -> NDArray[Any]:
        self.view(array)  # refuses what cannot be moved to the host
        if array.is_cuda and self._torch.cuda.is_current_stream_capturing():
            raise InputError(_UNREADABLE)
        on_host = self.view(array.detach().cpu())
        return on_host.host_array().copy()

    def from_numpy(self, like: Any, values: NDArray[Any]) -> Any:
        return self._torch.from_numpy(values).to(like.device)

    def is_writable(self, array: Any) -> bool:
        return not (array.is_neg() or array.is_conj())

    def mark_written(self, array: Any) -> None:
        self._torch.autograd.graph.increment_version(array)  # or a saved tensor goes stale unseen

    def needs_gradient(self, array: Any) -> bool:
        return array.requires_grad and self._torch.is_grad_enabled()


class _CuPy(ArrayAdapter):
    def __init__(self) -> None:
        cupy = self._cupy = sys.modules["cupy"]
        self.stream = lambda device: cupy.cuda.get_current_stream(device).ptr

    def view(self, array: Any) -> ArrayView:
        return self._strided(array, array.device.id, array.data.ptr)

    def empty(self, like: Any, device: int, shape: Dims, strides: Dims, dtype: DType) -> Made:
        with like.device:
            array = permuted_empty(self._cupy, shape, strides, dtype)
        return array, array.data.ptr

    def to_numpy(self, array: Any) -> NDArray[Any]:
        stream = self._cupy.cuda.get_current_stream(array.device.id)
        if stream.ptr and stream.is_capturing():
            raise InputError(_UNREADABLE)
        return array.get()

    def from_numpy(self, like: Any, values: NDArray[Any]) -> Any:
        with like.device:
            return self._cupy.asarray(values)

    def is_writable(self, array: Any) -> bool:
        return self.view(array).array is array


class _Guest(np.ndarray[Any, Any]):
    """Another library's values, with what it calls their device."""

    home: Any = None

    @classmethod
    def of(cls, values: NDArray[Any], home: Any) -> "_Guest":
        guest = values.view(cls)
        guest.home = home
        return guest


class _DLPack(ArrayAdapter):
    """Any other array. A result in host memory comes from its own namespace if it has one."""

    _CPU, _CUDA = 1, 2  # DLPack's device types

    def __init__(self, example: Any) -> None:
        self._namespace = getattr(example, "__array_namespace__", lambda: np)()
        self._on_gpu: ArrayAdapter | None = None

    def view(self, array: Any) -> ArrayView:
        try:
            if adapter := self._gpu_adapter(array):
                return adapter.view(array)
            # NumPy's DLPack import lacks bfloat16, which `__array__` can give.
            convert = np.asarray if hasattr(array, "__array__") else np.from_dlpack
            view = super().view(convert(array))
        except Error:
            raise
        except (RuntimeError, BufferError, TypeError, ValueError) as error:
            raise InputError(f"cannot read a {type(array).__name__}: {error}") from error
        guest = _Guest.of(view.array, getattr(array, "device", None))
        return view._replace(array=guest, is_plain=False)

    def empty(self, like: Any, device: int, shape: Dims, strides: Dims, dtype: DType) -> Made:
        array, address = super().empty(like, device, shape, strides, dtype)
        return _Guest.of(array, like.home), address

    def conclude(self, inputs: Sequence[ArrayView], results: Sequence[Any]) -> list[Any]:
        return [self._sent(each, each.home) for each in results]

    def to_numpy(self, array: Any) -> NDArray[Any]:
        view = self.view(array)
        return np.asarray(view.array) if view.adapter is self else view.adapter.to_numpy(array)

    def from_numpy(self, like: Any, values: NDArray[Any]) -> Any:
        if adapter := self._gpu_adapter(like):
            return adapter.from_numpy(like, values)
        return self._sent(values, getattr(like, "device", None))

    def is_writable(self, array: Any) -> bool:
        return False

    def _sent(self, values: NDArray[Any], home: Any) -> Any:
        place = {} if home is None or self._namespace is np else {"device": home}
        return self._namespace.asarray(np.asarray(values), **place)

    def _gpu_adapter(self, array: Any) -> ArrayAdapter | None:
        device_type = array.__dlpack_device__()[0]
        if device_type == self._CPU:
            return None
        if device_type != self._CUDA:
            raise InputError(
                f"a {type(array).__name__} is on a device of DLPack's type {device_type:d}. Move "
                "it to the CPU or a CUDA device."
            )
        if self._on_gpu is None:
            extras.check_cuda_extra(devices.driver_version())
            from dnnwrap.backends.cuda import foreign

            self._on_gpu = foreign.adapter_for(array)
        return self._on_gpu


@functools.cache
def _only(adapter: type[ArrayAdapter]) -> ArrayAdapter:
    return adapter()


def find_adapter(array: Any) -> ArrayAdapter | None:
    for module, name, adapter in (("torch", "Tensor", _Torch), ("cupy", "ndarray", _CuPy)):
        if isinstance(array, getattr(sys.modules.get(module), name, ())):
            return _only(adapter)
    if isinstance(array, getattr(sys.modules.get("jax.core"), "Tracer", ())):
        raise InputError("dnnwrap cannot be traced by JAX. Call it outside jit, vmap and grad.")
    return _DLPack(array) if hasattr(array, "__dlpack_device__") else None
