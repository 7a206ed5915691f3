"""Running programs on one device, one call at a time."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, cast

from dnnwrap.base.arrays import HOST, ArrayView
from dnnwrap.base.errors import Error, MemoryLimitError
from dnnwrap.base.refcount import RefCounted
from dnnwrap.base.settings import Settings
from dnnwrap.execution.calls.invocation import Invocation
from dnnwrap.execution.captures import Captures
from dnnwrap.execution.plan import Failed
from dnnwrap.execution.plan_cache import PlanCache
from dnnwrap.execution.staging import Staging
from dnnwrap.lowering.program import Program, Signature
from dnnwrap.lowering.protocols import Backend, Capturing, GpuBackend
from dnnwrap.tuning.reports import Stats
from dnnwrap.tuning.roofline import Roofline
from dnnwrap.tuning.search_log import SearchLog
from dnnwrap.tuning.store import Store


class Executor:
    def __init__(self, backend: Backend, settings: Settings, store: Store, log: SearchLog) -> None:
        self.backend = backend
        self.device = backend.device
        # Re-entrant, since the collector may close a dead runtime in a thread that holds it.
        self._lock = threading.RLock()
        self.is_closed = False
        self.roofline = Roofline(backend, settings, store)
        with ExitStack() as owner:
            owner.callback(backend.close)
            with self.entered(backend.stream):
                self.staging = Staging(backend)
                self.plans = PlanCache(backend, settings, store, log)
            self._held = RefCounted(owner.pop_all())
        self._captures = Captures(settings, self.plans, self._held, self._lock)

    def run(self, invocation: Invocation, checked: Any, addresses: list[int], stream: int) -> None:
        """Launch a call that has been checked, on the addresses of its inputs and its results."""
        backend = self.backend
        # What `entered` does, without the microseconds that a generator costs.
        with self._lock:
            if self.is_closed:
                raise closed_error()
            try:
                entered = backend.enter(stream)
            except Capturing:
                with self._captures.on(cast(GpuBackend, backend), stream) as capture:
                    for plan, call, own in invocation.dispatches(capture, checked, addresses):
                        plan.run(call, own, stream)
                return
            try:
                for plan, call, own in invocation.dispatches(self.plans, checked, addresses):
                    plan.run(call, own, stream)
            except Failed as failure:
                self.plans.drop(failure)
                raise
            finally:
                backend.leave(stream, entered)

    def rerun(
        self, program: Program, signature: Signature, addresses: list[int], stream: int
    ) -> bool:
        """`run` for one micro-batch, within the capacity. False where only `run` can serve it."""
        backend = self.backend
        with self._lock:
            if self.is_closed:
                return False
            try:
                entered = backend.enter(stream)
            except Capturing:
                return False
            try:
                plan = self.plans.get(program, signature)
                assert plan is not None
                plan.run(None, addresses, stream)
            except Failed as failure:
                self.plans.drop(failure)
                raise
            except MemoryError as error:
                raise MemoryLimitError.of(f"{program.name}: the call", error) from None
            finally:
                backend.leave(stream, entered)
        return True

    def capacity(self, program: Program) -> int:
        with self._lock:
            return 0 if self.is_closed else self.plans.capacity(program)

    @contextmanager
    def entered(self, stream: int) -> Iterator[None]:
        with self._lock:
            if self.is_closed:
                raise closed_error()
            entered = self.backend.enter(stream)
            try:
                yield
            except Failed as failure:
                self.plans.drop(failure)
                raise
            finally:
                self.backend.leave(stream, entered)

    @contextmanager
    def planning(self) -> Iterator[PlanCache]:
        with self.entered(self.backend.stream):
            yield self.plans

    @contextmanager
    def in_order(self, views: Sequence[ArrayView], stream: int) -> Iterator[None]:
        """Work on `stream` also takes its place on the current stream of each other library."""
        adapters = {
            view.adapter for view in views if view.device != HOST and view.adapter.has_streams
        }
        if views[0].is_plain:
            adapters.discard(views[0].adapter)  # `stream` is its own, or else the caller's choice
        others = {adapter.stream(self.device) for adapter in adapters} - {stream}
        for other in others:
            self.backend.order(stream, other)
        try:
            yield
        except BaseException:
            if adapters:  # which may free a result that is still being written
                with suppress(Error), self.entered(stream):
                    self.backend.synchronize()
            raise
        for other in others:
            self.backend.order(other, stream)

    def stats(self) -> Stats:
        plans = self.plans
        return Stats(
            plans=len(plans),
            plan_hits=plans.hits,
            plan_misses=plans.misses,
            tunings=plans.selector.tuner.tunings,
            arena_bytes=0 if self.is_closed else plans.arena.size,
            arena_allocations=plans.arena_allocations,
        )

    def close(self) -> None:
        """What a caller's graph launches stays until that graph is gone."""
        with self.staging.all_buffers() as buffers, self._lock:
            with self.backend.apart_from_streams(), self.entered(self.backend.stream):
                self.is_closed = True
                self.plans.close()
                for buffer in buffers:
                    buffer.free()
            self._held.close()

    def enter_child_process(self) -> None:
        """After a fork, which a GPU's context does not survive, nor a thread that held the lock."""
        self._lock = threading.RLock()
        self.is_closed |= self.device != HOST
        if self.device == HOST:
            self.staging = Staging(self.backend)


def closed_error() -> Error:
    return Error("the runtime is closed. Make a new one.")
