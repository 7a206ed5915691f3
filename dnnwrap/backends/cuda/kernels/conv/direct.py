"""The convolution of last resort."""

import math
from functools import partial
from pathlib import Path
from typing import Any

from dnnwrap.backends.cuda.compiler import Kernel
from dnnwrap.backends.cuda.kernels import arguments as struct
from dnnwrap.backends.cuda.kernels.offer import Offer, Pass
from dnnwrap.lowering.protocols import Launch, Priority, TensorArgs
from dnnwrap.lowering.tasks import ConvTask, Problem

_SOURCE = Path(__file__).with_suffix(".cu")
_THREADS = 256


def offers(problem: Problem) -> list[Offer]:
    task = problem[0]
    if len(problem) > 1 or not isinstance(task, ConvTask):
        return []
    kernel = Kernel.of(_SOURCE, "direct", struct.conv_macros(task.dtype, task.epilogue))
    return [Offer("direct", [Pass(kernel, partial(_bind, task))], Priority.LAST_RESORT)]


def fields(task: ConvTask, by_role: struct.ByRole) -> struct.Field:
    """The struct `Direct`."""
    conv, y = task.conv, task.conv.output_shape(task.shape)
    return (
        struct.tensor(by_role, "x"),
        struct.pointer(by_role, "weight"),
        struct.epilogue(by_role),
        struct.pointer(by_role, "y"),
        struct.windows(conv, task.shape),
        struct.pixels(y),
        struct.divisor(y.channels),
        conv.in_channels // conv.groups,
        conv.out_channels // conv.groups,
    )


def _bind(task: ConvTask, function: Any, places: TensorArgs) -> Launch:
    outputs = math.prod(task.conv.output_shape(task.shape))
    return struct.launcher(
        function, struct.ceil_div(outputs, _THREADS), _THREADS, fields(task, places[0])
    )
