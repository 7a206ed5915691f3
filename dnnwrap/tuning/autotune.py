"""Timing the candidates for one problem against each other, as they were offered."""

import os
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import islice
from operator import itemgetter
from typing import NamedTuple

from dnnwrap.base.settings import Settings
from dnnwrap.lowering.protocols import Backend, Candidate, Executable, Launch, Priority, Rejected
from dnnwrap.lowering.tasks import Problem
from dnnwrap.tuning.benchmark_inputs import BenchmarkInputs, activation_bytes, shrunk_to_fit
from dnnwrap.tuning.timing import benchmark, first_times, is_far_behind

# With no times, the fewest launches win, but one saved does not pay for one of low priority.
UNTIMED_COSTS = {Priority.NORMAL: 1.0, Priority.LOW: 2.5, Priority.LAST_RESORT: 1e6}
_LEADERS = 6  # of a series, whose rest is built and timed only if these are not far behind


class TacticId(NamedTuple):
    """A candidate by name."""

    provider: str
    engine: str
    compiles_each_shape: bool

    @classmethod
    def of(cls, candidate: Candidate) -> "TacticId":
        return cls(candidate.provider, candidate.engine, bool(candidate.restore))


class Timed(NamedTuple):
    tactic: TacticId
    seconds: float


class Ranking(NamedTuple):
    ranked: list[Timed]  # the winner first; empty if nothing works
    rejections: Counter[str]


class _Contender(NamedTuple):
    offer: Candidate
    executable: Executable
    launch: Launch


def autotune(
    backend: Backend,
    settings: Settings,
    problem: Problem,
    replayed: bool,
    offers: list[Candidate],
    is_timed: bool,
) -> Ranking:
    """The fastest offer that passes its check, then the slower ones, which need not be checked."""
    workspace = max(offer.workspace for offer in offers)
    tried = shrunk_to_fit(problem, min(settings.arena_limit - workspace, backend.trial_limit))
    providers = {provider.name: provider for provider in backend.providers}
    rejections: Counter[str] = Counter()
    backend.synchronize()  # earlier work would be timed too
    with ExitStack() as owner:
        stand_ins = {offer: offer for offer in offers if tried == problem}
        for offer in offers if tried != problem else ():
            if found := providers[offer.provider].lookup(owner, tried, offer.engine, workspace):
                stand_ins[offer] = found
        inputs = BenchmarkInputs(backend, owner, tried, workspace)
        held = owner.enter_context(ExitStack())
        running = partial(_running, backend, held, inputs, rejections, ahead=is_timed)
        owner.callback(backend.synchronize)

        def passes(contender: _Contender) -> bool:
            with _counting(rejections):
                if verify := contender.executable.verify:
                    verify(inputs.tensors, inputs.workspace_slot, inputs.addresses)
                return True
            return False

        if not is_timed:
            first = (each.offer for each in islice(filter(passes, running(stand_ins)), 1))
            ranked = [Timed(TacticId.of(each), UNTIMED_COSTS[each.priority]) for each in first]
            return Ranking(ranked, rejections)
        leaders = _leaders(stand_ins)
        contenders = list(running(leaders))
        known = first_times(backend, [each.launch for each in contenders], inputs.addresses)
        lost = _lost_series(contenders, known)
        rest = {k: v for k, v in stand_ins.items() if k not in leaders and k.series not in lost}
        contenders += running(rest)
        launches = [contender.launch for contender in contenders]
        seconds = benchmark(backend, launches, inputs.addresses, replayed, known)
        order = sorted(zip(contenders, seconds, strict=True), key=itemgetter(1))
        while order and not passes(order[0][0]):
            del order[0]
    scale = activation_bytes(problem) / activation_bytes(tried)
    return Ranking(
        [Timed(TacticId.of(each.offer), max(time * scale, 1e-9)) for each, time in order],
        rejections,
    )


def _leaders(stand_ins: dict[Candidate, Candidate]) -> dict[Candidate, Candidate]:
    leaders, places = {}, Counter[str | None]()
    for offer, stand_in in stand_ins.items():
        places[offer.series] += 1
        if offer.series is None or places[offer.series] <= _LEADERS:
            leaders[offer] = stand_in
    return leaders


def _lost_series(contenders: list[_Contender], seconds: list[float]) -> set[str | None]:
    timed = [(each.offer.series, time) for each, time in zip(contenders, seconds, strict=True)]
    close = {series for series, time in timed if not is_far_behind(time, min(seconds))}
    return {series for series, _ in timed} - close


def _running(
    backend: Backend,
    owner: ExitStack,
    inputs: BenchmarkInputs,
    rejections: Counter[str],
    stand_ins: dict[Candidate, Candidate],
    ahead: bool,
) -> Iterator[_Contender]:
    """Build and launch each on demand. Where all will be wanted, slow builds start ahead."""
    owners = {offer: owner.enter_context(ExitStack()) for offer in stand_ins}
    pool = ThreadPoolExecutor(os.cpu_count(), initializer=backend.adopt_thread)
    owner.callback(pool.shutdown, cancel_futures=True)
    started = {
        offer: pool.submit(stand_in.build, owners[offer])
        for offer, stand_in in stand_ins.items()
        if stand_in.compiles and ahead
    }
    for offer, stand_in in stand_ins.items():
        with _counting(rejections):
            built = started[offer].result() if offer in started else stand_in.build(owners[offer])
            built.validate(backend.stream)
            launch = (built.bind_overlapped or built.bind)(inputs.tensors, inputs.workspace_slot)
            launch(inputs.addresses, backend.stream)
            yield _Contender(offer, built, launch)


@contextmanager
def _counting(rejections: Counter[str]) -> Iterator[None]:
    try:
        yield
    except Rejected as rejection:
        rejections[str(rejection)] += 1
