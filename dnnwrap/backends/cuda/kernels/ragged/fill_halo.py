"""Filling the halo, the rows between packed items, before a padded layer reads them."""

from functools import partial
from pathlib import Path
from typing import NamedTuple

from dnnwrap.backends.cuda.driver import DeviceFacts
from dnnwrap.backends.cuda.kernels import args
from dnnwrap.backends.cuda.kernels.family import Built, Family, NoKnobs, Pass
from dnnwrap.lowering.protocols import Launch, TensorArgs
from dnnwrap.lowering.tasks import Problem, Task, only
from dnnwrap.ops.movement import FillHalo

_SOURCE = Path(__file__).with_suffix(".cu")
_BLOCKS, _THREADS = 256, 256


class _Args(NamedTuple):
    y: args.Pointer
    rows: int
    columns: int
    pitch: int
    vectors: args.Divisor
    packing: args.Packing
    value: float


def _build(problem: Problem, gpu: DeviceFacts, knobs: NoKnobs) -> Built | None:
    if not (task := only(problem, FillHalo)):
        return None
    vector = args.widest_vector(task.shape.channels, task.dtype)
    macros: args.Macros = {**args.packing_macros(task), "T": task.dtype.name, "VECTOR": vector}
    return [Pass(args.kernel(_SOURCE, "fill_halo", _Args, macros), partial(_bind, task, vector))], 0


def _bind(task: Task[FillHalo], vector: int, function: args.Loaded, tensors: TensorArgs) -> Launch:
    [by_role] = tensors
    fields = _Args(
        y=args.pointer(by_role, "y"),
        rows=task.shape.rows,
        columns=task.shape.columns,
        pitch=args.pitch(task, "y"),
        vectors=args.divisor(task.shape.channels // vector),
        packing=args.packing(by_role, task),
        value=task.op.value,
    )
    return args.launcher(function, _BLOCKS, _THREADS, fields)


FAMILY = Family("fill_halo", _build)
