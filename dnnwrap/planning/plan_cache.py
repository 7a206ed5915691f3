"""The plans of one device, with the arena and the weights that they point into."""

import weakref
from collections import deque
from contextlib import ExitStack

from dnnwrap.errors import LimitError
from dnnwrap.graph.graph import Constant
from dnnwrap.planning import arena_layout
from dnnwrap.planning.lru import LRU
from dnnwrap.planning.plan import Layout, Plan
from dnnwrap.planning.program import Call, Program, Signature
from dnnwrap.planning.protocols import Backend
from dnnwrap.planning.routes import Run
from dnnwrap.planning.schedule import schedule
from dnnwrap.planning.tuner import Tuner
from dnnwrap.settings import Settings, format_size


class PlanCache:
    """Not thread-safe, and used only between the backend's `enter` and `leave`."""

    def __init__(self, backend: Backend, settings: Settings) -> None:
        self.hits = self.misses = self.arena_allocations = 0
        self.tuner = Tuner(backend, settings)
        self._backend = backend
        self._settings = settings
        self._plans: LRU[Signature, Plan] = LRU(settings.max_plans, self._release)
        # A program or a weight can die in any thread, so what it holds is freed by a later call.
        self._dead: deque[weakref.ref[object]] = deque()
        self._held: dict[weakref.ref[object], ExitStack] = {}
        self._weights: weakref.WeakKeyDictionary[Constant, int] = weakref.WeakKeyDictionary()
        with ExitStack() as owner:
            self.arena = backend.reserve_arena(owner, settings.arena_limit)
            self._grow(settings.arena_size)
            self._owner = owner.pop_all()

    def __len__(self) -> int:
        return len(self._plans)

    def get(self, program: Program, call: Call) -> Plan:
        if self._dead:
            self._backend.synchronize()
            while self._dead:
                self._held.pop(self._dead.popleft()).close()
        plan = self._plans.get(call.signature)
        if plan is not None:
            self.hits += 1
            return plan
        self.misses += 1
        return self._plans.add(call.signature, self._make(program, call))

    def close(self) -> None:
        self._backend.synchronize()
        self._plans.clear()
        while self._held:
            self._held.popitem()[1].close()
        self._owner.close()

    def _make(self, program: Program, call: Call) -> Plan:
        entries = schedule(program, call.signature)
        least = Layout([Run((entry,)) for entry in entries]).nbytes
        self._check_fits(program, call, least)
        spare = self._settings.arena_limit - least
        workspace_limit = min(
            self._settings.workspace_limit, spare - spare % arena_layout.ALIGNMENT
        )
        choices = self.tuner.choose(entries, workspace_limit)
        layout = Layout([run for run, _ in choices], [each.workspace for _, each in choices])
        self._check_fits(program, call, layout.nbytes)
        self._grow(layout.nbytes)
        if weakref.ref(program) not in self._held:
            token = program.token
            self._hold(program).callback(self._plans.clear, lambda key: key.program is token)
        slots = len(call.operands)
        return Plan(self._backend, choices, layout, self.arena.address, slots, self._locate)

    def _check_fits(self, program: Program, call: Call, nbytes: int) -> None:
        if nbytes > self._settings.arena_limit:
            dims = program.ports[0].dims_of(call.operands[0][0])
            raise LimitError(
                f"{program.name}: an input of shape {dims} needs an arena of {format_size(nbytes)}"
                f", but arena_limit is {format_size(self._settings.arena_limit)}. Raise the limit, "
                "or split the input."
            )

    def _grow(self, nbytes: int) -> None:
        if nbytes > self.arena.size:
            self.arena.grow(nbytes)
            self.arena_allocations += 1

    def _locate(self, constant: Constant) -> int:
        if constant not in self._weights:
            self._weights[constant] = self._backend.place(self._hold(constant), constant.data)
        return self._weights[constant]

    def _hold(self, value: object) -> ExitStack:
        """A stack that is closed once `value` is dead."""
        return self._held.setdefault(weakref.ref(value, self._dead.append), ExitStack())

    def _release(self, plan: Plan) -> None:
        self._backend.synchronize()
        plan.close()
