"""One item, run as its chunks arrive."""

from collections.abc import Callable
from typing import Any

import numpy as np

from dnnwrap.base import arrays
from dnnwrap.base.arrays import ArrayView
from dnnwrap.base.errors import InputError
from dnnwrap.base.tracers import untraced
from dnnwrap.execution.calls.streaming import StepCache, StreamCall
from dnnwrap.runtime import Runtime


class Stream:
    """Made by `Model.stream`. Its results, joined along time, are those of the whole input."""

    def __init__(
        self, runtime: Runtime, steps: StepCache, named: Callable[[list[Any]], Any]
    ) -> None:
        packed = steps.packed
        self._runtime, self._named = runtime, named
        self._name = packed.program.name
        self._call: StreamCall | None = StreamCall(steps)
        dims = packed.program.io[0].dims_of(packed.frame._replace(rows=0))[1:]
        self._no_frames = arrays.view(np.empty(dims, np.float32))  # of the last chunk's kind
        self._has_begun = False

    @untraced
    def push(self, chunk: Any) -> Any:
        """Take more frames, without a batch axis. Returns the outputs that are now final."""
        view = arrays.view(chunk)
        results = self._runtime.execute(self._call or self._open_call(), [view])
        last = self._no_frames
        is_other = view.adapter is not last.adapter or view.device != last.device
        if is_other and (0 not in view.meta[0] or not self._has_begun):
            self._no_frames = _like(view, last)
        self._has_begun = True
        return self._named(results)

    @untraced
    def flush(self) -> Any:
        """End the stream. Returns the rest of the outputs."""
        call = self._open_call()
        call.is_ending = True
        try:
            results = self._runtime.execute(call, [self._no_frames])
        finally:
            call.is_ending = False
        self._call = None
        return self._named(results)

    def _open_call(self) -> StreamCall:
        if self._call is None:
            raise InputError(f"{self._name}: the stream was flushed. Open another with stream().")
        return self._call


def _like(chunk: ArrayView, no_frames: ArrayView) -> ArrayView:
    array, address = chunk.adapter.empty(chunk.array, chunk.device, *no_frames.meta[:3])
    return chunk._replace(array=array, address=address, meta=no_frames.meta)
