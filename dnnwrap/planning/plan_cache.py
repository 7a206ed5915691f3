"""The plans of one device, with the arena and the weights that they point into."""

import math
import os
import weakref
from bisect import bisect_left
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial

from dnnwrap import checks
from dnnwrap.errors import LimitError
from dnnwrap.graph.graph import Stored
from dnnwrap.planning import arena_layout
from dnnwrap.planning.choices import Chooser, Chosen, class_of_shape, size_class
from dnnwrap.planning.histories import Histories
from dnnwrap.planning.lru import LRU
from dnnwrap.planning.plan import Layout, Plan
from dnnwrap.planning.program import Program, Signature
from dnnwrap.planning.protocols import Backend, Candidate, Operation
from dnnwrap.planning.routes import Choice, Run
from dnnwrap.planning.schedule import Entry, schedule
from dnnwrap.planning.search_log import SearchLog
from dnnwrap.planning.store import Store
from dnnwrap.settings import Settings, format_size

_WORKSPACE_SHARE = 16  # of arena_limit, a sixteenth is kept for workspaces when work is split


@dataclass
class _Needs:
    entries: list[Entry]
    nbytes: int = field(init=False)  # of the arena, before any workspace
    values: int = field(init=False)  # in the largest tensor

    def __post_init__(self) -> None:
        self.nbytes = Layout([Run((entry,)) for entry in self.entries]).nbytes
        buffers = (buffer for entry in self.entries for buffer in entry.buffers.values())
        self.values = max(math.prod(buffer.spec.shape) for buffer in buffers)

    def are_within(self, nbytes: int) -> bool:
        # cuDNN has next to no engines for a tensor that 32 bits cannot index.
        return self.nbytes <= nbytes and self.values <= checks.LARGEST_INTEGER


class PlanCache:
    """Not thread-safe, and used only between the backend's `enter` and `leave`."""

    def __init__(self, backend: Backend, settings: Settings, store: Store, log: SearchLog) -> None:
        self.hits = self.misses = self.arena_allocations = 0
        self.chooser = Chooser(backend, settings, store, log)
        self.arena_limit = settings.arena_limit
        self._backend = backend
        self._settings = settings
        self._plans: LRU[Signature, Plan] = LRU(settings.max_plans, self._release)
        self._pinned: dict[Signature, Plan] = {}
        self._capacities: dict[object, int] = {}  # by a program's token
        # A program or a weight can die in any thread, so what it holds is freed by a later call.
        self._dead: deque[weakref.ref[object]] = deque()
        self._held: dict[weakref.ref[object], ExitStack] = {}
        self._weights: weakref.WeakKeyDictionary[Stored, int] = weakref.WeakKeyDictionary()
        with ExitStack() as owner:
            self.arena = backend.reserve_arena(owner, settings.arena_limit)
            self.histories = Histories(backend, owner.enter_context(ExitStack()))
            self._grow(settings.arena_size)
            self._owner = owner.pop_all()

    def __len__(self) -> int:
        return len(self._plans) + len(self._pinned)

    def get(self, program: Program, signature: Signature) -> Plan | None:
        """None where the work is too large for one plan."""
        if self._dead:
            self._free_the_dead()
        plan = (self._pinned and self._pinned.get(signature)) or self._plans.get(signature)
        if plan:
            self.hits += 1
            return plan
        needs = _Needs(schedule(program, signature))
        if not needs.are_within(self.arena_limit):
            return None
        with ExitStack() as owner:
            chosen = self._choose(owner, program, signature, needs, may_compile=False)
            return self._plans.add(signature, self._make(program, signature, chosen))

    def pin(self, program: Program, signatures: Sequence[Signature]) -> None:
        """Make the best plans, however long they compile, and keep them while the program lives."""
        self._free_the_dead()
        wanted = []
        for signature in signatures:
            plan = self._plans.get(signature)
            if plan and plan.is_best:
                self._pinned[signature] = self._plans.take(signature)
            elif signature not in self._pinned:
                wanted.append(signature)
        with ExitStack() as owner:
            chosen = [
                self._choose(
                    owner, program, each, _Needs(schedule(program, each)), may_compile=True
                )
                for each in wanted
            ]
            with ThreadPoolExecutor(os.cpu_count(), initializer=self._backend.adopt_thread) as pool:
                for choices, *_ in chosen:
                    choices[:] = [Choice(run, _ahead(owner, pool, each)) for run, each in choices]
            for signature, each in zip(wanted, chosen, strict=True):
                self._pinned[signature] = self._make(program, signature, each)
                self._plans.clear(signature.__eq__)

    def capacity(self, program: Program) -> int:
        """The most units that one round of a packed program can take; 0 if nothing fits."""
        capacity = self._capacities.get(program.token)
        if capacity is None:
            self._hold_program(program)
            capacity = self._capacities[program.token] = self._find_capacity(program)
        return capacity

    def fits(self, program: Program, signature: Signature) -> bool:
        return _Needs(schedule(program, signature)).are_within(self.arena_limit)

    def check_fits(
        self, pieces: Sequence[tuple[Program, Signature]], what: str = "the smallest window"
    ) -> None:
        """Refuse work whose smallest pieces, which these are, are still too large."""
        program, needs = pieces[0][0], [_Needs(schedule(*piece)) for piece in pieces]
        self._check_arena(program, max(each.nbytes for each in needs), what)
        if (values := max(each.values for each in needs)) > checks.LARGEST_INTEGER:
            raise LimitError(
                f"{program.name}: {what} needs a tensor of {values} values, over the limit of "
                f"{checks.LARGEST_INTEGER}. Split the input."
            )

    def close(self) -> None:
        self._backend.synchronize()
        while self._held:
            self._held.popitem()[1].close()
        self._owner.close()

    def _find_capacity(self, program: Program) -> int:
        packer, limit = program.packer, self.arena_limit
        assert packer is not None

        def largest(nbytes: int) -> int:
            def is_over(bucket: int) -> bool:
                needs = _Needs(schedule(program, program.packed_signature(bucket)))
                return not needs.are_within(nbytes)

            return [0, *packer.buckets][bisect_left(packer.buckets, True, key=is_over)]

        roomy = largest(limit - min(self._settings.workspace_limit, limit // _WORKSPACE_SHARE))
        least_window = packer.bucket(packer.units(program.graph.reach().longest_span(1)))
        return roomy if roomy >= least_window else min(largest(limit), least_window)

    def _choose(
        self,
        owner: ExitStack,
        program: Program,
        signature: Signature,
        needs: _Needs,
        may_compile: bool,
    ) -> Chosen:
        spare = self.arena_limit - needs.nbytes
        workspace_limit = min(
            self._settings.workspace_limit, spare - spare % arena_layout.ALIGNMENT
        )
        x, packer = signature.inputs[0].shape, program.packer
        size = (size_class(x.rows // packer.stride), x.columns) if packer else class_of_shape(x)
        return self.chooser.choose(
            owner, program.title, needs.entries, size, workspace_limit, may_compile
        )

    def _make(self, program: Program, signature: Signature, chosen: Chosen) -> Plan:
        self.misses += 1
        choices = chosen.choices
        layout = Layout([run for run, _ in choices], [each.workspace for _, each in choices])
        self._check_arena(program, layout.nbytes, "the chosen plan")
        self._grow(layout.nbytes)
        self._hold_program(program)
        slots, arena = len(signature.inputs) + 1, self.arena.address
        plan = Plan(
            self._backend,
            choices,
            layout,
            arena,
            slots,
            self._locate,
            chosen.is_best,
            chosen.runners_up,
        )
        if program.packer:
            plan.bind(None)
        return plan

    def _check_arena(self, program: Program, nbytes: int, what: str) -> None:
        if nbytes > self.arena_limit:
            raise LimitError(
                f"{program.name}: {what} needs an arena of {format_size(nbytes)}, but arena_limit "
                f"is {format_size(self.arena_limit)}. Raise the limit."
            )

    def _grow(self, nbytes: int) -> None:
        if nbytes > self.arena.size:
            self.arena.grow(nbytes)
            self.arena_allocations += 1

    def _locate(self, stored: Stored) -> int:
        if stored not in self._weights:
            self._weights[stored] = self._backend.place(self._hold(stored), stored.data)
        return self._weights[stored]

    def _hold_program(self, program: Program) -> None:
        if weakref.ref(program) not in self._held:
            self._hold(program).callback(self._forget, program.token)

    def _hold(self, value: object) -> ExitStack:
        """A stack that is closed once `value` is dead."""
        return self._held.setdefault(weakref.ref(value, self._dead.append), ExitStack())

    def _free_the_dead(self) -> None:
        self._backend.synchronize()
        while self._dead:
            self._held.pop(self._dead.popleft()).close()

    def _forget(self, token: object) -> None:
        self._capacities.pop(token, None)
        self._plans.clear(lambda signature: signature.program is token)
        for signature in [each for each in self._pinned if each.program is token]:
            self._release(self._pinned.pop(signature))

    def _release(self, plan: Plan) -> None:
        self._backend.synchronize()
        plan.close()


def _ahead(owner: ExitStack, pool: ThreadPoolExecutor, candidate: Candidate) -> Candidate:
    """The same candidate, with its build started in a thread if that is slow."""
    if not candidate.compiles:
        return candidate
    held = owner.enter_context(ExitStack())
    return replace(candidate, build=partial(_adopt, pool.submit(candidate.build, held), held))


def _adopt(future: Future[Operation], held: ExitStack, owner: ExitStack) -> Operation:
    operation = future.result()
    owner.enter_context(held.pop_all())
    return operation
