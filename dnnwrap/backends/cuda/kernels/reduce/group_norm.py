"""Group norm over the items of a batch or a round, and its tally over the windows of one."""

from functools import partial
from pathlib import Path
from typing import Any

from dnnwrap.backends.cuda.compiler import Kernel
from dnnwrap.backends.cuda.kernels import arguments as struct
from dnnwrap.backends.cuda.kernels.offer import Offer, Pass
from dnnwrap.lowering.protocols import Launch, TensorArgs
from dnnwrap.lowering.tasks import CHUNK_PIXELS, Epilogue, GroupNormTask, Problem, TallyTask

_SOURCE = Path(__file__).with_suffix(".cu")
_THREADS, _LANES, _WALKERS = 128, 32, 16
_STATISTICS_BLOCKS = 512  # a replay keeps its grid, however many items a round has


def offers(problem: Problem) -> list[Offer]:
    task = problem[0]
    if len(problem) > 1 or not isinstance(task, GroupNormTask | TallyTask):
        return []
    vector = struct.widest_vector(task.shape.channels, task.dtype)
    functions = {"chunk_moments": Epilogue(), "item_statistics": Epilogue()}
    items = "WINDOW"
    if isinstance(task, GroupNormTask):
        functions["standardize"], items = task.epilogue, "ROUND" if task.rule else "BATCH"
    macros: struct.Macros = {"ITEMS": items, "VECTOR": vector, "CHUNK": CHUNK_PIXELS}
    passes = [
        Pass(
            Kernel.of(_SOURCE, name, macros | struct.epilogue_macros(task.dtype, epilogue)),
            partial(_bind, task, vector, name == "item_statistics"),
        )
        for name, epilogue in functions.items()
    ]
    return [Offer("group_norm", passes)]


def _bind(
    task: GroupNormTask | TallyTask, vector: int, by_item: bool, function: Any, places: TensorArgs
) -> Launch:
    [by_role], op = places, task.op
    parts, group_width = op.channels // vector, op.channels // op.groups
    tile_width = max(1, _LANES // group_width) * group_width
    tiles = struct.ceil_div(op.channels, tile_width)
    rule, unit, items = None, 0, 1
    if isinstance(task, GroupNormTask):
        rule, unit, items = task.rule, task.unit, task.most_items
    roles = ("x", "y", "moments", "scale", "shift", "totals")
    fields = (
        [struct.pointer(by_role, role) for role in roles],
        struct.items(by_role, task.shape, rule, unit),
        struct.divisor(parts),
        (group_width, tile_width),
        struct.divisor(tiles),
        op.eps,
        struct.epilogue(by_role),
    )
    if by_item:
        blocks = tiles * min(items, struct.ceil_div(_STATISTICS_BLOCKS, tiles))
        return struct.launcher(function, blocks, _LANES * _WALKERS, fields)
    blocks = struct.ceil_div(task.operands()["moments"].shape.rows * parts, _THREADS)
    return struct.launcher(function, blocks, _THREADS, fields)
