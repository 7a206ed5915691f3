"""Each item's mean and standard deviation, over a batch, a micro-batch or an item's windows."""

from functools import partial
from pathlib import Path
from typing import NamedTuple

from dnnwrap.backends.cuda.driver import DeviceFacts
from dnnwrap.backends.cuda.kernels import args
from dnnwrap.backends.cuda.kernels.family import Built, Family, NoKnobs, Pass
from dnnwrap.lowering.protocols import Launch, TensorArgs
from dnnwrap.lowering.tasks import Problem, Task, only
from dnnwrap.ops.reductions import STATS_CHUNK, ItemStats

_SOURCE = Path(__file__).with_suffix(".cu")
_THREADS, _LANES, _WALKERS = 128, 32, 4
_ITEM_BLOCKS = 2048  # a replay keeps its grid, however many items a micro-batch has


class _Args(NamedTuple):
    values: args.Pointer
    logits: args.Pointer
    moments: args.Pointer
    totals: args.Pointer
    y: args.Pointer
    items: args.Items
    channels: int
    vectors: args.Divisor
    tiles: args.Divisor
    correction: int
    eps: float
    least_variance: float


def _build(problem: Problem, gpu: DeviceFacts, knobs: NoKnobs) -> Built | None:
    if not (task := only(problem, ItemStats)):
        return None
    return [launch_of(task, STATS_CHUNK, by_item) for by_item in (False, True)], 0


def launch_of(task: Task[ItemStats], chunk: int, by_item: bool) -> Pass:
    """The one that finds the moments of chunks of so many pixels, or the one that joins them."""
    vector = args.widest_vector(task.shape.channels, task.dtype)
    own = macros(task, chunk)
    own |= {"T": task.dtype.name, "VECTOR": vector}
    own |= {"MOMENT": task.operands["moments"].dtype.name, "HAS_MEAN": task.op.has_mean}
    kernel = args.kernel(_SOURCE, "item_stats" if by_item else "chunk_stats", _Args, own)
    return Pass(kernel, partial(_bind, task, vector, by_item))


def macros(task: Task[ItemStats], chunk: int) -> args.Macros:
    op = task.op
    kinds: args.Macros = {"PLANES": op.planes, "HAS_STD": op.has_std, "WEIGHTED": op.is_weighted}
    return args.items_macros(task, chunk, op.is_partial) | kinds


def _bind(
    task: Task[ItemStats], vector: int, by_item: bool, function: args.Loaded, tensors: TensorArgs
) -> Launch:
    by_role, channels = tensors[-1], task.shape.channels
    tiles = args.ceil_div(channels, _LANES)
    fields = _Args(
        values=0 if by_item else args.pointer(by_role, task.op.pooled),
        logits=0 if by_item else args.pointer(by_role, "x"),
        moments=args.pointer(by_role, "moments"),
        totals=args.pointer(by_role, "totals"),
        y=args.pointer(by_role, "y"),
        items=args.items(by_role, task),
        channels=channels,
        vectors=args.divisor(channels // vector),
        tiles=args.divisor(tiles),
        correction=task.op.correction,
        eps=float(task.op.eps),
        least_variance=float(task.op.least_variance),
    )
    if by_item:
        blocks = tiles * min(task.most_items, args.ceil_div(_ITEM_BLOCKS, tiles))
        return args.launcher(function, blocks, _LANES * _WALKERS, fields)
    threads = task.operands["moments"].shape.rows * channels // vector
    return args.launcher(function, args.ceil_div(threads, _THREADS), _THREADS, fields)


FAMILY = Family("item_stats", _build)
