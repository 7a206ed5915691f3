"""Convolution of one input channel. It can also stand in for the move that would feed it."""

import math
from functools import partial
from pathlib import Path

from dnnwrap.backends.cuda.compiler import Kernel
from dnnwrap.backends.cuda.kernels import arguments as struct
from dnnwrap.backends.cuda.kernels.offer import Grid, Offer, Pass
from dnnwrap.planning.protocols import Places
from dnnwrap.planning.tasks import ConvTask, MoveTask, Problem

_SOURCE = Path(__file__).with_suffix(".cu")
_THREADS = 128
_MOST_WEIGHTS = 104  # that a thread can keep in registers beside its other values
_SHARED_BYTES = 48 << 10
_PIXELS_A_BLOCK = (128, 64, 16)


def offers(problem: Problem) -> list[Offer]:
    match problem:
        case (ConvTask() as task,):
            move = MoveTask(task.shape, task.dtype, task.dtype)
        case (MoveTask() as move, ConvTask() as task) if not move.epilogue and not move.positions:
            pass
        case _:
            return []
    conv, taps = task.conv, task.conv.fan_in
    if conv.in_channels != 1 or move.shape != task.shape or taps > _MOST_WEIGHTS:
        return []
    vector = struct.widest_vector(conv.out_channels, task.dtype)
    while vector * taps > _MOST_WEIGHTS:
        vector //= 2
    macros: dict[str, str | int] = struct.epilogue_macros(task.dtype, task.epilogue) | {
        "SOURCE": move.source_dtype.name,
        "NORMALIZE": move.normalize,
        "KERNEL_ROWS": conv.rows.size,
        "KERNEL_COLUMNS": conv.columns.size,
        "VECTOR": vector,
    }
    bytes_a_pixel = 4 * taps + 32  # with its two pointers and its alignment
    found = []
    for pixels in _PIXELS_A_BLOCK:
        if pixels * bytes_a_pixel <= _SHARED_BYTES:
            kernel = Kernel.of(_SOURCE, "one_channel", macros | {"PIXELS": pixels})
            passes = [Pass(kernel, partial(_grid, task, vector, pixels))]
            found.append(Offer(f"one_channel(pixels={pixels})", passes))
    return found


def _grid(task: ConvTask, vector: int, pixels_a_block: int, places: Places) -> Grid:
    # In a run, x is the caller's batch and y is packed. Only the items' own rows are computed.
    source, conv = places[0], places[-1]
    x = source["x"].by_item().shape
    y = task.conv.output_shape(x)
    lanes = min(y.channels // vector, _THREADS)
    blocks_a_pixel = struct.ceil_div(y.channels // vector, lanes)
    fields = (
        struct.tensor(source, "x"),
        struct.pointer(source, "mean"),
        struct.pointer(source, "scale"),
        struct.pointer(conv, "weight"),
        struct.epilogue(conv),
        struct.tensor(conv, "y"),
        struct.windows(task.conv, x),
        struct.pixels(y),
        y.channels,
        lanes,
        struct.divisor(blocks_a_pixel),
        struct.item_table(source),
    )
    blocks = struct.ceil_div(math.prod(y[:3]), pixels_a_block) * blocks_a_pixel
    return Grid(blocks, _THREADS, fields)
