"""Making plans ahead of their use."""

import math
from collections.abc import Callable
from itertools import groupby

from dnnwrap.planning.batches import Packed
from dnnwrap.planning.choices import size_class
from dnnwrap.planning.executor import Executor

Progress = Callable[[int, int], object]  # (plans made, plans in all)


def warm_up(executor: Executor, model: Packed, batch: int, length: int, progress: Progress) -> None:
    """Every bucket that a batch up to this size can need, or a stream's push of this length."""
    program, packer = model.program, model.packer
    with executor.planning() as plans:
        capacity = plans.capacity(program)
        if packer.units(length) > capacity:
            model.check_window_fits(plans, length)
        plans.histories.keeper(program)
    pushed = min(length + model.reach.longest_span(1) - 1, model.longest)
    largest = min(packer.bucket(max(batch * packer.units(length), packer.units(pushed))), capacity)
    buckets = [bucket for bucket in reversed(packer.buckets) if bucket <= largest]
    done = 0
    progress(done, len(buckets))
    for top, members in groupby(buckets, size_class):
        # The first is the one that is timed, so it should be the most typical of its class.
        distances = {bucket: abs(math.log(2 * bucket / top)) for bucket in members}
        ordered = sorted(distances, key=distances.__getitem__)
        with executor.planning() as plans:
            plans.pin(program, [model.signature(bucket) for bucket in ordered])
        done += len(ordered)
        progress(done, len(buckets))
