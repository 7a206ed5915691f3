"""A convolution's windows as TMA gathers them: the host's side of im2col.cuh."""

from dataclasses import replace
from typing import NamedTuple

from dnnwrap.backends.cuda import tensor_maps
from dnnwrap.backends.cuda.kernels import args, pipeline
from dnnwrap.ir.window import Window
from dnnwrap.lowering.tasks import Task, with_columns_as_channels
from dnnwrap.ops.conv import Conv


class Im2col(NamedTuple):
    rows: args.Window
    columns: args.Window
    pixels: args.Pixels
    halves: int
    steps_per_tap: args.Divisor
    kernel_columns: args.Divisor


def restated(task: Task[Conv]) -> Task[Conv]:
    """The same sums, with a lone column laid along the axis that TMA walks first."""
    task = with_columns_as_channels(task)
    if task.shape.columns > 1 or task.op.columns != Window():
        return task
    task = _with_taps_as_channels(task)
    conv = replace(task.op, rows=Window(), columns=task.op.rows)
    return replace(task, shape=task.shape._replace(rows=1, columns=task.shape.rows), op=conv)


def _with_taps_as_channels(task: Task[Conv]) -> Task[Conv]:
    """Where a tap ends within a step, overlapping windows as pixels take fewer steps."""
    conv, rows = task.op, task.op.rows
    is_dense = task.shape.batch == rows.dilation == 1 and not task.operands["x"].pitch
    if not is_dense or rows.is_padded or not pipeline.halves(task) % pipeline.BLOCK_K:
        return task
    return replace(
        task,
        op=replace(conv, in_channels=conv.fan_in, rows=Window()),
        shape=task.y.shape._replace(channels=conv.fan_in),
        pitches=(("x", rows.stride * conv.in_channels),),
    )


def can_gather(conv: Conv) -> bool:
    return all(
        window.stride <= tensor_maps.MOST_STEP
        and window.extent - 1 <= tensor_maps.MOST_OFFSET
        and max(map(abs, _corners(window))) <= tensor_maps.MOST_CORNER
        for window in conv.windows()
    )


def fields(task: Task[Conv]) -> Im2col:
    conv, halves = task.op, pipeline.halves(task)
    rows, columns = args.windows(conv, task.shape)
    steps = args.divisor(args.ceil_div(halves, pipeline.BLOCK_K))
    return Im2col(
        rows, columns, args.pixels(task.y.shape), halves, steps, args.divisor(conv.columns.size)
    )


def tensor_map(task: Task[Conv], pixels: int) -> tensor_maps.Im2col:
    conv, each = task.op, task.dtype.itemsize // 2
    (top, bottom), (left, right) = map(_corners, conv.windows())
    return tensor_maps.Im2col(
        (pipeline.halves(task), *task.shape[2::-1]),
        tuple(stride * each for stride in task.operands["x"].strides[2::-1]),
        (left, top),
        (right, bottom),
        (conv.columns.stride, conv.rows.stride),
        pipeline.BLOCK_K,
        pixels,
    )


def _corners(window: Window) -> tuple[int, int]:
    return -window.before, window.after - (window.extent - 1)
