"""A kernel whose knobs are data: any setting that its module accepts is a candidate."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from dnnwrap.backends.cuda.driver import DeviceFacts
from dnnwrap.backends.cuda.kernels.offer import Offer, Pass
from dnnwrap.lowering.protocols import Priority, Space
from dnnwrap.lowering.tasks import Problem

Built = tuple[Sequence[Pass], int]  # and the workspace that they need


class Knob(NamedTuple):
    field: str  # of the family's NamedTuple
    values: Sequence[int]


@dataclass(frozen=True, eq=False)
class Family:
    name: str
    knobs: Any  # a NamedTuple of integers
    table: Mapping[str, Knob]  # by the spelling in an engine's name, which is stored
    # The few settings that are worth timing without a search. `build` may still refuse them.
    usual: Callable[[Problem, DeviceFacts], Iterable[Any]]
    build: Callable[[Problem, DeviceFacts, Any], Built | None]
    priority: Priority = Priority.NORMAL

    @property
    def values(self) -> Mapping[str, Sequence[int]]:
        return {spelling: knob.values for spelling, knob in self.table.items()}

    def offers(self, problem: Problem, gpu: DeviceFacts) -> list[Offer]:
        names = dict.fromkeys(
            self.engine({s: getattr(each, k.field) for s, k in self.table.items()})
            for each in self.usual(problem, gpu)
        )
        return [offer for name in names if (offer := self.named(problem, gpu, name))]

    def named(self, problem: Problem, gpu: DeviceFacts, engine: str) -> Offer | None:
        setting = _setting(self, engine)
        built = setting and self.build(
            problem, gpu, self.knobs(**{self.table[s].field: v for s, v in setting.items()})
        )
        return Offer(engine, built[0], self.priority, built[1]) if built else None

    def space(self, engine: str) -> Space | None:
        setting = _setting(self, engine)
        return Space(self.values, setting, self.engine) if setting else None

    def engine(self, setting: Mapping[str, int]) -> str:
        return f"{self.name}({', '.join(f'{knob}={setting[knob]}' for knob in self.values)})"


@functools.lru_cache(1024)
def _setting(family: Family, engine: str) -> Mapping[str, int] | None:
    """None unless this is one of the family's names. Nothing else may reach a kernel's source."""
    parts = engine.removeprefix(f"{family.name}(").removesuffix(")").split(", ")
    setting = {
        knob: value
        for knob, values in family.values.items()
        for value in values
        if f"{knob}={value}" in parts
    }
    is_whole = len(setting) == len(family.values)
    return setting if is_whole and family.engine(setting) == engine else None
