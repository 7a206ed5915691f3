"""The plans of one device, with the arena and the weights that they point into."""

import os
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from dnnwrap.base.caches import LRU
from dnnwrap.base.refcount import RefCounted
from dnnwrap.base.settings import Settings
from dnnwrap.execution.plan import Failed, MovablePlan, Plan
from dnnwrap.execution.plan_source import MemoryRequirement, PlanSource, class_of
from dnnwrap.execution.stream_state import StatePool, StreamState
from dnnwrap.ir.graph import Stored
from dnnwrap.lowering.fixed import FixedProgram
from dnnwrap.lowering.fusion_options import Selection
from dnnwrap.lowering.memory_plan import MemoryPlan
from dnnwrap.lowering.program import Call, Plannable, Program, Signature
from dnnwrap.lowering.protocols import Backend, Candidate, Executable
from dnnwrap.lowering.schedule import schedule
from dnnwrap.tuning.search_log import SearchLog
from dnnwrap.tuning.selection import Chosen, Record, Selector
from dnnwrap.tuning.store import Store


class PlanCache(PlanSource[Plan]):
    """Not thread-safe, and used only between the backend's `enter` and `leave`."""

    def __init__(self, backend: Backend, settings: Settings, store: Store, log: SearchLog) -> None:
        super().__init__(settings)
        self.hits = self.misses = self.arena_allocations = 0
        self.chooser = Selector(backend, settings, store, log)
        self._backend = backend
        self._plans: LRU[Signature, Plan] = LRU(settings.max_plans, self._release)
        self._pinned: dict[Signature, Plan] = {}
        self._records: weakref.WeakKeyDictionary[Plan, Record] = weakref.WeakKeyDictionary()
        self._capacities: dict[object, int] = {}  # by a program's token
        # A program or a weight can die in any thread, so what it holds is freed by a later call.
        self._dead: deque[weakref.ref[object]] = deque()
        self._held: dict[weakref.ref[object], RefCounted] = {}
        self._weights: weakref.WeakKeyDictionary[Stored, int] = weakref.WeakKeyDictionary()
        with ExitStack() as owner:
            self.arena = backend.reserve_arena(owner, settings.arena_limit)
            self.history_memory = RefCounted()
            owner.callback(self.history_memory.close)
            self.histories = StatePool(backend, self.history_memory.stack)
            self._grow(settings.arena_size)
            self._owner = owner.pop_all()

    def __len__(self) -> int:
        return len(self._plans) + len(self._pinned)

    def get(self, program: Plannable, signature: Signature) -> Plan | None:
        if self._dead:
            self._free_the_dead()
        plan = (self._pinned and self._pinned.get(signature)) or self._plans.get(signature)
        if plan:
            self.hits += 1
            return plan
        needs = _needs(program, signature)
        while needs.are_within(self.arena_limit):
            with ExitStack() as owner:
                chosen = self._choose(owner, program, signature, needs, may_compile=False)
                if plan := self._attempt(program, signature, chosen):
                    return self._plans.add(signature, plan)
        return None

    def known(self, signature: Signature) -> Plan | None:
        """As `get`, but it makes nothing and frees nothing."""
        plan = self._pinned.get(signature) or self._plans.get(signature)
        self.hits += plan is not None
        return plan

    def largest_arena(self) -> int:
        """The most bytes that any plan here needs."""
        return max((plan.arena_bytes for _, plan in self._all()), default=0)

    def lend(self, owner: ExitStack, stored: Stored) -> int:
        """A plan's weight, which stays at this address until `owner` closes."""
        self._held[weakref.ref(stored)].hold(owner)
        return self._weights[stored]

    def drop(self, failure: Failed) -> None:
        """Remember a candidate that has failed, and forget the plans that use it."""
        self.chooser.tuner.drop(failure.culprit, failure.why)

        def uses_it(plan: Plan) -> bool:
            return any((s.problem, s.provider, s.engine) == failure.culprit for s in plan.stages)

        failed = {each: plan for each, plan in self._all() if uses_it(plan)}
        for plan in failed.values():
            self._records[plan]([])
        self._remove(failed.__contains__)

    def pin(self, program: Plannable, signatures: Sequence[Signature]) -> None:
        """Make the best plans, however long they compile, and keep them while the program lives."""
        self._free_the_dead()
        while not all(signature in self._pinned for signature in signatures):
            self._pin(program, signatures)

    def _pin(self, program: Plannable, signatures: Sequence[Signature]) -> None:
        """Leaves out each plan whose candidate fails."""
        wanted = []
        for signature in signatures:
            plan = self._plans.get(signature)
            if plan and plan.is_best:
                self._pinned[signature] = self._plans.take(signature)
            elif signature not in self._pinned:
                wanted.append(signature)
        with ExitStack() as owner:
            chosen = [
                self._choose(owner, program, each, _needs(program, each), may_compile=True)
                for each in wanted
            ]
            with ThreadPoolExecutor(os.cpu_count(), initializer=self._backend.adopt_thread) as pool:
                for choices, *_ in chosen:
                    choices[:] = [
                        Selection(run, _ahead(owner, pool, each)) for run, each in choices
                    ]
            for signature, each in zip(wanted, chosen, strict=True):
                if plan := self._attempt(program, signature, each):
                    self._pinned[signature] = plan
                    self._plans.clear(signature.__eq__)

    def movable(
        self, program: FixedProgram, signature: Signature, pin: bool = False
    ) -> MovablePlan:
        plan = None if pin else self.get(program, signature)
        if plan is None:
            self._check_needs(program, [_needs(program, signature)], "the graph")
            self.pin(program, [signature])
            plan = self._pinned[signature]
        assert isinstance(plan, MovablePlan)
        return plan

    def run_fixed(
        self,
        program: FixedProgram,
        call: Call,
        workspace_for: Callable[[int], int] | None,
        addresses: Sequence[int],
        stream: int,
    ) -> None:
        """In the arena, or where `workspace_for` finds so many bytes."""
        plan = self.movable(program, call.signature)
        if workspace_for:
            plan.run_at(workspace_for(plan.arena_bytes), call, addresses, stream)
        else:
            self._grow(plan.arena_bytes)
            plan.run_in_arena(self._backend, self.arena.address, call, addresses, stream)

    def borrow(self, history: StreamState) -> bool:
        """Only a capture can go on with a stream that is not its own."""
        return False

    def capacity(self, program: Program) -> int:
        capacity = self._capacities.get(program.token)
        if capacity is None:
            self._hold_program(program)
            capacity = self._capacities[program.token] = self._find_capacity(program)
        return capacity

    def close(self) -> None:
        self._backend.synchronize()
        while self._held:
            self._held.popitem()[1].close()
        self._owner.close()

    def _choose(
        self,
        owner: ExitStack,
        program: Plannable,
        signature: Signature,
        needs: MemoryRequirement,
        may_compile: bool,
    ) -> Chosen:
        size, limit = class_of(program, signature), needs.workspace_limit(self._settings)
        return self.chooser.choose(owner, program, needs.entries, size, limit, may_compile)

    def _attempt(self, program: Plannable, signature: Signature, chosen: Chosen) -> Plan | None:
        try:
            plan = self._make(program, signature, chosen)
        except Failed as failure:
            chosen.record([])
            self.drop(failure)
            return None
        self._records[plan] = chosen.record
        return plan

    def _make(self, program: Plannable, signature: Signature, chosen: Chosen) -> Plan:
        self.misses += 1
        choices = chosen.choices
        layout = MemoryPlan([run for run, _ in choices], [each.workspace for _, each in choices])
        self._check_arena(program, layout.nbytes, "the chosen plan")
        self._hold_program(program)
        kind: type[Plan] = MovablePlan
        slots, arena = len(signature.metas), 0
        if not signature.metas:
            self._grow(layout.nbytes)
            kind, slots, arena = Plan, len(signature.inputs) + 1, self.arena.address
        plan = kind(
            self._backend,
            choices,
            layout,
            arena,
            slots,
            self._locate,
            chosen.is_best,
            chosen.runners_up,
        )
        try:
            if program.packer:
                plan.bind(None)
            chosen.record([each.workspace for _, each in choices])
        except BaseException:
            plan.close()
            raise
        return plan

    def _grow(self, nbytes: int) -> None:
        if nbytes > self.arena.size:
            self.arena.grow(nbytes)
            self.arena_allocations += 1

    def _locate(self, stored: Stored) -> int:
        if stored not in self._weights:
            self._weights[stored] = self._backend.place(self._hold(stored), stored.data)
        return self._weights[stored]

    def _hold_program(self, program: Plannable) -> None:
        if weakref.ref(program) not in self._held:
            self._hold(program).callback(self._forget, program.token)

    def _hold(self, value: object) -> ExitStack:
        """A stack that is closed once `value` is dead."""
        return self._held.setdefault(weakref.ref(value, self._dead.append), RefCounted()).stack

    def _free_the_dead(self) -> None:
        self._backend.synchronize()
        while self._dead:
            self._held.pop(self._dead.popleft()).close()

    def _forget(self, token: object) -> None:
        self._capacities.pop(token, None)
        self._remove(lambda signature: signature.program is token)

    def _all(self) -> list[tuple[Signature, Plan]]:
        return [*self._plans.items(), *self._pinned.items()]

    def _remove(self, where: Callable[[Signature], bool]) -> None:
        self._plans.clear(where)
        for signature in list(filter(where, self._pinned)):
            self._release(self._pinned.pop(signature))

    def _release(self, plan: Plan) -> None:
        self._backend.synchronize()
        plan.close()


def _needs(program: Plannable, signature: Signature) -> MemoryRequirement:
    if isinstance(program, FixedProgram):
        return MemoryRequirement(program.schedule(signature))
    assert isinstance(program, Program)
    return MemoryRequirement(schedule(program, signature))


def _ahead(owner: ExitStack, pool: ThreadPoolExecutor, candidate: Candidate) -> Candidate:
    """The same candidate, with its build started in a thread if that is slow."""
    if not candidate.compiles:
        return candidate
    held = owner.enter_context(ExitStack())
    return replace(candidate, build=partial(_adopt, pool.submit(candidate.build, held), held))


def _adopt(future: Future[Executable], held: ExitStack, owner: ExitStack) -> Executable:
    operation = future.result()
    owner.enter_context(held.pop_all())
    return operation
