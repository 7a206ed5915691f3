"""Finding out whether there is a GPU, and opening a backend."""

import ctypes
import os
from contextlib import suppress
from pathlib import Path

from dnnwrap.backends.cpu.backend import CpuBackend
from dnnwrap.backends.extras import check_cuda_extra
from dnnwrap.base import arrays
from dnnwrap.base.errors import DeviceError
from dnnwrap.base.settings import Settings
from dnnwrap.lowering.protocols import Backend
from dnnwrap.tuning.store import Store

_NO_DEVICE_STATUSES = (34, 100)  # CUDA_ERROR_STUB_LIBRARY, CUDA_ERROR_NO_DEVICE
_NOT_INITIALIZED = 3
_PF_FORKNOEXEC = 0x40  # of Linux's flags for a process


class NoGpuError(DeviceError):
    """There is no GPU at all, as opposed to one that cannot be used."""


class ForkedError(DeviceError):
    """The GPU is sound, but CUDA does not survive a fork."""


def driver_version() -> int:
    """The newest CUDA that the driver runs, as 13000 for 13.0. This needs no CUDA extra."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise NoGpuError("no NVIDIA driver is installed (libcuda.so.1 was not found).") from None
    if status := driver.cuInit(0):
        raise _start_failure(driver, status)
    version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    return version.value


def _start_failure(driver: ctypes.CDLL, status: int) -> DeviceError:
    cause = f"cuInit gave error {status}"
    for function in ("cuGetErrorName", "cuGetErrorString"):
        words = ctypes.c_char_p()
        with suppress(AttributeError):
            getattr(driver, function)(status, ctypes.byref(words))
        if words.value:  # a stub of the driver has none
            cause += f", {words.value.decode(errors='replace')}"
    if status in _NO_DEVICE_STATUSES:
        return NoGpuError(
            f"the NVIDIA driver sees no GPU ({cause}). Check nvidia-smi and CUDA_VISIBLE_DEVICES."
        )
    if status == _NOT_INITIALIZED and _was_forked():
        return ForkedError(
            "this process was forked, so it cannot use the GPU if CUDA had started before "
            f"({cause}). Start workers with spawn, as in multiprocessing.get_context('spawn'), or "
            "use device='cpu'."
        )
    return DeviceError(f"the NVIDIA driver fails to start ({cause}). Check nvidia-smi.")


def _was_forked() -> bool:
    """With no exec since. A fork hook would miss a process that first imports us afterwards."""
    with suppress(OSError):
        if flags := int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]):
            return bool(flags & _PF_FORKNOEXEC)
        # gVisor shows no flags. The auxiliary vector holds addresses that each exec draws anew.
        own, parents = (Path(f"/proc/{pid}/auxv").read_bytes() for pid in ("self", os.getppid()))
        return own == parents
    return False


def open_backend(device: int, settings: Settings, store: Store) -> Backend:
    if device == arrays.HOST:
        return CpuBackend(store)
    check_cuda_extra(driver_version())
    from dnnwrap.backends.cuda.backend import CudaBackend

    return CudaBackend(device, settings, store)
