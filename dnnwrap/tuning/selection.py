"""Tuning once for a size class, and remembering the outcome in memory and in the store."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from dnnwrap.base.caches import LRU
from dnnwrap.base.errors import DeviceError
from dnnwrap.base.settings import Settings
from dnnwrap.ir.ops import Shape
from dnnwrap.lowering.fusion_options import FusionGroup, Selection, fusion_options
from dnnwrap.lowering.program import Plannable
from dnnwrap.lowering.protocols import Backend, Candidate, Executable, Rejected
from dnnwrap.lowering.schedule import ScheduleItem
from dnnwrap.tuning import records
from dnnwrap.tuning.autotune import TacticId
from dnnwrap.tuning.records import TuningRecord
from dnnwrap.tuning.reports import RunnerUp
from dnnwrap.tuning.search_log import SearchLog
from dnnwrap.tuning.store import Store
from dnnwrap.tuning.tuner import GroupChoice, Partition, Tuner

_CLASSES_REMEMBERED = 1024
_MOST_SOLUTIONS = 8  # more than two only where a size or a limit rules the first ones out
# Tells later audits a plan's workspaces once it is made, or none if it fails. It holds no program.
Record = Callable[[list[int]], None]


class Chosen(NamedTuple):
    choices: list[Selection]
    is_best: bool  # or else a faster way was passed over, because it would have had to compile
    runners_up: Sequence[tuple[RunnerUp, ...]]  # for each choice, or else empty
    record: Record


class Selector:
    def __init__(self, backend: Backend, settings: Settings, store: Store, log: SearchLog) -> None:
        self.tuner = Tuner(backend, settings, log)
        self._backend = backend
        self._settings = settings
        self._store = store
        self._providers = {provider.name: provider for provider in backend.providers}
        self._classes: LRU[object, TuningRecord] = LRU(_CLASSES_REMEMBERED)

    def choose(
        self,
        owner: ExitStack,
        program: Plannable,
        entries: Sequence[ScheduleItem],
        size: tuple[int, ...],
        workspace_limit: int,
        may_compile: bool,
    ) -> Chosen:
        """The candidates for a schedule whose class is `size`. They are built within `owner`."""
        key = records.class_key(entries, size, workspace_limit)
        known = self._classes.get(key) or self._classes.add(key, self._stored(program.title, key))
        ways = {(route.start, route.kind): route for route in fusion_options(entries)}
        shapes = [entry.task.shape for entry in entries]
        digest = partial(records.plan_digest, known, shapes, workspace_limit)
        # A packed class has few plans, and the next one to be tuned trims the store.
        save = partial(records.save_workspaces, self._store, known, trim=not program.packer)
        is_audited = known.is_stored and program.is_model

        def lookup(solution: Partition) -> list[Selection] | None:
            runs = solution.runs(ways, entries)
            if not self._has_failed(runs):
                return self._recall(owner, known, shapes, workspace_limit, runs)
            if is_audited:
                save(digest(solution), [])  # it may have failed in another model's plan
            return None

        def chosen(
            solution: Partition, choices: list[Selection], is_best: bool, is_new: bool
        ) -> Chosen:
            if program.is_model:  # even in a class that is not stored, since its plans are
                for compiled in records.compiled_digests(known, shapes, solution):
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
            elif choices := lookup(solution):
                return chosen(solution, choices, is_best=not postponed, is_new=False)
        for solution in postponed:
            if choices := lookup(solution):
                return chosen(solution, choices, is_best=True, is_new=False)

        found = self.tuner.solve(entries, workspace_limit)
        known.solutions[_MOST_SOLUTIONS - len(found) :] = found
        if self._settings.tune != "heuristic":
            records.save(self._store, known)
        for solution in found:
            if choices := lookup(solution):
                return chosen(solution, choices, is_best=True, is_new=True)
        raise DeviceError(
            f"{program.title}: an engine that ran while it was tuned now refuses the work."
        )

    def _stored(self, name: str, key: object) -> TuningRecord:
        settings, identity = self._settings, self._backend.identity
        digest = records.class_digest(identity, settings, key)
        stored = records.read(self._store, digest)
        about = f"{name} on {identity[0]}"
        if stored and stored.satisfies(settings):
            return replace(stored, digest=digest, about=about, identity=identity)
        return TuningRecord(digest, about, identity, settings.tune, records.trials_of(settings))

    def _would_compile(
        self, known: TuningRecord, shapes: Sequence[Shape], solution: Partition
    ) -> bool:
        keys = (records.compiled_key(known, shapes, leg) for leg in solution.compiled_legs)
        return not all(self._store.has("plan", key) for key in keys)

    def _has_failed(self, runs: Sequence[tuple[GroupChoice, FusionGroup, TacticId]]) -> bool:
        failures = self.tuner.failures
        return bool(failures) and any(
            (run.problem, pick.provider, pick.engine) in failures for _, run, pick in runs
        )

    def _recall(
        self,
        owner: ExitStack,
        known: TuningRecord,
        shapes: Sequence[Shape],
        workspace_limit: int,
        runs: Sequence[tuple[GroupChoice, FusionGroup, TacticId]],
    ) -> list[Selection] | None:
        """None if it does not suit this size, or this version's routes and providers."""
        choices = []
        for leg, run, pick in runs:
            provider = self._providers.get(pick.provider)
            candidate = provider and provider.lookup(
                owner, run.problem, pick.engine, workspace_limit
            )
            if not candidate:
                return None
            if pick.compiles_each_shape:  # which only a leg's one convolution can
                key = records.compiled_key(known, shapes, leg)
                build = partial(self._build, candidate, known.about, key)
                candidate = replace(candidate, build=build)
            choices.append(Selection(run, candidate))
        return choices or None

    def _build(self, candidate: Candidate, about: str, key: object, owner: ExitStack) -> Executable:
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
