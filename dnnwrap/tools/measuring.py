"""How a model runs at a given size, and how fast."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import chain, islice, repeat

import numpy as np

from dnnwrap.base import arrays, checks
from dnnwrap.base.arrays import ArrayView
from dnnwrap.base.errors import InputError, LimitError
from dnnwrap.execution import staging
from dnnwrap.execution.calls.invocation import Dispatch, Invocation
from dnnwrap.execution.executor import Executor
from dnnwrap.execution.plan import BoundPlan
from dnnwrap.ir.types import Shape
from dnnwrap.lowering.protocols import Backend
from dnnwrap.nn.model import Model, checked
from dnnwrap.tuning.reports import Ceilings, Explanation, StepReport
from dnnwrap.tuning.roofline import floor_seconds
from dnnwrap.tuning.timing import benchmark

_EXPLAIN_REPEATS = 10


@dataclass(frozen=True)
class Benchmark:
    device: str
    batch: int
    length: int
    seconds: float  # of a warm call whose input is on the device; the median
    frames_per_second: float
    planning_seconds: float  # compiling and tuning, unless the plan was already made
    arena_bytes: int


def explain(
    model: Model, batch: int = 1, length: int = 1000, *, width: int | None = None
) -> Explanation:
    """Each step of the plan for one size: what was fused, who won it and who came next, its
    workspace, its time and the floor under that.

    For an image model, `length` is the height, and the width too unless that is given.
    """
    found = _measure(model, batch, length, width, _EXPLAIN_REPEATS, by_step=True)
    can_stream = model.interface.has_time and not model.streams().packed.why_not_streamed
    return replace(found, lookahead=model.streams().lookahead) if can_stream else found


def bench(
    model: Model,
    batch: int = 1,
    length: int = 1000,
    *,
    width: int | None = None,
    repeats: int = 30,
) -> Benchmark:
    """Time a model on random input of one size."""
    found = _measure(model, batch, length, width, checks.integer("repeats", repeats), by_step=False)
    speed = batch * length / found.seconds
    return Benchmark(
        found.device, batch, length, found.seconds, speed, found.planning_seconds, found.arena_bytes
    )


def _measure(
    model: Model, batch: int, length: int, width: int | None, repeats: int, by_step: bool
) -> Explanation:
    source = checked(model).interface.source
    if width is not None and model.interface.has_time:
        raise InputError(f"{model.name} takes no width: only a model of images does.")
    rows = checks.integer("length", length)
    usual = source.width or rows
    columns = source.columns or checks.integer("width", usual if width is None else width)
    dims = source.dims_of(
        Shape(checks.integer("batch", batch), rows, columns, source.channels or 1)
    )
    try:
        x = np.random.default_rng(0).standard_normal(dims, np.float32).astype(model.dtype)
    except (MemoryError, ValueError):
        raise LimitError(f"an input of shape {dims} does not fit in memory.") from None
    return _explain(model.runtime.executor(), model.dense_call(), arrays.view(x), repeats, by_step)


def _explain(
    executor: Executor, invocation: Invocation, x: ArrayView, repeats: int, by_step: bool
) -> Explanation:
    """Time a call on a host array `repeats` times, and maybe each step of its fullest plan."""
    backend, dtype = executor.backend, invocation.program.dtype
    sizes = [math.prod(dims) * dtype.itemsize for dims, _, _ in invocation.check([x], ()).results]
    with executor.staging.buffer() as buffer, executor.measuring() as plans, ExitStack() as owner:
        addresses = buffer.blocks(owner, [staging.nbytes(x), *sizes])
        owner.callback(backend.synchronize)
        staging.copy_in(backend, x, addresses[0], backend.stream)
        checked = invocation.check([staging.on_device(x, backend.device, addresses[0])], ())

        def dispatches() -> Iterator[Dispatch[BoundPlan]]:
            return iter(invocation.dispatches(plans, checked, addresses))

        def launch(_: Sequence[int], stream: int) -> None:
            for plan, call, own in dispatches():
                plan.run(call, own, stream)

        start = time.perf_counter()
        used = [bound.plan for bound, _, _ in dispatches()]
        planning = time.perf_counter() - start
        steps, ceilings = [], None
        if by_step:
            ceilings, fullest = (
                executor.roofline.ceilings(dtype),
                max(used, key=lambda p: len(p.items)),
            )
            suspended = islice(dispatches(), used.index(fullest), None)  # it holds the addresses
            steps = _time_steps(backend, next(suspended), ceilings)
        times = [backend.time(launch, ()) for _ in range(repeats + 1)][1:]
    arena = max(plan.arena_bytes for plan in used)
    whole = (len(used), arena, float(np.median(times)), planning)
    return Explanation(backend.description, steps, *whole, ceilings)


def _time_steps(
    backend: Backend, dispatch: Dispatch[BoundPlan], ceilings: Ceilings
) -> list[StepReport]:
    bound, call, addresses = dispatch
    bound.run(call, addresses, backend.stream)
    steps, others = [], chain(bound.plan.runners_up, repeat(()))
    for item, runners_up in zip(bound.plan.items, others, strict=False):
        launch = item.bind(call, bound.fixed)
        [seconds] = benchmark(backend, [launch], addresses + bound.addresses, item.is_replayed)
        facts = (item.layer, item.labels, item.provider, item.engine, item.workspace)
        steps.append(StepReport(*facts, seconds, floor_seconds(item.problem, ceilings), runners_up))
    return steps
