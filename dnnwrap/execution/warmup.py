"""Making plans ahead of their use."""

import math
from collections.abc import Callable
from itertools import groupby
from typing import Any

from dnnwrap.execution.calls.packed import PackedProgram
from dnnwrap.execution.executor import Executor
from dnnwrap.execution.plan_source import PlanSource
from dnnwrap.execution.streams.keeping import Streams
from dnnwrap.lowering.program import size_class

Progress = Callable[[int, int], object]  # (plans made, plans in all)


def buckets_up_to(
    plans: PlanSource[Any], streams: Streams, batch: int, length: int, pushed: int = 1
) -> list[tuple[PackedProgram, int]]:
    """Every bucket that a batch up to this size can need, or such chunks for `pushed` streams."""
    model = streams.packed
    packer, (chunks, length) = model.packer, model.in_chunks(length)
    units: dict[PackedProgram, int] = {model: batch * chunks * packer.units(length)}
    if not model.why_not_streamed:
        keeping = streams.keeping(plans)
        most = keeping.most_units(pushed, length)
        units[keeping.runner] = max(units.get(keeping.runner, 0), most)
    if packer.units(length) > plans.capacity(model.program):
        model.check_window_fits(plans, length)
        passes = model.passes.programs if model.passes else []
        units |= {each: each.packer.units(length) for each in passes}
    return [
        (each, bucket)
        for each, count in units.items()
        for bucket in reversed(each.packer.buckets)
        if bucket <= min(each.packer.bucket(count), plans.capacity(each.program))
    ]


def warm_up(
    executor: Executor, streams: Streams, batch: int, length: int, pushed: int, progress: Progress
) -> None:
    model = streams.packed
    with executor.planning() as plans:
        wanted = buckets_up_to(plans, streams, batch, length, pushed)
        if not model.why_not_streamed:
            plans.states.keeping_plan(model.frame)
        _, length = model.in_chunks(length)
        if length > model.longest_item(plans) and model.passes:
            plans.spill(model.passes.spilled(length)[1])
    done = 0
    progress(done, len(wanted))
    for (each, top), members in groupby(wanted, lambda pair: (pair[0], size_class(pair[1]))):
        # The first is the one that is timed, so it should be the most typical of its class.
        distances = {bucket: abs(math.log(2 * bucket / top)) for _, bucket in members}
        ordered = sorted(distances, key=distances.__getitem__)
        with executor.planning() as plans:
            plans.pin(each.program, [each.signature(bucket) for bucket in ordered], in_arena=True)
        done += len(ordered)
        progress(done, len(wanted))
