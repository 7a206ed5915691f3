"""Each channel's sum and sum of squares, where no convolution gives them as it writes."""

import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, NamedTuple

from dnnwrap.backends.cuda.driver import DeviceFacts
from dnnwrap.backends.cuda.kernels import args
from dnnwrap.backends.cuda.kernels.family import Built, Family, NoKnobs, Pass
from dnnwrap.base import dtypes
from dnnwrap.lowering.protocols import Launch, Priority, TensorArgs
from dnnwrap.lowering.tasks import Problem, Task, only
from dnnwrap.ops.reductions import Statistics

_SOURCE = Path(__file__).with_suffix(".cu")
_THREADS, _WARP = 256, 32
_LINE_BYTES = 128  # that a block reads of each pixel
_PIXELS_PER_THREAD = 32  # with fewer, a second launch costs more than the slices save
_MOST_BLOCKS = 1024


class _Args(NamedTuple):
    x: args.Pointer
    results: Annotated[Sequence[args.Pointer], "2"]
    partial: args.Pointer
    pixels: int
    channels: int
    slices: args.Divisor


def _build(most_blocks: int, problem: Problem, gpu: DeviceFacts, knobs: NoKnobs) -> Built | None:
    if not (task := only(problem, Statistics)):
        return None
    pixels, channels = math.prod(task.shape[:3]), task.shape.channels
    vector = args.widest_vector(channels, task.dtype)
    enough = 1 << (channels // vector - 1).bit_length()
    lanes = min(enough, _LINE_BYTES // (vector * task.dtype.itemsize))
    tiles = args.ceil_div(channels, lanes * vector)
    macros: args.Macros = {"T": task.dtype.name, "VECTOR": vector, "LANES": lanes}
    wanted = args.ceil_div(pixels, _THREADS // lanes * _PIXELS_PER_THREAD)
    slices = min(wanted, args.ceil_div(most_blocks, tiles))
    blocks = {"sum_slices": tiles * slices}
    if slices > 1:
        blocks["add_slices"] = args.ceil_div(2 * channels * _WARP, _THREADS)
    passes = [
        Pass(args.kernel(_SOURCE, name, _Args, macros), partial(_bind, task, slices, count))
        for name, count in blocks.items()
    ]
    return passes, 2 * channels * slices * dtypes.FLOAT64.itemsize * (slices > 1)


def _bind(
    task: Task[Statistics], slices: int, blocks: int, function: args.Loaded, tensors: TensorArgs
) -> Launch:
    [by_role] = tensors
    fields = _Args(
        x=args.pointer(by_role, "x"),
        results=(args.pointer(by_role, "y"), args.pointer(by_role, "squares")),
        partial=args.pointer(by_role, "workspace"),
        pixels=math.prod(task.shape[:3]),
        channels=task.shape.channels,
        slices=args.divisor(slices),
    )
    return args.launcher(function, blocks, _THREADS, fields)


FAMILIES = (
    Family("statistics", partial(_build, _MOST_BLOCKS)),
    Family("statistics in one slice", partial(_build, 1), priority=Priority.LAST_RESORT),
)
