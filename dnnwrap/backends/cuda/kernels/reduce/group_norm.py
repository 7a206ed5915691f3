"""Group norm over the items of a batch or a micro-batch, and partial statistics of windows."""

from functools import partial
from pathlib import Path
from typing import NamedTuple

from dnnwrap.backends.cuda.driver import DeviceFacts
from dnnwrap.backends.cuda.kernels import args
from dnnwrap.backends.cuda.kernels.family import Built, Family, NoKnobs, Pass
from dnnwrap.ir.graph import Epilogue
from dnnwrap.lowering.protocols import Launch, TensorArgs
from dnnwrap.lowering.tasks import Problem, Task
from dnnwrap.ops.norms import CHUNK_PIXELS, GroupNorm, PartialStats

_SOURCE = Path(__file__).with_suffix(".cu")
_THREADS, _LANES, _WALKERS = 128, 32, 16
_STATISTICS_BLOCKS = 512  # a replay keeps its grid, however many items a micro-batch has


class _Args(NamedTuple):
    x: args.Pointer
    y: args.Pointer
    moments: args.Pointer
    scale: args.Pointer
    shift: args.Pointer
    totals: args.Pointer
    items: args.Items
    vectors: args.Divisor
    group_width: int
    tile_width: int
    tiles: args.Divisor
    eps: float
    epilogue: args.EpilogueArgs


def _build(problem: Problem, gpu: DeviceFacts, knobs: NoKnobs) -> Built | None:
    task = problem[0]
    if len(problem) > 1 or not isinstance(task.op, GroupNorm | PartialStats):
        return None
    vector = args.widest_vector(task.shape.channels, task.dtype)
    functions = {"chunk_moments": Epilogue(), "item_statistics": Epilogue()}
    if isinstance(task.op, GroupNorm):
        functions["standardize"] = task.epilogue
    macros = args.items_macros(task, CHUNK_PIXELS, isinstance(task.op, PartialStats))
    macros["VECTOR"] = vector
    passes = [
        Pass(
            args.kernel(_SOURCE, name, _Args, macros | args.epilogue_macros(task.dtype, epilogue)),
            partial(_bind, task, vector, name == "item_statistics"),
        )
        for name, epilogue in functions.items()
    ]
    return passes, 0


def _bind(
    task: Task[GroupNorm | PartialStats],
    vector: int,
    by_item: bool,
    function: args.Loaded,
    tensors: TensorArgs,
) -> Launch:
    [by_role], op = tensors, task.op
    vectors, group_width = op.channels // vector, op.channels // op.groups
    tile_width = max(1, _LANES // group_width) * group_width
    tiles = args.ceil_div(op.channels, tile_width)
    items = task.most_items if isinstance(op, GroupNorm) else 1
    fields = _Args(
        x=args.pointer(by_role, "x"),
        y=args.pointer(by_role, "y"),
        moments=args.pointer(by_role, "moments"),
        scale=args.pointer(by_role, "scale"),
        shift=args.pointer(by_role, "shift"),
        totals=args.pointer(by_role, "totals"),
        items=args.items(by_role, task),
        vectors=args.divisor(vectors),
        group_width=group_width,
        tile_width=tile_width,
        tiles=args.divisor(tiles),
        eps=op.eps,
        epilogue=args.epilogue(by_role),
    )
    if by_item:
        blocks = tiles * min(items, args.ceil_div(_STATISTICS_BLOCKS, tiles))
        return args.launcher(function, blocks, _LANES * _WALKERS, fields)
    blocks = args.ceil_div(task.operands["moments"].shape.rows * vectors, _THREADS)
    return args.launcher(function, blocks, _THREADS, fields)


FAMILY = Family("group_norm", _build)
