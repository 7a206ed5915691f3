"""The most memory that any partition and any admissible candidates could give a plan."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice

from dnnwrap.lowering.memory_plan import aligned
from dnnwrap.lowering.tasks import convolves
from dnnwrap.tools.audit.abstract_plan import AbstractPlan, Estimate, Part, memory_of
from dnnwrap.tools.audit.workspaces import Contenders, WorkspaceBound, Workspaces

_MOST_PATHS = 64  # ways to fuse. Past it, the bound is unfused tensors plus the most workspace.
_NO_WORKSPACE = WorkspaceBound(None, None, 0)

_GroupName = tuple[tuple[int, str], int]  # a fusion option's name, and an index among its groups
_Edges = dict[int, list[list[Part]]]  # by the item that they start at


class SizeClass:
    """Plans that share their winners, so that any may inherit what another is offered."""

    def __init__(self, plans: Sequence[AbstractPlan], bounds: Workspaces) -> None:
        self.plans = plans
        self._workspaces = bounds
        self._contenders: dict[_GroupName, Contenders] = {}

    def upper_bound(self, plan: AbstractPlan, is_open: bool, arena_limit: int) -> Estimate:
        """With `is_open`, a convolution's winner may be any engine at all."""
        edges: _Edges = defaultdict(list)
        tuning = [0] * len(plan.items)
        for parts in self._options(plan, is_open):
            start = parts[0].items.start
            trials = (
                self._workspaces.tuning_bytes(p.group.problem, p.bound.workspace) for p in parts
            )
            tuning[start] = max(tuning[start], *trials)
            # An epilogue that runs apart works in place, so it adds no layout of its own.
            if len(parts) == 1 or len(parts[0].items) > 1:
                edges[start].append(parts)

        every_part = (part for options in edges.values() for parts in options for part in parts)
        workspace = max(part.bound.workspace for part in every_part)
        paths = list(islice(_paths(edges, len(plan.items)), _MOST_PATHS + 1))
        # The tuner takes no path whose tensors need more than the items' do unfused.
        nbytes, worst = plan.needs.nbytes + aligned(workspace), paths[0]
        if len(paths) <= _MOST_PATHS:
            sizes = [memory_of(path).nbytes for path in paths]
            if max(sizes) <= nbytes:
                nbytes, worst = max(sizes), paths[sizes.index(max(sizes))]
        return Estimate(plan, worst, min(nbytes, arena_limit), workspace, tuning)

    def _options(self, plan: AbstractPlan, is_open: bool) -> Iterator[list[Part]]:
        """Those that could be taken, each with the most workspace that it could have."""
        alone = [_NO_WORKSPACE] * len(plan.items)  # however an item's epilogue is cut
        for name, (start, end, *_) in plan.options.by_name.items():
            for index in range(len(plan.groups[name]) if end == start + 1 else 0):
                is_first = alone[start] is _NO_WORKSPACE and not index
                if is_first or alone[start].workspace < plan.workspace_limit:
                    found = self._bound(plan, (name, index), is_open)
                    if found and (is_first or found.workspace > alone[start].workspace):
                        alone[start] = found
        for name, (start, end, *_) in plan.options.by_name.items():
            groups = plan.groups[name]
            if end == start + 1:
                bounds = [alone[start]] * len(groups)
            elif len(groups) > 1:  # the same convolution, with its epilogue in the next item
                bounds = [alone[start], self._bound(plan, (name, 1), is_open) or _NO_WORKSPACE]
            elif joined := self._bound(plan, (name, 0), is_open):
                bounds = [joined]
            else:
                continue
            covered = range(start, end)
            yield [Part(group, covered, bound) for group, bound in zip(groups, bounds, strict=True)]

    def _bound(self, plan: AbstractPlan, group: _GroupName, is_open: bool) -> WorkspaceBound | None:
        name, index = group
        problem, limit = plan.groups[name][index].problem, plan.workspace_limit
        anything = WorkspaceBound(None, None, limit) if is_open and convolves(problem) else None
        if anything and len(problem) == 1:
            return anything
        if group not in self._contenders:
            having = [each for each in self.plans if name in each.groups]
            sizes = [(each.groups[name][index].problem, each.workspace_limit) for each in having]
            self._contenders[group] = self._workspaces.contenders(sizes)
        found = self._workspaces.most((problem, limit), self._contenders[group])
        return found and (anything or found)


def _paths(edges: _Edges, end: int) -> Iterator[list[Part]]:
    """The one that joins nothing comes first."""
    pending: list[tuple[int, list[Part]]] = [(0, [])]
    while pending:
        reached, path = pending.pop()
        if reached == end:
            yield path
        else:
            pending += [(edge[0].items.stop, path + edge) for edge in reversed(edges[reached])]
