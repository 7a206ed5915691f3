"""Reading and writing the state of streams."""

import numpy as np

from dnnwrap.backends.cpu.epilogue import Tensors
from dnnwrap.backends.cpu.movement import rows_of
from dnnwrap.base import arrays, dtypes
from dnnwrap.lowering import segment_table
from dnnwrap.lowering.tasks import Task
from dnnwrap.ops.streams import GatherTaps, KeepRows


def gather_taps(task: Task[GatherTaps], tensors: Tensors) -> None:
    op, x = task.op, tensors["x"].reshape(task.shape.rows, -1)
    y, history = tensors["y"].reshape(-1, x.shape[1]), task.op.history
    outputs = task.alignment * op.spacing // op.window.stride  # in a unit
    header, placed = segment_table.read(tensors["table"].ctypes.data)
    y[...] = 0  # what the arena held could be denormal, which is slow
    for segment, start, _ in segment_table.items(header, placed):
        received, added = segment.received, segment.length - segment.silent_rows
        first, has_ended = int(op.x_final(received)), bool(segment.saved) and not added
        end = op.whole(received) if has_ended else int(op.x_final(received + added))
        state = np.zeros((history, x.shape[1]), x.dtype)
        if segment.saved:
            state = arrays.at_address(
                segment.saved + op.offset, state.shape, (x.shape[1], 1), x.dtype
            )
        units = -(task.rule(segment.length) // -task.alignment) if task.rule else 0
        new = x[start * task.alignment :][: min(end - first, units * task.alignment)]
        rows = np.concatenate([state, new, np.full((1, x.shape[1]), op.value, x.dtype)])
        done = int(op.y_final(received))
        sources = op.sources(range(done, done + units * outputs), end)
        at = sources - (first - history)
        at[(sources < 0) | (at < 0) | (at >= len(rows))] = -1
        target = y[start * outputs * op.window.size :][: len(at)]
        target[...] = rows[at[: len(target)]]
        if not has_ended:  # so a flush that fails can be made again
            state[...] = rows[len(new) : -1]


def keep_rows(task: Task[KeepRows], tensors: Tensors) -> None:
    header, placed = segment_table.read(tensors["x"].ctypes.data)
    size = task.shape.columns * task.shape.channels
    for segment, _, item in segment_table.items(header, placed):
        rest = segment_table.cut(segment, segment.skip, segment.length, size)
        rows = np.concatenate(rows_of(rest, item, header, size), dtype=np.float32)
        arrays.at_address(segment.saved, rows.shape, (size, 1), dtypes.FLOAT32)[...] = rows
