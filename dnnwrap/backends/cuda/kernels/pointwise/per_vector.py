"""GLU, batch norm, pooling and padding, whose kernels make one vector in each thread."""

from functools import partial
from pathlib import Path
from typing import Any

from dnnwrap.backends.cuda.compiler import Kernel
from dnnwrap.backends.cuda.kernels import arguments as struct
from dnnwrap.backends.cuda.kernels.offer import Offer, Pass
from dnnwrap.ir.ops import BatchNorm, Glu, MaxPool, Pad, Pool
from dnnwrap.lowering.protocols import Launch, TensorArgs
from dnnwrap.lowering.tasks import OpTask, Problem

_THREADS = 256
_FUNCTIONS: dict[type, str] = {Glu: "glu", BatchNorm: "batch_norm", MaxPool: "pool", Pad: "pool"}


def offers(problem: Problem) -> list[Offer]:
    task = problem[0]
    if len(problem) > 1 or not isinstance(task, OpTask) or type(task.op) not in _FUNCTIONS:
        return []
    function = _FUNCTIONS[type(task.op)]
    vector = struct.widest_vector(task.op.output_shape(task.shape).channels, task.dtype)
    macros = struct.epilogue_macros(task.dtype, task.epilogue)
    macros |= {"VECTOR": vector, "ZERO_PADDING": isinstance(task.op, Pad)}
    kernel = Kernel.of(Path(__file__).with_name(f"{function}.cu"), function, macros)
    return [Offer(function, [Pass(kernel, partial(_bind, task, vector))])]


def _bind(task: OpTask, vector: int, function: Any, places: TensorArgs) -> Launch:
    [by_role], op = places, task.op
    y = op.output_shape(task.shape)
    parts = y.channels // vector
    fields = (
        struct.pointer(by_role, "x"),
        struct.pointer(by_role, "y"),
        struct.pixels(y),
        struct.divisor(parts),
        struct.epilogue(by_role),
        struct.windows(op, task.shape) if isinstance(op, Pool) else (),
        [struct.pointer(by_role, role) for role in op.roles],
    )
    blocks = struct.ceil_div(y.batch * y.rows * y.columns * parts, _THREADS)
    return struct.launcher(function, blocks, _THREADS, fields)
