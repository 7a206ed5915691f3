"""Host memory and a clock, behind the backend interface."""

import ctypes
import math
import mmap
import platform
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dnnwrap.backends.cpu.provider import NumPyProvider
from dnnwrap.base import arrays
from dnnwrap.base.dtypes import DType
from dnnwrap.base.errors import LimitError
from dnnwrap.base.settings import format_size
from dnnwrap.lowering.protocols import Launch, Provider
from dnnwrap.tuning.store import Store

_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)  # Linux's value, unnamed before Python 3.13
_RANDOM_PERIOD = 16_381  # drawing takes longer than most trials. A prime fits no row.


class CpuBackend:
    device = arrays.HOST
    name = "cpu"
    description = "cpu (NumPy)"
    trial_limit = 4 << 20  # the engines work in tiles, so their time grows evenly past this
    stream = 0
    launch_seconds = 0.0
    early_rounding_handicap = math.inf  # every epilogue can be fused here

    def __init__(self, store: Store | None = None) -> None:
        self.providers: Sequence[Provider] = [NumPyProvider(store)]
        self.identity: tuple[str, ...] = (f"{platform.machine()} CPU", f"NumPy {np.__version__}")

    def enter(self, stream: int) -> None:
        pass

    def leave(self, stream: int, entered: None) -> None:
        pass

    def order(self, later: int, earlier: int) -> None:
        pass

    def apart_from_streams(self) -> AbstractContextManager[None]:
        return nullcontext()

    def adopt_thread(self) -> None:
        pass

    def synchronize(self) -> None:
        pass

    def close(self) -> None:
        pass

    def reserve_arena(self, owner: ExitStack, limit: int) -> "_Arena":
        return _Arena(self.allocate(owner, limit))

    def allocate(self, owner: ExitStack, nbytes: int) -> int:
        """Pages that take no memory until they are written."""
        try:
            pages = mmap.mmap(-1, max(nbytes, 1), flags=mmap.MAP_PRIVATE | _NO_RESERVE)
        except OSError as error:
            raise LimitError(
                f"cannot reserve {format_size(nbytes)} of host memory: {error.strerror}. "
                "Lower arena_limit."
            ) from None
        return ctypes.addressof(ctypes.c_char.from_buffer(owner.enter_context(pages)))

    allocate_on_host = allocate

    def place(self, owner: ExitStack, data: NDArray[Any]) -> int:
        owner.callback(lambda: data)  # the array itself serves, so keep it alive
        return data.ctypes.data

    def create_stream(self) -> int:
        return self.stream

    def wait(self, stream: int) -> None:
        pass

    def write(self, address: int, data: NDArray[Any], stream: int | None = None) -> None:
        ctypes.memmove(address, data.ctypes.data, data.nbytes)

    def read(self, address: int, into: NDArray[Any], stream: int) -> None:
        ctypes.memmove(into.ctypes.data, address, into.nbytes)

    def fill_random(self, address: int, count: int, dtype: DType, deviation: float) -> None:
        rng, target = np.random.default_rng(0), arrays.at_address(address, (count,), (1,), dtype)
        drawn = min(count, _RANDOM_PERIOD)
        if dtype.kind == "i":
            target[:drawn] = rng.integers(-128, 128, drawn, np.int8)
        else:
            target[:drawn] = rng.standard_normal(drawn, np.float32) * deviation
        target[drawn:] = np.resize(target[:drawn], count - drawn)

    def record(
        self, owner: ExitStack, launches: Sequence[Launch], addresses: Sequence[int]
    ) -> Launch:
        def replay(_: Sequence[int], stream: int) -> None:
            for launch in launches:
                launch(addresses, stream)

        return replay

    def time(self, launch: Launch, addresses: Sequence[int]) -> float:
        start = time.perf_counter()
        launch(addresses, self.stream)
        return time.perf_counter() - start


class _Arena:
    def __init__(self, address: int) -> None:
        self.address = address
        self.size = 0

    def grow(self, size: int) -> None:
        self.size = size
