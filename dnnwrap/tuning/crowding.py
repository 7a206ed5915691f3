"""Work is split to fit the arena with its steps apart, so joining them must never take more."""

from collections.abc import Sequence

from dnnwrap.lowering.fusion_options import FusionGroup, FusionOption
from dnnwrap.lowering.memory_plan import MemoryPlan
from dnnwrap.lowering.schedule import ScheduleItem


def crowding_join(
    entries: Sequence[ScheduleItem], path: Sequence[FusionOption]
) -> FusionOption | None:
    """If the path's tensors take more than the entries' do apart, the first route to blame.

    A join stores less, but its ends live together, which can leave holes that nothing fits.
    """
    if len(path) == len(entries):
        return None

    def nbytes(taken: int) -> int:
        rest = entries[path[taken - 1].end :] if taken else entries
        runs = [run for route in path[:taken] for run in route.runs()]
        return MemoryPlan([*runs, *(FusionGroup((entry,)) for entry in rest)]).nbytes

    apart = nbytes(0)
    if nbytes(len(path)) <= apart:
        return None
    return next(route for taken, route in enumerate(path, start=1) if nbytes(taken) > apart)
