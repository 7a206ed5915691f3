"""A plan: the selected candidates, built; and the one way to run it, once it has addresses."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from typing import Any, NamedTuple

from dnnwrap.base.caches import Memo
from dnnwrap.base.errors import DeviceError
from dnnwrap.base.refcount import RefCounted
from dnnwrap.lowering.fusion_options import FusionGroup, Selection
from dnnwrap.lowering.memory_plan import MemoryPlan
from dnnwrap.lowering.program import Call, Program, Signature
from dnnwrap.lowering.protocols import NO_SLOT, Backend, Executable, Launch, Rejected, TensorArg
from dnnwrap.lowering.schedule import ScheduleItem, schedule
from dnnwrap.lowering.tasks import Problem
from dnnwrap.tuning.reports import RunnerUp

_BINDINGS_REMEMBERED = 32

_Launches = Memo[Call | None, list[Launch]]
Locate = Callable[[Any], int]  # a weight's address


class Failed(DeviceError):
    """A selected candidate cannot be built or launched at this size."""

    def __init__(self, layer: str, problem: Problem, provider: str, engine: str, why: str) -> None:
        super().__init__(
            f"layer {layer!r}: {engine} failed: {why.rstrip('.')}. Call again, and another engine "
            "will run."
        )
        self.culprit, self.why = (problem, provider, engine), why

    def __reduce__(self) -> tuple[object, ...]:
        return DeviceError, self.args


@dataclass(frozen=True)
class ExecItem:
    """One built candidate. It holds nothing of the program, which may die before its plan."""

    layer: str
    labels: tuple[str, ...]
    problem: Problem
    provider: str
    engine: str
    workspace: int
    is_replayed: bool
    executable: Executable
    tensors: list[dict[str, TensorArg]]
    workspace_slot: int
    overlaps_next: bool = False

    def bind(self, call: Call | None, fixed: Sequence[int | None] = ()) -> Launch:
        """A call has the strides of the caller's tensors, and `fixed` any addresses by slot."""
        given = call.operands if call else ()

        def bound(arg: TensorArg) -> TensorArg:
            if 0 <= arg.slot < len(given):
                return TensorArg(arg.slot, *given[arg.slot])
            return TensorArg(*arg[:3], fixed[arg.slot]) if fixed and arg.slot != NO_SLOT else arg

        tensors = [{role: bound(arg) for role, arg in task.items()} for task in self.tensors]
        overlapped = self.executable.bind_overlapped if self.overlaps_next else None
        try:
            return (overlapped or self.executable.bind)(tensors, self.workspace_slot)
        except Rejected as rejection:
            raise self.failed(rejection) from None

    def failed(self, rejection: Rejected) -> Failed:
        return Failed(self.layer, self.problem, self.provider, self.engine, str(rejection))


class _Location(NamedTuple):
    offset: int
    weight: weakref.ref[Any] | None = None  # or else it is in the arena


class Plan:
    """A launch finds a tensor by its slot in a list: the caller's addresses, then the plan's."""

    def __init__(
        self,
        backend: Backend,
        program: Program,
        selections: Sequence[Selection],
        memory: MemoryPlan,
        arena_bytes: int = 0,
        is_best: bool = True,
        runners_up: Sequence[tuple[RunnerUp, ...]] = (),
    ) -> None:
        self.arena_bytes = max(arena_bytes, memory.nbytes)
        self.is_best = is_best
        self.runners_up = runners_up  # for each item, or else empty
        self.caller_slots = len(program.io) + program.scalar_words
        self.in_arena: BoundPlan | None = None  # which its cache sets
        self._locations = [_Location(offset) for offset in memory.workspace_offsets]
        with ExitStack() as owner:
            items = [
                self._build(backend, owner, selection, memory, self.caller_slots + index)
                for index, selection in enumerate(selections)
            ]
            self.held = RefCounted(owner.pop_all())
        # After the last comes whatever the caller launches.
        self.items = [
            replace(item, overlaps_next=bool(following.executable.bind_overlapped))
            for item, following in pairwise(items)
        ] + items[-1:]
        self._movable_launches: _Launches = Memo(_BINDINGS_REMEMBERED)

    @classmethod
    def untuned(cls, backend: Backend, program: Program, signature: Signature) -> "BoundPlan":
        """For work with one way to run, on the caller's tensors alone. A capture may make one."""
        selections = []
        for item in schedule(program, signature):
            group = FusionGroup((item,))
            offers = (each.candidates(group.problem, 0) for each in backend.providers)
            selections.append(Selection(group, next(offer for some in offers for offer in some)))
        # Such compiled code belongs to its provider, so there is nothing to release.
        return cls(backend, program, selections, MemoryPlan.of(selections)).at(0, _no_weights)

    def addresses(self, arena: int, locate: Locate) -> list[int]:
        return [offset + (locate(each()) if each else arena) for offset, each in self._locations]

    def at(self, arena: int, locate: Locate) -> "BoundPlan":
        """For one use, with an arena that the next may not have. Nothing is replayed."""
        return BoundPlan(
            self, self.items, self.addresses(arena, locate), (), self._movable_launches
        )

    def duplicate_at(self, owner: ExitStack, arena: int, locate: Locate) -> "BoundPlan":
        """The same, but it shares no state with other launches, and lasts until `owner` closes."""
        self.held.hold(owner)
        items = [
            replace(item, executable=duplicate(owner))
            if (duplicate := item.executable.duplicate)
            else item
            for item in self.items
        ]
        return BoundPlan(self, items, self.addresses(arena, locate))

    def replayed_at(self, backend: Backend, arena: int, locate: Locate) -> "BoundPlan":
        """For an arena that never moves. What touches no tensor of a caller's is recorded."""
        own = self.addresses(arena, locate)
        fixed, parts = [None] * self.caller_slots + own, list[ExecItem | Launch]()
        for is_replayed, run in groupby(self.items, lambda item: item.is_replayed):
            items = list(run)
            is_single = len(items) == 1 and items[0].executable.is_one_launch
            if is_replayed and not is_single:
                launches = [_blamed(item, item.bind(None, fixed)) for item in items]
                addresses = [0] * self.caller_slots + own
                parts.append(backend.record(self.held.stack, launches, addresses))
            else:
                parts.extend(items)
        return BoundPlan(self, parts, own, fixed)

    def close(self) -> None:
        self.in_arena = None  # which refers back to this, and would wait for the collector
        self.held.close()

    def _build(
        self,
        backend: Backend,
        owner: ExitStack,
        selection: Selection,
        memory: MemoryPlan,
        workspace_slot: int,
    ) -> ExecItem:
        group, candidate = selection
        names = (group.problem, candidate.provider, candidate.engine)
        try:
            executable = candidate.build(owner)
            executable.validate(backend.stream)  # this size's kernel may not be the one tried
        except Rejected as rejection:
            raise Failed(group.layer, *names, str(rejection)) from None
        tensors = [self._tensor_args(group, item, memory) for item in group.items]
        facts = (*names, candidate.workspace, group.is_replayed)
        return ExecItem(group.layer, group.labels, *facts, executable, tensors, workspace_slot)

    def _tensor_args(
        self, group: FusionGroup, item: ScheduleItem, memory: MemoryPlan
    ) -> dict[str, TensorArg]:
        found = {}
        for role, buffer in item.buffers.items():
            slot, root = self.caller_slots + len(self._locations), buffer.root
            if root not in group.buffers:
                slot = NO_SLOT
            elif root.caller_slot is not None:
                slot = root.caller_slot
            elif root.stored:
                self._locations.append(_Location(buffer.offset, weakref.ref(root.stored)))
            else:
                self._locations.append(_Location(buffer.offset + memory.tensor_offsets[root]))
            # A task may see only a part of its x, and write its y in another order than it is read.
            spec = item.task.operands[role] if role in ("x", "y") else buffer.spec
            found[role] = TensorArg(slot, spec.shape, spec.strides)
        return found


class BoundPlan:
    """A plan with the addresses of its arena and its weights."""

    def __init__(
        self,
        plan: Plan,
        parts: Sequence[ExecItem | Launch],
        addresses: list[int],
        fixed: Sequence[int | None] = (),
        launches: _Launches | None = None,
    ) -> None:
        self.plan, self.addresses, self.fixed = plan, addresses, fixed
        self._parts = parts
        # Shared by its runs, which hold the device's lock. A network's are too many to copy.
        self._callers = slice(plan.caller_slots)
        self._slots = [0] * plan.caller_slots + addresses
        self._launches = Memo(_BINDINGS_REMEMBERED) if launches is None else launches
        self._without_uploads: list[Launch] = []

    def run(
        self, call: Call | None, caller_addresses: list[int], stream: int, may_upload: bool = True
    ) -> None:
        """Even a look at whether the table needs an upload shows in the time of a small call."""
        launches = (not may_upload and self._without_uploads) or self._launches.get(call)
        launches = launches or self.bind(call)
        addresses = self._slots
        addresses[self._callers] = caller_addresses
        try:
            for launch in launches:
                launch(addresses, stream)
        except Rejected as rejection:
            part = self._parts[launches.index(launch)]
            raise (part.failed(rejection) if isinstance(part, ExecItem) else rejection) from None

    def bind(self, call: Call | None) -> list[Launch]:
        """A packed plan needs no call, since its segment table has the strides."""
        parts, fixed = self._parts, self.fixed
        bound = [part.bind(call, fixed) if isinstance(part, ExecItem) else part for part in parts]
        return self._launches.remember(call, bound)

    def bind_packed(self) -> None:
        """All that its runs will need."""
        launches = self.bind(None)[:]
        for index, part in enumerate(self._parts):
            if isinstance(part, ExecItem) and (rest := part.executable.without_upload):
                launches[index] = replace(part, executable=rest).bind(None, self.fixed)
                self._without_uploads = launches


def _blamed(item: ExecItem, bound: Launch) -> Launch:
    def launch(addresses: Sequence[int], stream: int) -> None:
        try:
            bound(addresses, stream)
        except Rejected as rejection:
            raise item.failed(rejection) from None

    return launch


def _no_weights(stored: object) -> int:
    raise AssertionError("an untuned plan has no weights")
