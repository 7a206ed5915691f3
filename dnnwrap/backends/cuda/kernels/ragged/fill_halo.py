"""Filling the halo, the rows between packed items, before a padded layer reads them."""

from functools import partial
from pathlib import Path
from typing import Any

from dnnwrap.backends.cuda.compiler import Kernel
from dnnwrap.backends.cuda.kernels import args
from dnnwrap.backends.cuda.kernels.offer import Offer, Pass
from dnnwrap.lowering.protocols import Launch, TensorArgs
from dnnwrap.lowering.tasks import GapTask, Problem

_SOURCE = Path(__file__).with_suffix(".cu")
_BLOCKS, _THREADS = 128, 256


def offers(problem: Problem) -> list[Offer]:
    task = problem[0]
    if len(problem) > 1 or not isinstance(task, GapTask):
        return []
    kernel = Kernel.of(_SOURCE, "fill_halo", {"T": task.dtype.name})
    return [Offer("fill_halo", [Pass(kernel, partial(_bind, task))])]


def _bind(task: GapTask, function: Any, tensors: TensorArgs) -> Launch:
    [by_role] = tensors
    fields = (
        args.pointer(by_role, "y"),
        task.shape.rows,
        task.shape.columns * task.shape.channels,
        args.pointer(by_role, "table"),
        task.rule.offset,
        task.rule.stride,
        task.unit,
        task.value,
    )
    return args.launcher(function, _BLOCKS, _THREADS, fields)
