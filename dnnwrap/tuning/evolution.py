"""Breeding settings of engines' knobs from those that ran fastest."""

import math
import random
from collections.abc import Iterator, Mapping, Sequence
from operator import attrgetter
from typing import NamedTuple

from dnnwrap.lowering.protocols import Space

_ELITE, _TOURNAMENT = 8, 3
_CROSSOVER_ODDS = 0.5
_STEP_ODDS = 0.6  # that a knob moves to a neighbouring value, and not to any


class Member(NamedTuple):
    provider: str
    space: Space
    seconds: float = math.inf  # for one that was rejected

    def is_kin(self, other: "Member") -> bool:
        """Whether the two are one engine, with the same knobs."""
        mine, theirs = self.space, other.space
        return (
            self.provider == other.provider
            and mine.setting.keys() == theirs.setting.keys()
            and mine.name(mine.setting) == theirs.name(mine.setting)
        )


def offspring(
    members: Sequence[Member], rng: random.Random, attempts: int
) -> Iterator[tuple[str, str]]:
    """Providers and engines, which may be invalid or known. Later ones stray further."""
    parents = _parents(members)
    for attempt in range(attempts if parents else 0):
        boldness = attempt / attempts
        parent = _tournament(parents, rng, 1 if rng.random() < boldness else _TOURNAMENT)
        setting = dict(parent.space.setting)
        kin = [each for each in parents if each is not parent and each.is_kin(parent)]
        if kin and rng.random() < _CROSSOVER_ODDS:
            mate = _tournament(kin, rng, _TOURNAMENT).space.setting
            setting = {knob: rng.choice((value, mate[knob])) for knob, value in setting.items()}
        knobs = [knob for knob in setting if len(parent.space.values[knob]) > 1]
        mutated = [knob for knob in knobs if rng.random() < max(0.5 / len(knobs), boldness / 2)]
        if knobs and not mutated and setting == parent.space.setting:
            mutated = [rng.choice(knobs)]
        for knob in mutated:
            setting[knob] = _moved(setting, knob, parent.space.values[knob], rng)
        yield parent.provider, parent.space.name(setting)


def _parents(members: Sequence[Member]) -> list[Member]:
    """The fastest few, and the fastest of each family, whose first setting may be a poor one."""
    working = [member for member in members if math.isfinite(member.seconds)]
    ranked = sorted(working or members, key=attrgetter("seconds"))
    parents = ranked[:_ELITE]
    for member in ranked[_ELITE:]:
        if not any(map(member.is_kin, parents)):
            parents.append(member)
    return parents


def _tournament(members: Sequence[Member], rng: random.Random, size: int) -> Member:
    return min(rng.choices(members, k=size), key=attrgetter("seconds"))


def _moved(setting: Mapping[str, int], knob: str, values: Sequence[int], rng: random.Random) -> int:
    if setting[knob] in values and rng.random() < _STEP_ODDS:
        at = values.index(setting[knob])
        return values[rng.choice([to for to in (at - 1, at + 1) if 0 <= to < len(values)])]
    return rng.choice([value for value in values if value != setting[knob]])
