"""A plan: the chosen candidates, built and given their addresses."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import Any

from dnnwrap.base.arrays import dense_strides
from dnnwrap.base.caches import LRU
from dnnwrap.base.errors import DeviceError
from dnnwrap.base.refcount import RefCounted
from dnnwrap.ir.graph import Stored
from dnnwrap.lowering.fusion_options import FusionGroup, Selection
from dnnwrap.lowering.memory_plan import MemoryPlan
from dnnwrap.lowering.program import Call
from dnnwrap.lowering.protocols import NO_SLOT, Backend, Executable, Launch, Rejected, TensorArg
from dnnwrap.lowering.schedule import Buffer, ScheduleItem
from dnnwrap.lowering.tasks import MapTask, Problem
from dnnwrap.tuning.reports import RunnerUp

_BINDINGS_REMEMBERED = 32
_SlotOf = Callable[[Buffer, int], tuple[int, int | None]]  # and any fixed address, at an offset


class Failed(DeviceError):
    """A chosen candidate cannot be built or launched at this size."""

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
    operation: Executable
    operands: list[dict[str, TensorArg]]
    workspace_slot: int

    def bind(self, call: Call | None = None) -> Launch:
        """Only a call has the strides of the caller's tensors. A packed plan needs none."""
        given = dict(enumerate(call.operands)) if call else {}
        places = [
            {
                role: TensorArg(place.slot, *given[place.slot]) if place.slot in given else place
                for role, place in task.items()
            }
            for task in self.operands
        ]
        try:
            return self.operation.bind(places, self.workspace_slot)
        except Rejected as rejection:
            raise self.failed(rejection) from None

    def failed(self, rejection: Rejected) -> Failed:
        return Failed(self.layer, self.problem, self.provider, self.engine, str(rejection))

    def apart(self, owner: ExitStack) -> "ExecItem":
        """The same, with no fixed address and nothing that its launches share with this one's."""
        operands = [
            {role: place._replace(address=None) for role, place in task.items()}
            for task in self.operands
        ]
        duplicate = self.operation.duplicate
        operation = duplicate(owner) if duplicate else self.operation
        return replace(self, operands=operands, operation=operation)


class Plan:
    """A launch finds a tensor by its slot in a list: the caller's addresses, then `addresses`."""

    _IS_MOVABLE = False  # or else its launches may hold the arena's addresses

    def __init__(
        self,
        backend: Backend,
        choices: Sequence[Selection],
        layout: MemoryPlan,
        arena: int,
        caller_slots: int,
        locate: Callable[[Stored], int],
        is_best: bool = True,
        runners_up: Sequence[tuple[RunnerUp, ...]] = (),
    ) -> None:
        self.arena_bytes = layout.nbytes
        self.is_best = is_best
        self.runners_up = runners_up  # for each stage, or else empty
        self.addresses = [arena + offset for offset in layout.workspace_offsets]
        self._weights: dict[int, tuple[weakref.ref[Any], int]] = {}  # with offsets, by index
        self._arena = arena

        def slot_of(run: FusionGroup, buffer: Buffer, offset: int) -> tuple[int, int | None]:
            if buffer not in run.buffers:
                return NO_SLOT, None
            if buffer.caller_slot is not None:
                return buffer.caller_slot, None
            index = len(self.addresses)
            if buffer.stored:
                self._weights[index] = weakref.ref(buffer.stored), offset
                self.addresses.append(locate(buffer.stored) + offset)
            else:
                self.addresses.append(arena + layout.tensor_offsets[buffer] + offset)
            return caller_slots + index, None if self._IS_MOVABLE else self.addresses[index]

        self._bindings: LRU[Call | None, list[Launch]] = LRU(_BINDINGS_REMEMBERED)
        with ExitStack() as owner:
            self.stages = [
                _stage(backend, owner, choice, partial(slot_of, choice.run), caller_slots + index)
                for index, choice in enumerate(choices)
            ]
            self._parts: Sequence[ExecItem | Launch] = self.stages
            if not self._IS_MOVABLE:
                self._parts = self._recorded(backend, owner, [0] * caller_slots + self.addresses)
            self.held = RefCounted(owner.pop_all())

    def _recorded(
        self, backend: Backend, owner: ExitStack, addresses: Sequence[int]
    ) -> list[ExecItem | Launch]:
        parts: list[ExecItem | Launch] = []
        for is_replayed, stages in groupby(self.stages, lambda stage: stage.is_replayed):
            if is_replayed:
                parts.append(backend.record(owner, [*map(_blamed, stages)], addresses))
            else:
                parts.extend(stages)
        return parts

    def run(self, call: Call | None, caller_addresses: Sequence[int], stream: int) -> None:
        launches = self._bindings.get(call) or self.bind(call)
        addresses = [*caller_addresses, *self.addresses]
        try:
            for launch in launches:
                launch(addresses, stream)
        except Rejected as rejection:
            raise _failure(self._parts[launches.index(launch)], rejection) from None

    def addresses_at(self, start: int, locate: Callable[[Any], int]) -> list[int]:
        """As `addresses`, with the arena at `start` and each weight where `locate` says."""
        moved = [address - self._arena + start for address in self.addresses]
        for index, (stored, offset) in self._weights.items():
            moved[index] = locate(stored()) + offset
        return moved

    def run_apart(
        self, owner: ExitStack, call: Call | None, addresses: Sequence[int], stream: int
    ) -> None:
        """Launch each stage by itself, on these addresses alone."""
        self.held.hold(owner)
        for stage in self.stages:
            _blamed(stage.apart(owner), call)(addresses, stream)

    def bind(self, call: Call | None) -> list[Launch]:
        bound = [part.bind(call) if isinstance(part, ExecItem) else part for part in self._parts]
        return self._bindings.add(call, bound)

    def close(self) -> None:
        self.held.close()


class MovablePlan(Plan):
    """It is made for an arena at 0, and runs in a caller's workspace or in the real arena."""

    _IS_MOVABLE = True
    _in_arena: tuple[list[Launch], list[int]] | None = None

    def run_at(self, start: int, call: Call, caller_addresses: Sequence[int], stream: int) -> None:
        addresses = [*caller_addresses, *[start + offset for offset in self.addresses]]
        for launch in self._bindings.get(call) or self.bind(call):
            launch(addresses, stream)

    def bind(self, call: Call | None) -> list[Launch]:
        return self._bindings.add(call, [_blamed(stage, call) for stage in self.stages])

    def run_in_arena(
        self, backend: Backend, arena: int, call: Call, caller_addresses: Sequence[int], stream: int
    ) -> None:
        """Every call has the same strides, since they are part of its signature."""
        if self._in_arena is None:
            own = [arena + offset for offset in self.addresses]
            parts = self._recorded(backend, self.held.stack, [0] * len(caller_addresses) + own)
            bound = [_blamed(part, call) if isinstance(part, ExecItem) else part for part in parts]
            self._in_arena = bound, own
        launches, own = self._in_arena
        addresses = [*caller_addresses, *own]
        for launch in launches:
            launch(addresses, stream)


def _blamed(stage: ExecItem, call: Call | None = None) -> Launch:
    bound = stage.bind(call)

    def launch(addresses: Sequence[int], stream: int) -> None:
        try:
            bound(addresses, stream)
        except Rejected as rejection:
            raise stage.failed(rejection) from None

    return launch


def _failure(part: ExecItem | Launch, rejection: Rejected) -> DeviceError:
    return part.failed(rejection) if isinstance(part, ExecItem) else rejection


def _stage(
    backend: Backend, owner: ExitStack, choice: Selection, slot_of: _SlotOf, workspace_slot: int
) -> ExecItem:
    run, candidate = choice
    try:
        operation = candidate.build(owner)
        operation.validate(backend.stream)  # this size's kernel may not be the one that was tried
    except Rejected as rejection:
        culprit = (run.problem, candidate.provider, candidate.engine)
        raise Failed(run.layer, *culprit, str(rejection)) from None
    return ExecItem(
        run.layer,
        run.labels,
        run.problem,
        candidate.provider,
        candidate.engine,
        candidate.workspace,
        run.is_replayed,
        operation,
        [_places(entry, slot_of) for entry in run.entries],
        workspace_slot,
    )


def _places(entry: ScheduleItem, slot_of: _SlotOf) -> dict[str, TensorArg]:
    places = {}
    for role, buffer in entry.buffers.items():
        shape, strides, offset = buffer.spec.shape, dense_strides(buffer.spec.shape), 0
        if role == "x" and not isinstance(entry.task, MapTask):
            shape, offset = (
                entry.task.shape,
                entry.x_start * strides[1] * buffer.spec.dtype.itemsize,
            )
        if role == "y" and entry.y_strides:
            shape, strides = entry.task.shape, entry.y_strides
        slot, address = slot_of(buffer, offset)
        places[role] = TensorArg(slot, shape, strides, address)
    return places
