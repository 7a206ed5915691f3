"""The convolution of last resort."""

import math
from functools import partial
from pathlib import Path
from typing import Any

from dnnwrap.backends.cuda.compiler import Kernel
from dnnwrap.backends.cuda.kernels import args
from dnnwrap.backends.cuda.kernels.offer import Offer, Pass
from dnnwrap.lowering.protocols import Launch, Priority, TensorArgs
from dnnwrap.lowering.tasks import ConvTask, Problem

_SOURCE = Path(__file__).with_suffix(".cu")
_THREADS = 256


def offers(problem: Problem) -> list[Offer]:
    task = problem[0]
    if len(problem) > 1 or not isinstance(task, ConvTask):
        return []
    kernel = Kernel.of(_SOURCE, "direct", args.conv_macros(task.dtype, task.epilogue))
    return [Offer("direct", [Pass(kernel, partial(_bind, task))], Priority.LAST_RESORT)]


def fields(task: ConvTask, by_role: args.ByRole) -> args.Field:
    """The struct `Direct`."""
    conv, y = task.conv, task.conv.output_shape(task.shape)
    return (
        args.tensor(by_role, "x"),
        args.pointer(by_role, "weight"),
        args.epilogue(by_role),
        args.pointer(by_role, "y"),
        args.windows(conv, task.shape),
        args.pixels(y),
        args.divisor(y.channels),
        conv.in_channels // conv.groups,
        conv.out_channels // conv.groups,
    )


def _bind(task: ConvTask, function: Any, tensors: TensorArgs) -> Launch:
    outputs = math.prod(task.conv.output_shape(task.shape))
    return args.launcher(
        function, args.ceil_div(outputs, _THREADS), _THREADS, fields(task, tensors[0])
    )
