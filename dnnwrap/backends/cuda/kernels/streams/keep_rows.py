"""Keeping the last frames of each stream's input."""

from functools import partial
from pathlib import Path
from typing import NamedTuple

from dnnwrap.backends.cuda.driver import DeviceFacts
from dnnwrap.backends.cuda.kernels import args
from dnnwrap.backends.cuda.kernels.family import Built, Family, NoKnobs, Pass
from dnnwrap.backends.cuda.kernels.ragged import upload
from dnnwrap.lowering.protocols import Launch, TensorArgs
from dnnwrap.lowering.tasks import Problem, Task, only
from dnnwrap.ops.streams import KeepRows

_SOURCE = Path(__file__).with_suffix(".cu")
_BLOCKS, _THREADS = 256, 256


class _Args(NamedTuple):
    table: args.Pointer
    row_size: args.Divisor


def _build(problem: Problem, gpu: DeviceFacts, knobs: NoKnobs) -> Built | None:
    if not (task := only(problem, KeepRows)):
        return None
    kernel = args.kernel(_SOURCE, "keep_rows", _Args, {})
    return [upload.of("x", "y"), Pass(kernel, partial(_bind, task))], 0


def _bind(task: Task[KeepRows], function: args.Loaded, tensors: TensorArgs) -> Launch:
    [by_role] = tensors
    fields = _Args(
        args.pointer(by_role, "y"), args.divisor(task.shape.columns * task.shape.channels)
    )
    return args.launcher(function, _BLOCKS, _THREADS, fields, table_slot=by_role["x"].slot)


FAMILY = Family("keep_rows", _build)
