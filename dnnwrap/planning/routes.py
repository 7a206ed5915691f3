"""The ways to cut a schedule into runs, each of which one candidate solves."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from dnnwrap.graph.ops import Conv
from dnnwrap.planning.schedule import Buffer, Entry
from dnnwrap.planning.tasks import ConvTask, Epilogue, MoveTask, Problem

_EPILOGUE_ROLES = ("bias", "residual")


@dataclass(frozen=True)
class Run:
    entries: tuple[Entry, ...]

    @property
    def problem(self) -> Problem:
        return tuple(entry.task for entry in self.entries)

    @property
    def buffers(self) -> list[Buffer]:
        """Those that need memory: all but the ones between its entries."""
        links = [entry.buffers["y"] for entry in self.entries[:-1]]
        return [b for entry in self.entries for b in entry.buffers.values() if b not in links]

    @property
    def is_replayed(self) -> bool:
        """Whether its addresses are the same in every call."""
        return all(buffer.caller_slot is None for buffer in self.buffers)


class Route(NamedTuple):
    """Runs that do the work of the schedule's entries from `start` up to `end`."""

    start: int
    end: int
    runs: tuple[Run, ...]


def routes(entries: Sequence[Entry]) -> Iterator[Route]:
    """In order of `start`."""
    uses = Counter(buffer for entry in entries for buffer in entry.buffers.values())
    for index, entry in enumerate(entries):
        task, y = entry.task, entry.buffers["y"]
        has_epilogue = isinstance(task, ConvTask) and bool(task.epilogue)
        yield Route(index, index + 1, (Run((entry,)),))
        if has_epilogue:
            move = MoveTask(y.spec.shape, task.dtype, task.dtype)
            in_place = Entry(entry.layer, (), move, {"x": y, "y": y})
            yield Route(index, index + 1, _with_epilogue_moved(entry, in_place))

        following = entries[index + 1] if index + 1 < len(entries) else None
        if following and following.buffers.get("x") is y and uses[y] == 2:
            yield Route(index, index + 2, (Run((entry, following)),))
            if has_epilogue and _can_take_epilogue(following):
                yield Route(index, index + 2, _with_epilogue_moved(entry, following))


def _can_take_epilogue(entry: Entry) -> bool:
    # A move normalizes before its epilogue, and must not write over a residual that it reads.
    is_plain_move = isinstance(entry.task, MoveTask) and not entry.task.normalize
    return is_plain_move and not entry.buffers["y"].overlaps_input


def _with_epilogue_moved(conv: Entry, move: Entry) -> tuple[Run, Run]:
    assert isinstance(conv.task, ConvTask) and isinstance(move.task, MoveTask)
    cut = conv.labels.index(Conv.label) + 1
    moved = {role: conv.buffers[role] for role in _EPILOGUE_ROLES if role in conv.buffers}
    plain = replace(
        conv,
        labels=conv.labels[:cut],
        task=replace(conv.task, epilogue=Epilogue()),
        buffers={role: buffer for role, buffer in conv.buffers.items() if role not in moved},
    )
    finishing = replace(
        move,
        labels=conv.labels[cut:] + move.labels,
        task=replace(move.task, epilogue=conv.task.epilogue),
        buffers=move.buffers | moved,
    )
    return Run((plain,)), Run((finishing,))
