"""Finding each fusion group's fastest candidate, and from those a schedule's best partition."""

import math
from collections import Counter
from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import NamedTuple

from dnnwrap.base.caches import LRU, Memo
from dnnwrap.base.errors import LimitError
from dnnwrap.base.settings import Settings, format_size
from dnnwrap.lowering.fusion_options import FusionGroup, FusionOption
from dnnwrap.lowering.protocols import Backend, Candidate, Priority
from dnnwrap.lowering.schedule import ScheduleItem
from dnnwrap.lowering.tasks import Problem, convolves
from dnnwrap.tuning import records
from dnnwrap.tuning.autotune import UNTIMED_COSTS, Ranking, TacticId, Timed, autotune
from dnnwrap.tuning.check import can_check
from dnnwrap.tuning.partition import FusionOptions, GroupChoice, Partition, Price
from dnnwrap.tuning.records import GroupRecord, GroupRecords
from dnnwrap.tuning.reports import RunnerUp
from dnnwrap.tuning.search import search
from dnnwrap.tuning.search_log import SearchLog
from dnnwrap.tuning.store import Store

_OUTCOMES_REMEMBERED = 1024
_RUNNERS_UP = 3
_SUBSTITUTE_TRIAL_BYTES = 1 << 20

Culprit = tuple[Problem, str, str]  # with a provider and its engine


class Tuned(NamedTuple):
    """The fastest partition; and after it, if that compiles for each shape, one that does not."""

    partitions: list[Partition]
    groups: dict[str, GroupRecord]  # those that they rest on, by digest


class _Question(NamedTuple):
    problem: Problem
    workspace_limit: int
    is_replayed: bool
    may_compile: bool


class _Outcome(NamedTuple):
    ranked: list[Timed]  # the winner first, in seconds where it was timed
    rejections: Counter[str]
    record: tuple[str, GroupRecord] | None = None


class Tuner:
    def __init__(self, backend: Backend, settings: Settings, store: Store, log: SearchLog) -> None:
        self.tunings = 0
        self.failures: Memo[Culprit, str] = Memo(_OUTCOMES_REMEMBERED)  # with their reasons
        self._benchmarks = 0
        self._backend, self._settings, self._log = backend, settings, log
        self._providers = {provider.name: provider for provider in backend.providers}
        self._records = GroupRecords(store)
        self._searches: LRU[tuple[Problem, int, bool], Ranking] = LRU(_OUTCOMES_REMEMBERED)
        self._outcomes: LRU[_Question, _Outcome] = LRU(_OUTCOMES_REMEMBERED)

    def drop(self, culprit: Culprit, why: str) -> None:
        """A candidate that failed outside its trial competes no more for that problem."""
        self.failures.remember(culprit, why)
        self._outcomes.clear(lambda question: question.problem == culprit[0])

    def tune(self, options: FusionOptions, workspace_limit: int, reuses: bool) -> Tuned:
        """With `reuses`, a group that any program has tuned before starts from its record."""
        is_timed, benchmarks = self._settings.tune != "heuristic", self._benchmarks
        if is_timed:
            self._precompile(options, workspace_limit)
        groups: dict[str, GroupRecord] = {}

        def outcome(group: FusionGroup, may_compile: bool = True) -> _Outcome:
            if not may_compile:
                free = outcome(group)
                if not (free.ranked and free.ranked[0].tactic.compiles_each_shape):
                    return free
            question = _Question(group.problem, workspace_limit, group.is_replayed, may_compile)
            found = self._outcomes.get(question)
            found = found or self._outcomes.add(question, self._answer(question, reuses))
            groups.update([found.record] if found.record else [])
            return found

        def price(option: FusionOption, may_compile: bool = True) -> Price | None:
            if not self._may_win(options, option):
                return None
            return self._price(partial(outcome, may_compile=may_compile), option)

        least = 0 if is_timed else UNTIMED_COSTS[Priority.NORMAL]
        best, _, reached = options.cheapest(price, least)
        if best is None:
            item = options.items[reached]
            rejections = outcome(FusionGroup((item,))).rejections
            self._outcomes.clear()  # the cause may pass
            self._searches.clear()
            self.failures.clear()
            raise self._no_candidate(item, workspace_limit, rejections)
        partitions = [best]
        if best.compiles_each_shape:
            fallback, cost, _ = options.cheapest(partial(price, may_compile=False), least)
            if fallback and cost < UNTIMED_COSTS[Priority.LAST_RESORT]:
                partitions.append(fallback)
        self.tunings += self._benchmarks > benchmarks
        return Tuned(partitions, groups)

    def substitute(
        self, options: FusionOptions, kept: Collection[GroupChoice], workspace_limit: int
    ) -> Partition | None:
        """A partition with these choices, and between them the first candidates that work."""
        tactics = {choice[:2]: choice.tactics for choice in kept}
        spans = map(options.by_name.__getitem__, tactics)
        covered = {index for each in spans for index in range(each.start, each.end)}

        def outcome(group: FusionGroup) -> _Outcome:
            question = _Question(group.problem, workspace_limit, group.is_replayed, True)
            contenders, last_resort = self._offers(question)
            workspace = max((each.workspace for each in contenders), default=0)
            small = replace(self._settings, arena_limit=workspace + _SUBSTITUTE_TRIAL_BYTES)
            ranked, rejections = self._first_working(question, contenders, small)
            return _Outcome(ranked or last_resort, rejections)

        def price(option: FusionOption) -> Price | None:
            if (option.start, option.kind) in tactics:
                return Price(0, tactics[option.start, option.kind])
            is_open = covered.isdisjoint(range(option.start, option.end))
            return self._price(outcome, option) if is_open else None

        found = options.cheapest(price).partition
        return found and Partition(found.choices)

    def _may_win(self, options: FusionOptions, option: FusionOption) -> bool:
        """A separate epilogue must halve the time, and costs our kernels far less than that."""
        problem, kernels = (options.items[option.start].task,), self._providers.get("kernels")
        if not (option.rounds_early and kernels and may_offer(self._settings, "kernels", problem)):
            return True
        return all(each.priority is Priority.LAST_RESORT for each in kernels.candidates(problem, 0))

    def _precompile(self, options: FusionOptions, workspace_limit: int) -> None:
        wanted = [each for each in options.by_name.values() if self._may_win(options, each)]
        problems = dict.fromkeys(group.problem for each in wanted for group in each.groups())
        for provider in self._backend.providers:
            allowed = [each for each in problems if may_offer(self._settings, provider.name, each)]
            provider.precompile(allowed, workspace_limit)

    def _price(
        self, outcome: Callable[[FusionGroup], _Outcome], option: FusionOption
    ) -> Price | None:
        handicap = self._backend.early_rounding_handicap if option.rounds_early else 1
        if math.isinf(handicap):
            return None
        cost, tactics, runners_up = 0.0, [], []
        for group in option.groups():
            if not (ranked := outcome(group).ranked):
                return None
            (winner, seconds), *others = ranked
            cost += seconds * handicap + self._backend.launch_seconds
            tactics.append(winner)
            runners_up.append(tuple(RunnerUp(*each[:2], time / seconds) for each, time in others))
        return Price(cost, tuple(tactics), tuple(runners_up))

    def _offers(self, question: _Question) -> tuple[list[Candidate], list[Timed]]:
        """The candidates that compete, and what runs if none of them works."""
        problem, workspace_limit, _, may_compile = question
        offers = [
            candidate
            for provider in self._backend.providers
            if may_offer(self._settings, provider.name, problem)
            for candidate in provider.candidates(problem, workspace_limit)
            if (may_compile or not candidate.restore) and not self._has_failed(problem, candidate)
        ]
        offers.sort(key=attrgetter("priority"))
        contenders = [offer for offer in offers if offer.priority is not Priority.LAST_RESORT]
        rest = offers[len(contenders) :][:1]
        return contenders, [Timed(TacticId.of(each), UNTIMED_COSTS[each.priority]) for each in rest]

    def _answer(self, question: _Question, reuses: bool) -> _Outcome:
        problem, settings, record = question.problem, self._settings, None
        contenders, last_resort = self._offers(question)
        if settings.tune == "heuristic" or not contenders:
            ranked, rejections = self._first_working(question, contenders, settings)
        elif not problem[0].op.is_timed:  # every partition has it, and one way to run it
            ranked, rejections = [Timed(TacticId.of(contenders[0]), 0.0)], Counter()
        else:
            digest = records.group_digest(self._backend.identity, settings, *question)
            known = self._records.get(digest) if reuses else None
            reused = self._reused(question, contenders, known) if known else []
            ranked, rejections = (
                (reused, Counter()) if reused else self._timed(question, contenders)
            )
            ranked = [each for each in ranked if not self._has_failed(problem, each.tactic)]
            if ranked := ranked[: 1 + _RUNNERS_UP]:
                record = digest, self._records.add(digest, GroupRecord(problem[0].shape, ranked))
        rejections += Counter(why for (of, *_), why in self.failures.items() if of == problem)
        return _Outcome(ranked or last_resort, rejections, record)

    def _first_working(
        self, question: _Question, offers: list[Candidate], settings: Settings
    ) -> Ranking:
        if not offers or not question.problem[0].op.is_timed:
            return Ranking([Timed(TacticId.of(each), 1.0) for each in offers[:1]], Counter())
        problem, _, is_replayed, _ = question
        return autotune(self._backend, settings, problem, is_replayed, offers, is_timed=False)

    def _timed(self, question: _Question, offers: list[Candidate]) -> Ranking:
        problem, _, is_replayed, may_compile = question
        if self._settings.tune != "search" or not (convolves(problem) and can_check(problem)):
            self._benchmarks += 1
            return autotune(self._backend, self._settings, problem, is_replayed, offers, True)
        # One search gives the best of all, and the best that does not compile for each shape.
        key = question[:3]
        if (found := self._searches.get(key)) is None:
            self._benchmarks += 1
            found = search(self._backend, self._settings, *key, offers, self._log)
            self._searches.add(key, found)
        allowed = [
            each for each in found.ranked if may_compile or not each.tactic.compiles_each_shape
        ]
        return Ranking(allowed, found.rejections.copy())

    def _reused(
        self, question: _Question, offers: list[Candidate], known: GroupRecord
    ) -> list[Timed]:
        """A record's finalists, timed again if it is of another shape. Empty if it does not serve.

        Outside a search its winner must be on offer here, since an audit's bound covers only those.
        """
        problem, workspace_limit, is_replayed, _ = question
        usable = {TacticId.of(offer): offer for offer in offers}
        with ExitStack() as owner:
            for tactic, _ in known.ranked if self._settings.tune == "search" else ():
                provider = self._providers.get(tactic.provider)
                if provider and tactic not in usable and not self._has_failed(problem, tactic):
                    found = provider.lookup(owner, problem, tactic.engine, workspace_limit)
                    usable |= {tactic: found} if found else {}
            if known.ranked[0].tactic not in usable:
                return []
            finalists = [each for each in known.ranked if each.tactic in usable]
            if known.shape == problem[0].shape:
                return finalists
            self._benchmarks += 1
            again = [usable[each.tactic] for each in finalists]
            return autotune(self._backend, self._settings, problem, is_replayed, again, True).ranked

    def _has_failed(self, problem: Problem, tactic: Candidate | TacticId) -> bool:
        return bool(self.failures) and (problem, tactic.provider, tactic.engine) in self.failures

    def _no_candidate(
        self, item: ScheduleItem, workspace_limit: int, rejections: Counter[str]
    ) -> LimitError:
        common, labels = rejections.most_common(5), item.labels + item.epilogue_labels
        reasons = "".join(f" {count} dropped: {why.rstrip('.')}." for why, count in common)
        return LimitError(
            f"layer {item.layer!r}: nothing in providers={list(self._settings.providers)} runs "
            f"its {item.task.dtype} {' + '.join(labels)} on {tuple(item.task.shape)} "
            f"within {format_size(workspace_limit)} of workspace.{reasons} Allow more providers, "
            "or raise workspace_limit and arena_limit."
        )


def may_offer(settings: Settings, provider: str, problem: Problem) -> bool:
    """The setting pins who convolves. Packing and epilogues are needed whoever does."""
    return provider in settings.providers or not convolves(problem)
