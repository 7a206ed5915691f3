"""The most workspace that any admissible candidate for a problem can take."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from operator import attrgetter
from typing import NamedTuple

from dnnwrap.backends.target import Limited, Target
from dnnwrap.base.settings import Settings
from dnnwrap.lowering.protocols import Candidate, Catalog, Priority, Unknown
from dnnwrap.lowering.tasks import Problem, convolves
from dnnwrap.tuning.benchmark_inputs import activation_bytes, bytes_with_links, shrunk_to_fit
from dnnwrap.tuning.tuner import may_offer

_NO_LIMIT = 1 << 62

Contenders = list[tuple[Catalog, list[str] | None]]  # engines; None where they are unknown


class WorkspaceBound(NamedTuple):
    provider: str | None  # None, like the engine, where the limit stands in for any
    engine: str | None
    workspace: int


class Workspaces:
    def __init__(self, target: Target, settings: Settings) -> None:
        self._target = target
        self._settings = settings
        self._offers: dict[tuple[str, Limited], dict[str, Candidate] | None] = {}
        self._found: dict[tuple[str, Limited, str], Candidate | None] = {}

    def contenders(self, sizes: Sequence[Limited]) -> Contenders:
        """All that are offered for one problem at any of these sizes."""
        return [(each, self._engines(each, sizes)) for each in self._catalogs(sizes[0][0])]

    def most(self, size: Limited, contenders: Contenders) -> WorkspaceBound | None:
        """None if all of them refuse this size."""
        bounds = []
        for catalog, engines in contenders:
            if engines is None:
                return WorkspaceBound(catalog.name, None, size[1])
            offered = self._offered(catalog, size) or {}
            for name in engines:
                if name in offered:
                    bounds.append(WorkspaceBound(catalog.name, name, offered[name].workspace))
                elif found := self.lookup(catalog, size, name):
                    bounds.append(WorkspaceBound(catalog.name, name, found.workspace))
        return max(bounds, key=attrgetter("workspace"), default=None)

    def lookup(self, catalog: Catalog, size: Limited, engine: str) -> Candidate | None:
        """None if the engine refuses this size. Raises Unknown."""
        key = (catalog.name, size, engine)
        if key not in self._found:
            with ExitStack() as owner:
                self._found[key] = catalog.lookup(owner, size[0], engine, size[1])
        return self._found[key]

    def likeliest(self, size: Limited) -> Candidate | None:
        """The first of the best priority, among the providers that can be asked."""
        best = None
        for catalog in self._catalogs(size[0]):
            first = next(iter((self._offered(catalog, size) or {}).values()), None)
            if first and (best is None or first.priority < best.priority):
                best = first
            if best and best.priority is Priority.NORMAL:
                break
        return best

    def uncapped(self, problems: Sequence[Problem]) -> int | None:
        """The most that any engine asks for with no limit. None if a provider cannot be asked."""
        most = 0
        for catalog in self._target.catalogs:
            answers = []
            allowed = [each for each in problems if catalog in self._catalogs(each)]
            for problem in allowed:
                with suppress(Unknown):
                    offers = catalog.candidates(problem, _NO_LIMIT)
                    answers.append([offer.workspace for offer in offers])
            if len(answers) < len(allowed) and not any(answers):
                return None
            most = max(most, *(size for sizes in answers for size in sizes), 0)
        return most

    def tuning_bytes(self, problem: Problem, workspace: int) -> int:
        """The most that a trial takes whose candidates ask for up to this workspace."""
        limit, searches = self._settings.arena_limit, self._settings.tune == "search"
        size = bytes_with_links if searches and convolves(problem) else activation_bytes
        tensors, room = size(problem), min(limit - workspace, self._target.trial_limit)
        if tensors > room:
            least = size(shrunk_to_fit(problem, 0, size))
            # A smaller workspace leaves the tensors more room, but never takes more in all.
            tensors = min(tensors, max(least, room))
        weights = (task.operands.get("weight") for task in problem)
        return tensors + workspace + sum(weight.nbytes for weight in weights if weight)

    def _catalogs(self, problem: Problem) -> list[Catalog]:
        catalogs = self._target.catalogs
        return [each for each in catalogs if may_offer(self._settings, each.name, problem)]

    def _engines(self, catalog: Catalog, sizes: Sequence[Limited]) -> list[str] | None:
        engines: dict[str, Candidate] = {}
        for size in sizes:
            if (offered := self._offered(catalog, size)) is None:
                return None
            engines |= offered
        return list(engines)

    def _offered(self, catalog: Catalog, size: Limited) -> dict[str, Candidate] | None:
        key = (catalog.name, size)
        if key not in self._offers:
            try:
                offers = sorted(catalog.candidates(*size), key=attrgetter("priority"))
                self._offers[key] = {offer.engine: offer for offer in offers}
            except Unknown:
                self._offers[key] = None
        return self._offers[key]
