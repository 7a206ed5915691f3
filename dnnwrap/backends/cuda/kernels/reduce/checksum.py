"""Checksums of a caller's device memory."""

import ctypes
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dnnwrap.backends.cuda import driver
from dnnwrap.backends.cuda.compiler import Kernel, Loader
from dnnwrap.backends.cuda.kernels import args

_PIECE_BYTES, _THREADS, _WARP = 8 << 10, 128, 32


class _Args(NamedTuple):
    pieces: args.Pointer
    count: int  # type: ignore[assignment]  # it hides tuple.count
    records: int
    has_changed: args.Pointer


def kernel() -> Kernel:
    return args.kernel(Path(__file__).with_suffix(".cu"), "checksum", _Args, {"T": "float32"})


class Checksum:
    def __init__(
        self, owner: ExitStack, loader: Loader, spans: Sequence[tuple[int, int]], stream: int
    ) -> None:
        rows = [
            (start, min(_PIECE_BYTES, end - start), 0)
            for first, end in spans
            for start in range(first, end, _PIECE_BYTES)
        ]
        pieces = np.array(rows, np.uint64)
        table, flag = driver.allocate(owner, pieces.nbytes), driver.allocate_on_host(owner, 8)
        driver.copy_to_device(table, pieces.ctypes.data, pieces.nbytes, stream)
        self._has_changed = ctypes.c_int64.from_address(flag)
        self._has_changed.value = 0
        loaded, blocks = (
            args.Loaded(loader.load(kernel())),
            args.ceil_div(len(rows) * _WARP, _THREADS),
        )
        self._compare, record = (
            args.launcher(loaded, blocks, _THREADS, fields, starts_early=False)
            for fields in (_Args(table, len(rows), records, flag) for records in (0, 1))
        )
        record((), stream)
        self._owner = owner
        self._idle_events: list[Any] = []  # one for each thread that waits

    def start(self, stream: int) -> Callable[[], bool]:
        idle = self._idle_events
        event = idle.pop() if idle else driver.create_event(self._owner, timed=False)
        self._compare((), stream)
        driver.record_event(event, stream)

        def has_changed() -> bool:
            driver.wait_for_event(event)
            idle.append(event)
            return bool(self._has_changed.value)

        return has_changed
