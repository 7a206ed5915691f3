"""Finding and loading cuDNN, and its errors."""

import ctypes
import functools
import warnings
from pathlib import Path
from typing import Any

from cuda import bindings, pathfinder

from dnnwrap.backends import extras, wheels
from dnnwrap.backends.cuda import driver
from dnnwrap.backends.cuda.cudnn import abi, parts
from dnnwrap.base.errors import DeviceError
from dnnwrap.lowering.protocols import OutOfMemory, Rejected

_REFUSALS = ("CUDNN_STATUS_NOT_SUPPORTED", "CUDNN_STATUS_BAD_PARAM")
_RIVAL = "Another library or LD_LIBRARY_PATH may have loaded a different cuDNN first."


class CudnnError(Rejected):
    """A cuDNN call failed, and not for lack of memory."""


class Library:
    def __init__(self) -> None:
        cuda_major = int(bindings.__version__.split(".")[0])
        clashes = [sharing for sharing in wheels.cudnn_wheels() if len(sharing) > 1]

        def with_cure(*faults: str) -> str:
            return " ".join([*faults, *map(extras.overwritten, clashes), extras.cure()])

        try:
            # cuDNN opens NVRTC by name, which finds a wheel's only once that is loaded.
            self.nvrtc_path = pathfinder.load_nvidia_dynamic_lib("nvrtc").abs_path
            found = pathfinder.load_nvidia_dynamic_lib("cudnn")
            self.path, self.found_via = found.abs_path, found.found_via
            self.c: Any = ctypes.CDLL(self.path)
            for name, (result, arguments) in abi.SIGNATURES.items():
                function = getattr(self.c, name)
                function.restype, function.argtypes = result, arguments
        except (RuntimeError, OSError, AttributeError) as error:
            cause = str(error).partition("\n")[0].partition(": No such file")[0]
            rival = [_RIVAL] * isinstance(error, AttributeError)
            fault = f"cannot load cuDNN 9 and NVRTC ({cause})."
            raise DeviceError(with_cure(fault, *rival)) from error
        front = Path(str(self.path))
        if any(parts.are_mixed(front, sharing) for sharing in clashes):
            raise DeviceError(with_cure("cannot use cuDNN, whose parts are of two releases."))
        try:
            graph = parts.settle(front)
        except OSError as error:
            fault = f"cannot use cuDNN at {self.path} ({error})."
            raise DeviceError(with_cure(fault, _RIVAL)) from error
        if graph.resolve().parent != front.resolve().parent:
            self.found_via = f"{self.found_via}, with {graph}"
        number, built_for = self.c.cudnnGetVersion(), self.c.cudnnGetCudartVersion() // 1000
        version = (number // 10000, number // 100 % 100, number % 100)
        self.version = _dotted(version)
        self.cuda_major = built_for
        if version < extras.OLDEST_CUDNN or built_for != cuda_major:
            fault = (
                f"{graph.parent} holds cuDNN {self.version} for CUDA {built_for}, but dnnwrap "
                f"needs {_dotted(extras.OLDEST_CUDNN)} or newer for CUDA {cuda_major}."
            )
            raise DeviceError(with_cure(fault, _RIVAL))
        if clashes:
            fault = f"dnnwrap can use cuDNN {self.version}, but PyTorch or another library may not."
            warnings.warn(with_cure(fault), RuntimeWarning, stacklevel=2)

    def check(self, status: int, action: str) -> None:
        if status:
            last_error = ctypes.create_string_buffer(2048)
            self.c.cudnnGetLastErrorString(last_error, len(last_error))
            name = self.c.cudnnGetErrorString(status).decode()
            detail = last_error.value.decode(errors="replace").strip()
            message = f"cuDNN cannot {action}: {name}" + (f" ({detail})" if detail else "")
            if name.endswith("ALLOCATION_FAILED"):
                raise OutOfMemory(f"{message}: out of memory. {driver.MAKE_ROOM}")
            # It does not say when the driver lacked memory for a stream or a kernel's code.
            if not name.startswith(_REFUSALS) and driver.is_nearly_full():
                raise OutOfMemory(f"{message}, and the GPU is out of memory. {driver.MAKE_ROOM}")
            raise CudnnError(message)


def _dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))


@functools.cache
def load() -> Library:
    return Library()
