"""Handing the packed result out to a micro-batch's targets."""

import math
from functools import partial
from pathlib import Path
from typing import NamedTuple

from dnnwrap.backends.cuda.driver import DeviceFacts
from dnnwrap.backends.cuda.kernels import args
from dnnwrap.backends.cuda.kernels.family import Built, Family, Pass, Presets
from dnnwrap.backends.cuda.kernels.ragged import upload
from dnnwrap.lowering.protocols import Launch, TensorArgs
from dnnwrap.lowering.tasks import Problem, Task, only
from dnnwrap.ops.movement import Unpack

_SOURCE = Path(__file__).with_suffix(".cu")
_THREADS = 256
_FEWEST_BLOCKS = 132  # a small plan may have much padding to write
_FEWEST_LANES = 8  # so that a pixel's threads still write whole cache lines
_PLANAR_PIXELS = 16  # so that a warp both reads and writes whole sectors


class _Args(NamedTuple):
    x: args.Pointer
    lanes: args.Divisor
    columns: args.Divisor
    channels: int
    alignment: int
    epilogue: args.EpilogueArgs
    positions: args.Pointer
    table: args.Pointer


def _build(problem: Problem, gpu: DeviceFacts, steps: int) -> Built | None:
    if not (task := only(problem, Unpack)):
        return None
    vector = args.widest_vector(task.shape.channels, task.dtype)
    lanes, rest = divmod(task.shape.channels // vector, steps)
    if steps > 1 and (lanes < _FEWEST_LANES or rest):
        return None
    macros = args.epilogue_macros(task.dtype, task.epilogue)
    macros |= {"POSITIONS": task.op.positions, "VECTOR": vector, "STEPS": steps}
    macros["PER_ITEM"] = task.op.is_per_item
    macros["PIXELS_TOGETHER"] = _PLANAR_PIXELS if task.op.is_planar else 1
    unpack = Pass(args.kernel(_SOURCE, "unpack", _Args, macros), partial(_bind, task, lanes))
    return [upload.of("y")] * task.op.has_own_table + [unpack], 0


def _bind(task: Task[Unpack], lanes: int, function: args.Loaded, tensors: TensorArgs) -> Launch:
    [by_role] = tensors
    fields = _Args(
        x=args.pointer(by_role, "x"),
        lanes=args.divisor(lanes),
        columns=args.divisor(task.shape.columns),
        channels=task.shape.channels,
        alignment=task.alignment,
        epilogue=args.epilogue(by_role),
        positions=args.pointer(by_role, "positions"),
        table=args.pointer(by_role, "table"),
    )
    blocks = max(args.ceil_div(math.prod(task.shape[:3]) * lanes, _THREADS), _FEWEST_BLOCKS)
    return args.launcher(function, blocks, _THREADS, fields, table_slot=by_role["y"].slot)


FAMILY = Family("unpack", _build, Presets({"(steps=1)": 1, "(steps=2)": 2}))
