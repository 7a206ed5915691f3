"""The rows of an audit, and the answers that are read off them."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import astuple
from operator import attrgetter
from typing import NamedTuple

from dnnwrap.base import checks
from dnnwrap.tools.audit import steps
from dnnwrap.tools.audit.abstract_plan import AbstractPlan, Estimate
from dnnwrap.tools.audit.calls import Caller, Planned
from dnnwrap.tools.audit.estimator import MemoryEstimator
from dnnwrap.tools.audit.report import Excess, Fit, Pool, Row

# At the longest length, and the plans of all the lengths.
_Call = tuple[Planned, list[AbstractPlan]]


class Span(NamedTuple):
    batch: int
    shortest: int
    length: int


class Surveyed(NamedTuple):
    row: Row
    estimates: list[Estimate]  # the largest first
    expected: Estimate  # the largest with the likely winners


class SurveyedPool(NamedTuple):
    pool: Pool
    tuning_bytes: int
    weight_bytes: int
    array_bytes: int  # of a push
    abstract_plans: list[AbstractPlan]


class Survey:
    """Its figures are the most that any of the callers needs."""

    def __init__(self, plans: MemoryEstimator, callers: Sequence[Caller], arena_size: int) -> None:
        self._plans = plans
        self._callers = callers
        self._arena_size = arena_size
        self._is_host = plans.is_host  # where what is spilled counts toward the total

    def spans(self, batch: int, lengths: Sequence[range]) -> Iterator[Span]:
        for each in lengths:
            first = each.start
            while first < each.stop:
                ends = (caller.last_length(batch, first) for caller in self._callers)
                last = int(min(each[-1], *ends))
                yield Span(batch, first, last)
                first = last + 1

    def rows(self, spans: Sequence[Span]) -> list[Surveyed]:
        calls = [[self._call(caller, span) for caller in self._callers] for span in spans]
        self._plans.prefetch(
            plan for row in calls for _, abstract_plans in row for plan in abstract_plans
        )
        return list(map(self._row, spans, calls))

    def _call(self, caller: Caller, span: Span) -> _Call:
        planned = caller.call(span.batch, span.length)
        if planned.split and span.shortest < span.length:  # the last micro-batch takes every size
            return planned, caller.plans_up_to(span.batch, span.length)
        return planned, planned.abstract_plans

    def _row(self, span: Span, calls: Sequence[_Call]) -> Surveyed:
        batch, _, length = span
        estimate = self._plans.estimate
        called = [estimate(plan) for planned, _ in calls for plan in planned.abstract_plans]
        others = [estimate(plan) for _, abstract_plans in calls for plan in abstract_plans]
        weights = max(_weight_bytes(abstract_plans) for _, abstract_plans in calls)
        _, rounds, split = max((planned for planned, _ in calls), key=attrgetter("rounds"))
        estimates = sorted(dict.fromkeys(called + others), key=lambda each: -each.arena_bytes)
        arena, workspace = self._most(estimates)
        tuning = max(max(each.tuning_bytes) for each in estimates)
        arrays = self._callers[0].array_bytes(batch, length)
        is_reached = self._most(called) == (arena, workspace)
        is_exact = is_reached and all(each.is_exact for each in estimates)
        spill = max(caller.spill_bytes(length) for caller in self._callers)
        total = weights + sum(arrays) + arena + tuning + spill * self._is_host
        expected = max(map(self._plans.expected, estimates), key=attrgetter("arena_bytes"))
        sizes = (weights, *arrays, arena, workspace, tuning, total)
        likely = max(self._arena_size, expected.arena_bytes)
        row = Row(*span, *sizes, split, rounds, is_exact, likely, spill)
        return Surveyed(row, estimates, expected)

    def pool(self, capacity: int, length: int) -> SurveyedPool:
        found, every = [], []
        for caller in self._callers:
            every += (abstract_plans := caller.plans_up_to(capacity, length, capacity))
            arena, tuning = self._plans.most(abstract_plans, self._arena_size, 0)
            state, arrays = caller.pool_bytes(capacity, length)
            found.append((state, arena, tuning, _weight_bytes(abstract_plans), arrays))
        state, arena, tuning, weights, arrays = most = [*map(max, zip(*found, strict=True))]
        pool = Pool(capacity, length, state, arena, sum(most))
        return SurveyedPool(pool, tuning, weights, arrays, every)

    def of_a_process(self, rows: Sequence[Row], pooled: SurveyedPool | None) -> tuple[int, int]:
        """The arena and the total at most, where a pool and all sizes up to these share them."""

        def most(field: str) -> int:
            return max(map(attrgetter(field), rows))

        arena, tuning, weights = most("arena_bytes"), most("tuning_bytes"), most("weight_bytes")
        arrays = most("input_bytes") + most("output_bytes") + most("spill_bytes") * self._is_host
        for caller in self._callers:
            if caller.packed:
                abstract_plans = caller.plans_up_to(most("batch"), most("length"))
                arena, tuning = self._plans.most(abstract_plans, arena, tuning)
                weights = max(weights, _weight_bytes(abstract_plans))
        if pooled:
            arena, tuning = max(arena, pooled.pool.arena_bytes), max(tuning, pooled.tuning_bytes)
            weights = max(weights, pooled.weight_bytes)
            arrays = max(arrays, pooled.array_bytes) + pooled.pool.state_bytes
        return arena, weights + arrays + arena + tuning

    def first_over(
        self, surveyed: Sequence[Surveyed], pooled: SurveyedPool | None, budget: int
    ) -> Excess | None:
        state = pooled.pool.state_bytes if pooled else 0  # which is there during any call
        if found := next((s for s in surveyed if s.row.total_bytes + state > budget), None):
            return self._row_over(found, state, budget)
        if not pooled or pooled.pool.total_bytes <= budget:
            return None
        capacity, length, _, arena, total = astuple(pooled.pool)
        estimates = [*map(self._plans.estimate, pooled.abstract_plans)]
        place = self._place(estimates, arena, budget - (total - arena - pooled.tuning_bytes))
        return Excess(capacity, length, total, *place, exact=False)

    def _row_over(self, found: Surveyed, state: int, budget: int) -> Excess:
        row, estimates, _ = found
        beside_arrays = state + row.total_bytes - row.input_bytes - row.output_bytes

        def total(length: int) -> int:
            return beside_arrays + sum(self._callers[0].array_bytes(row.batch, length))

        lengths = range(row.shortest, row.length + 1)
        length = lengths[bisect_left(lengths, True, key=lambda each: total(each) > budget)]
        spare = budget - (total(length) - row.arena_bytes - row.tuning_bytes)
        place = self._place(estimates, row.arena_bytes, spare)
        return Excess(row.batch, length, total(length), *place, row.exact)

    def _place(self, estimates: list[Estimate], arena: int, spare: int) -> tuple[int, str, bool]:
        """The step and the layer that need more than is spare, and whether only while tuning."""
        while_tuning = arena <= spare
        if while_tuning:
            described = steps.steps_of(max(estimates, key=lambda each: max(each.tuning_bytes)))
            needs = [arena + step.tuning_bytes for step in described]
        else:
            described = steps.steps_of(max(estimates, key=attrgetter("arena_bytes")))
            needs = [max(self._arena_size, step.live_bytes) for step in described]
        # With its holes, the arena can be over the budget though no one step is.
        index = next((i for i, need in enumerate(needs) if need > spare), needs.index(max(needs)))
        return index + 1, described[index].layer, while_tuning

    def fit(self, length: int, budget: int) -> Fit:
        """Smaller batches fit too, though one of them can need more than a larger one."""

        def row_of(batch: int) -> Row:
            span = Span(batch, length, length)
            return self._row(span, [self._call(caller, span) for caller in self._callers]).row

        def fails(batch: int) -> bool:
            is_split = any(caller.call(batch, length).split for caller in self._callers)
            return is_split or row_of(batch).total_bytes > budget

        first = 1
        while True:
            last = min(caller.last_batch(first, length) for caller in self._callers)
            if last >= checks.LARGEST_INTEGER or fails(last):
                break
            first = last + 1
        best = first - 1 + bisect_left(range(first, last), True, key=fails)
        row, beyond = row_of(best or 1), row_of(best + 1)
        limited_by = "split" if beyond.split else "budget"
        return Fit(length, best, row.total_bytes, limited_by, row.exact and beyond.exact)

    def _most(self, estimates: Sequence[Estimate]) -> tuple[int, int]:
        arena = max(self._arena_size, *map(attrgetter("arena_bytes"), estimates))
        return arena, max(each.workspace_bytes for each in estimates)


def _weight_bytes(abstract_plans: Sequence[AbstractPlan]) -> int:
    one_a_program = {plan.program: plan for plan in abstract_plans}.values()
    return sum(stored.data.nbytes for stored in set().union(*(d.weights for d in one_a_program)))
