"""Calls within a caller's own graph capture.

Such a graph runs whenever its owner likes. So it gets an arena of its own, and holds the plans, the
weights and the kernels that it launches for as long as it lives.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import NamedTuple

from dnnwrap.base.errors import InputError
from dnnwrap.base.refcount import RefCounted
from dnnwrap.base.settings import Settings
from dnnwrap.execution.plan import BoundPlan
from dnnwrap.execution.plan_cache import PlanCache
from dnnwrap.execution.plan_source import PlanSource
from dnnwrap.execution.streams.state import StatePool, StreamState
from dnnwrap.ir.graph import Stored, Variable
from dnnwrap.lowering.program import Program, Signature
from dnnwrap.lowering.protocols import Backend, GpuBackend

_SECONDS_BETWEEN_SWEEPS = 0.1


class Capture(PlanSource[BoundPlan]):
    """Stands in for the plan cache on one stream of one graph."""

    def __init__(
        self, backend: Backend, settings: Settings, cache: PlanCache, owner: ExitStack
    ) -> None:
        super().__init__(settings)
        self.backend, self._cache = backend, cache
        self._owner = owner.enter_context(ExitStack())
        self._variables: dict[Stored, int] = {}
        self._reserve_arena()
        self.states = StatePool(backend, self._owner, self.aside)

    def get(self, program: Program, signature: Signature) -> BoundPlan | None:
        return self.at(program, signature, self._arena_for)

    def at(
        self, program: Program, signature: Signature, workspace_for: Callable[[int], int]
    ) -> BoundPlan | None:
        if plan := self._cache.known(signature):
            return plan.duplicate_at(self._owner, workspace_for(plan.arena_bytes), self._locate)
        if not self.fits(program, signature):
            return None
        raise InputError(
            f"{program.name}: this size has no plan yet, and none can be made while a CUDA "
            "graph is captured. Make the same call once before the capture, or use warmup."
        )

    def capacity(self, program: Program) -> int:
        return self._cache.known_capacity(program) or self._find_capacity(program)

    def spill(self, nbytes: int) -> int:
        return self.backend.allocate_on_host(self._owner, nbytes)

    def borrow(self, state: StreamState) -> bool:
        """Whether it is of a stream that began outside the capture. It is then kept."""
        if state.pool is not self._cache.states:
            return False
        self._cache.state_memory.hold(self._owner)
        self._owner.callback(lambda: state)
        return True

    def _reserve_arena(self) -> None:
        """A capture makes no plan, so it needs no more. Some GPUs allocate all that is reserved."""
        self._room = self._cache.largest_arena()
        self._arena = self.backend.reserve_arena(self._owner, self._room)

    def _arena_for(self, nbytes: int) -> int:
        if nbytes > self._room:  # a call on another stream has made that plan meanwhile
            self._reserve_arena()
        self._arena.grow(max(nbytes, self._arena.size))
        return self._arena.address

    def _locate(self, stored: Stored) -> int:
        if not isinstance(stored, Variable):
            return self._cache.weights.lend(self._owner, stored)
        if stored not in self._variables:
            self._variables[stored] = self.backend.place(self._owner, stored.data)
        return self._variables[stored]


class _Live(NamedTuple):
    capture: Capture
    has_died: Callable[[], bool]
    owner: ExitStack
    device: ExitStack  # which must close last


class Captures:
    """Those of one executor, whose `lock` guards them."""

    def __init__(
        self,
        settings: Settings,
        cache: PlanCache,
        device: RefCounted,
        lock: AbstractContextManager[bool],
    ) -> None:
        self._settings, self._cache, self._device, self._lock = settings, cache, device, lock
        self._live: dict[tuple[int, int], _Live] = {}

    @contextmanager
    def on(self, backend: GpuBackend, stream: int) -> Iterator[Capture]:
        with backend.apart_from_streams():
            key = backend.capture_of(stream), stream  # two streams' work may run at once
            if key not in self._live:
                with ExitStack() as device, ExitStack() as owner:
                    self._device.hold(device)
                    capture = Capture(backend, self._settings, self._cache, owner)
                    has_died = backend.watch_graph(stream)
                    if not self._live:
                        threading.Thread(target=self._sweep, args=[backend], daemon=True).start()
                    self._live[key] = _Live(capture, has_died, owner.pop_all(), device.pop_all())
            yield self._live[key].capture

    def _sweep(self, backend: GpuBackend) -> None:
        """The driver tells of a graph's end in a thread that may not call it, so this one asks."""
        while True:
            time.sleep(_SECONDS_BETWEEN_SWEEPS)
            dead = [key for key, each in list(self._live.items()) if each.has_died()]
            if not dead:
                continue
            with self._lock:
                for each in map(self._live.pop, dead):
                    with each.device, backend.apart_from_streams():
                        each.owner.close()
                if not self._live:
                    return
