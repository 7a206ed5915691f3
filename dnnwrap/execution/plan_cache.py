"""The plans of one device, and the arena that they run in."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from dnnwrap.base.caches import LRU
from dnnwrap.base.refcount import RefCounted
from dnnwrap.base.settings import Settings
from dnnwrap.execution.plan import BoundPlan, Failed, Plan
from dnnwrap.execution.plan_source import MemoryRequirement, PlanSource
from dnnwrap.execution.stream_state import StatePool, StreamState
from dnnwrap.execution.weights import WeightPool
from dnnwrap.lowering.fusion_options import Selection
from dnnwrap.lowering.program import Program, Signature
from dnnwrap.lowering.protocols import Backend, Candidate, Executable
from dnnwrap.tuning.search_log import SearchLog
from dnnwrap.tuning.selection import Selected, Selector
from dnnwrap.tuning.store import Store


class PlanCache(PlanSource[BoundPlan]):
    """Not thread-safe, and used only between the backend's `enter` and `leave`."""

    def __init__(self, backend: Backend, settings: Settings, store: Store, log: SearchLog) -> None:
        super().__init__(settings)
        self.hits = self.misses = self.arena_allocations = 0
        self.backend = backend
        self.selector = Selector(backend, settings, store, log)
        self.weights = WeightPool(backend)
        self._dead = self.weights.dead
        self._plans: LRU[Signature, Plan] = LRU(settings.max_plans, self._release)
        self._pinned: dict[Signature, Plan] = {}
        # What `get` last gave, until another plan is used. A signature is slow to hash.
        self._last: tuple[Signature, BoundPlan] | None = None
        self._capacities: dict[object, int] = {}  # by a program's token
        with ExitStack() as owner:
            self.arena = backend.reserve_arena(owner, settings.arena_limit)
            self.state_memory = RefCounted()
            owner.callback(self.state_memory.close)
            self.states = StatePool(backend, self.state_memory.stack)
            self._spill_owner = owner.enter_context(ExitStack())
            self._spill = self._spill_bytes = 0
            self._grow(settings.arena_size)
            self._owner = owner.pop_all()

    def __len__(self) -> int:
        return len(self._plans) + len(self._pinned)

    def get(self, program: Program, signature: Signature) -> BoundPlan | None:
        last = self._last
        if last and last[0] is signature and not self._dead:
            self.hits += 1
            return last[1]
        while plan := self.plan(program, signature):
            if bound := plan.in_arena or self._bind(program, plan):
                self._last = signature, bound
                return bound
        return None

    def at(
        self, program: Program, signature: Signature, workspace_for: Callable[[int], int]
    ) -> BoundPlan | None:
        """As `get`, but in place of the arena it uses where `workspace_for` finds so many bytes."""
        plan = self.plan(program, signature)
        return plan.at(workspace_for(plan.arena_bytes), self.weights.locate) if plan else None

    def plan(self, program: Program, signature: Signature) -> Plan | None:
        """None where the work is too large for one."""
        self._last = None
        if self._dead:
            self.weights.free_the_dead()
        plan = (self._pinned and self._pinned.get(signature)) or self._plans.get(signature)
        if plan:
            self.hits += 1
            return plan
        needs = MemoryRequirement(program, signature)
        while needs.are_within(self.arena_limit):
            with ExitStack() as owner:
                if plan := self._build(program, self._select(owner, needs, may_compile=False)):
                    return self._plans.add(signature, plan)
        return None

    def known(self, signature: Signature) -> Plan | None:
        """As `plan`, but it makes nothing and frees nothing."""
        self._last = None
        plan = self._pinned.get(signature) or self._plans.get(signature)
        self.hits += plan is not None
        return plan

    def pin(self, program: Program, signatures: Sequence[Signature], in_arena: bool) -> list[Plan]:
        """Make the best plans, however long they compile, and keep them while the program lives."""
        self.weights.free_the_dead()
        while True:
            self._pin(program, signatures)
            for signature in signatures if in_arena else ():
                if (plan := self._pinned.get(signature)) and not plan.in_arena:
                    self._bind(program, plan)
            if all(signature in self._pinned for signature in signatures):
                return [self._pinned[signature] for signature in signatures]

    def drop(self, failure: Failed) -> None:
        """Remember a candidate that has failed, and forget the plans that use it."""
        self.selector.tuner.drop(failure.culprit, failure.why)

        def uses_it(plan: Plan) -> bool:
            return any((i.problem, i.provider, i.engine) == failure.culprit for i in plan.items)

        self._remove({each for each, plan in self._all() if uses_it(plan)}.__contains__)

    def largest_arena(self) -> int:
        """The most bytes that any plan here needs."""
        return max((plan.arena_bytes for _, plan in self._all()), default=0)

    def borrow(self, state: StreamState) -> bool:
        """Only a capture can go on with a stream that is not its own."""
        return False

    def capacity(self, program: Program) -> int:
        capacity = self._capacities.get(program.token)
        if capacity is None:
            self._hold(program)
            capacity = self._capacities[program.token] = self._find_capacity(program)
        return capacity

    def spill(self, nbytes: int) -> int:
        if nbytes > self._spill_bytes:
            self.backend.synchronize()
            self._spill_bytes = 0
            self._spill_owner.close()
            self._spill = self.backend.allocate_on_host(self._spill_owner, nbytes)
            self._spill_bytes = nbytes
        return self._spill

    def close(self) -> None:
        self.backend.synchronize()
        self.weights.close()
        self._owner.close()

    def _pin(self, program: Program, signatures: Sequence[Signature]) -> None:
        """Leaves out each plan whose candidate fails."""
        wanted = []
        for signature in signatures:
            plan = self._plans.get(signature)
            if plan and plan.is_best:
                self._pinned[signature] = self._plans.take(signature)
            elif signature not in self._pinned:
                wanted.append(signature)
        with ExitStack() as owner:
            needs = (MemoryRequirement(program, signature) for signature in wanted)
            selected = [self._select(owner, each, may_compile=True) for each in needs]
            with ThreadPoolExecutor(os.cpu_count(), initializer=self.backend.adopt_thread) as pool:
                for selections in (each.usable.selections for each in selected):
                    selections[:] = [Selection(g, _ahead(owner, pool, c)) for g, c in selections]
            for signature, each in zip(wanted, selected, strict=True):
                if plan := self._build(program, each):
                    self._pinned[signature] = plan
                    self._plans.clear(signature.__eq__)

    def _select(self, owner: ExitStack, needs: MemoryRequirement, may_compile: bool) -> Selected:
        program, limit = needs.program, needs.workspace_limit(self._settings)
        size = program.size_class(needs.signature)
        return self.selector.select(owner, program, needs.items, size, limit, may_compile)

    def _build(self, program: Program, selected: Selected) -> Plan | None:
        """None where a candidate fails, which the next selection then avoids."""
        self.misses += 1
        (partition, _, selections, memory), nbytes, is_best = selected
        self.check_arena(program, nbytes, "the chosen plan")
        self._hold(program)
        try:
            return Plan(
                self.backend, program, selections, memory, nbytes, is_best, partition.runners_up
            )
        except Failed as failure:
            self.drop(failure)
            return None

    def _bind(self, program: Program, plan: Plan) -> BoundPlan | None:
        """Likewise. It is apart from building, so that a plan in a workspace grows no arena."""
        self._grow(plan.arena_bytes)
        try:
            bound = plan.replayed_at(self.backend, self.arena.address, self.weights.locate)
            if program.packer:
                bound.bind(None)
        except Failed as failure:
            self.drop(failure)
            return None
        plan.in_arena = bound
        return bound

    def _grow(self, nbytes: int) -> None:
        if nbytes > self.arena.size:
            self.arena.grow(nbytes)
            self.arena_allocations += 1

    def _hold(self, program: Program) -> None:
        if not self.weights.holds(program):
            self.weights.until_dead(program).callback(self._forget, program.token)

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
        self._last = None
        self.backend.synchronize()
        plan.close()


def _ahead(owner: ExitStack, pool: ThreadPoolExecutor, candidate: Candidate) -> Candidate:
    """The same candidate, with its build started in a thread if that is slow."""
    if not candidate.compiles:
        return candidate
    held = owner.enter_context(ExitStack())
    return replace(candidate, build=partial(_adopt, pool.submit(candidate.build, held), held))


def _adopt(future: Future[Executable], held: ExitStack, owner: ExitStack) -> Executable:
    executable = future.result()
    owner.enter_context(held.pop_all())
    return executable
