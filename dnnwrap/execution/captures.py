"""Calls within a caller's own graph capture.

Such a graph runs whenever its owner likes. So it gets an arena of its own, and holds the plans, the
weights and the kernels that it launches for as long as it lives.
"""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import NamedTuple

from dnnwrap.base.errors import InputError
from dnnwrap.base.refcount import RefCounted
from dnnwrap.base.settings import Settings
from dnnwrap.execution.plan import Plan
from dnnwrap.execution.plan_cache import PlanCache
from dnnwrap.execution.plan_source import PlanSource
from dnnwrap.execution.stream_state import StatePool, StreamState
from dnnwrap.ir.graph import Stored, Variable
from dnnwrap.lowering.fixed import FixedProgram
from dnnwrap.lowering.program import Call, Plannable, Program, Signature
from dnnwrap.lowering.protocols import Backend, CapturingBackend

_SECONDS_BETWEEN_SWEEPS = 0.1


class _Relocated(NamedTuple):
    plan: Plan
    capture: "Capture"

    def run(self, call: Call | None, caller_addresses: Sequence[int], stream: int) -> None:
        self.capture.launch(self.plan, None, call, caller_addresses, stream)


class Capture(PlanSource[_Relocated]):
    """Stands in for the plan cache on one stream of one graph."""

    def __init__(
        self, backend: Backend, settings: Settings, cache: PlanCache, owner: ExitStack
    ) -> None:
        super().__init__(settings)
        self._backend, self._cache = backend, cache
        self._owner = owner.enter_context(ExitStack())
        self._variables: dict[Stored, int] = {}
        self._reserve_arena()
        self.histories = StatePool(backend, self._owner)

    def _reserve_arena(self) -> None:
        """A capture makes no plan, so it needs no more. Some GPUs allocate all that is reserved."""
        self._room = self._cache.largest_arena()
        self._arena = self._backend.reserve_arena(self._owner, self._room)

    def get(self, program: Plannable, signature: Signature) -> _Relocated | None:
        plan = self._cache.known(signature)
        if plan is None and isinstance(program, Program) and not self.fits(program, signature):
            return None
        if plan is None:
            raise InputError(
                f"{program.name}: this size has no plan yet, and none can be made while a CUDA "
                "graph is captured. Make the same call once before the capture, or use warmup."
            )
        return _Relocated(plan, self)

    def capacity(self, program: Program) -> int:
        return self._cache.capacity(program)

    def run_fixed(
        self,
        program: FixedProgram,
        call: Call,
        workspace_for: Callable[[int], int] | None,
        addresses: Sequence[int],
        stream: int,
    ) -> None:
        found = self.get(program, call.signature)
        assert found is not None
        start = workspace_for(found.plan.arena_bytes) if workspace_for else None
        self.launch(found.plan, start, call, addresses, stream)

    def borrow(self, history: StreamState) -> bool:
        """Whether it is of a stream that began outside the capture. It is then kept."""
        if history.pool is not self._cache.histories:
            return False
        self._cache.history_memory.hold(self._owner)
        self._owner.callback(lambda: history)
        return True

    def launch(
        self, plan: Plan, start: int | None, call: Call | None, given: Sequence[int], stream: int
    ) -> None:
        if start is None:
            if plan.arena_bytes > self._room:  # a call on another stream has made it meanwhile
                self._reserve_arena()
            self._arena.grow(max(plan.arena_bytes, self._arena.size))
            start = self._arena.address
        plan.run_apart(self._owner, call, [*given, *plan.addresses_at(start, self._locate)], stream)

    def _locate(self, stored: Stored) -> int:
        if not isinstance(stored, Variable):
            return self._cache.lend(self._owner, stored)
        if stored not in self._variables:
            self._variables[stored] = self._backend.place(self._owner, stored.data)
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
    def on(self, backend: CapturingBackend, stream: int) -> Iterator[Capture]:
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

    def _sweep(self, backend: CapturingBackend) -> None:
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
