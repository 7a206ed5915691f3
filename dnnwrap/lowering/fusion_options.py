"""The ways to cut a schedule into fusion groups, each of which one candidate runs."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

from dnnwrap.base import dtypes
from dnnwrap.ir.graph import Epilogue
from dnnwrap.lowering.protocols import Candidate
from dnnwrap.lowering.schedule import Buffer, ScheduleItem, with_pitches
from dnnwrap.lowering.tasks import Problem, Task, is_link
from dnnwrap.ops.elementwise import copy_between

_LONGEST_GROUP = 8  # two convolutions, with an activation and its halo before, between and after


@dataclass(frozen=True)
class FusionGroup:
    items: tuple[ScheduleItem, ...]

    @property
    def problem(self) -> Problem:
        return tuple([item.task for item in self.items])

    @property
    def layer(self) -> str:
        return ", ".join(dict.fromkeys([item.layer for item in self.items]))

    @property
    def labels(self) -> tuple[str, ...]:
        return tuple([each for item in self.items for each in item.labels + item.epilogue_labels])

    @cached_property
    def buffers(self) -> list[Buffer]:
        """Those that need memory: all but the ones between its items, and no views."""
        items, problem = self.items, self.problem
        links = [item.buffers["y"] for n, item in enumerate(items[:-1]) if is_link(problem, n, "y")]
        return [each.root for item in items for each in item.buffers.values() if each not in links]

    @property
    def is_replayed(self) -> bool:
        """Whether its addresses are the same in every call."""
        return all(buffer.caller_slot is None for buffer in self.buffers)


class Selection(NamedTuple):
    group: FusionGroup
    candidate: Candidate


class FusionOption(NamedTuple):
    """Groups that do the work of the schedule's items from `start` up to `end`."""

    start: int
    end: int
    kind: str  # with `start`, its name in the tuning store
    groups: Callable[[], tuple[FusionGroup, ...]]  # on demand, since a new shape needs only a few
    rounds_early: bool = False  # a sum is rounded to a half before its bias or residual joins it


def fusion_options(items: Sequence[ScheduleItem]) -> Iterator[FusionOption]:
    """In order of `start`."""
    uses = Counter(buffer.root for item in items for buffer in item.buffers.values())
    for index, item in enumerate(items):
        task, chain = item.task, _chain(items[index : index + _LONGEST_GROUP], uses)
        for count in range(1, len(chain) + 1):
            is_halo_next = count < len(chain) and chain[count].task.op.is_in_place
            if count == 1 or not (is_halo_next and chain[count - 1].task.op.writes_halo):
                kind = {1: "alone", 2: "joined"}.get(count, f"{count} joined")
                yield FusionOption(index, index + count, kind, partial(_as_one, *chain[:count]))
        if not task.op.convolves:
            continue
        parts = {}
        if task.epilogue.activation:
            parts["activation"] = Epilogue(activation=task.epilogue.activation)
        if task.epilogue.bias or task.epilogue.residual:
            parts["epilogue"] = task.epilogue
        for name, part in parts.items():
            early = name == "epilogue" and task.dtype in dtypes.HALVES
            apart = partial(_apart, part, item)
            yield FusionOption(index, index + 1, f"{name} apart", apart, early)
            if len(chain) > 1 and _can_adopt_epilogue(chain[1]):
                later = partial(_moved, part, item, chain[1])
                yield FusionOption(index, index + 2, f"{name} later", later, early)


def with_side_outputs_joined(items: Sequence[ScheduleItem]) -> list[FusionGroup]:
    """The groups that take the most memory, since both results of each then live with its input."""
    groups: list[tuple[ScheduleItem, ...]] = []
    for item in items:
        op = item.task.op
        joins = groups and (op.is_side_output or op.is_in_place)
        if joins and item.buffers.get("x", item.buffers["y"]) is groups[-1][-1].buffers["y"]:
            groups[-1] += (item,)
        else:
            groups.append((item,))
    return list(map(FusionGroup, groups))


def _chain(items: Sequence[ScheduleItem], uses: Counter[Buffer]) -> list[ScheduleItem]:
    """The first items, for as long as each hands its whole result to the next."""
    chain, writers = [items[0]], 1
    if items[0].task.op.is_in_place:
        return chain  # an item before it wrote the rest of its y
    for item in items[1:]:
        y, op = chain[-1].buffers["y"], item.task.op
        written = {each.buffers["y"].root for each in chain}
        others = (each.root for role, each in item.buffers.items() if role not in ("x", "y"))
        is_passed_on = op.is_side_output or (uses[y] == writers + 1 and y.in_arena)
        if op.is_in_place and item.buffers["y"] is y:
            writers += 1
        elif is_passed_on and _reads_all_of(item, y) and written.isdisjoint(others):
            writers = 1
        else:
            break
        chain.append(item)
    return chain


def _reads_all_of(item: ScheduleItem, buffer: Buffer) -> bool:
    return item.buffers.get("x") is buffer and item.task.shape == buffer.spec.shape


def _can_adopt_epilogue(item: ScheduleItem) -> bool:
    """It must not write over a residual that it reads."""
    is_free = item.task.op.adopts_epilogue and not item.task.epilogue
    return is_free and not item.buffers["y"].overlaps_input


def _as_one(*items: ScheduleItem) -> tuple[FusionGroup]:
    return (FusionGroup(items),)


def _apart(part: Epilogue, item: ScheduleItem) -> tuple[FusionGroup, FusionGroup]:
    y = item.buffers["y"]
    in_place = Task(copy_between(y.spec, y.spec, None), y.spec.shape, y.spec.dtype)
    return _moved(part, item, ScheduleItem(item.layer, in_place, {"x": y, "y": y}))


def _moved(part: Epilogue, item: ScheduleItem, to: ScheduleItem) -> tuple[FusionGroup, FusionGroup]:
    """The two items, with the last `part` of the first one's epilogue in the second."""
    is_whole, roles = part == item.task.epilogue, part.tensors(item.task.y)
    rest, cut = (Epilogue(), 0) if is_whole else (replace(item.task.epilogue, activation=None), -1)
    kept = {role: each for role, each in item.buffers.items() if role not in roles}
    taken = {**to.buffers, **{role: item.buffers[role] for role in roles}}
    first = replace(
        item,
        task=with_pitches(replace(item.task, epilogue=rest), kept),
        buffers=kept,
        epilogue_labels=item.epilogue_labels[:cut],
    )
    second = replace(
        to,
        layer=", ".join(dict.fromkeys((item.layer, to.layer))),
        task=with_pitches(replace(to.task, epilogue=part), taken),
        buffers=taken,
        labels=item.epilogue_labels[cut:] + to.labels,
    )
    return FusionGroup((first,)), FusionGroup((second,))
