"""Changes of layout and dtype, and an epilogue on its own."""

import math
from functools import partial
from pathlib import Path
from typing import Any

from dnnwrap.backends.cuda.compiler import Kernel
from dnnwrap.backends.cuda.kernels import arguments as struct
from dnnwrap.backends.cuda.kernels.offer import Offer, Pass
from dnnwrap.planning.protocols import Launch, Places
from dnnwrap.planning.tasks import Access, MoveTask, Problem

_SOURCE = Path(__file__).with_suffix(".cu")
_THREADS, _TILE = 256, 64
_FEWEST_CHANNELS_FOR_TILES = 8


def offers(problem: Problem) -> list[Offer]:
    task = problem[0]
    if len(problem) > 1 or not isinstance(task, MoveTask):
        return []
    channels, ends = task.shape.channels, {task.source, task.target}
    is_tiled = Access.PLANAR in ends and channels >= _FEWEST_CHANNELS_FOR_TILES
    vector = struct.widest_vector(channels, task.dtype) if ends == {Access.DENSE} else 1
    macros: struct.Macros = struct.epilogue_macros(task.dtype, task.epilogue) | {
        "SOURCE": task.source_dtype.name,
        "NORMALIZE": task.normalize,
        "VECTOR": vector,
        "SOURCE_PLANAR": task.source is Access.PLANAR,
        "TARGET_PLANAR": task.target is Access.PLANAR,
    }
    function = "move_tiles" if is_tiled else "move_vectors"
    kernel = Kernel.of(_SOURCE, function, macros)
    return [Offer(function, [Pass(kernel, partial(_bind, is_tiled, vector))])]


def _bind(is_tiled: bool, vector: int, function: Any, places: Places) -> Launch:
    [by_role] = places
    y = by_role["x"].shape
    pixels, parts = math.prod(y[:3]), struct.ceil_div(y.channels, _TILE if is_tiled else vector)
    blocks = (
        struct.ceil_div(pixels, _TILE) * parts
        if is_tiled
        else struct.ceil_div(pixels * parts, _THREADS)
    )
    fields = (
        struct.tensor(by_role, "x"),
        struct.tensor(by_role, "y"),
        struct.pixels(y),
        y.channels,
        struct.divisor(parts),
        struct.pointer(by_role, "mean"),
        struct.pointer(by_role, "scale"),
        struct.epilogue(by_role),
    )
    return struct.launcher(function, blocks, _THREADS, fields)
