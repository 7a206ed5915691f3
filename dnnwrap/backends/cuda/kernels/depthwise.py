"""Convolution in which each channel has a kernel of its own."""

import math
from functools import partial
from pathlib import Path
from typing import Any

from dnnwrap import dtypes
from dnnwrap.backends.cuda.compiler import Kernel
from dnnwrap.backends.cuda.kernels import arguments as struct
from dnnwrap.backends.cuda.kernels.offer import Offer, Pass
from dnnwrap.planning.protocols import Launch, Places
from dnnwrap.planning.tasks import ConvTask, Problem

_SOURCE = Path(__file__).with_suffix(".cu")
_THREADS = 128
_MOST_WEIGHTS = 81  # that a thread can keep in registers beside its sums
_MOST_LOADS = 256  # that are unrolled, counting those that dilation skips
_SHAPES = ((8, 4), (4, 4), (4, 8), (4, 2))  # the most channels of a thread, and its rows


def offers(problem: Problem) -> list[Offer]:
    task = problem[0]
    if len(problem) > 1 or not isinstance(task, ConvTask) or task.dtype not in dtypes.COMPUTED:
        return []
    conv = task.conv
    if not 1 < conv.groups == conv.in_channels == conv.out_channels or conv.fan_in > _MOST_WEIGHTS:
        return []
    widest = struct.widest_vector(conv.groups, task.dtype)
    while widest * conv.fan_in > _MOST_WEIGHTS:
        widest //= 2
    macros = struct.epilogue_macros(task.dtype, task.epilogue)
    macros |= {"KERNEL_ROWS": conv.rows.size, "KERNEL_COLUMNS": conv.columns.size}
    macros |= {"ROW_STRIDE": conv.rows.stride, "ROW_DILATION": conv.rows.dilation}
    found = []
    for vector, rows in dict.fromkeys((min(most, widest), rows) for most, rows in _SHAPES):
        if ((rows - 1) * conv.rows.stride + conv.rows.extent) * conv.columns.size <= _MOST_LOADS:
            kernel = Kernel.of(_SOURCE, "depthwise", macros | {"VECTOR": vector, "ROWS": rows})
            main = Pass(kernel, partial(_bind, task, vector, rows))
            found.append(Offer(f"depthwise(vector={vector}, rows={rows})", [main]))
    return found


def _bind(task: ConvTask, vector: int, rows: int, function: Any, places: Places) -> Launch:
    [by_role], y = places, task.conv.output_shape(task.shape)
    strips, parts = y._replace(rows=struct.ceil_div(y.rows, rows)), y.channels // vector
    fields = (
        struct.pointer(by_role, "x"),
        struct.pointer(by_role, "weight"),
        struct.epilogue(by_role),
        struct.tensor(by_role, "y"),
        struct.windows(task.conv, task.shape),
        struct.pixels(strips),
        struct.divisor(parts),
        y.rows,
    )
    blocks = struct.ceil_div(math.prod(strips[:3]) * parts, _THREADS)
    return struct.launcher(function, blocks, _THREADS, fields)
