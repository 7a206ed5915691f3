"""How a model runs at a given size, and how fast."""

from dataclasses import dataclass

import numpy as np

from dnnwrap.base import arrays, checks
from dnnwrap.base.errors import InputError, LimitError
from dnnwrap.ir.ops import Shape
from dnnwrap.nn.model import Model, checked
from dnnwrap.tuning.reports import Explanation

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
    return _measure(model, batch, length, width, _EXPLAIN_REPEATS, by_step=True)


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
    columns = source.columns or checks.integer("width", rows if width is None else width)
    dims = source.dims_of(
        Shape(checks.integer("batch", batch), rows, columns, source.channels or 1)
    )
    try:
        x = np.random.default_rng(0).standard_normal(dims, np.float32).astype(model.dtype)
    except (MemoryError, ValueError):
        raise LimitError(f"an input of shape {dims} does not fit in memory.") from None
    return model.runtime.executor().explain(model.dense_work(), arrays.view(x), repeats, by_step)
