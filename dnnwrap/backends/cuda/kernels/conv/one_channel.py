"""Convolution of one input channel. It can also stand in for the copy or pack that feeds it."""

import math
from functools import partial
from pathlib import Path
from typing import NamedTuple

from dnnwrap.backends.cuda.driver import DeviceFacts
from dnnwrap.backends.cuda.kernels import args
from dnnwrap.backends.cuda.kernels.expression import Expression, ExpressionArgs, are_pointwise
from dnnwrap.backends.cuda.kernels.family import Built, Family, Pass, Presets
from dnnwrap.backends.cuda.kernels.ragged import upload
from dnnwrap.base import dtypes
from dnnwrap.lowering.protocols import Launch, TensorArgs
from dnnwrap.lowering.tasks import Problem, Task
from dnnwrap.ops.conv import Conv
from dnnwrap.ops.movement import Copy, Pack

_SOURCE = Path(__file__).with_suffix(".cu")
_THREADS = 128
_MOST_WEIGHTS = 104  # that a thread can keep in registers beside its other values
_SHARED_BYTES = 48 << 10
_PIXELS_PER_BLOCK = (128, 32, 512)


class _Args(NamedTuple):
    x: args.Tensor
    mean: args.Pointer
    scale: args.Pointer
    weight: args.Pointer
    epilogue: args.EpilogueArgs
    y: args.Tensor
    rows: args.Window
    columns: args.Window
    pixels: args.Pixels
    channels: int
    lanes: int
    blocks: args.Divisor
    table: args.Pointer
    alignment: args.Divisor
    expression: ExpressionArgs


def _build(problem: Problem, gpu: DeviceFacts, pixels: int) -> Built | None:
    feed: Task[Copy | Pack]
    expression = Expression()
    match problem:
        case (Task(op=Conv()) as task, *rest) if are_pointwise(tuple(rest)):
            feed = Task(Copy(task.dtype), task.shape, task.dtype)
            expression = Expression(problem if rest else ())
        case (Task(op=Copy()) as feed, Task(op=Conv()) as task) if not feed.epilogue:
            pass
        case (Task(op=Pack()) as feed, Task(op=Conv()) as task):
            pass
        case _:
            return None
    conv, taps = task.op, task.op.fan_in
    if conv.in_channels != 1 or taps > _MOST_WEIGHTS or task.dtype not in dtypes.COMPUTED:
        return None
    vector = args.widest_vector(conv.out_channels, task.dtype)
    while vector * taps > _MOST_WEIGHTS:
        vector //= 2
    is_packed = isinstance(feed.op, Pack)
    macros = args.epilogue_macros(task.dtype, task.epilogue) | expression.macros()
    macros["SOURCE"] = feed.dtype.name
    macros |= {"PACKED": is_packed, "NORMALIZE": feed.op.normalize, "VECTOR": vector}
    macros |= {"KERNEL_ROWS": conv.rows.size, "KERNEL_COLUMNS": conv.columns.size}
    bytes_per_pixel = 4 * taps + 48  # with its two pointers, its place and its alignment
    if pixels * bytes_per_pixel > _SHARED_BYTES:
        return None
    kernel = args.kernel(_SOURCE, "one_channel", _Args, macros | {"PIXELS": pixels})
    bind = partial(_bind, feed, task, expression, vector, pixels)
    return [upload.of("x")] * is_packed + [Pass(kernel, bind)], 0


def _bind(
    feed: Task[Copy | Pack],
    task: Task[Conv],
    expression: Expression,
    vector: int,
    pixels: int,
    function: args.Loaded,
    tensors: TensorArgs,
) -> Launch:
    source, conv, y = tensors[0], tensors[0 if expression.tasks else -1], task.y.shape
    lanes = min(y.channels // vector, _THREADS)
    blocks_per_pixel = args.ceil_div(y.channels // vector, lanes)
    is_packed = isinstance(feed.op, Pack)
    alignment = task.y_alignment if is_packed else 1
    rows, columns = args.windows(task.op, task.shape)
    fields = _Args(
        x=args.tensor(source, "x"),
        mean=args.pointer(source, "mean"),
        scale=args.pointer(source, "scale"),
        weight=args.pointer(conv, "weight"),
        epilogue=args.epilogue(conv),
        y=args.tensor(tensors[-1], "y"),
        rows=rows,
        columns=columns,
        pixels=args.pixels(y),
        channels=y.channels,
        lanes=lanes,
        blocks=args.divisor(blocks_per_pixel),
        table=args.pointer(source, "table"),
        alignment=args.divisor(alignment),
        expression=expression.fields(tensors),
    )
    blocks = args.ceil_div(math.prod(y[:3]), pixels) * blocks_per_pixel
    return args.launcher(
        function, blocks, _THREADS, fields, source["x"].slot if is_packed else None
    )


FAMILY = Family("one_channel", _build, Presets({f"(pixels={n})": n for n in _PIXELS_PER_BLOCK}))
