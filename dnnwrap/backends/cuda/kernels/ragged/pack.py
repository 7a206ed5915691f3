"""Packing a micro-batch's segments end to end."""

from functools import partial
from pathlib import Path
from typing import NamedTuple

from dnnwrap.backends.cuda.driver import DeviceFacts
from dnnwrap.backends.cuda.kernels import args
from dnnwrap.backends.cuda.kernels.family import Built, Family, NoKnobs, Pass
from dnnwrap.backends.cuda.kernels.ragged import upload
from dnnwrap.lowering.protocols import Launch, TensorArgs
from dnnwrap.lowering.tasks import Problem, Task, only
from dnnwrap.ops.movement import Pack

_SOURCE = Path(__file__).with_suffix(".cu")
_THREADS, _ROWS_TOGETHER = 256, 16


class _Args(NamedTuple):
    y: args.Pointer
    alignment: args.Divisor
    vectors: args.Divisor
    mean: args.Pointer
    scale: args.Pointer
    table: args.Pointer


def _build(problem: Problem, gpu: DeviceFacts, knobs: NoKnobs) -> Built | None:
    if not (task := only(problem, Pack)):
        return None
    row_size = task.shape.columns * task.shape.channels
    is_samples = row_size == 1 and not task.op.normalize
    vector = args.widest_vector(_alignment(task) if is_samples else row_size, task.dtype)
    macros: args.Macros = {"T": task.dtype.name, "NORMALIZE": task.op.normalize, "VECTOR": vector}
    kernel = args.kernel(_SOURCE, "pack_samples" if is_samples else "pack", _Args, macros)
    return [upload.of("x"), Pass(kernel, partial(_bind, task, vector))], 0


def _alignment(task: Task[Pack]) -> int:
    """Outside a packed program, the tensor is one unit."""
    return task.alignment or task.shape.rows


def _bind(task: Task[Pack], vector: int, function: args.Loaded, tensors: TensorArgs) -> Launch:
    [by_role] = tensors
    row_size = task.shape.columns * task.shape.channels
    threads = args.ceil_div(task.shape.rows, _ROWS_TOGETHER) * _ROWS_TOGETHER * row_size // vector
    fields = _Args(
        y=args.pointer(by_role, "y"),
        alignment=args.divisor(_alignment(task)),
        vectors=args.divisor(args.ceil_div(row_size, vector)),
        mean=args.pointer(by_role, "mean"),
        scale=args.pointer(by_role, "scale"),
        table=args.pointer(by_role, "table"),
    )
    blocks = args.ceil_div(threads, _THREADS)
    return args.launcher(function, blocks, _THREADS, fields, table_slot=by_role["x"].slot)


FAMILY = Family("pack", _build)
