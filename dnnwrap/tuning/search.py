"""An evolutionary search for one problem, in which no time counts before its result is checked."""

import math
import os
import random
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

from dnnwrap.base.errors import DeviceError
from dnnwrap.base.settings import Settings
from dnnwrap.lowering.protocols import Backend, Candidate, Executable, Launch, OutOfMemory
from dnnwrap.lowering.tasks import Problem, Task
from dnnwrap.tuning.autotune import Ranking, TacticId, Timed
from dnnwrap.tuning.benchmark_inputs import (
    BenchmarkInputs,
    activation_bytes,
    bytes_with_links,
    shrunk_to_fit,
)
from dnnwrap.tuning.check import Check, Wrong
from dnnwrap.tuning.evolution import Member, offspring
from dnnwrap.tuning.search_log import FAILED, OK, WRONG, Result, SearchLog
from dnnwrap.tuning.store import key_digest
from dnnwrap.tuning.timing import benchmark

_GENERATION, _FINALISTS = 8, 4
_ATTEMPTS = 512  # at breeding one generation, since most of cuDNN's settings are invalid

_Name = tuple[str, str]  # a provider, and its engine


class _Proposal(NamedTuple):
    tactic: TacticId
    stand_in: Candidate  # for the size that is tried
    owner: ExitStack


class _Checked(NamedTuple):
    """A candidate that this process has built and checked."""

    tactic: TacticId
    launch: Launch
    owner: ExitStack


def search(
    backend: Backend,
    settings: Settings,
    problem: Problem,
    workspace_limit: int,
    replayed: bool,
    offers: Sequence[Candidate],
    log: SearchLog,
) -> Ranking:
    """The finalists among the offers and `search_trials` other settings of their knobs."""
    backend.synchronize()  # earlier work would be timed too
    with ExitStack() as owner:
        state = _Search(backend, owner, settings, problem, workspace_limit, replayed, offers, log)
        owner.callback(backend.synchronize)
        state.try_offers()
        state.evolve(settings.search_trials)
        return state.final()


class _Search:
    def __init__(
        self,
        backend: Backend,
        owner: ExitStack,
        settings: Settings,
        problem: Problem,
        workspace_limit: int,
        replayed: bool,
        offers: Sequence[Candidate],
        log: SearchLog,
    ) -> None:
        self._backend = backend
        self._providers = {provider.name: provider for provider in backend.providers}
        self._problem = problem
        self._limit = workspace_limit
        self._replayed = replayed
        self._offers = {(offer.provider, offer.engine): offer for offer in offers}
        self._log = log
        self._digest = key_digest(
            (backend.identity, settings.allow_tf32, problem, workspace_limit, replayed)
        )
        self._about = {"device": backend.identity[0], "problem": " + ".join(map(_told, problem))}

        room = min(settings.arena_limit - workspace_limit, backend.trial_limit)
        tried = shrunk_to_fit(problem, room, bytes_with_links)
        self._scale = activation_bytes(problem) / activation_bytes(tried)
        self._inputs = BenchmarkInputs(backend, owner, tried, workspace_limit)
        self._check = Check(backend, self._inputs, workspace_limit, settings.allow_tf32)
        self._held = owner.enter_context(ExitStack())

        self._results: dict[_Name, Result] = {}
        self._members: dict[_Name, Member | None] = {}  # None for an engine without knobs
        self._checked: dict[_Name, _Checked] = {}
        self._founders = list(filter(None, map(self._member, self._offers)))
        for result in log.results(self._digest):
            if self._is_eligible(name := (result.provider, result.engine)):
                self._results[name] = result

    def try_offers(self) -> None:
        untried = (name for name in self._offers if name not in self._results)
        self._run(list(filter(None, map(self._proposal, untried))))

    def evolve(self, trials: int) -> None:
        # An offer may leave its knobs out of its name.
        seen = {(each.provider, each.space.name(each.space.setting)) for each in self._founders}
        rng = random.Random(f"{self._digest} {len(self._results)}")
        while (left := trials - len(self._results.keys() - self._offers.keys())) > 0:
            members = [
                member._replace(seconds=result.seconds or math.inf)
                for name, result in self._results.items()
                if (member := self._member(name))
            ]
            generation: list[_Proposal] = []
            for name in offspring(members, rng, _ATTEMPTS):
                if name not in seen and name not in self._results and name not in self._offers:
                    seen.add(name)
                    generation += filter(None, [self._proposal(name)])
                    if len(generation) == min(left, _GENERATION):
                        break
            if not generation:
                return
            self._run(generation)

    def final(self) -> Ranking:
        """Time the fastest again, since their times were taken apart, and maybe not here."""
        finalists: list[_Checked] = []
        for name in self._fastest():
            is_full = len(finalists) >= _FINALISTS
            # A new shape needs one that does not compile, however far behind that is.
            if is_full and not all(each.tactic.compiles_each_shape for each in finalists):
                break
            checked = self._checked.get(name)
            proposal = None if checked else self._proposal(name)
            found = checked or proposal
            if not found or (is_full and found.tactic.compiles_each_shape):
                continue
            if proposal:
                self._attempt(proposal, partial(proposal.stand_in.build, proposal.owner), False)
            finalists += filter(None, [self._checked.get(name)])
        seconds = self._benchmark([each.launch for each in finalists]) if finalists else []
        ranked = map(Timed, (each.tactic for each in finalists), seconds)
        rejections = Counter(each.reason for each in self._results.values() if each.reason)
        return Ranking(sorted(ranked, key=attrgetter("seconds")), rejections)

    def _member(self, name: _Name) -> Member | None:
        if name not in self._members:
            provider = self._providers.get(name[0])
            space = provider.space(self._inputs.problem, name[1]) if provider else None
            self._members[name] = Member(name[0], space) if space else None
        return self._members[name]

    def _is_eligible(self, name: _Name) -> bool:
        """A logged name could be anything, but only an offer's kin keep the numeric promises."""
        if name in self._offers:
            return True
        founders = [each for each in self._founders if each.provider == name[0]]
        member = self._member(name) if founders else None
        return member is not None and any(map(member.is_kin, founders))

    def _proposal(self, name: _Name) -> _Proposal | None:
        """None unless it is valid both at the real size and at the size that is tried."""
        lookup, tried = self._providers[name[0]].lookup, self._inputs.problem
        with ExitStack() as owner:
            real = self._offers.get(name) or lookup(owner, self._problem, name[1], self._limit)
            stand_in = real
            if real and tried != self._problem:
                stand_in = lookup(owner, tried, name[1], self._limit)
            if not (real and stand_in):
                return None
            tactic = TacticId(*name, bool(real.restore))
            return _Proposal(tactic, stand_in, self._held.enter_context(owner.pop_all()))

    def _run(self, generation: Sequence[_Proposal]) -> None:
        builds = [partial(each.stand_in.build, each.owner) for each in generation]
        # Every build ends before anything is timed, which a busy host would disturb.
        pool = ThreadPoolExecutor(os.cpu_count(), initializer=self._backend.adopt_thread)
        try:
            ready: list[Callable[[], Executable]] = [
                pool.submit(build).result if proposal.stand_in.compiles else build
                for proposal, build in zip(generation, builds, strict=True)
            ]
            pool.shutdown()
        finally:
            pool.shutdown(cancel_futures=True)  # if that wait was interrupted
        for proposal, build in zip(generation, ready, strict=True):
            self._attempt(proposal, build, True)
        for name in self._checked.keys() - self._fastest()[:_FINALISTS]:
            self._checked.pop(name).owner.close()

    def _attempt(self, proposal: _Proposal, build: Callable[[], Executable], is_new: bool) -> None:
        """Check a candidate, and time it if it has no time yet."""
        inputs, name = self._inputs, proposal.tactic[:2]
        try:
            executable = build()
            executable.validate(self._backend.stream)
            bind = executable.bind_overlapped or executable.bind
            launch = bind(inputs.tensors, inputs.workspace_slot)
            self._check.vet(executable, launch, proposal.stand_in.workspace)
            seconds = self._benchmark([launch])[0] if is_new else None
        except OutOfMemory:
            raise
        # A new setting may also fail to compile or to load, which is not a rejection elsewhere.
        except DeviceError as error:
            status = WRONG if isinstance(error, Wrong) else FAILED
            self._record(Result(*name, status, reason=str(error) or status))
            self._require_a_device(name)
            proposal.owner.close()
            return
        self._checked[name] = _Checked(proposal.tactic, launch, proposal.owner)
        if is_new:
            self._record(Result(*name, OK, seconds))

    def _require_a_device(self, name: _Name) -> None:
        """After a fault such as a wild address, every later trial would be blamed too."""
        try:
            self._backend.synchronize()
        except DeviceError as error:
            message = (
                f"trying {' '.join(name)} on {self._about['problem']} left {self._backend.name} "
                f"unusable: {error} Search again in a new process, which resumes after that trial."
            )
            # Every release on the way out fails too, and the last one's error replaces this.
            warnings.warn(message, RuntimeWarning, stacklevel=1)
            raise DeviceError(message) from None

    def _record(self, result: Result) -> None:
        self._results[result.provider, result.engine] = result
        self._log.append(self._digest, self._about, result)

    def _fastest(self) -> list[_Name]:
        timed = {name: each.seconds for name, each in self._results.items() if each.seconds}
        return sorted(timed, key=timed.__getitem__)

    def _benchmark(self, launches: Sequence[Launch]) -> list[float]:
        seconds = benchmark(self._backend, launches, self._inputs.addresses, self._replayed)
        return [each * self._scale for each in seconds]


def _told(task: Task[Any]) -> str:
    """For a reader of the log, such as "conv 1x99x39x256 float16 to 256 3x3/2x2 bias relu"."""
    op, epilogue = task.op, task.epilogue
    words = [op.label, "x".join(map(str, task.shape)), task.dtype.name, op.details]
    words += [
        "bias" * epilogue.bias,
        "residual" * epilogue.residual,
        str(epilogue.activation or ""),
    ]
    return " ".join(filter(None, words))
