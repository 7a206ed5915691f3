"""What a call's plans will take: exactly where their choices are known, and else at most."""

import math
from collections.abc import Iterable
from contextlib import suppress
from functools import cache

from dnnwrap.backends.target import Target
from dnnwrap.base.settings import Settings
from dnnwrap.execution.plan_source import PlanSource
from dnnwrap.lowering.program import Program, Signature
from dnnwrap.lowering.protocols import Unknown
from dnnwrap.tools.audit.abstract_plan import AbstractPlan, Estimate, Part, layout_of
from dnnwrap.tools.audit.bounds import SizeClass
from dnnwrap.tools.audit.workspaces import WorkspaceBound, Workspaces
from dnnwrap.tuning import records
from dnnwrap.tuning.records import TuningRecord
from dnnwrap.tuning.tuner import Partition, convolves


class MemoryEstimator(PlanSource[AbstractPlan]):
    """It stands in for a plan cache, so that work is split as in a real call."""

    def __init__(self, target: Target, settings: Settings) -> None:
        super().__init__(settings)
        self.has_lessons = bool(target.lessons)
        self._target = target
        self._catalogs = {catalog.name: catalog for catalog in target.catalogs}
        self._quotes = Workspaces(target, settings)
        self._drafts: dict[Signature, AbstractPlan] = {}
        self._classes: dict[tuple[Program, int], SizeClass] = {}
        self._capacity = cache(self._find_capacity)
        self.lesson = cache(self._lesson)
        self.forecast = cache(self._forecast)

    def get(self, program: Program, signature: Signature) -> AbstractPlan | None:
        if signature not in self._drafts:
            self._drafts[signature] = AbstractPlan(program, signature, self._settings)
        draft = self._drafts[signature]
        return draft if draft.needs.are_within(self.arena_limit) else None

    def capacity(self, program: Program) -> int:
        return self._capacity(program)

    def of_buckets(
        self, program: Program, least: int = 1, most: float = math.inf
    ) -> list[AbstractPlan]:
        """The plans that a packed program can have, from so many units to so many."""
        assert program.packer is not None
        most = min(most, self.capacity(program))
        buckets = (bucket for bucket in program.packer.buckets if least <= bucket <= most)
        drafts = (self.get(program, program.packed_signature(each)) for each in buckets)
        return list(filter(None, drafts))

    def precompile(self, drafts: Iterable[AbstractPlan]) -> None:
        """These are about to be forecast, in this order."""
        asked = (draft for draft in dict.fromkeys(drafts) if not self._is_open(draft))
        classes = dict.fromkeys(map(self._class_of, asked))
        sizes = (
            (run.problem, draft.workspace_limit)
            for each in classes
            for draft in each.drafts
            for runs in draft.runs.values()
            for run in runs
        )
        self._target.precompile(list(dict.fromkeys(sizes)))

    def most(self, drafts: list[AbstractPlan], arena: int, tuning: int) -> tuple[int, int]:
        """These figures, or the larger ones of any of these plans, made by a call or a warmup."""
        for draft in sorted(drafts, key=lambda each: -each.needs.nbytes):
            if self.lesson(draft):
                found = [self.forecast(draft), self._forecast(draft, may_compile=True)]
            else:
                # Asking cuDNN is slow, and most plans are too small to matter whatever it says.
                loose = self._bound(draft, is_open=True)
                matters = loose.arena_bytes > arena or max(loose.tuning_bytes) > tuning
                found = [self.forecast(draft)] if matters else []
            for each in found:
                arena, tuning = max(arena, each.arena_bytes), max(tuning, *each.tuning_bytes)
        return arena, tuning

    def uncapped(self, draft: AbstractPlan, part: Part) -> int | None:
        """The most workspace that an engine would ask for a part's convolutions, with no limit."""
        if not convolves(part.run.problem):
            return part.quote.workspace
        runs = (run for name, each in draft.runs.items() if name[0] in part.entries for run in each)
        problems = dict.fromkeys(run.problem for run in runs if convolves(run.problem))
        most = self._quotes.uncapped(list(problems))
        return max(most, part.quote.workspace) if most is not None and part.quote.engine else most

    def _lesson(self, draft: AbstractPlan) -> TuningRecord | None:
        """The one that a real run would find."""
        if not self.has_lessons:
            return None
        key = records.class_key(draft.entries, draft.size_class, draft.workspace_limit)
        digest = records.class_digest(self._target.identity, self._settings, key)
        found = self._target.lessons.get(digest)
        return found if found and found.satisfies(self._settings) else None

    def _forecast(self, draft: AbstractPlan, may_compile: bool = False) -> Estimate:
        lesson = self.lesson(draft)
        with suppress(Unknown):
            if lesson and (parts := self._chosen(draft, lesson, may_compile)):
                nbytes, is_exact = layout_of(parts).nbytes, all(part.is_exact for part in parts)
                self._check_arena(draft.program, nbytes, "the chosen plan")
                workspace = max(part.quote.workspace for part in parts)
                return Estimate(draft, parts, nbytes, workspace, [0] * len(draft.entries), is_exact)
        return self._bound(draft, self._is_open(draft))

    def _is_open(self, draft: AbstractPlan) -> bool:
        """A stored winner may come from a search, and a bare shape's from countless others."""
        if self._target.offers_vary and not draft.program.packer:
            return True
        return self._settings.tune == "search" or bool(self.lesson(draft))

    def _bound(self, draft: AbstractPlan, is_open: bool) -> Estimate:
        return self._class_of(draft).upper_bound(draft, is_open, self.arena_limit)

    def _class_of(self, draft: AbstractPlan) -> SizeClass:
        if draft.program.packer is None:
            return SizeClass([draft], self._quotes)
        key = program, top = draft.program, draft.size_class[0]
        if key not in self._classes:
            self._classes[key] = SizeClass(
                self.of_buckets(program, top // 4 + 1, top), self._quotes
            )
        return self._classes[key]

    def _chosen(self, draft: AbstractPlan, lesson: TuningRecord, may_compile: bool) -> list[Part]:
        """As `Chooser.choose` does. Empty where it would tune again. Raises Unknown."""
        shapes = [entry.task.shape for entry in draft.entries]
        for index, solution in enumerate(lesson.solutions):
            plan = records.plan_digest(lesson, shapes, draft.workspace_limit, solution)
            if plan in lesson.workspaces:  # so those before it were refused, or put off
                if may_compile and any(s.compiles_each_shape for s in lesson.solutions[:index]):
                    raise Unknown
                return self._parts(draft, solution, lesson.workspaces[plan])
            compiled = records.compiled_digests(lesson, shapes, solution)
            if compiled and all(each in lesson.workspaces for each in compiled):
                raise Unknown  # whether a call will find it compiled
        for solution in lesson.solutions:
            if solution.compiles_each_shape:
                if may_compile:
                    raise Unknown
            elif parts := self._parts(draft, solution, None):
                return parts
        return []

    def _parts(
        self, draft: AbstractPlan, solution: Partition, saved: list[int] | None
    ) -> list[Part]:
        runs, parts = solution.runs(draft.ways, draft.entries), []
        if saved is not None and len(saved) != len(runs):
            return []
        for index, (leg, run, pick) in enumerate(runs):
            catalog, size = self._catalogs.get(pick.provider), (run.problem, draft.workspace_limit)
            if catalog is None:
                return []
            if saved:
                workspace, is_exact = saved[index], True
            elif found := self._quotes.recalled(catalog, size, pick.engine):
                workspace, is_exact = found.workspace, not found.workspace_is_a_bound
            else:
                return []
            if not is_exact and workspace == draft.workspace_limit:
                raise Unknown  # whether the device will refuse it
            entries = range(leg.start, draft.ways[leg.start, leg.kind].end)
            parts.append(
                Part(run, entries, WorkspaceBound(pick.provider, pick.engine, workspace), is_exact)
            )
        return parts
