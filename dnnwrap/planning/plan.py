"""A plan: the chosen candidates, built and given their addresses."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from dnnwrap.arrays import dense_strides
from dnnwrap.errors import DeviceError
from dnnwrap.graph.graph import Constant
from dnnwrap.graph.window import LengthRule
from dnnwrap.planning.arena_layout import Lifetime, lay_out
from dnnwrap.planning.lru import LRU
from dnnwrap.planning.program import Call
from dnnwrap.planning.protocols import NO_SLOT, Backend, Launch, Operation, Place, Rejected
from dnnwrap.planning.routes import Run
from dnnwrap.planning.schedule import Buffer, Entry
from dnnwrap.planning.tuner import Choice

_BINDINGS_REMEMBERED = 32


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
        self.tensor_offsets = dict(zip(tensors, offsets, strict=False))
        self.workspace_offsets = offsets[len(tensors) :]


class _Operand(NamedTuple):
    """A place, before a call gives its own strides and items."""

    place: Place
    rule: LengthRule | None

    def for_call(self, call: Call) -> Place:
        slot = self.place.slot
        if 0 <= slot < len(call.operands):
            return Place(slot, *call.operands[slot])
        if call.items and self.rule:
            return self.place._replace(items=call.items.after(self.rule))
        return self.place


@dataclass(frozen=True)
class Stage:
    """One built candidate. It holds nothing of the program, which may die before its plan."""

    layer: str
    labels: tuple[str, ...]
    provider: str
    engine: str
    workspace: int
    is_replayed: bool
    operation: Operation
    operands: list[dict[str, _Operand]]
    workspace_slot: int

    def bind(self, call: Call | None = None) -> Launch:
        """A replayed stage needs no call: it is the same in all of them."""
        places = [
            {role: each.for_call(call) if call else each.place for role, each in task.items()}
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
        locate: Callable[[Constant], int],
    ) -> None:
        self.arena_bytes = layout.nbytes
        self.addresses = [arena + offset for offset in layout.workspace_offsets]
        slots = {}
        for buffer in dict.fromkeys(buffer for run, _ in choices for buffer in run.buffers):
            if buffer.caller_slot is not None:
                slots[buffer] = buffer.caller_slot
                continue
            slots[buffer] = caller_slots + len(self.addresses)
            self.addresses.append(
                locate(buffer.constant)
                if buffer.constant
                else arena + layout.tensor_offsets[buffer]
            )

        self._parts: list[Stage | Launch] = []
        self._bindings: LRU[Call, list[Launch]] = LRU(_BINDINGS_REMEMBERED)
        with ExitStack() as owner:
            self.stages = [
                _stage(owner, choice, slots, workspace_slot=caller_slots + index)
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

    def run(self, call: Call, caller_addresses: list[int], stream: int) -> None:
        launches = self._bindings.get(call)
        if launches is None:
            launches = [
                part.bind(call) if isinstance(part, Stage) else part for part in self._parts
            ]
            self._bindings.add(call, launches)
        addresses = caller_addresses + self.addresses
        for launch in launches:
            launch(addresses, stream)

    def close(self) -> None:
        self._owner.close()


def _stage(
    owner: ExitStack, choice: Choice, slots: dict[Buffer, int], workspace_slot: int
) -> Stage:
    run, candidate = choice
    layer = ", ".join(dict.fromkeys(entry.layer for entry in run.entries))
    try:
        operation = candidate.build(owner)
    except Rejected as rejection:
        raise DeviceError(
            f"layer {layer!r}: cannot build {candidate.engine}: {rejection}"
        ) from None
    return Stage(
        layer,
        tuple(label for entry in run.entries for label in entry.labels),
        candidate.provider,
        candidate.engine,
        candidate.workspace,
        run.is_replayed,
        operation,
        [_operands(entry, slots) for entry in run.entries],
        workspace_slot,
    )


def _operands(entry: Entry, slots: dict[Buffer, int]) -> dict[str, _Operand]:
    operands = {}
    for role, buffer in entry.buffers.items():
        shape, strides = buffer.spec.shape, dense_strides(buffer.spec.shape)
        if role == "y" and entry.y_strides:
            shape, strides = entry.task.shape, entry.y_strides
        operands[role] = _Operand(Place(slots.get(buffer, NO_SLOT), shape, strides), buffer.rule)
    return operands
