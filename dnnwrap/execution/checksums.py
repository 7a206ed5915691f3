"""Seeing whether a caller's arrays have been written to, by any means."""

import zlib
from collections.abc import Callable, Sequence
from typing import cast

from dnnwrap.base import arrays
from dnnwrap.base.arrays import ArrayView
from dnnwrap.execution.executor import Executor
from dnnwrap.lowering.protocols import GpuBackend


class Checksums:
    """It holds only addresses. Its user must know that the arrays still lie there."""

    def __init__(self, executor: Executor | None, views: Sequence[ArrayView], stream: int) -> None:
        """The arrays all lie on the executor's GPU or, without one, on the host."""
        self._spans = [view.byte_range() for view in views if 0 not in view.meta[0]]
        self._executor, self._on_gpu = executor, None
        if executor is None or not self._spans:
            self._recorded = self._on_host()
            return
        with executor.entered(stream), executor.plans.aside():
            owner = executor.plans.weights.until_dead(self)
            self._on_gpu = cast(GpuBackend, executor.backend).checksum(owner, self._spans, stream)

    def start(self, stream: int) -> Callable[[], bool]:
        """A test of whether they have changed, which waits for no later work on the stream."""
        if self._executor is None or self._on_gpu is None:
            return lambda: self._on_host() != self._recorded
        with self._executor.entered(stream):
            return self._on_gpu.start(stream)

    def _on_host(self) -> list[int]:
        return [
            zlib.crc32(arrays.at_address(start, (end - start,), (1,), arrays.BYTE).data)
            for start, end in self._spans
        ]
