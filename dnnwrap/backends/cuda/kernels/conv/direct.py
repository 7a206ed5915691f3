"""The convolution of last resort."""

import math
from functools import partial
from pathlib import Path
from typing import NamedTuple

from dnnwrap.backends.cuda.driver import DeviceFacts
from dnnwrap.backends.cuda.kernels import args
from dnnwrap.backends.cuda.kernels.family import Built, Family, NoKnobs, Pass
from dnnwrap.lowering.protocols import Launch, Priority, TensorArgs
from dnnwrap.lowering.tasks import Problem, Task, only
from dnnwrap.ops.conv import Conv

_SOURCE = Path(__file__).with_suffix(".cu")
_THREADS = 256


class DirectArgs(NamedTuple):
    x: args.Tensor
    weight: args.Pointer
    epilogue: args.EpilogueArgs
    y: args.Tensor
    rows: args.Window
    columns: args.Window
    pixels: args.Pixels
    channels: args.Divisor
    group_inputs: int
    group_outputs: int


def _build(problem: Problem, gpu: DeviceFacts, knobs: NoKnobs) -> Built | None:
    if not (task := only(problem, Conv)):
        return None
    kernel = args.kernel(_SOURCE, "direct", DirectArgs, args.conv_macros(task.dtype, task.epilogue))
    return [Pass(kernel, partial(_bind, task))], 0


def fields(task: Task[Conv], by_role: args.ByRole) -> DirectArgs:
    conv, y = task.op, task.y.shape
    rows, columns = args.windows(conv, task.shape)
    return DirectArgs(
        x=args.tensor(by_role, "x"),
        weight=args.pointer(by_role, "weight"),
        epilogue=args.epilogue(by_role),
        y=args.tensor(by_role, "y"),
        rows=rows,
        columns=columns,
        pixels=args.pixels(y),
        channels=args.divisor(y.channels),
        group_inputs=conv.in_channels // conv.groups,
        group_outputs=conv.out_channels // conv.groups,
    )


def _bind(task: Task[Conv], function: args.Loaded, tensors: TensorArgs) -> Launch:
    outputs = math.prod(task.y.shape)
    return args.launcher(
        function, args.ceil_div(outputs, _THREADS), _THREADS, fields(task, tensors[0])
    )


FAMILY = Family("direct", _build, priority=Priority.LAST_RESORT)
