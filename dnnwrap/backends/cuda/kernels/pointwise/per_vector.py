"""GLU, batch norm, pooling and padding, whose kernels make one vector in each thread."""

from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from dnnwrap.backends.cuda.driver import DeviceFacts
from dnnwrap.backends.cuda.kernels import args
from dnnwrap.backends.cuda.kernels.family import Built, Family, NoKnobs, Pass
from dnnwrap.lowering.protocols import Launch, TensorArgs
from dnnwrap.lowering.tasks import Problem, Task
from dnnwrap.ops.norms import BatchNorm
from dnnwrap.ops.pointwise import Glu
from dnnwrap.ops.pooling import MaxPool, Pad, Pool

_THREADS = 256
_FUNCTIONS: dict[type, str] = {Glu: "glu", BatchNorm: "batch_norm", MaxPool: "pool", Pad: "pool"}


class _PerVectorArgs(NamedTuple):
    x: args.Pointer
    y: args.Pointer
    pixels: args.Pixels
    vectors: args.Divisor
    epilogue: args.EpilogueArgs


class _BatchNormArgs(NamedTuple):
    out: _PerVectorArgs
    statistics: args.Pointer
    shift: args.Pointer


class _PoolArgs(NamedTuple):
    out: _PerVectorArgs
    rows: args.Window
    columns: args.Window


_LAYOUTS = {"glu": _PerVectorArgs, "batch_norm": _BatchNormArgs, "pool": _PoolArgs}


def _build(function: str, problem: Problem, gpu: DeviceFacts, knobs: NoKnobs) -> Built | None:
    task = problem[0]
    if len(problem) > 1 or _FUNCTIONS.get(type(task.op)) != function:
        return None
    vector = args.widest_vector(task.y.shape.channels, task.dtype)
    macros = args.epilogue_macros(task.dtype, task.epilogue)
    macros |= {"VECTOR": vector, "ZERO_PADDING": isinstance(task.op, Pad)}
    source = Path(__file__).with_name(f"{function}.cu")
    kernel = args.kernel(source, function, _LAYOUTS[function], macros)
    return [Pass(kernel, partial(_bind, task, vector))], 0


def _bind(task: Task[Any], vector: int, function: Any, tensors: TensorArgs) -> Launch:
    [by_role], op = tensors, task.op
    y = op.output_shape(task.shape)
    vectors = y.channels // vector
    out = _PerVectorArgs(
        x=args.pointer(by_role, "x"),
        y=args.pointer(by_role, "y"),
        pixels=args.pixels(y),
        vectors=args.divisor(vectors),
        epilogue=args.epilogue(by_role),
    )
    fields: args.Struct = out
    if isinstance(op, Pool):
        fields = _PoolArgs(out, *args.windows(op, task.shape))
    elif isinstance(op, BatchNorm):
        statistics, shift = args.pointer(by_role, "statistics"), args.pointer(by_role, "shift")
        fields = _BatchNormArgs(out, statistics, shift)
    blocks = args.ceil_div(y.batch * y.rows * y.columns * vectors, _THREADS)
    return args.launcher(function, blocks, _THREADS, fields)


FAMILIES = tuple(Family(function, partial(_build, function)) for function in _LAYOUTS)
