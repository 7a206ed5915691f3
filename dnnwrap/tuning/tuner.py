"""The choice of candidates: drop those that break a promise, time the rest, keep the best route."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from operator import attrgetter
from typing import NamedTuple

from dnnwrap.base.caches import LRU, Memo
from dnnwrap.base.errors import LimitError
from dnnwrap.base.settings import Settings, format_size
from dnnwrap.lowering.fusion_options import FusionGroup, FusionOption, fusion_options
from dnnwrap.lowering.protocols import Backend, Candidate, Priority
from dnnwrap.lowering.schedule import ScheduleItem
from dnnwrap.lowering.tasks import ConvTask, MapTask, Problem, StatisticsTask
from dnnwrap.tuning.autotune import Ranking, TacticId, Timed, autotune
from dnnwrap.tuning.crowding import crowding_join
from dnnwrap.tuning.reports import RunnerUp
from dnnwrap.tuning.search import search
from dnnwrap.tuning.search_log import SearchLog

_OUTCOMES_REMEMBERED = 1024
_RUNNERS_UP = 3
_LAST_RESORT_COST = 1e6

Culprit = tuple[Problem, str, str]  # with a provider and its engine


class GroupChoice(NamedTuple):
    """A route by name, with a pick for each of its runs."""

    start: int
    kind: str
    picks: tuple[TacticId, ...]


class Partition(NamedTuple):
    legs: tuple[GroupChoice, ...]
    runners_up: tuple[tuple[RunnerUp, ...], ...] = ()  # for each run of each leg, where known

    @property
    def compiled_legs(self) -> list[GroupChoice]:
        return [leg for leg in self.legs if any(pick.compiles_each_shape for pick in leg.picks)]

    @property
    def compiles_each_shape(self) -> bool:
        return bool(self.compiled_legs)

    def runs(
        self, ways: Mapping[tuple[int, str], FusionOption], entries: Sequence[ScheduleItem]
    ) -> list[tuple[GroupChoice, FusionGroup, TacticId]]:
        """Empty unless its legs are among these routes, and lead through the entries uncrowded."""
        found, reached = [], 0
        for leg in self.legs:
            route = ways.get((leg.start, leg.kind))
            runs = route.runs() if route and route.start == reached else ()
            if route is None or not runs or len(runs) != len(leg.picks):
                return []
            reached = route.end
            found += [(leg, run, pick) for run, pick in zip(runs, leg.picks, strict=True)]
        path = [ways[leg.start, leg.kind] for leg in self.legs]
        return found if reached == len(entries) and not crowding_join(entries, path) else []


class _Outcome(NamedTuple):
    winner: TacticId | None
    cost: float  # in seconds, where it was timed
    runners_up: tuple[RunnerUp, ...]
    rejections: Counter[str]


class Tuner:
    def __init__(self, backend: Backend, settings: Settings, log: SearchLog) -> None:
        self.tunings = 0
        self._races = 0
        self._backend = backend
        self._settings = settings
        self._log = log
        self._searches: LRU[tuple[Problem, int, bool], Ranking] = LRU(_OUTCOMES_REMEMBERED)
        self._outcomes: LRU[tuple[Problem, int, bool, bool], _Outcome] = LRU(_OUTCOMES_REMEMBERED)
        self.failures: Memo[Culprit, str] = Memo(_OUTCOMES_REMEMBERED)  # with their reasons

    def drop(self, culprit: Culprit, why: str) -> None:
        """A candidate that failed outside its trial competes no more for that problem."""
        self.failures.remember(culprit, why)
        self._outcomes.clear(lambda key: key[0] == culprit[0])

    def solve(self, entries: Sequence[ScheduleItem], workspace_limit: int) -> list[Partition]:
        """The fastest way; and after it, if that one compiles for each shape, one that does not."""
        if self._settings.tune != "heuristic":
            problems = [run.problem for route in fusion_options(entries) for run in route.runs()]
            for provider in self._backend.providers:
                allowed = [
                    each for each in problems if may_offer(self._settings, provider.name, each)
                ]
                provider.precompile(allowed, workspace_limit)
        races, paths = self._races, self._paths(entries, workspace_limit, may_compile=True)
        if len(entries) not in paths:
            error = self._no_candidate(entries[max(paths)], workspace_limit)
            self._outcomes.clear()  # the cause may pass
            self._searches.clear()
            self.failures.clear()
            raise error
        solutions = [paths[len(entries)][1]]
        if solutions[0].compiles_each_shape:
            paths = self._paths(entries, workspace_limit, may_compile=False)
            cost, solution = paths.get(len(entries), (math.inf, Partition(())))
            if cost < _LAST_RESORT_COST:
                solutions.append(solution)
        self.tunings += self._races > races
        return solutions

    def _paths(
        self, entries: Sequence[ScheduleItem], workspace_limit: int, may_compile: bool
    ) -> dict[int, tuple[float, Partition]]:
        """The cheapest way to each entry that can be reached. That to the end is not crowded."""
        ways = {(route.start, route.kind): route for route in fusion_options(entries)}
        while True:
            best = self._cheapest(ways.values(), workspace_limit, may_compile)
            if len(entries) not in best:
                return best
            path = [ways[leg.start, leg.kind] for leg in best[len(entries)][1].legs]
            if not (join := crowding_join(entries, path)):
                return best
            del ways[join.start, join.kind]

    def _cheapest(
        self, edges: Iterable[FusionOption], workspace_limit: int, may_compile: bool
    ) -> dict[int, tuple[float, Partition]]:
        best: dict[int, tuple[float, Partition]] = {0: (0.0, Partition(()))}
        for start, end, kind, runs, rounds_early in edges:
            handicap = self._backend.early_rounding_handicap if rounds_early else 1
            if start not in best or math.isinf(handicap):
                continue
            (cost, (legs, runners_up)), picks = best[start], []
            for run in runs():
                winner, run_cost, others, _ = self._outcome(run, workspace_limit, may_compile)
                cost += run_cost * handicap
                if winner is None:
                    break
                picks.append(winner)
                runners_up += (others,)
            # A tie goes to the later route, which leaves an epilogue with its convolution.
            if math.isfinite(cost) and cost <= best.get(end, (math.inf,))[0]:
                best[end] = (
                    cost,
                    Partition((*legs, GroupChoice(start, kind, tuple(picks))), runners_up),
                )
        return best

    def _outcome(
        self, run: FusionGroup, workspace_limit: int, may_compile: bool = True
    ) -> _Outcome:
        if not may_compile:
            outcome = self._outcome(run, workspace_limit)
            if not (outcome.winner and outcome.winner.compiles_each_shape):
                return outcome
        key = (run.problem, workspace_limit, run.is_replayed, may_compile)
        return self._outcomes.get(key) or self._outcomes.add(key, self._contest(*key))

    def _contest(
        self, problem: Problem, workspace_limit: int, replayed: bool, may_compile: bool
    ) -> _Outcome:
        offers = [
            candidate
            for provider in self._backend.providers
            if may_offer(self._settings, provider.name, problem)
            for candidate in provider.candidates(problem, workspace_limit)
            if may_compile or not candidate.restore
        ]
        offers = [each for each in offers if not self._has_failed(problem, each)]
        offers.sort(key=attrgetter("priority"))
        contenders = [offer for offer in offers if offer.priority is not Priority.LAST_RESORT]
        if not contenders:
            ranked, rejections = Ranking([], Counter())
        elif isinstance(problem[0], MapTask):  # every route has it, and one way to run it
            ranked, rejections = Ranking([Timed(TacticId.of(contenders[0]), 0.0)], Counter())
        elif self._settings.tune == "search" and _can_be_searched(problem):
            ranked, rejections = self._search(problem, workspace_limit, replayed, contenders)
            ranked = [each for each in ranked if may_compile or not each.pick.compiles_each_shape]
        else:
            is_timed = self._settings.tune != "heuristic"
            self._races += is_timed
            ranked, rejections = autotune(
                self._backend, self._settings, problem, replayed, contenders, is_timed
            )
        ranked = [each for each in ranked if not self._has_failed(problem, each.pick)]
        rejections += Counter(why for (of, *_), why in self.failures.items() if of == problem)
        if ranked:
            (winner, cost), *others = ranked[: 1 + _RUNNERS_UP]
            runners_up = tuple(
                RunnerUp(pick.provider, pick.engine, seconds / cost) for pick, seconds in others
            )
            return _Outcome(winner, cost, runners_up, rejections)
        if len(offers) == len(contenders):
            return _Outcome(None, math.inf, (), rejections)
        return _Outcome(TacticId.of(offers[len(contenders)]), _LAST_RESORT_COST, (), rejections)

    def _has_failed(self, problem: Problem, way: Candidate | TacticId) -> bool:
        return (problem, way.provider, way.engine) in self.failures

    def _search(
        self, problem: Problem, workspace_limit: int, replayed: bool, offers: list[Candidate]
    ) -> Ranking:
        """One search gives the best of all, and the best that does not compile for each shape."""
        key = (problem, workspace_limit, replayed)
        if known := self._searches.get(key):
            return known
        self._races += 1
        ranking = search(self._backend, self._settings, *key, offers, self._log)
        return self._searches.add(key, ranking)

    def _no_candidate(self, entry: ScheduleItem, workspace_limit: int) -> LimitError:
        rejections = self._outcome(FusionGroup((entry,)), workspace_limit).rejections
        common = rejections.most_common(5)
        reasons = "".join(f" {count} dropped: {why.rstrip('.')}." for why, count in common)
        return LimitError(
            f"layer {entry.layer!r}: nothing in providers={list(self._settings.providers)} runs "
            f"its {entry.task.dtype} {' + '.join(entry.labels)} on {tuple(entry.task.shape)} "
            f"within {format_size(workspace_limit)} of workspace.{reasons} Allow more providers, "
            "or raise workspace_limit and arena_limit."
        )


def convolves(problem: Problem) -> bool:
    return any(isinstance(task, ConvTask) for task in problem)


def _can_be_searched(problem: Problem) -> bool:
    """A search checks one result only."""
    return convolves(problem) and not isinstance(problem[-1], StatisticsTask)


def may_offer(settings: Settings, provider: str, problem: Problem) -> bool:
    """The setting pins who convolves. Packing and epilogues are needed whoever does."""
    return provider in settings.providers or not convolves(problem)
