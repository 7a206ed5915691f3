"""Packing a round's pieces end to end."""

from functools import partial
from pathlib import Path
from typing import Any

from dnnwrap.backends.cuda.compiler import Kernel
from dnnwrap.backends.cuda.kernels import arguments as struct
from dnnwrap.backends.cuda.kernels import upload
from dnnwrap.backends.cuda.kernels.offer import Offer, Pass
from dnnwrap.planning.protocols import Launch, Places
from dnnwrap.planning.tasks import PackTask, Problem

_SOURCE = Path(__file__).with_suffix(".cu")
_THREADS, _ROWS_TOGETHER = 256, 16


def offers(problem: Problem) -> list[Offer]:
    task = problem[0]
    if len(problem) > 1 or not isinstance(task, PackTask):
        return []
    vector = struct.widest_vector(task.shape.columns * task.shape.channels, task.dtype)
    macros: struct.Macros = {"T": task.dtype.name, "NORMALIZE": task.normalize, "VECTOR": vector}
    packing = Pass(Kernel.of(_SOURCE, "pack", macros), partial(_bind, task, vector))
    return [Offer("pack", [upload.PASS, packing])]


def _bind(task: PackTask, vector: int, function: Any, places: Places) -> Launch:
    [by_role] = places
    parts = task.shape.columns * task.shape.channels // vector
    threads = struct.ceil_div(task.shape.rows, _ROWS_TOGETHER) * _ROWS_TOGETHER * parts
    fields = (
        struct.pointer(by_role, "y"),
        struct.divisor(task.unit),
        struct.divisor(parts),
        *(struct.pointer(by_role, role) for role in ("mean", "scale", "table")),
    )
    blocks = struct.ceil_div(threads, _THREADS)
    return struct.launcher(function, blocks, _THREADS, fields, round_slot=by_role["x"].slot)
