"""What a call's plans will take: exactly where they have been tuned, and else at most."""

import math
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from typing import NoReturn

from dnnwrap.backends.target import Target
from dnnwrap.base.settings import Settings
from dnnwrap.execution.plan_source import PlanSource
from dnnwrap.lowering.fusion_options import FusionOption
from dnnwrap.lowering.program import Program, Signature
from dnnwrap.lowering.protocols import Candidate, Priority, Unknown
from dnnwrap.lowering.tasks import convolves
from dnnwrap.tools.audit.abstract_plan import AbstractPlan, Estimate, Part, memory_of
from dnnwrap.tools.audit.bounds import SizeClass
from dnnwrap.tools.audit.workspaces import Workspaces
from dnnwrap.tuning import records
from dnnwrap.tuning.autotune import TacticId
from dnnwrap.tuning.benchmark_inputs import activation_bytes
from dnnwrap.tuning.partition import ChosenGroup, Partition, Price
from dnnwrap.tuning.records import TuningRecord
from dnnwrap.tuning.selection import usable_partitions

# In launches. Once it is timed, a candidate of low priority that saves one mostly wins.
_COSTS = {Priority.NORMAL: 1, Priority.LOW: 1.25, Priority.LAST_RESORT: 1e6}
_COST_OF_A_BYTE = 1e-12  # so that it only breaks ties


class MemoryEstimator(PlanSource[AbstractPlan]):
    """It stands in for a plan cache, so that work is split as in a real call."""

    def __init__(self, target: Target, settings: Settings) -> None:
        super().__init__(settings)
        self.has_records = bool(target.records)
        self.is_host = any(catalog.name == "numpy" for catalog in target.catalogs)
        self._target = target
        self._catalogs = {catalog.name: catalog for catalog in target.catalogs}
        self._workspaces = Workspaces(target, settings)
        self._plans: dict[Signature, AbstractPlan] = {}
        self._classes: dict[tuple[Program, int], SizeClass] = {}
        self._capacity = cache(self._find_capacity)
        self.record = cache(self._record)
        self.estimate = cache(self._estimate)
        self.expected = cache(self._expected)

    def get(self, program: Program, signature: Signature) -> AbstractPlan | None:
        if signature not in self._plans:
            self._plans[signature] = AbstractPlan(program, signature, self._settings)
        plan = self._plans[signature]
        return plan if plan.needs.are_within(self.arena_limit) else None

    def capacity(self, program: Program) -> int:
        return self._capacity(program)

    def spill(self, nbytes: int) -> int:
        return 0

    def of_buckets(
        self, program: Program, least: int = 1, most: float = math.inf
    ) -> list[AbstractPlan]:
        """The plans that a packed program can have, from so many units to so many."""
        assert program.packer is not None
        most = min(most, self.capacity(program))
        buckets = (bucket for bucket in program.packer.buckets if least <= bucket <= most)
        plans = (self.get(program, program.packed_signature(each)) for each in buckets)
        return list(filter(None, plans))

    def prefetch(self, plans: Iterable[AbstractPlan]) -> None:
        """These are about to be estimated, in this order."""
        asked = (plan for plan in dict.fromkeys(plans) if not self._is_open(plan))
        sizes = (
            (group.problem, plan.workspace_limit)
            for each in dict.fromkeys(map(self._class_of, asked))
            for plan in each.plans
            for groups in plan.groups.values()
            for group in groups
        )
        self._target.precompile(list(dict.fromkeys(sizes)))

    def most(self, plans: list[AbstractPlan], arena: int, tuning: int) -> tuple[int, int]:
        """These figures, or the larger ones of any of these plans."""
        for plan in sorted(plans, key=lambda each: -each.needs.nbytes):
            # Asking cuDNN is slow, and most plans are too small to matter whatever it says.
            loose = None if self.record(plan) else self._bound(plan, is_open=True)
            if not loose or loose.arena_bytes > arena or max(loose.tuning_bytes) > tuning:
                found = self.estimate(plan)
                arena, tuning = max(arena, found.arena_bytes), max(tuning, *found.tuning_bytes)
        return arena, tuning

    def uncapped(self, plan: AbstractPlan, part: Part) -> int | None:
        """The most workspace that an engine would ask for a part's convolutions, with no limit."""
        if not convolves(part.group.problem):
            return part.bound.workspace
        groups = (g for name, each in plan.groups.items() if name[0] in part.items for g in each)
        problems = dict.fromkeys(group.problem for group in groups if convolves(group.problem))
        most = self._workspaces.uncapped(list(problems))
        return max(most, part.bound.workspace) if most is not None and part.bound.engine else most

    def _record(self, plan: AbstractPlan) -> TuningRecord | None:
        """The one that a real call would find."""
        if not self.has_records:
            return None
        key = records.class_key(plan.items, plan.size_class, plan.workspace_limit)
        digest = records.class_digest(self._target.identity, self._settings, key)
        found = self._target.records.get(digest)
        return found if found and found.satisfies(self._settings) else None

    def _estimate(self, plan: AbstractPlan) -> Estimate:
        with suppress(Unknown):
            if (record := self.record(plan)) and (found := self._tuned(plan, record)):
                return found
        return self._bound(plan, self._is_open(plan))

    def _tuned(self, plan: AbstractPlan, record: TuningRecord) -> Estimate | None:
        """None where a call would tune again. Raises Unknown."""
        shapes, limit = [item.task.shape for item in plan.items], plan.workspace_limit

        def lookup(partition: Partition, groups: list[ChosenGroup]) -> list[Candidate]:
            saved = record.workspaces.get(records.plan_digest(record, shapes, limit, partition))
            if saved is not None and len(saved) in (0, len(groups)):
                sized = zip(groups, saved, strict=False)
                return [Candidate(*each.tactic[:2], size, _unbuildable) for each, size in sized]
            if partition.compiles_each_shape:
                raise Unknown  # such engines answer only on the device
            found = []
            for _, group, (provider, engine, _) in groups:
                catalog = self._catalogs.get(provider)
                offer = catalog and self._workspaces.lookup(catalog, (group.problem, limit), engine)
                if not offer:
                    return []
                if offer.workspace_is_a_bound and offer.workspace == limit:
                    raise Unknown  # whether the device will refuse it
                found.append(offer)
            return found

        usable = usable_partitions(record.partitions, plan.options, lookup)
        if not usable or usable[-1].partition.compiles_each_shape:
            return None  # tuning another size of the class could add to them
        nbytes = max(each.memory.nbytes for each in usable)
        self.check_arena(plan.program, nbytes, "the chosen plan")
        candidates = [candidate for each in usable for _, candidate in each.selections]
        parts = [*map(plan.part, usable[0].groups, (c.workspace for _, c in usable[0].selections))]
        workspace = max(each.workspace for each in candidates)
        is_exact = not any(each.workspace_is_a_bound for each in candidates)
        return Estimate(plan, parts, nbytes, workspace, [0] * len(plan.items), is_exact, True)

    def _expected(self, estimate: Estimate) -> Estimate:
        """With the winners if they are known, and else the candidates that are suggested first."""
        plan, workspaces = estimate.plan, self._workspaces
        if estimate.is_tuned:
            return estimate

        def price(option: FusionOption) -> Price | None:
            groups = plan.groups[option.start, option.kind]
            offers = [workspaces.likeliest((each.problem, plan.workspace_limit)) for each in groups]
            if not all(offers):
                return None
            found = list(filter(None, offers))
            cost = sum(_COSTS[each.priority] for each in found) * (1 + option.rounds_early)
            traffic = sum(activation_bytes(each.problem) for each in groups)
            return Price(cost + traffic * _COST_OF_A_BYTE, tuple(map(TacticId.of, found)))

        partition = plan.options.cheapest(price, least=1).partition
        if partition is None:
            return estimate
        parts = []
        for chosen in plan.options.groups(partition):
            offer = workspaces.likeliest((chosen.group.problem, plan.workspace_limit))
            parts.append(plan.part(chosen, offer.workspace if offer else 0))
        nbytes = min(memory_of(parts).nbytes, estimate.arena_bytes)
        workspace = max(part.bound.workspace for part in parts)
        return Estimate(plan, parts, nbytes, workspace, estimate.tuning_bytes)

    def _is_open(self, plan: AbstractPlan) -> bool:
        """A stored winner may come from a search, and a static shape's from countless others."""
        if self._target.offers_vary and not plan.program.packer:
            return True
        return self._settings.tune == "search" or bool(self.record(plan))

    def _bound(self, plan: AbstractPlan, is_open: bool) -> Estimate:
        return self._class_of(plan).upper_bound(plan, is_open, self.arena_limit)

    def _class_of(self, plan: AbstractPlan) -> SizeClass:
        if plan.program.packer is None:
            return SizeClass([plan], self._workspaces)
        key = program, top = plan.program, plan.size_class[0]
        if key not in self._classes:
            members = self.of_buckets(program, top // 4 + 1, top)
            self._classes[key] = SizeClass(members, self._workspaces)
        return self._classes[key]


def _unbuildable(owner: object) -> NoReturn:
    raise AssertionError("an audit builds nothing")
