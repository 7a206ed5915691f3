"""Filling the halo, the rows between packed items, before a padded layer reads them."""

from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from dnnwrap.backends.cuda.driver import DeviceFacts
from dnnwrap.backends.cuda.kernels import args
from dnnwrap.backends.cuda.kernels.family import Built, Family, NoKnobs, Pass
from dnnwrap.lowering.protocols import Launch, TensorArgs
from dnnwrap.lowering.tasks import Problem, Task, only
from dnnwrap.ops.movement import FillHalo

_SOURCE = Path(__file__).with_suffix(".cu")
_BLOCKS, _THREADS = 128, 256


class _Args(NamedTuple):
    y: args.Pointer
    rows: int
    row_size: int
    table: args.Pointer
    offset: int
    stride: int
    alignment: int
    value: float


def _build(problem: Problem, gpu: DeviceFacts, knobs: NoKnobs) -> Built | None:
    if not (task := only(problem, FillHalo)):
        return None
    kernel = args.kernel(_SOURCE, "fill_halo", _Args, {"T": task.dtype.name})
    return [Pass(kernel, partial(_bind, task))], 0


def _bind(task: Task[FillHalo], function: Any, tensors: TensorArgs) -> Launch:
    [by_role] = tensors
    assert task.rule is not None
    fields = _Args(
        y=args.pointer(by_role, "y"),
        rows=task.shape.rows,
        row_size=task.shape.columns * task.shape.channels,
        table=args.pointer(by_role, "table"),
        offset=task.rule.offset,
        stride=task.rule.stride,
        alignment=task.alignment,
        value=task.op.value,
    )
    return args.launcher(function, _BLOCKS, _THREADS, fields)


FAMILY = Family("fill_halo", _build)
