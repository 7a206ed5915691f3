"""The plans of one device, and the arena that they run in."""

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import partial

from dnnwrap.base.caches import LRU
from dnnwrap.base.refcount import RefCounted
from dnnwrap.base.settings import Settings
from dnnwrap.execution.locks import DeviceLocks
from dnnwrap.execution.plan import BoundPlan, Failed, Plan
from dnnwrap.execution.plan_source import MemoryRequirement, PlanSource, T
from dnnwrap.execution.streams.state import StatePool, StreamState
from dnnwrap.execution.weights import WeightPool
from dnnwrap.lowering.fusion_options import Selection
from dnnwrap.lowering.program import Program, Signature
from dnnwrap.lowering.protocols import Backend, Candidate, Executable
from dnnwrap.tuning.search_log import SearchLog
from dnnwrap.tuning.selection import Selected, Selector
from dnnwrap.tuning.store import Store


class PlanCache(PlanSource[BoundPlan]):
    """For a call that holds the `running` lock. Any method that makes something gives that up."""

    def __init__(
        self, backend: Backend, settings: Settings, store: Store, log: SearchLog, locks: DeviceLocks
    ) -> None:
        super().__init__(settings)
        self.hits = self.misses = self.arena_allocations = 0
        self.backend, self._locks = backend, locks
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
            self.states = StatePool(backend, self.state_memory.stack, locks.aside, self.weights)
            self._spill_owner = owner.enter_context(ExitStack())
            self._spill = self._spill_bytes = 0
            self._grow(settings.arena_size)
            self._owner = owner.pop_all()

    def __len__(self) -> int:
        return len(self._plans) + len(self._pinned)

    def warm(self, signature: Signature) -> BoundPlan | None:
        """As `get`, where that has nothing to make."""
        last = self._last
        if last and last[0] is signature and not self._dead:
            self.hits += 1
            return last[1]
        plan = self._found(signature)
        if plan and plan.in_arena:
            self.hits += 1
            self._last = signature, plan.in_arena
            return plan.in_arena
        return None

    def get(self, program: Program, signature: Signature) -> BoundPlan | None:
        if bound := self.warm(signature):
            return bound
        if not (needs := self._needs(program, signature)):
            return None
        with self._locks.holding(self._locks.planning):
            while not bound:
                plan = self._made(needs)
                bound = plan.in_arena or self._bind(program, plan)
        self._last = signature, bound
        return bound

    def at(
        self, program: Program, signature: Signature, workspace_for: Callable[[int], int]
    ) -> BoundPlan | None:
        """As `get`, but in place of the arena it uses where `workspace_for` finds so many bytes."""
        if plan := self._found(signature):
            self.hits += 1
        elif needs := self._needs(program, signature):
            with self._locks.holding(self._locks.planning):
                plan = self._made(needs)
        return plan.at(workspace_for(plan.arena_bytes), self.weights.locate) if plan else None

    def known(self, signature: Signature) -> Plan | None:
        """It makes nothing and frees nothing."""
        self._last = None
        plan = self._pinned.get(signature) or self._plans.get(signature)
        self.hits += plan is not None
        return plan

    def pin(self, program: Program, signatures: Sequence[Signature], in_arena: bool) -> list[Plan]:
        """Make the best plans, however long they compile, and keep them while the program lives."""
        with self._locks.holding(self._locks.planning):
            self._free_the_dead()
            while True:
                self._pin(program, signatures)
                for signature in signatures if in_arena else ():
                    if (plan := self._pinned.get(signature)) and not plan.in_arena:
                        self._bind(program, plan)
                if all(signature in self._pinned for signature in signatures):
                    return [self._pinned[signature] for signature in signatures]

    def drop(self, failure: Failed) -> None:
        """Remember a candidate that has failed, and forget the plans that use it."""

        def uses_it(plan: Plan) -> bool:
            return any((i.problem, i.provider, i.engine) == failure.culprit for i in plan.items)

        with self._locks.holding(self._locks.planning):
            self.selector.tuner.drop(failure.culprit, failure.why)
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
            with self._locks.released():
                capacity = self._find_capacity(program)
            self._hold(program)
            self._capacities[program.token] = capacity
        return capacity

    def known_capacity(self, program: Program) -> int:
        """Zero before the program's first call. It needs no lock."""
        return self._capacities.get(program.token, 0)

    def spill(self, nbytes: int) -> int:
        with self._locks.holding(self._locks.passes):
            if nbytes > self._spill_bytes:
                self._locks.drain()
                with self.aside():
                    self._spill_bytes = 0
                    self._spill_owner.close()
                    self._spill = self.backend.allocate_on_host(self._spill_owner, nbytes)
                    self._spill_bytes = nbytes
            return self._spill

    def in_passes(self, nbytes: int, dispatches: Callable[[int], Iterator[T]]) -> Iterator[T]:
        deque(dispatches(0), 0)  # which makes its plans before another long item must wait
        with self._locks.holding(self._locks.passes):
            for dispatch in super().in_passes(nbytes, dispatches):
                self.hits = max(self.hits - 1, 0)  # its lookup was counted above
                yield dispatch

    def aside(self) -> AbstractContextManager[None]:
        return self._locks.aside()

    def released(self) -> AbstractContextManager[None]:
        return self._locks.released()

    def close(self) -> None:
        """Once every call's work is done."""
        self.weights.close()
        self._owner.close()

    def _found(self, signature: Signature) -> Plan | None:
        self._last = None
        if self._dead and self._locks.planning.acquire(blocking=False):
            try:
                self._free_the_dead()
            finally:
                self._locks.planning.release()
        return (self._pinned and self._pinned.get(signature)) or self._plans.get(signature)

    def _free_the_dead(self) -> None:
        self._locks.drain()
        self.weights.free_the_dead()

    def _needs(self, program: Program, signature: Signature) -> MemoryRequirement | None:
        """None where the work is too large for one plan. A warm call that is split asks too."""
        with self._locks.released():
            needs = MemoryRequirement(program, signature)
        return needs if needs.are_within(self.arena_limit) else None

    def _made(self, needs: MemoryRequirement) -> Plan:
        """Under the `planning` lock, whose last holder may have made it."""
        if plan := self._found(needs.signature):
            self.hits += 1
            return plan
        while True:
            with self._dropping_failures():
                with self.aside(), ExitStack() as owner:
                    plan = self._build(needs.program, self._select(owner, needs, may_compile=False))
                self._last = None
                return self._plans.add(needs.signature, plan)

    @contextmanager
    def _dropping_failures(self) -> Iterator[None]:
        """The next selection then avoids that candidate."""
        try:
            yield
        except Failed as failure:
            self.drop(failure)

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
            with self.aside():
                needs = (MemoryRequirement(program, signature) for signature in wanted)
                selected = [self._select(owner, each, may_compile=True) for each in needs]
                with ThreadPoolExecutor(
                    os.cpu_count(), initializer=self.backend.adopt_thread
                ) as pool:
                    for selections in (each.usable.selections for each in selected):
                        selections[:] = [
                            Selection(g, _ahead(owner, pool, c)) for g, c in selections
                        ]
            for signature, each in zip(wanted, selected, strict=True):
                with self._dropping_failures():
                    with self.aside():
                        plan = self._build(program, each)
                    self._pinned[signature] = plan
                    self._plans.clear(signature.__eq__)

    def _select(self, owner: ExitStack, needs: MemoryRequirement, may_compile: bool) -> Selected:
        program, limit = needs.program, needs.workspace_limit(self._settings)
        size = program.size_class(needs.signature)
        return self.selector.select(owner, program, needs.items, size, limit, may_compile)

    def _build(self, program: Program, selected: Selected) -> Plan:
        self.misses += 1
        (partition, _, selections, memory), nbytes, is_best = selected
        self.check_arena(program, nbytes, "the chosen plan")
        self._hold(program)
        return Plan(
            self.backend, program, selections, memory, nbytes, is_best, partition.runners_up
        )

    def _bind(self, program: Program, plan: Plan) -> BoundPlan | None:
        """None where a candidate fails. A plan in a workspace is not bound, and grows no arena."""
        with self._dropping_failures():
            with self.aside():
                self._grow(plan.arena_bytes)
                bound = plan.replayed_at(self.backend, self.arena.address, self.weights.locate)
                if program.packer:
                    bound.bind_packed()
            plan.in_arena = bound
        return plan.in_arena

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
        if not self._locks.is_closed:
            self._locks.drain()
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
