"""A model file's table of what each setting in a checkpoint's configuration means."""

import json
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from dnnwrap.base import checks, strict_yaml
from dnnwrap.base.errors import InputError
from dnnwrap.base.strict_yaml import Section
from dnnwrap.importers.yaml import parameters
from dnnwrap.importers.yaml.parameters import Params
from dnnwrap.io.checkpoints.configs import ABSENT, ENDINGS
from dnnwrap.io.features import READING

KEY = "checkpoint_config"
PARTS = ("features", "layers")

_ELSE, _NOT_SET = "else", "not set"


@dataclass(frozen=True)
class _Take:
    """The setting's value becomes a parameter's."""

    param: str
    from_list: bool
    skipped: int = 0  # items at the end of that list


# Parameters to set, or the cure for a value that is refused.
_Outcome = _Take | Section | str


@dataclass(frozen=True)
class Rule:
    part: str
    file: str
    path: str
    cases: list[tuple[Any, _Outcome]]
    otherwise: _Outcome | None
    pinned: frozenset[str]  # parameters that the user has set

    @property
    def has_default(self) -> bool:
        """Whether it means something that the setting is not there."""
        return any(case is ABSENT for case, _ in self.cases)

    def params_for(self, value: Any, params: Params) -> dict[str, Any]:
        """The parameters that the value sets. An InputError's words follow the value."""
        outcomes = [outcome for _, outcome in self.cases] + [self.otherwise]
        names = [name for outcome in outcomes for name in _names(outcome)]
        if names and self.pinned.issuperset(names):
            return {}
        outcome = next((then for case, then in self.cases if _equal(value, case)), self.otherwise)
        if outcome is None:
            known = [spelled(case) for case, then in self.cases if not isinstance(then, str)]
            raise InputError(f"but the model follows only {' or '.join(known)}.")
        if isinstance(outcome, str):
            raise InputError(f"which the model does not follow. {outcome}")
        found = (
            _taken(outcome, value)
            if isinstance(outcome, _Take)
            else parameters.filled(outcome, params)
        )
        return {name: each for name, each in found.items() if name not in self.pinned}


def rules(
    files: Sequence[Section], pinned: Sequence[Collection[str]], params: Params
) -> list[Rule]:
    """Of a file and those that it extends. `pinned` is what each file's rules may not set."""
    found: dict[tuple[str, str, str], Rule] = {}
    recipe: Mapping[str, Any] = {}
    for file, fixed in reversed(list(zip(files, pinned, strict=True))):
        table = file.section(KEY)
        table.check_keys(PARTS)
        # A part is inherited only with what it describes.
        stated = {k: v for k, v in file.section("features").items() if k not in READING}
        is_replaced = {
            "features": any(recipe.get(key) != value for key, value in stated.items()),
            "layers": bool({"input", "blocks", "layers"} & set(file)),
        }
        recipe = stated or recipe
        for part in PARTS:
            if is_replaced[part] or (KEY in file and not table):
                found = {key: rule for key, rule in found.items() if rule.part != part}
            for rule in _parsed(table, part, frozenset(fixed), params):
                found[part, rule.file, rule.path] = rule
    return [rule for part in PARTS for rule in found.values() if rule.part == part]


def spelled(value: Any) -> str:
    """As JSON and YAML spell it."""
    if value is ABSENT:
        return "its default"
    if value is None or isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, list):
        return f"[{checks.listing(list(map(checks.shown, value)), most=16)}]"
    return checks.shown(value)


def _parsed(table: Section, part: str, pinned: frozenset[str], params: Params) -> Iterator[Rule]:
    places = table.section(part)
    for place in places:
        file, _, parent = place.partition("/")
        if "\\" in file or not file.endswith(ENDINGS):
            message = f"{place!r} must start with the name of a .json or .yaml file."
            raise places.error(message, place)
        settings = places.section(place)
        for key, meaning in settings.items():
            cases: list[tuple[Any, _Outcome]] = []
            otherwise: _Outcome | None
            if isinstance(meaning, Section):
                outcomes = {case: _outcome(meaning, case, params) for case in meaning}
                otherwise = outcomes.pop(_ELSE, None)
                cases = [
                    (ABSENT if case == _NOT_SET else strict_yaml.plain_scalar(case), then)
                    for case, then in outcomes.items()
                ]
            elif not (otherwise := _take(settings, key, params)):
                cases = [(meaning, Section(settings.path, settings.line))]
            yield Rule(part, file, f"{parent}.{key}".lstrip("."), cases, otherwise, pinned)


def _outcome(cases: Section, case: str, params: Params) -> _Outcome:
    if take := _take(cases, case, params):
        return take
    if isinstance(cases[case], str):
        return cases[case]
    sets = cases.section(case)
    sets.check_keys(params)
    parameters.filled(sets, params)  # so that a mistake shows without such a checkpoint
    return sets


def _take(section: Section, key: str, params: Params) -> _Take | None:
    value = section[key]
    from_list = isinstance(value, list) and bool(value) and not any(value[1:])
    with section.blamed(key):
        name = parameters.referred_to(value[0] if from_list else value, params)
    return _Take(name, from_list, len(value) - 1 if from_list else 0) if name else None


def _taken(take: _Take, value: Any) -> dict[str, Any]:
    if value is None or value is ABSENT:
        return {}
    items = value if isinstance(value, list) else [value]
    items = items[: len(items) - take.skipped] if take.from_list else items
    is_table = not take.from_list and all(isinstance(item, list) for item in items)
    leaves = [leaf for row in items for leaf in row] if is_table else items
    if any(isinstance(item, list | dict) for item in leaves):
        raise InputError(f"which cannot be the model's {take.param}.")
    if take.from_list and len(set(items)) != 1:
        raise InputError(f"but the model has one {take.param} for all of them.")
    return {take.param: items[0] if take.from_list else value}


def _names(outcome: _Outcome | None) -> Collection[str]:
    if isinstance(outcome, _Take):
        return [outcome.param]
    return outcome if isinstance(outcome, Mapping) else ()


def _equal(theirs: Any, ours: Any) -> bool:
    if isinstance(theirs, float) and isinstance(ours, float):
        return math.isclose(theirs, ours, rel_tol=1e-6)  # it may have been a float32
    return bool(theirs == ours)
