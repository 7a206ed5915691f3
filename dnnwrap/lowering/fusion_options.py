"""The ways to cut a schedule into runs, each of which one candidate solves."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

from dnnwrap.base import dtypes
from dnnwrap.ir.ops import Conv
from dnnwrap.lowering.protocols import Candidate
from dnnwrap.lowering.schedule import Buffer, ScheduleItem
from dnnwrap.lowering.tasks import (
    ConvTask,
    Epilogue,
    GapTask,
    MoveTask,
    Problem,
    StatisticsTask,
    UnpackTask,
)

_LONGEST_RUN = 4  # a convolution, the gaps in its result, and the two convolutions after it


@dataclass(frozen=True)
class FusionGroup:
    entries: tuple[ScheduleItem, ...]

    @property
    def problem(self) -> Problem:
        return tuple([entry.task for entry in self.entries])

    @property
    def layer(self) -> str:
        return ", ".join(dict.fromkeys([entry.layer for entry in self.entries]))

    @property
    def labels(self) -> tuple[str, ...]:
        return tuple([label for entry in self.entries for label in entry.labels])

    @cached_property
    def buffers(self) -> list[Buffer]:
        """Those that need memory: all but the ones between its entries."""
        is_stored = isinstance(self.entries[-1].task, StatisticsTask)
        links = [entry.buffers["y"] for entry in self.entries[: -1 - is_stored]]
        return [b for entry in self.entries for b in entry.buffers.values() if b not in links]

    @property
    def is_replayed(self) -> bool:
        """Whether its addresses are the same in every call."""
        return all(buffer.caller_slot is None for buffer in self.buffers)


class Selection(NamedTuple):
    run: FusionGroup
    candidate: Candidate


class FusionOption(NamedTuple):
    """Runs that do the work of the schedule's entries from `start` up to `end`."""

    start: int
    end: int
    kind: str  # with `start`, its name in the tuning store
    runs: Callable[
        [], tuple[FusionGroup, ...]
    ]  # made on demand, since a new shape needs only a few
    rounds_early: bool = False  # a sum is rounded to a half before its bias or residual joins it


def fusion_options(entries: Sequence[ScheduleItem]) -> Iterator[FusionOption]:
    """In order of `start`."""
    uses = Counter(buffer for entry in entries for buffer in entry.buffers.values())
    for index, entry in enumerate(entries):
        task, chain = entry.task, _chain(entries[index : index + _LONGEST_RUN], uses)
        for count, last in enumerate(chain, start=1):
            if count == 1 or not isinstance(last.task, GapTask):
                kind = {1: "alone", 2: "joined"}.get(count, f"{count} joined")
                yield FusionOption(index, index + count, kind, partial(_as_one, *chain[:count]))
        if not isinstance(task, ConvTask):
            continue

        following = chain[1] if len(chain) > 1 else None
        parts = {}
        if task.epilogue.activation:
            parts["activation"] = Epilogue(activation=task.epilogue.activation)
        if task.epilogue.bias or task.epilogue.residual:
            parts["epilogue"] = task.epilogue
        for name, part in parts.items():
            early = name == "epilogue" and task.dtype in dtypes.HALVES
            yield FusionOption(
                index, index + 1, f"{name} apart", partial(_apart, part, entry), early
            )
            if following and _can_take_epilogue(following):
                later = partial(_moved, part, entry, following)
                yield FusionOption(index, index + 2, f"{name} later", later, early)


def _chain(entries: Sequence[ScheduleItem], uses: Counter[Buffer]) -> list[ScheduleItem]:
    """The first entries, for as long as each hands its whole result to the next and to no other."""
    chain, writers = [entries[0]], 1
    if isinstance(entries[0].task, GapTask):
        return chain  # an entry before it wrote the rest of its y
    for entry in entries[1:]:
        y = chain[-1].buffers["y"]
        if isinstance(entry.task, GapTask) and entry.buffers["y"] is y:
            writers += 1
        elif isinstance(entry.task, StatisticsTask) and _reads_all_of(entry, y):
            return [*chain, entry]  # whoever else reads it
        elif uses[y] == writers + 1 and y.in_arena and _reads_all_of(entry, y):
            writers = 1
        else:
            break
        chain.append(entry)
    return chain


def _as_one(*entries: ScheduleItem) -> tuple[FusionGroup]:
    return (FusionGroup(entries),)


def _apart(part: Epilogue, conv: ScheduleItem) -> tuple[FusionGroup, FusionGroup]:
    y = conv.buffers["y"]
    in_place = MoveTask(y.spec.shape, y.spec.dtype, y.spec.dtype)
    return _moved(part, conv, ScheduleItem(conv.layer, (), in_place, {"x": y, "y": y}))


def _reads_all_of(entry: ScheduleItem, buffer: Buffer) -> bool:
    return entry.buffers.get("x") is buffer and entry.task.shape == buffer.spec.shape


def _can_take_epilogue(entry: ScheduleItem) -> bool:
    if isinstance(entry.task, MoveTask):
        # A move normalizes before its epilogue, and must not write over a residual that it reads.
        task = entry.task
        return not (task.normalize or task.epilogue or entry.buffers["y"].overlaps_input)
    return isinstance(entry.task, UnpackTask)


def _moved(
    part: Epilogue, conv: ScheduleItem, move: ScheduleItem
) -> tuple[FusionGroup, FusionGroup]:
    """The two entries, with the last `part` of the first one's epilogue in the second."""
    assert isinstance(conv.task, ConvTask) and isinstance(move.task, MoveTask | UnpackTask)
    is_whole = part == conv.task.epilogue
    cut = conv.labels.index(Conv.label) + 1 if is_whole else -1
    rest = (
        Epilogue() if is_whole else Epilogue(conv.task.epilogue.bias, conv.task.epilogue.residual)
    )
    roles = part.operands(conv.task.shape, conv.task.dtype)
    first = ScheduleItem(
        conv.layer,
        conv.labels[:cut],
        replace(conv.task, epilogue=rest),
        {role: buffer for role, buffer in conv.buffers.items() if role not in roles},
    )
    second = replace(
        move,
        layer=", ".join(dict.fromkeys((conv.layer, move.layer))),
        labels=conv.labels[cut:] + move.labels,
        task=replace(move.task, epilogue=part),
        buffers=move.buffers | {role: conv.buffers[role] for role in roles},
    )
    return FusionGroup((first,)), FusionGroup((second,))
