"""Running programs on one device. One call launches at a time, while another may plan."""

from array import array
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, cast

from dnnwrap.base.arrays import HOST, ArrayView
from dnnwrap.base.errors import Error, MemoryLimitError, closed_error
from dnnwrap.base.refcount import RefCounted
from dnnwrap.base.settings import Settings
from dnnwrap.execution.calls.invocation import Invocation
from dnnwrap.execution.captures import Captures
from dnnwrap.execution.locks import DeviceLocks
from dnnwrap.execution.plan import BoundPlan, Failed
from dnnwrap.execution.plan_cache import PlanCache
from dnnwrap.execution.staging import Staging
from dnnwrap.lowering.program import Signature
from dnnwrap.lowering.protocols import Backend, Capturing, GpuBackend
from dnnwrap.lowering.segment_table import LONE_WORDS
from dnnwrap.tuning.reports import Stats
from dnnwrap.tuning.roofline import Roofline
from dnnwrap.tuning.search_log import SearchLog
from dnnwrap.tuning.store import Store


class Executor:
    def __init__(self, backend: Backend, settings: Settings, store: Store, log: SearchLog) -> None:
        self.backend = backend
        self.device = backend.device
        self._locks = locks = DeviceLocks(backend)
        self.roofline = Roofline(backend, settings, store)
        with ExitStack() as owner:
            owner.callback(backend.close)
            with backend.apart_from_streams():
                # For a call on host arrays. The backend's own is for planning.
                self.stream = backend.create_stream()
            with self.entered(self.stream):
                self.plans = PlanCache(backend, settings, store, log, locks)
            self._held = RefCounted(owner.pop_all())
        self._captures = Captures(settings, self.plans, self._held, locks.running)

    @property
    def is_closed(self) -> bool:
        return self._locks.is_closed

    @property
    def staging(self) -> Staging:
        return self._locks.staging

    def run(self, invocation: Invocation, checked: Any, addresses: list[int], stream: int) -> None:
        """Launch a call that has been checked, on the addresses of its inputs and its results."""
        backend, locks = self.backend, self._locks
        # What `entered` does, without the microseconds that a generator costs.
        with locks.running:
            if locks.is_closed:
                raise closed_error()
            try:
                locks.call = stream, (entered := backend.enter(stream))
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
                if not locks.is_closed:  # as it may have become while the call was planning
                    backend.leave(stream, entered)

    def rerun(
        self,
        name: str,
        signature: Signature,
        table: "array[int]",
        stream: int,
        then: tuple[BoundPlan, list[int]] | None = None,
    ) -> bool:
        """`run` for one micro-batch that has its plan. False where only `run` can serve it."""
        backend, locks = self.backend, self._locks
        with locks.running:
            if locks.is_closed:
                return False
            try:
                locks.call = stream, (entered := backend.enter(stream))
            except Capturing:
                return False
            try:
                if not (plan := self.plans.warm(signature)):
                    return False
                address = table.buffer_info()[0]
                plan.run(None, [address, address], stream, len(table) > LONE_WORDS)
                if then:
                    then[0].run(None, then[1], stream)
            except Failed as failure:
                self.plans.drop(failure)
                raise
            except MemoryError as error:
                raise MemoryLimitError.of(f"{name}: the call", error) from None
            finally:
                if not locks.is_closed:  # as it may have become while the call was planning
                    backend.leave(stream, entered)
        return True

    @contextmanager
    def entered(self, stream: int) -> Iterator[None]:
        locks = self._locks
        with locks.running:
            if locks.is_closed:
                raise closed_error()
            locks.call = stream, (entered := self.backend.enter(stream))
            try:
                yield
            except Failed as failure:
                self.plans.drop(failure)
                raise
            finally:
                if not locks.is_closed:
                    self.backend.leave(stream, entered)

    @contextmanager
    def planning(self) -> Iterator[PlanCache]:
        with self.entered(self.stream):
            yield self.plans

    @contextmanager
    def measuring(self) -> Iterator[PlanCache]:
        """For work in the arena on the backend's own stream, which is the one that is timed."""
        locks = self._locks
        with locks.staging.aside(), locks.passes, locks.planning, self.entered(self.backend.stream):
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
                    self._locks.drain()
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
        locks = self._locks
        locks.staging.close()
        with locks.passes, locks.planning, locks.running:
            with self.backend.apart_from_streams():
                with self.entered(self.stream):
                    locks.is_closed = True
                    locks.drain()
                self.plans.close()
            self._held.close()

    def enter_child_process(self) -> None:
        """After a fork, which a GPU's context does not survive."""
        self._locks.renew()
        self._locks.is_closed |= self.device != HOST
