"""GLU, batch norm and pooling, whose kernels make one vector in each thread."""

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
from dnnwrap.ops.pooling import AvgPool, MaxPool, Pool

_THREADS = 256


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


class _Counted(NamedTuple):
    before: int
    after: int


class _AvgPoolArgs(NamedTuple):
    pool: _PoolArgs
    rows: _Counted
    columns: _Counted
    divisor: int
    packing: args.Packing
    alignment: args.Divisor


class _Function(NamedTuple):
    ops: tuple[type, ...]
    source: str
    layout: type


_FUNCTIONS = {
    "glu": _Function((Glu,), "glu.cu", _PerVectorArgs),
    "batch_norm": _Function((BatchNorm,), "batch_norm.cu", _BatchNormArgs),
    "pool": _Function((MaxPool,), "pool.cu", _PoolArgs),
    "avg_pool": _Function((AvgPool,), "pool.cu", _AvgPoolArgs),
}


def _build(function: str, problem: Problem, gpu: DeviceFacts, knobs: NoKnobs) -> Built | None:
    task, (ops, source, layout) = problem[0], _FUNCTIONS[function]
    if len(problem) > 1 or not isinstance(task.op, ops):
        return None
    vector = args.widest_vector(task.y.shape.channels, task.dtype)
    macros = args.epilogue_macros(task.dtype, task.epilogue) | {"VECTOR": vector}
    macros |= args.packing_macros(task) | {"RAGGED": task.rule is not None}
    kernel = args.kernel(Path(__file__).with_name(source), function, layout, macros)
    return [Pass(kernel, partial(_bind, task, vector))], 0


def _bind(task: Task[Any], vector: int, function: args.Loaded, tensors: TensorArgs) -> Launch:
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
    if isinstance(op, AvgPool):
        fields = _AvgPoolArgs(
            pool=_PoolArgs(out, *args.windows(op, task.shape)),
            rows=_Counted(*op.counted[0]),
            columns=_Counted(*op.counted[1]),
            divisor=op.divisor,
            packing=args.packing(by_role, task),
            alignment=args.divisor(task.y_alignment or 1),
        )
    elif isinstance(op, Pool):
        fields = _PoolArgs(out, *args.windows(op, task.shape))
    elif isinstance(op, BatchNorm):
        statistics, shift = args.pointer(by_role, "statistics"), args.pointer(by_role, "shift")
        fields = _BatchNormArgs(out, statistics, shift)
    blocks = args.ceil_div(y.batch * y.rows * y.columns * vectors, _THREADS)
    return args.launcher(function, blocks, _THREADS, fields)


FAMILIES = tuple(Family(function, partial(_build, function)) for function in _FUNCTIONS)
