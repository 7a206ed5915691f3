"""Handing the packed result out to a micro-batch's targets."""

import math
from functools import partial
from pathlib import Path
from typing import Any

from dnnwrap.backends.cuda.compiler import Kernel
from dnnwrap.backends.cuda.kernels import args
from dnnwrap.backends.cuda.kernels.offer import Offer, Pass
from dnnwrap.lowering.protocols import Launch, TensorArgs
from dnnwrap.lowering.tasks import Problem, UnpackTask

_SOURCE = Path(__file__).with_suffix(".cu")
_THREADS = 256
_FEWEST_BLOCKS = 132  # a small plan may have much padding to write
_FEWEST_LANES = 8  # so that a pixel's threads still write whole cache lines


def offers(problem: Problem) -> list[Offer]:
    task = problem[0]
    if len(problem) > 1 or not isinstance(task, UnpackTask):
        return []
    vector = args.widest_vector(task.shape.channels, task.dtype)
    macros = args.epilogue_macros(task.dtype, task.epilogue)
    macros |= {"POSITIONS": task.positions, "VECTOR": vector}
    found = []
    for steps in (1, 2):
        lanes, rest = divmod(task.shape.channels // vector, steps)
        if steps == 1 or (lanes >= _FEWEST_LANES and not rest):
            kernel = Kernel.of(_SOURCE, "unpack", macros | {"STEPS": steps})
            found.append(
                Offer(f"unpack(steps={steps})", [Pass(kernel, partial(_bind, task, lanes))])
            )
    return found


def _bind(task: UnpackTask, lanes: int, function: Any, tensors: TensorArgs) -> Launch:
    [by_role] = tensors
    fields = (
        args.pointer(by_role, "x"),
        args.divisor(lanes),
        args.divisor(task.shape.columns),
        task.shape.channels,
        args.epilogue(by_role),
        args.pointer(by_role, "positions"),
        args.pointer(by_role, "table"),
    )
    blocks = max(args.ceil_div(math.prod(task.shape[:3]) * lanes, _THREADS), _FEWEST_BLOCKS)
    return args.launcher(function, blocks, _THREADS, fields, table_slot=by_role["y"].slot)
