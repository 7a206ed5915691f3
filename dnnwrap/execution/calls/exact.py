"""Calls of a program of static types, whose arrays the caller has checked against those types."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import attrgetter

from dnnwrap.base.arrays import ArrayMeta, ArrayView
from dnnwrap.base.caches import Memo
from dnnwrap.execution.calls.invocation import Dispatch, Invocation, Outs
from dnnwrap.execution.captures import Capture
from dnnwrap.execution.plan import BoundPlan, Plan
from dnnwrap.execution.plan_cache import PlanCache
from dnnwrap.lowering.program import Call, Program, Result

_META = attrgetter("meta")


def _metas(inputs: list[ArrayView], outs: Outs, results: Sequence[Result]) -> tuple[ArrayMeta, ...]:
    given = zip(outs or [None] * len(results), results, strict=True)
    return (*map(_META, inputs), *[out.meta if out else (*result, True) for out, result in given])


class GraphCall(Invocation):
    """An output may overlap an input, which costs a copy."""

    def __init__(self, program: Program, results: Sequence[Result]) -> None:
        super().__init__(program)
        self.name = "execute"
        self.results = results
        self._calls: Memo[object, Call] = Memo()
        self._workspace_for: Callable[[int], int] | None = None

    def in_workspace(self, workspace_for: Callable[[int], int]) -> "GraphCall":
        """The same, with no use of the arena. `workspace_for` finds so many bytes."""
        other = GraphCall(self.program, self.results)
        other._calls, other._workspace_for = self._calls, workspace_for
        return other

    def input_name(self, index: int) -> str:
        return self.program.io[index].name

    def check(self, inputs: list[ArrayView], outs: Outs) -> Call:
        is_aliased = any(out.overlaps(view) for out in outs if out for view in inputs)
        key = _metas(inputs, outs, self.results), is_aliased
        return self._calls.get(key) or self._calls.remember(key, self.program.static_call(*key))

    def dispatches(
        self, plans: PlanCache | Capture, call: Call, addresses: list[int]
    ) -> Sequence[Dispatch[BoundPlan]]:
        program, signature = self.program, call.signature
        if self._workspace_for:
            plan = plans.at(program, signature, self._workspace_for)
        else:
            plan = plans.get(program, signature)
        if plan is None:
            plans.check_fits([(program, signature)], "the graph")
        assert plan is not None
        return ((plan, call, addresses),)


@dataclass(slots=True)
class _Planned:
    results: Sequence[Result]
    call: Call
    plan: BoundPlan | None = None


class ElementwiseCall(Invocation):
    """One function on one device. It needs no tuning and no arena, so it keeps its own plans."""

    def __init__(self, program: Program, results: Sequence[Result]) -> None:
        super().__init__(program)
        self.results = results
        self._calls: Memo[object, _Planned] = Memo()

    def input_name(self, index: int) -> str:
        return f"the input at index {index}"

    def check(self, inputs: list[ArrayView], outs: Outs) -> _Planned:
        metas = _metas(inputs, outs, self.results)
        return self._calls.get(metas) or self._calls.remember(
            metas, _Planned(self.results, self.program.static_call(metas))
        )

    def dispatches(
        self, plans: PlanCache | Capture, checked: _Planned, addresses: list[int]
    ) -> Sequence[Dispatch[BoundPlan]]:
        if checked.plan is None:
            if 0 in self.results[0][0]:
                return ()
            with plans.aside():
                checked.plan = Plan.untuned(plans.backend, self.program, checked.call.signature)
        return ((checked.plan, None, addresses),)
