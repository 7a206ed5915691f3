"""The most memory that any route and any admissible candidates could give a plan."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice

from dnnwrap.lowering.memory_plan import aligned
from dnnwrap.tools.audit.abstract_plan import AbstractPlan, Estimate, Part, layout_of
from dnnwrap.tools.audit.workspaces import Contenders, WorkspaceBound, Workspaces
from dnnwrap.tuning.tuner import convolves

_MOST_PATHS = 64
_NO_WORKSPACE = WorkspaceBound(None, None, 0)

_RunName = tuple[tuple[int, str], int]  # a route's name, and an index among its runs
_Edges = dict[int, list[list[Part]]]  # by the entry that they start at


class SizeClass:
    """Plans that share their winners, so that any may inherit what another is offered."""

    def __init__(self, drafts: Sequence[AbstractPlan], quotes: Workspaces) -> None:
        self.drafts = drafts
        self._quotes = quotes
        self._contenders: dict[_RunName, Contenders] = {}

    def upper_bound(self, draft: AbstractPlan, is_open: bool, arena_limit: int) -> Estimate:
        """With `is_open`, a convolution's winner may be any engine at all."""
        edges: _Edges = defaultdict(list)
        tuning = [0] * len(draft.entries)
        for parts in self._routes(draft, is_open):
            start = parts[0].entries.start
            trials = (self._quotes.tuning_bytes(p.run.problem, p.quote.workspace) for p in parts)
            tuning[start] = max(tuning[start], *trials)
            # An epilogue that runs apart works in place, so it adds no layout of its own.
            if len(parts) == 1 or len(parts[0].entries) > 1:
                edges[start].append(parts)

        every_part = (part for routes in edges.values() for parts in routes for part in parts)
        workspace = max(part.quote.workspace for part in every_part)
        paths = list(islice(_paths(edges, len(draft.entries)), _MOST_PATHS + 1))
        # The tuner takes no path whose tensors need more than the steps' do apart.
        nbytes, worst = draft.needs.nbytes + aligned(workspace), paths[0]
        if len(paths) <= _MOST_PATHS:
            sizes = [layout_of(path).nbytes for path in paths]
            if max(sizes) <= nbytes:
                nbytes, worst = max(sizes), paths[sizes.index(max(sizes))]
        return Estimate(draft, worst, min(nbytes, arena_limit), workspace, tuning, is_exact=False)

    def _routes(self, draft: AbstractPlan, is_open: bool) -> Iterator[list[Part]]:
        """Those that could be taken, each with the most workspace that it could have."""
        alone = [_NO_WORKSPACE] * len(draft.entries)  # however an entry's epilogue is cut
        for name, (start, end, *_) in draft.ways.items():
            for index in range(len(draft.runs[name]) if end == start + 1 else 0):
                is_first = alone[start] is _NO_WORKSPACE and not index
                if is_first or alone[start].workspace < draft.workspace_limit:
                    found = self._quote(draft, (name, index), is_open)
                    if found and (is_first or found.workspace > alone[start].workspace):
                        alone[start] = found
        for name, (start, end, *_) in draft.ways.items():
            runs = draft.runs[name]
            if end == start + 1:
                quotes = [alone[start]] * len(runs)
            elif len(runs) > 1:  # the same convolution, with its epilogue in the next entry
                quotes = [alone[start], self._quote(draft, (name, 1), is_open) or _NO_WORKSPACE]
            elif joined := self._quote(draft, (name, 0), is_open):
                quotes = [joined]
            else:
                continue
            covered = range(start, end)
            yield [Part(run, covered, quote) for run, quote in zip(runs, quotes, strict=True)]

    def _quote(self, draft: AbstractPlan, run: _RunName, is_open: bool) -> WorkspaceBound | None:
        name, index = run
        problem, limit = draft.runs[name][index].problem, draft.workspace_limit
        anything = WorkspaceBound(None, None, limit) if is_open and convolves(problem) else None
        if anything and len(problem) == 1:
            return anything
        if run not in self._contenders:
            having = [each for each in self.drafts if name in each.runs]
            sizes = [(each.runs[name][index].problem, each.workspace_limit) for each in having]
            self._contenders[run] = self._quotes.contenders(sizes)
        found = self._quotes.most((problem, limit), self._contenders[run])
        return found and (anything or found)


def _paths(edges: _Edges, end: int) -> Iterator[list[Part]]:
    """The one that joins nothing comes first."""
    pending: list[tuple[int, list[Part]]] = [(0, [])]
    while pending:
        reached, path = pending.pop()
        if reached == end:
            yield path
        else:
            pending += [(edge[0].entries.stop, path + edge) for edge in reversed(edges[reached])]
