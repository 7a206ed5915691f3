"""A CUDA graph that a caller is capturing."""

import ctypes
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from cuda.bindings import driver as cu

from dnnwrap.backends.cuda.driver import call
from dnnwrap.base.errors import DeviceError

_SEMAPHORE_BYTES = 64  # more than any C library's sem_t


@contextmanager
def relaxed() -> Iterator[None]:
    """Lets this thread allocate and free, which would otherwise spoil any capture under way."""
    mode = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    previous = call(cu.cuThreadExchangeStreamCaptureMode, mode)
    try:
        yield
    finally:
        call(cu.cuThreadExchangeStreamCaptureMode, previous)


def capture_of(stream: int) -> int:
    """A number that no other capture in the process has."""
    return int(_capture(stream)[0])


def watch(stream: int) -> Callable[[], bool]:
    """A test of whether the graph, all that was made from it, and their launches have ended."""
    graph, libc = _capture(stream)[1], _libc()
    # The destructor is C, since the driver may call it at any time, even as Python exits.
    semaphore = ctypes.c_void_p(libc.malloc(_SEMAPHORE_BYTES))
    libc.sem_init(semaphore, 0, 0)
    destructor = cu.CUhostFn(ctypes.cast(libc.sem_post, ctypes.c_void_p).value)
    flags = int(cu.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC)
    token = call(cu.cuUserObjectCreate, semaphore.value, destructor, 1, flags)
    moved = int(cu.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE)
    call(cu.cuGraphRetainUserObject, graph, token, 1, moved)

    def has_died() -> bool:
        if semaphore and libc.sem_trywait(semaphore) == 0:
            libc.free(semaphore)
            semaphore.value = None
        return not semaphore

    return has_died


def _capture(stream: int) -> tuple[int, object]:
    error, status, number, graph, *_ = cu.cuStreamGetCaptureInfo(stream)
    if error or status != cu.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_ACTIVE:
        raise DeviceError("an earlier error has spoiled this stream's graph capture. End it.")
    return number, graph


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    return libc
