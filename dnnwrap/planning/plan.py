"""A plan: the chosen candidates, built and given their addresses."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import groupby

from dnnwrap.arrays import dense_strides
from dnnwrap.errors import DeviceError
from dnnwrap.graph.graph import Stored
from dnnwrap.planning.arena_layout import Lifetime, lay_out
from dnnwrap.planning.lru import LRU
from dnnwrap.planning.program import Call
from dnnwrap.planning.protocols import NO_SLOT, Backend, Launch, Operation, Place, Rejected
from dnnwrap.planning.reports import RunnerUp
from dnnwrap.planning.routes import Choice, Run
from dnnwrap.planning.schedule import Buffer, Entry
from dnnwrap.planning.tasks import Problem

_BINDINGS_REMEMBERED = 32
_SlotOf = Callable[[Buffer, int], tuple[int, int | None]]  # and any fixed address, at an offset


class Layout:
    """Where the tensors and the workspaces of some runs lie in the arena."""

    def __init__(self, runs: Sequence[Run], workspaces: Sequence[int] = ()) -> None:
        tensors: dict[Buffer, Lifetime] = {}
        for index, run in enumerate(runs):
            for buffer in run.buffers:
                if buffer.in_arena:
                    first = tensors[buffer].first if buffer in tensors else index
                    tensors[buffer] = Lifetime(buffer.spec.nbytes, first, index)
        scratch = [Lifetime(size, i, i, is_workspace=True) for i, size in enumerate(workspaces)]
        offsets, self.nbytes = lay_out([*tensors.values(), *scratch])
        self.lifetimes = tensors
        self.tensor_offsets = dict(zip(tensors, offsets, strict=False))
        self.workspace_offsets = offsets[len(tensors) :]


@dataclass(frozen=True)
class Stage:
    """One built candidate. It holds nothing of the program, which may die before its plan."""

    layer: str
    labels: tuple[str, ...]
    problem: Problem
    provider: str
    engine: str
    workspace: int
    is_replayed: bool
    operation: Operation
    operands: list[dict[str, Place]]
    workspace_slot: int

    def bind(self, call: Call | None = None) -> Launch:
        """Only a call has the strides of the caller's tensors. A packed plan needs none."""
        given = dict(enumerate(call.operands)) if call else {}
        places = [
            {
                role: Place(place.slot, *given[place.slot]) if place.slot in given else place
                for role, place in task.items()
            }
            for task in self.operands
        ]
        return self.operation.bind(places, self.workspace_slot)


class Plan:
    """A launch finds a tensor by its slot in a list: the caller's addresses, then `addresses`."""

    def __init__(
        self,
        backend: Backend,
        choices: Sequence[Choice],
        layout: Layout,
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

        def slot_of(run: Run, buffer: Buffer, offset: int) -> tuple[int, int | None]:
            if buffer not in run.buffers:
                return NO_SLOT, None
            if buffer.caller_slot is not None:
                return buffer.caller_slot, None
            start = (
                locate(buffer.stored) if buffer.stored else arena + layout.tensor_offsets[buffer]
            )
            self.addresses.append(start + offset)
            return caller_slots + len(self.addresses) - 1, start + offset

        self._parts: list[Stage | Launch] = []
        self._bindings: LRU[Call | None, list[Launch]] = LRU(_BINDINGS_REMEMBERED)
        with ExitStack() as owner:
            self.stages = [
                _stage(
                    owner, choice, partial(slot_of, choice.run), workspace_slot=caller_slots + index
                )
                for index, choice in enumerate(choices)
            ]
            for is_replayed, stages in groupby(self.stages, lambda stage: stage.is_replayed):
                if is_replayed:
                    launches = [stage.bind() for stage in stages]
                    addresses = [0] * caller_slots + self.addresses
                    self._parts.append(backend.record(owner, launches, addresses))
                else:
                    self._parts.extend(stages)
            self._owner = owner.pop_all()

    def run(self, call: Call | None, caller_addresses: list[int], stream: int) -> None:
        launches = self._bindings.get(call) or self.bind(call)
        addresses = caller_addresses + self.addresses
        for launch in launches:
            launch(addresses, stream)

    def bind(self, call: Call | None) -> list[Launch]:
        launches = [part.bind(call) if isinstance(part, Stage) else part for part in self._parts]
        return self._bindings.add(call, launches)

    def close(self) -> None:
        self._owner.close()


def _stage(owner: ExitStack, choice: Choice, slot_of: _SlotOf, workspace_slot: int) -> Stage:
    run, candidate = choice
    try:
        operation = candidate.build(owner)
    except Rejected as rejection:
        raise DeviceError(
            f"layer {run.layer!r}: cannot build {candidate.engine}: {rejection}"
        ) from None
    return Stage(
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


def _places(entry: Entry, slot_of: _SlotOf) -> dict[str, Place]:
    places = {}
    for role, buffer in entry.buffers.items():
        shape, strides, offset = buffer.spec.shape, dense_strides(buffer.spec.shape), 0
        if role == "x":
            shape, offset = (
                entry.task.shape,
                entry.x_start * strides[1] * buffer.spec.dtype.itemsize,
            )
        if role == "y" and entry.y_strides:
            shape, strides = entry.task.shape, entry.y_strides
        slot, address = slot_of(buffer, offset)
        places[role] = Place(slot, shape, strides, address)
    return places
