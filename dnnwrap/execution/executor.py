"""Running programs on one device, one call at a time."""

import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain, islice, repeat
from typing import Any, cast

import numpy as np

from dnnwrap.base import arrays
from dnnwrap.base.arrays import HOST, ArrayView, Dims
from dnnwrap.base.errors import Error, LimitError
from dnnwrap.base.refcount import RefCounted
from dnnwrap.base.settings import Settings
from dnnwrap.execution import staging
from dnnwrap.execution.calls.invocation import Checked, Dispatch, Invocation
from dnnwrap.execution.captures import Capture, Captures
from dnnwrap.execution.plan import Failed
from dnnwrap.execution.plan_cache import PlanCache
from dnnwrap.execution.staging import Staging
from dnnwrap.lowering.protocols import Backend, Capturing, CapturingBackend, Launch
from dnnwrap.tuning.reports import Ceilings, Explanation, Stats, StepReport
from dnnwrap.tuning.roofline import Roofline, floor_seconds
from dnnwrap.tuning.search_log import SearchLog
from dnnwrap.tuning.store import Store
from dnnwrap.tuning.timing import benchmark


class Executor:
    def __init__(self, backend: Backend, settings: Settings, store: Store, log: SearchLog) -> None:
        self.backend = backend
        self.device = backend.device
        # Re-entrant, since the collector may close a dead runtime in a thread that holds it.
        self._lock = threading.RLock()
        self.is_closed = False
        self._staging = Staging(backend)
        self._gauge = Roofline(backend, settings, store)
        with ExitStack() as owner:
            owner.callback(backend.close)
            with self._entered(backend.stream):
                self._cache = PlanCache(backend, settings, store, log)
            self._held = RefCounted(owner.pop_all())
        self.plans: PlanCache | Capture = self._cache  # for the launch that is running
        self._captures = Captures(settings, self._cache, self._held, self._lock)

    def run(self, work: Invocation, inputs: list[ArrayView], out: ArrayView | None) -> list[Any]:
        """Run on arrays that are all on this device. A result has the kind of its input."""
        backend, x = self.backend, inputs[0]
        checked = work.check(inputs, out)
        results, targets = ([out.array], [out.address]) if out else _empty(work, checked, inputs)
        stream = x.adapter.stream(x.device) if x.device != HOST else 0
        # What `_entered` does, without the microseconds that a generator costs.
        with self._lock:
            if self.is_closed:
                raise closed_error()
            try:
                entered = backend.enter(stream)
            except Capturing:
                with self._capturing(stream) as capture:
                    for plan, call, addresses in work.dispatches(capture, checked, inputs, targets):
                        plan.run(call, addresses, stream)
                return results
            try:
                for plan, call, addresses in work.dispatches(self._cache, checked, inputs, targets):
                    plan.run(call, addresses, stream)
            except Failed as failure:
                self._cache.drop(failure)
                raise
            finally:
                backend.leave(stream, entered)
        return results

    def launch(self, launch: Launch, addresses: list[int], stream: int) -> None:
        """Run work that has been checked, and whose results have been allocated."""
        backend = self.backend
        with self._lock:
            if self.is_closed:
                raise closed_error()
            try:
                entered = backend.enter(stream)
            except Capturing:
                with self._capturing(stream):
                    return launch(addresses, stream)
            try:
                return launch(addresses, stream)
            except Failed as failure:
                self._cache.drop(failure)
                raise
            finally:
                backend.leave(stream, entered)

    def launch_anywhere(
        self,
        launch_for: Callable[[list[ArrayView]], Launch],
        views: list[ArrayView],
        inputs: int,
        stream: int,
    ) -> None:
        """The same for so many inputs and then outputs, of which some may be on the host."""
        backend, moved = self.backend, list(views)
        copied = [index for index, view in enumerate(views) if view.device != self.device]
        if not copied:
            addresses = [view.address for view in views]
            with self.in_order(views, stream):
                self.launch(lambda *given: launch_for(views)(*given), addresses, stream)
            return
        with self.in_order(views, stream), self._entered(stream), ExitStack() as owner:
            blocks = self._staging.blocks(owner, [staging.nbytes(views[each]) for each in copied])
            for index, address in zip(copied, blocks, strict=True):
                moved[index] = staging.on_device(views[index], self.device, address)
                if index < inputs:
                    staging.copy_in(backend, views[index], address)
            launch_for(moved)([view.address for view in moved], stream)
            for index, address in zip(copied, blocks, strict=True):
                if index >= inputs:
                    staging.copy_out(backend, address, views[index], stream)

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
                with suppress(Error), self._entered(stream):
                    self.backend.synchronize()
            raise
        for other in others:
            self.backend.order(other, stream)

    @contextmanager
    def planning(self) -> Iterator[PlanCache]:
        with self._entered(self.backend.stream):
            yield self._cache

    def explain(self, work: Invocation, x: ArrayView, repeats: int, by_step: bool) -> Explanation:
        """Time a call on a host array `repeats` times, and maybe each stage of its fullest plan."""
        backend = self.backend
        [(dims, _)] = work.check([x], None).results
        with self.planning() as plans, ExitStack() as owner:
            size = math.prod(dims) * work.program.dtype.itemsize
            address, target = self._staging.blocks(owner, [staging.nbytes(x), size])
            staging.copy_in(backend, x, address)
            inputs = [staging.on_device(x, backend.device, address)]
            checked = work.check(inputs, None)

            def dispatches() -> Iterator[Dispatch]:
                return iter(work.dispatches(plans, checked, inputs, [target]))

            def launch(_: Sequence[int], stream: int) -> None:
                for plan, call, addresses in dispatches():
                    plan.run(call, addresses, stream)

            start = time.perf_counter()
            counts, sizes = zip(
                *((len(plan.stages), plan.arena_bytes) for plan, _, _ in dispatches()), strict=True
            )
            planning = time.perf_counter() - start
            steps, ceilings = [], None
            if by_step:
                ceilings = self._gauge.ceilings(work.program.dtype)
                # The suspended iterator holds the addresses.
                suspended = islice(dispatches(), counts.index(max(counts)), None)
                steps = self._time_stages(next(suspended), ceilings)
            times = [backend.time(launch, ()) for _ in range(repeats + 1)][1:]
        whole = (len(sizes), max(sizes), float(np.median(times)), planning)
        return Explanation(backend.description, steps, *whole, ceilings)

    def _time_stages(self, turn: Dispatch, ceilings: Ceilings) -> list[StepReport]:
        plan, call, addresses = turn
        plan.run(call, addresses, self.backend.stream)
        steps = []
        for stage, runners_up in zip(plan.stages, chain(plan.runners_up, repeat(())), strict=False):
            launch = stage.bind(None if stage.is_replayed else call)
            [seconds] = benchmark(
                self.backend, [launch], addresses + plan.addresses, stage.is_replayed
            )
            facts = (stage.layer, stage.labels, stage.provider, stage.engine, stage.workspace)
            floor = floor_seconds(stage.problem, ceilings)
            steps.append(StepReport(*facts, seconds, floor, runners_up))
        return steps

    def stats(self) -> Stats:
        plans = self._cache
        return Stats(
            plans=len(plans),
            plan_hits=plans.hits,
            plan_misses=plans.misses,
            tunings=plans.chooser.tuner.tunings,
            arena_bytes=0 if self.is_closed else plans.arena.size,
            arena_allocations=plans.arena_allocations,
        )

    def close(self) -> None:
        """What a caller's graph launches stays until that graph is gone."""
        with self._lock:
            with self.backend.apart_from_streams(), self._entered(self.backend.stream):
                self.is_closed = True
                self._cache.close()
                self._staging.close()
            self._held.close()

    def enter_child_process(self) -> None:
        """After a fork, which a GPU's context does not survive, nor a thread that held the lock."""
        self._lock = threading.RLock()
        self.is_closed |= self.device != HOST

    def run_with_copies(
        self, work: Invocation, inputs: list[ArrayView], out: ArrayView | None
    ) -> list[Any]:
        """Run where some inputs are on the host. `out` is where the first one is."""
        backend, on_host = self.backend, inputs[0].device == HOST
        stream = backend.stream if on_host else inputs[0].adapter.stream(inputs[0].device)
        work.check(inputs, out)
        direct_out = None if on_host else out  # one on the host is filled from a fresh result
        fresh = work.check(inputs, direct_out)
        results, targets = (
            ([direct_out.array], [direct_out.address])
            if direct_out
            else _empty(work, fresh, inputs)
        )
        copied = [index for index, view in enumerate(inputs) if view.device == HOST]
        sizes = [math.prod(dims) * work.program.dtype.itemsize for dims, _ in fresh.results]
        with self._entered(stream), ExitStack() as owner:
            wanted = [staging.nbytes(inputs[index]) for index in copied] + sizes * on_host
            blocks, moved = self._staging.blocks(owner, wanted), list(inputs)
            for index, address in zip(copied, blocks, strict=False):
                staging.copy_in(backend, inputs[index], address)
                moved[index] = staging.on_device(inputs[index], backend.device, address)
            staged = blocks[len(copied) :]
            dispatches = work.dispatches(
                self._cache, work.check(moved, direct_out), moved, staged or targets
            )
            for plan, call, addresses in dispatches:
                plan.run(call, addresses, stream)
            for address, target, size in zip(staged, targets, sizes, strict=False):
                backend.read(address, arrays.at_address(target, (size,), (1,), arrays.BYTE), stream)
        if out and on_host:
            np.copyto(out.host_array(), arrays.view(results[0]).host_array())
        return [out.array] if out else results

    @contextmanager
    def _entered(self, stream: int) -> Iterator[None]:
        with self._lock:
            if self.is_closed:
                raise closed_error()
            entered = self.backend.enter(stream)
            try:
                yield
            except Failed as failure:
                self._cache.drop(failure)
                raise
            finally:
                self.backend.leave(stream, entered)

    @contextmanager
    def _capturing(self, stream: int) -> Iterator[Capture]:
        with self._captures.on(cast(CapturingBackend, self.backend), stream) as capture:
            self.plans = capture
            try:
                yield capture
            finally:
                self.plans = self._cache


def _empty(
    work: Invocation, checked: Checked, inputs: list[ArrayView]
) -> tuple[list[Any], list[int]]:
    """The arrays that will hold the results, and their addresses."""
    results: list[Any] = []
    addresses = []
    for dims, strides in checked.results:
        adapter, like, device, _, _, _ = inputs[len(results)]
        try:
            result, address = adapter.empty(like, device, dims, strides, work.program.dtype)
        except Exception as error:  # each library has its own for running out of memory
            raise no_room_error(work.program.name, dims, error) from error
        results.append(result)
        addresses.append(address)
    return results, addresses


def no_room_error(name: str, dims: Dims, cause: Exception) -> Error:
    return LimitError(f"{name}: cannot allocate a result of shape {dims}: {cause}")


def closed_error() -> Error:
    return Error("the runtime is closed. Make a new one.")
