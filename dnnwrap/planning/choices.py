"""Tuning once for a size class, and remembering the outcome in memory and in the store."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from dnnwrap.errors import DeviceError
from dnnwrap.graph.ops import Shape
from dnnwrap.planning import lessons
from dnnwrap.planning.contest import Pick
from dnnwrap.planning.lessons import Lesson
from dnnwrap.planning.lru import LRU
from dnnwrap.planning.program import Plannable
from dnnwrap.planning.protocols import Backend, Candidate, Operation, Rejected
from dnnwrap.planning.reports import RunnerUp
from dnnwrap.planning.routes import Choice, Run, routes
from dnnwrap.planning.schedule import Entry
from dnnwrap.planning.search_log import SearchLog
from dnnwrap.planning.store import Store
from dnnwrap.planning.tuner import Leg, Solution, Tuner
from dnnwrap.settings import Settings

_CLASSES_REMEMBERED = 1024
_MOST_SOLUTIONS = 8  # more than two only where a size or a limit rules the first ones out
# Tells later audits a plan's workspaces once it is made, or none if it fails. It holds no program.
Record = Callable[[list[int]], None]


class Chosen(NamedTuple):
    choices: list[Choice]
    is_best: bool  # or else a faster way was passed over, because it would have had to compile
    runners_up: Sequence[tuple[RunnerUp, ...]]  # for each choice, or else empty
    record: Record


class Chooser:
    def __init__(self, backend: Backend, settings: Settings, store: Store, log: SearchLog) -> None:
        self.tuner = Tuner(backend, settings, log)
        self._backend = backend
        self._settings = settings
        self._store = store
        self._providers = {provider.name: provider for provider in backend.providers}
        self._classes: LRU[object, Lesson] = LRU(_CLASSES_REMEMBERED)

    def choose(
        self,
        owner: ExitStack,
        program: Plannable,
        entries: Sequence[Entry],
        size: tuple[int, ...],
        workspace_limit: int,
        may_compile: bool,
    ) -> Chosen:
        """The candidates for a schedule whose class is `size`. They are built within `owner`."""
        key = lessons.class_key(entries, size, workspace_limit)
        known = self._classes.get(key) or self._classes.add(key, self._stored(program.title, key))
        ways = {(route.start, route.kind): route for route in routes(entries)}
        shapes = [entry.task.shape for entry in entries]
        digest = partial(lessons.plan_digest, known, shapes, workspace_limit)
        # A packed class has few plans, and the next one to be tuned trims the store.
        save = partial(lessons.save_workspaces, self._store, known, trim=not program.packer)
        is_audited = known.is_stored and program.is_model

        def recall(solution: Solution) -> list[Choice] | None:
            runs = solution.runs(ways, entries)
            if not self._has_failed(runs):
                return self._recall(owner, known, shapes, workspace_limit, runs)
            if is_audited:
                save(digest(solution), [])  # it may have failed in another model's plan
            return None

        def chosen(
            solution: Solution, choices: list[Choice], is_best: bool, is_new: bool
        ) -> Chosen:
            if program.is_model:  # even in a class that is not stored, since its plans are
                for compiled in lessons.compiled_digests(known, shapes, solution):
                    save(compiled, [])
            record: Record = _unrecorded
            # A bare layer's new shape cannot wait for the disk, unless it waits for more anyway.
            if known.is_stored and (is_new or program.is_model or solution.compiles_each_shape):
                record = partial(save, digest(solution))
            return Chosen(choices, is_best, solution.runners_up, record)

        postponed = []
        for solution in known.solutions:
            if not may_compile and self._would_compile(known, shapes, solution):
                postponed.append(solution)
                if is_audited and self._store.has("workspaces", digest(solution)):
                    save(digest(solution), [])  # the store has lost its plan, or never took it
            elif choices := recall(solution):
                return chosen(solution, choices, is_best=not postponed, is_new=False)
        for solution in postponed:
            if choices := recall(solution):
                return chosen(solution, choices, is_best=True, is_new=False)

        found = self.tuner.solve(entries, workspace_limit)
        known.solutions[_MOST_SOLUTIONS - len(found) :] = found
        if self._settings.tune != "heuristic":
            lessons.save(self._store, known)
        for solution in found:
            if choices := recall(solution):
                return chosen(solution, choices, is_best=True, is_new=True)
        raise DeviceError(
            f"{program.title}: an engine that ran while it was tuned now refuses the work."
        )

    def _stored(self, name: str, key: object) -> Lesson:
        settings, identity = self._settings, self._backend.identity
        digest = lessons.class_digest(identity, settings, key)
        stored = lessons.read(self._store, digest)
        about = f"{name} on {identity[0]}"
        if stored and stored.satisfies(settings):
            return replace(stored, digest=digest, about=about, identity=identity)
        return Lesson(digest, about, identity, settings.tune, lessons.trials_of(settings))

    def _would_compile(self, known: Lesson, shapes: Sequence[Shape], solution: Solution) -> bool:
        keys = (lessons.compiled_key(known, shapes, leg) for leg in solution.compiled_legs)
        return not all(self._store.has("plan", key) for key in keys)

    def _has_failed(self, runs: Sequence[tuple[Leg, Run, Pick]]) -> bool:
        failures = self.tuner.failures
        return bool(failures) and any(
            (run.problem, pick.provider, pick.engine) in failures for _, run, pick in runs
        )

    def _recall(
        self,
        owner: ExitStack,
        known: Lesson,
        shapes: Sequence[Shape],
        workspace_limit: int,
        runs: Sequence[tuple[Leg, Run, Pick]],
    ) -> list[Choice] | None:
        """None if it does not suit this size, or this version's routes and providers."""
        choices = []
        for leg, run, pick in runs:
            provider = self._providers.get(pick.provider)
            candidate = provider and provider.recall(
                owner, run.problem, pick.engine, workspace_limit
            )
            if not candidate:
                return None
            if pick.compiles_each_shape:  # which only a leg's one convolution can
                key = lessons.compiled_key(known, shapes, leg)
                build = partial(self._build, candidate, known.about, key)
                candidate = replace(candidate, build=build)
            choices.append(Choice(run, candidate))
        return choices or None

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


def _unrecorded(workspaces: list[int]) -> None:
    pass
