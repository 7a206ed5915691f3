"""What a call's plans will take: exactly where their choices are known, and else at most."""

import math
from collections.abc import Iterable
from contextlib import suppress
from functools import cache

from dnnwrap.planning import lessons
from dnnwrap.planning.forecast.bounds import SizeClass
from dnnwrap.planning.forecast.plans import Draft, Forecast, Part, layout_of
from dnnwrap.planning.forecast.quotes import Quote, Quotes
from dnnwrap.planning.forecast.target import Target
from dnnwrap.planning.lessons import Lesson
from dnnwrap.planning.program import Program, Signature
from dnnwrap.planning.protocols import Unknown
from dnnwrap.planning.sizing import Plans
from dnnwrap.planning.tuner import Solution, convolves
from dnnwrap.settings import Settings


class Forecaster(Plans[Draft]):
    """It stands in for a plan cache, so that work is split as in a real call."""

    def __init__(self, target: Target, settings: Settings) -> None:
        super().__init__(settings)
        self.has_lessons = bool(target.lessons)
        self._target = target
        self._catalogs = {catalog.name: catalog for catalog in target.catalogs}
        self._quotes = Quotes(target, settings)
        self._drafts: dict[Signature, Draft] = {}
        self._classes: dict[tuple[Program, int], SizeClass] = {}
        self._capacity = cache(self._find_capacity)
        self.lesson = cache(self._lesson)
        self.forecast = cache(self._forecast)

    def get(self, program: Program, signature: Signature) -> Draft | None:
        if signature not in self._drafts:
            self._drafts[signature] = Draft(program, signature, self._settings)
        draft = self._drafts[signature]
        return draft if draft.needs.are_within(self.arena_limit) else None

    def capacity(self, program: Program) -> int:
        return self._capacity(program)

    def of_buckets(self, program: Program, least: int = 1, most: float = math.inf) -> list[Draft]:
        """The plans that a packed program can have, from so many units to so many."""
        assert program.packer is not None
        most = min(most, self.capacity(program))
        buckets = (bucket for bucket in program.packer.buckets if least <= bucket <= most)
        drafts = (self.get(program, program.packed_signature(each)) for each in buckets)
        return list(filter(None, drafts))

    def anticipate(self, drafts: Iterable[Draft]) -> None:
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
        self._target.anticipate(list(dict.fromkeys(sizes)))

    def most(self, drafts: list[Draft], arena: int, tuning: int) -> tuple[int, int]:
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

    def uncapped(self, draft: Draft, part: Part) -> int | None:
        """The most workspace that an engine would ask for a part's convolutions, with no limit."""
        if not convolves(part.run.problem):
            return part.quote.workspace
        runs = (run for name, each in draft.runs.items() if name[0] in part.entries for run in each)
        problems = dict.fromkeys(run.problem for run in runs if convolves(run.problem))
        most = self._quotes.uncapped(list(problems))
        return max(most, part.quote.workspace) if most is not None and part.quote.engine else most

    def _lesson(self, draft: Draft) -> Lesson | None:
        """The one that a real run would find."""
        if not self.has_lessons:
            return None
        key = lessons.class_key(draft.entries, draft.size_class, draft.workspace_limit)
        digest = lessons.class_digest(self._target.identity, self._settings, key)
        found = self._target.lessons.get(digest)
        return found if found and found.satisfies(self._settings) else None

    def _forecast(self, draft: Draft, may_compile: bool = False) -> Forecast:
        lesson = self.lesson(draft)
        with suppress(Unknown):
            if lesson and (parts := self._chosen(draft, lesson, may_compile)):
                nbytes, is_exact = layout_of(parts).nbytes, all(part.is_exact for part in parts)
                self._check_arena(draft.program, nbytes, "the chosen plan")
                workspace = max(part.quote.workspace for part in parts)
                return Forecast(draft, parts, nbytes, workspace, [0] * len(draft.entries), is_exact)
        return self._bound(draft, self._is_open(draft))

    def _is_open(self, draft: Draft) -> bool:
        """A stored winner may come from a search, and a bare shape's from countless others."""
        if self._target.offers_vary and not draft.program.packer:
            return True
        return self._settings.tune == "search" or bool(self.lesson(draft))

    def _bound(self, draft: Draft, is_open: bool) -> Forecast:
        return self._class_of(draft).upper_bound(draft, is_open, self.arena_limit)

    def _class_of(self, draft: Draft) -> SizeClass:
        if draft.program.packer is None:
            return SizeClass([draft], self._quotes)
        key = program, top = draft.program, draft.size_class[0]
        if key not in self._classes:
            self._classes[key] = SizeClass(
                self.of_buckets(program, top // 4 + 1, top), self._quotes
            )
        return self._classes[key]

    def _chosen(self, draft: Draft, lesson: Lesson, may_compile: bool) -> list[Part]:
        """As `Chooser.choose` does. Empty where it would tune again. Raises Unknown."""
        shapes = [entry.task.shape for entry in draft.entries]
        for index, solution in enumerate(lesson.solutions):
            plan = lessons.plan_digest(lesson, shapes, draft.workspace_limit, solution)
            if plan in lesson.workspaces:  # so those before it were refused, or put off
                if may_compile and any(s.compiles_each_shape for s in lesson.solutions[:index]):
                    raise Unknown
                return self._parts(draft, solution, lesson.workspaces[plan])
            compiled = lessons.compiled_digests(lesson, shapes, solution)
            if compiled and all(each in lesson.workspaces for each in compiled):
                raise Unknown  # whether a call will find it compiled
        for solution in lesson.solutions:
            if solution.compiles_each_shape:
                if may_compile:
                    raise Unknown
            elif parts := self._parts(draft, solution, None):
                return parts
        return []

    def _parts(self, draft: Draft, solution: Solution, saved: list[int] | None) -> list[Part]:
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
            parts.append(Part(run, entries, Quote(pick.provider, pick.engine, workspace), is_exact))
        return parts
