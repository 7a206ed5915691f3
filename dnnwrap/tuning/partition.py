"""Partitions of a schedule into fusion groups: finding the cheapest, and following a stored one."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

from dnnwrap.lowering.fusion_options import FusionGroup, FusionOption, fusion_options
from dnnwrap.lowering.memory_plan import MemoryPlan, most_tensor_bytes
from dnnwrap.lowering.schedule import ScheduleItem
from dnnwrap.tuning.autotune import TacticId
from dnnwrap.tuning.reports import RunnerUp

OptionName = tuple[int, str]  # a fusion option's start and its kind


class GroupChoice(NamedTuple):
    """A fusion option by name, with a tactic for each of its groups."""

    start: int
    kind: str
    tactics: tuple[TacticId, ...]

    @property
    def compiles_each_shape(self) -> bool:
        return any(tactic.compiles_each_shape for tactic in self.tactics)


class Partition(NamedTuple):
    choices: tuple[GroupChoice, ...]
    runners_up: tuple[tuple[RunnerUp, ...], ...] = ()  # for each group of each choice, where known

    @property
    def compiles_each_shape(self) -> bool:
        return any(choice.compiles_each_shape for choice in self.choices)


class ChosenGroup(NamedTuple):
    choice: GroupChoice
    group: FusionGroup
    tactic: TacticId


class Price(NamedTuple):
    """Of a fusion option, with what would run each of its groups."""

    cost: float
    tactics: tuple[TacticId, ...]
    runners_up: tuple[tuple[RunnerUp, ...], ...] = ()


class Cheapest(NamedTuple):
    partition: Partition | None
    cost: float
    reached: int  # without a partition, the first item that nothing runs


class FusionOptions:
    """Those of one schedule."""

    def __init__(self, items: Sequence[ScheduleItem]) -> None:
        self.items = items
        self.by_name = {(each.start, each.kind): each for each in fusion_options(items)}

    def groups(self, partition: Partition) -> list[ChosenGroup]:
        """Empty unless its choices are among these options, and may be taken together."""
        found, path = list[ChosenGroup](), list[FusionOption]()
        for choice in partition.choices:
            option = self.by_name.get(choice[:2])
            if option is None or option.start != (path[-1].end if path else 0):
                return []
            if len(groups := option.groups()) != len(choice.tactics):
                return []
            path.append(option)
            found += map(ChosenGroup, [choice] * len(groups), groups, choice.tactics)
        is_whole = path and path[-1].end == len(self.items)
        return found if is_whole and not self._raising_peak_memory(path) else []

    def cheapest(self, price: Callable[[FusionOption], Price | None], least: float = 0) -> Cheapest:
        """An option costs at least `least` a group, so one that cannot win is not priced."""
        allowed = dict(self.by_name)
        while True:
            best: dict[int, tuple[float, FusionOption, Price]] = {}  # by the item that it leads to
            for option in allowed.values():
                if option.start and option.start not in best:
                    continue
                before = best[option.start][0] if option.start else 0.0
                rival = best.get(option.end)
                if rival and least and before + least * len(option.groups()) > rival[0]:
                    continue
                # A tie goes to the later option, which leaves an epilogue with its convolution.
                if (found := price(option)) and (not rival or before + found.cost <= rival[0]):
                    best[option.end] = before + found.cost, option, found
            if (end := len(self.items)) not in best:
                return Cheapest(None, 0, max(best, default=0))
            cost, path = best[end][0], []
            while end:
                path.append(best[end][1:])
                end = path[-1][0].start
            path.reverse()
            if culprit := self._raising_peak_memory([option for option, _ in path]):
                del allowed[culprit.start, culprit.kind]
                continue
            choices = (
                GroupChoice(option.start, option.kind, each.tactics) for option, each in path
            )
            runners_up = (others for _, each in path for others in each.runners_up)
            return Cheapest(Partition(tuple(choices), tuple(runners_up)), cost, len(self.items))

    @cached_property
    def _most_bytes(self) -> int:
        return most_tensor_bytes(self.items)

    def _raising_peak_memory(self, path: Sequence[FusionOption]) -> FusionOption | None:
        """If the path's tensors take more than the schedule's may, an option to blame.

        A fused group stores less, but its ends live together, which can leave holes that nothing
        fits.
        """
        if len(path) == len(self.items):
            return None

        def nbytes(taken: int) -> int:
            rest = self.items[path[taken - 1].end :] if taken else self.items
            groups = [group for option in path[:taken] for group in option.groups()]
            return MemoryPlan([*groups, *(FusionGroup((item,)) for item in rest)]).nbytes

        allowed = self._most_bytes
        if nbytes(len(path)) <= allowed:
            return None
        return path[bisect_left(range(1, len(path)), True, key=lambda n: nbytes(n) > allowed)]
