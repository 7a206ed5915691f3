"""The choice of candidates: drop those that break a promise, time the rest, keep the best route."""

import math
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import repeat
from operator import attrgetter, itemgetter
from typing import NamedTuple

from dnnwrap.errors import LimitError
from dnnwrap.planning.lru import LRU
from dnnwrap.planning.protocols import (
    Backend,
    Candidate,
    Launch,
    Operation,
    Prospect,
    Provider,
    Rejected,
)
from dnnwrap.planning.routes import Run, routes
from dnnwrap.planning.schedule import Entry
from dnnwrap.planning.tasks import ConvTask, Problem
from dnnwrap.planning.timing import race
from dnnwrap.planning.trial import Trial, activation_bytes, shrunk_to_fit
from dnnwrap.settings import Settings, format_size

_OUTCOMES_REMEMBERED = 1024
_UNTIMED_COST = 1.0  # with no times, the route with the fewest launches wins
_LAST_RESORT_COST = 1e6


class Pick(NamedTuple):
    """A candidate by name."""

    provider: str
    engine: str
    compiles_each_shape: bool


class Leg(NamedTuple):
    """A route by name, with a pick for each of its runs."""

    start: int
    kind: str
    picks: tuple[Pick, ...]


Solution = tuple[Leg, ...]


class _Contender(NamedTuple):
    offer: Candidate
    operation: Operation
    launch: Launch


class _Outcome(NamedTuple):
    winner: Pick | None
    cost: float  # in seconds, where it was timed
    rejections: Counter[str]


class Tuner:
    def __init__(self, backend: Backend, settings: Settings) -> None:
        self.tunings = 0
        self._races = 0
        self._backend = backend
        self._settings = settings
        self._outcomes: LRU[tuple[Problem, int, bool, bool], _Outcome] = LRU(_OUTCOMES_REMEMBERED)

    def solve(self, entries: Sequence[Entry], workspace_limit: int) -> list[Solution]:
        """The fastest way; and after it, if that one compiles for each shape, one that does not."""
        races, paths = self._races, self._paths(entries, workspace_limit, may_compile=True)
        if len(entries) not in paths:
            raise self._no_candidate(entries[max(paths)], workspace_limit)
        solutions = [paths[len(entries)][1]]
        if any(pick.compiles_each_shape for leg in solutions[0] for pick in leg.picks):
            paths = self._paths(entries, workspace_limit, may_compile=False)
            cost, solution = paths.get(len(entries), (math.inf, ()))
            if cost < _LAST_RESORT_COST:
                solutions.append(solution)
        self.tunings += self._races > races
        return solutions

    def _paths(
        self, entries: Sequence[Entry], workspace_limit: int, may_compile: bool
    ) -> dict[int, tuple[float, Solution]]:
        """The cheapest way to each entry that can be reached. The edges are routes."""
        best: dict[int, tuple[float, Solution]] = {0: (0.0, ())}
        for start, end, kind, runs, rounds_early in routes(entries):
            handicap = self._backend.early_rounding_handicap if rounds_early else 1
            if start not in best or math.isinf(handicap):
                continue
            (cost, legs), picks = best[start], []
            for run in runs():
                winner, run_cost, _ = self._outcome(run, workspace_limit, may_compile)
                cost += run_cost * handicap
                if winner is None:
                    break
                picks.append(winner)
            # A tie goes to the later route, which leaves an epilogue with its convolution.
            if math.isfinite(cost) and cost <= best.get(end, (math.inf,))[0]:
                best[end] = cost, (*legs, Leg(start, kind, tuple(picks)))
        return best

    def _outcome(self, run: Run, workspace_limit: int, may_compile: bool = True) -> _Outcome:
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
            for provider in self._providers(problem).values()
            for candidate in provider.candidates(problem, workspace_limit)
            if may_compile or not candidate.restore
        ]
        offers.sort(key=attrgetter("prospect"))
        rejections: Counter[str] = Counter()
        contenders = [offer for offer in offers if offer.prospect is not Prospect.LAST_RESORT]
        best = self._best(problem, contenders, replayed, rejections) if contenders else None
        if best is None and len(offers) == len(contenders):
            return _Outcome(None, math.inf, rejections)
        winner, cost = best or (offers[len(contenders)], _LAST_RESORT_COST)
        return _Outcome(
            Pick(winner.provider, winner.engine, bool(winner.restore)), cost, rejections
        )

    def _providers(self, problem: Problem) -> dict[str, Provider]:
        # The setting pins who convolves. Packing and epilogues are needed whoever does.
        is_pinned = any(isinstance(task, ConvTask) for task in problem)
        return {
            provider.name: provider
            for provider in self._backend.providers
            if provider.name in self._settings.providers or not is_pinned
        }

    def _best(
        self, problem: Problem, offers: list[Candidate], replayed: bool, rejections: Counter[str]
    ) -> tuple[Candidate, float] | None:
        """The fastest offer that passes its check. Slower ones need not be checked."""
        workspace = max(offer.workspace for offer in offers)
        room = min(self._settings.arena_limit - workspace, self._backend.trial_limit)
        tried = shrunk_to_fit(problem, room)
        providers = self._providers(problem)
        self._backend.synchronize()  # earlier work would be timed too
        with ExitStack() as owner:
            stand_ins = {offer: offer for offer in offers if tried == problem}
            for offer in offers if tried != problem else ():
                if found := providers[offer.provider].recall(owner, tried, offer.engine, workspace):
                    stand_ins[offer] = found
            trial = Trial(self._backend, owner, tried, workspace)
            running = self._running(owner.enter_context(ExitStack()), trial, stand_ins, rejections)
            owner.callback(self._backend.synchronize)
            ranked: Iterable[tuple[_Contender, float]] = zip(running, repeat(_UNTIMED_COST))
            if self._settings.tune != "heuristic" and (field := list(running)):
                self._races += 1
                launches = [contender.launch for contender in field]
                scale = activation_bytes(problem) / activation_bytes(tried)
                seconds = race(self._backend, launches, trial.addresses, replayed)
                ranked = sorted(
                    zip(field, (s * scale for s in seconds), strict=True), key=itemgetter(1)
                )
            for (offer, operation, _), cost in ranked:
                with _counting(rejections):
                    if operation.verify:
                        operation.verify(trial.places, trial.workspace_slot, trial.addresses)
                    return offer, cost
        return None

    def _running(
        self,
        owner: ExitStack,
        trial: Trial,
        stand_ins: dict[Candidate, Candidate],
        rejections: Counter[str],
    ) -> Iterator[_Contender]:
        """Build and launch each on demand. Where all will be wanted, slow builds start ahead."""
        owners = {offer: owner.enter_context(ExitStack()) for offer in stand_ins}
        pool = ThreadPoolExecutor(os.cpu_count(), initializer=self._backend.adopt_thread)
        owner.callback(pool.shutdown, cancel_futures=True)
        ahead = {
            offer: pool.submit(stand_in.build, owners[offer])
            for offer, stand_in in stand_ins.items()
            if stand_in.compiles and self._settings.tune != "heuristic"
        }
        for offer, stand_in in stand_ins.items():
            with _counting(rejections):
                built = ahead[offer].result() if offer in ahead else stand_in.build(owners[offer])
                launch = built.bind(trial.places, trial.workspace_slot)
                launch(trial.addresses, self._backend.stream)
                yield _Contender(offer, built, launch)

    def _no_candidate(self, entry: Entry, workspace_limit: int) -> LimitError:
        rejections = self._outcome(Run((entry,)), workspace_limit).rejections
        reasons = "".join(f" {count} dropped: {why}." for why, count in rejections.most_common(5))
        return LimitError(
            f"layer {entry.layer!r}: nothing in providers={list(self._settings.providers)} runs "
            f"its {entry.task.dtype} {' + '.join(entry.labels)} on {tuple(entry.task.shape)} "
            f"within {format_size(workspace_limit)} of workspace.{reasons} Allow more providers, "
            "or raise workspace_limit and arena_limit."
        )


@contextmanager
def _counting(rejections: Counter[str]) -> Iterator[None]:
    try:
        yield
    except Rejected as rejection:
        rejections[str(rejection)] += 1
