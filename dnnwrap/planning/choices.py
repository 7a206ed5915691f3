"""Tuning once for a size class, and remembering the outcome in memory and in the store."""

import json
import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import astuple, replace
from functools import partial
from typing import Any, NamedTuple

from dnnwrap.errors import DeviceError
from dnnwrap.graph.ops import Shape
from dnnwrap.planning.contest import Pick
from dnnwrap.planning.lru import LRU
from dnnwrap.planning.protocols import Backend, Candidate, Operation, Rejected
from dnnwrap.planning.reports import RunnerUp
from dnnwrap.planning.routes import Choice, Route, routes
from dnnwrap.planning.schedule import Entry
from dnnwrap.planning.search_log import SearchLog
from dnnwrap.planning.store import Store, key_digest
from dnnwrap.planning.tuner import Leg, Solution, Tuner
from dnnwrap.settings import TUNE_MODES, Settings

_CLASSES_REMEMBERED = 1024
_MOST_SOLUTIONS = 8  # more than two only where a size or a limit rules the first ones out


def size_class(size: int) -> int:
    """The power of four at or above a size."""
    return 4 ** (((size - 1).bit_length() + 1) // 2)


def class_of_shape(x: Shape) -> tuple[int, ...]:
    return size_class(math.prod(x[:3])), size_class(x.columns)


class Chosen(NamedTuple):
    choices: list[Choice]
    is_best: bool  # or else a faster way was passed over, because it would have had to compile
    runners_up: Sequence[tuple[RunnerUp, ...]]  # for each choice, or else empty


class _Class(NamedTuple):
    digest: str  # of all that its solutions depend on
    about: str
    tune: str  # the most thorough mode that found any of them
    trials: int  # of that search
    solutions: list[Solution]


class Chooser:
    def __init__(self, backend: Backend, settings: Settings, store: Store, log: SearchLog) -> None:
        self.tuner = Tuner(backend, settings, log)
        self._backend = backend
        self._settings = settings
        self._store = store
        self._providers = {provider.name: provider for provider in backend.providers}
        self._classes: LRU[object, _Class] = LRU(_CLASSES_REMEMBERED)

    def choose(
        self,
        owner: ExitStack,
        name: str,
        entries: Sequence[Entry],
        size: tuple[int, ...],
        workspace_limit: int,
        may_compile: bool,
    ) -> Chosen:
        """The candidates for a schedule whose class is `size`. They are built within `owner`."""
        # A winner under a tight arena_limit must not stand in for one with room to spare.
        key = (size, size_class(workspace_limit or 1), *map(_without_size, entries))
        known = self._classes.get(key) or self._classes.add(key, self._stored(name, key))
        ways = {(route.start, route.kind): route for route in routes(entries)}
        shapes = [entry.task.shape for entry in entries]
        recall = partial(self._recall, owner, known, ways, workspace_limit, shapes)

        postponed = []
        for solution in known.solutions:
            if not may_compile and self._would_compile(known, shapes, solution):
                postponed.append(solution)
            elif choices := recall(solution):
                return Chosen(choices, not postponed, solution.runners_up)
        for solution in postponed:
            if choices := recall(solution):
                return Chosen(choices, True, solution.runners_up)

        found = self.tuner.solve(entries, workspace_limit)
        known.solutions[_MOST_SOLUTIONS - len(found) :] = found
        if self._settings.tune != "heuristic":
            self._store.write("choices", known.digest, known.about, _serialized(known))
        for solution in found:
            if choices := recall(solution):
                return Chosen(choices, True, solution.runners_up)
        raise DeviceError(f"{name}: an engine that ran while it was tuned now refuses the work.")

    def _stored(self, name: str, key: object) -> _Class:
        settings, identity = self._settings, self._backend.identity
        digest = key_digest(
            (identity, settings.allow_tf32, settings.providers, settings.workspace_limit, key)
        )
        trials = settings.search_trials if settings.tune == "search" else 0
        known = _Class(digest, f"{name} on {identity[0]}", settings.tune, trials, [])
        with suppress(ValueError, KeyError, TypeError):
            entry = json.loads(self._store.read("choices", digest) or b"")
            tune, done = entry["tune"], entry.get("trials", 0)
            if (TUNE_MODES.index(tune), done) >= (TUNE_MODES.index(settings.tune), trials):
                return known._replace(tune=tune, trials=done, solutions=_solutions(entry))
        return known

    def _would_compile(self, known: _Class, shapes: object, solution: Solution) -> bool:
        return any(
            pick.compiles_each_shape and not self._store.has("plan", (known.digest, shapes, leg))
            for leg in solution.legs
            for pick in leg.picks
        )

    def _recall(
        self,
        owner: ExitStack,
        known: _Class,
        ways: Mapping[tuple[int, str], Route],
        workspace_limit: int,
        shapes: Sequence[Shape],
        solution: Solution,
    ) -> list[Choice] | None:
        """None if it does not suit this size, or this version's routes and providers."""
        choices, reached = [], 0
        for leg in solution.legs:
            route = ways.get((leg.start, leg.kind))
            if (
                route is None
                or route.start != reached
                or len(runs := route.runs()) != len(leg.picks)
            ):
                return None
            reached = route.end
            for run, pick in zip(runs, leg.picks, strict=True):
                provider = self._providers.get(pick.provider)
                candidate = provider and provider.recall(
                    owner, run.problem, pick.engine, workspace_limit
                )
                if not candidate:
                    return None
                if pick.compiles_each_shape:  # which only a leg's one convolution can
                    build = partial(
                        self._build, candidate, known.about, (known.digest, shapes, leg)
                    )
                    candidate = replace(candidate, build=build)
                choices.append(Choice(run, candidate))
        return choices if reached == len(shapes) else None

    def _build(self, candidate: Candidate, about: str, key: object, owner: ExitStack) -> Operation:
        """From the store if it is there, and else into it."""
        if candidate.restore and (saved := self._store.read("plan", key)):
            with suppress(Rejected):
                return candidate.restore(owner, saved)
        operation = candidate.build(owner)
        if operation.serialize:
            with suppress(Rejected):
                self._store.write("plan", key, about, operation.serialize())
        return operation


def _serialized(known: _Class) -> bytes:
    entry = {
        "tune": known.tune,
        "trials": known.trials,
        "solutions": [solution.legs for solution in known.solutions],
        "runners_up": [solution.runners_up for solution in known.solutions],
    }
    return json.dumps(entry, default=astuple).encode()


def _solutions(entry: Mapping[str, Any]) -> list[Solution]:
    runners_up = entry.get("runners_up") or [()] * len(entry["solutions"])
    return [
        Solution(
            tuple(Leg(start, kind, tuple(map(Pick._make, picks))) for start, kind, picks in legs),
            tuple(tuple(RunnerUp(*each) for each in run) for run in others),
        )
        for legs, others in zip(entry["solutions"], runners_up, strict=True)
    ]


def _without_size(entry: Entry) -> object:
    shape = Shape(0, 0, 0, entry.task.shape.channels)
    callers = tuple([role for role, each in entry.buffers.items() if each.caller_slot is not None])
    return replace(entry.task, shape=shape), callers, entry.buffers["y"].overlaps_input
