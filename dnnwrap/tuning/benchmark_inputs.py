"""Scratch tensors on which candidates are checked and timed, so that the caller's never are."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from dnnwrap.base.arrays import dense_strides
from dnnwrap.ir.window import Window
from dnnwrap.lowering import segment_table
from dnnwrap.lowering.protocols import NO_SLOT, Backend, TensorArg
from dnnwrap.lowering.tasks import (
    ConvTask,
    GapTask,
    GroupNormTask,
    MemoryFormat,
    OpTask,
    PackTask,
    Problem,
    StatisticsTask,
    Task,
    TensorSpec,
    UnpackTask,
    with_input_shape,
)


class BenchmarkInputs:
    """In a packed problem, every table describes the same round, of one item."""

    def __init__(
        self, backend: Backend, owner: ExitStack, problem: Problem, workspace: int
    ) -> None:
        self.problem = problem
        self.addresses: list[int] = []
        self.places: list[dict[str, TensorArg]] = [{} for _ in problem]
        tables = []
        for index, task in enumerate(problem):
            for role, spec in task.operands().items():
                slot = self.places[index - 1]["y"].slot if index and role == "x" else NO_SLOT
                if not is_link(problem, index, role):
                    slot = len(self.addresses)
                    if role == "table":
                        tables.append(slot)
                        self.addresses.append(0)
                    else:
                        self.addresses.append(_scratch(backend, owner, task, role, spec))
                order = (0, 3, 1, 2) if spec.format is MemoryFormat.PLANAR else None
                self.places[index][role] = TensorArg(
                    slot, spec.shape, dense_strides(spec.shape, order)
                )
        self.workspace_slot = len(self.addresses)
        self.addresses.append(backend.allocate(owner, workspace))

        x, y = self.places[0].get("x"), self.places[-1]["y"]
        # Where the values lie, even if the slot holds a table that points at them.
        self.x_address, self.y_address = self.addresses[(x or y).slot], self.addresses[y.slot]
        if tables:
            table = _table(problem, self.x_address, self.y_address)
            owner.callback(lambda: table)  # which keeps it alive
            on_device = backend.place(owner, table.copy())
            for slot in tables:
                self.addresses[slot] = on_device
            if x and isinstance(problem[0], PackTask):
                self.addresses[x.slot] = table.ctypes.data
            if isinstance(problem[-1], UnpackTask):
                self.addresses[y.slot] = table.ctypes.data


def activation_bytes(problem: Problem) -> int:
    return sum(
        spec.nbytes
        for index, task in enumerate(problem)
        for role, spec in task.operands().items()
        if role != "weight" and not is_link(problem, index, role)
    )


def bytes_with_links(problem: Problem) -> int:
    """What running the tasks one at a time takes."""
    links = (task.operands()["y"] for task in problem[:-1] if not isinstance(task, GapTask))
    return activation_bytes(problem) + sum(link.nbytes for link in links)


def shrunk_to_fit(
    problem: Problem, nbytes: int, size: Callable[[Problem], int] = activation_bytes
) -> Problem:
    """Halve the batch, then the rows, then the columns, for as long as that is needed."""
    least = [1, 1, 1]
    for task in reversed(problem):
        if isinstance(task, PackTask | GapTask | GroupNormTask) and task.unit:
            # These work in whole units of whole rows.
            least[1:] = max(least[1], task.unit), task.shape.columns
        if isinstance(task, ConvTask | OpTask):
            rows, columns = windows(task)
            least = [1, rows.shortest_input(least[1]), columns.shortest_input(least[2])]
    for axis, name in enumerate(("batch", "rows", "columns")):
        while size(problem) > nbytes and problem[0].shape[axis] > least[axis]:
            half = max(problem[0].shape[axis] // 2, least[axis])
            problem = with_input_shape(problem, problem[0].shape._replace(**{name: half}))
    return problem


def is_link(problem: Problem, index: int, role: str) -> bool:
    """Whether an operand needs no memory of its own."""
    if role == "y":
        return index < len(problem) - 1 and not isinstance(problem[index + 1], StatisticsTask)
    return role == "x" and index > 0


def specified_rows(problem: Problem) -> int:
    """How many rows of y, from the first, a candidate must get right in a trial."""
    length, units = _item(problem)
    valid = known = problem[0].shape.rows  # the item's rows, and those with the padding after it
    for task in problem:
        if isinstance(task, PackTask):
            known = min(known, units * task.unit)
            valid = min(length, known)
        elif isinstance(task, GapTask):
            rows = task.rule(length) if length else 0
            valid = min(valid, rows)
            known = min(units * task.unit, task.shape.rows) if known >= rows else known
        elif isinstance(task, GroupNormTask) and task.rule:
            valid = known = min(valid, task.rule(length) if length else 0)
        elif isinstance(task, ConvTask | OpTask):
            window = windows(task)[0]
            inside = window if known == task.shape.rows else replace(window, after=0)
            known = inside.output_length(known)
            if isinstance(task, ConvTask) and task.unit:
                known = min(known, units * task.unit)
            valid = min(window.output_length(valid), known)
    return max(valid, 0)


def windows(task: Task) -> tuple[Window, Window]:
    """What one output reads along the rows and along the columns."""
    if isinstance(task, ConvTask | OpTask):
        return (task.conv if isinstance(task, ConvTask) else task.op).windows()
    return Window(), Window()


def _scratch(backend: Backend, owner: ExitStack, task: Task, role: str, spec: TensorSpec) -> int:
    address = backend.allocate(owner, spec.nbytes)
    if role not in ("moments", "totals", "y"):
        # Zeros would run faster than real data does.
        backend.fill_random(address, math.prod(spec.shape), spec.dtype, deviation(task, role))
    return address


def deviation(task: Task, role: str) -> float:
    """Of an operand's random values, such that the results are near one."""
    return task.conv.fan_in**-0.5 if role == "weight" and isinstance(task, ConvTask) else 1.0


def _item(problem: Problem) -> tuple[int, int]:
    """The length and the units of the longest item that fits, with a row of gap if one is read."""
    for task in problem:
        if isinstance(task, GapTask | GroupNormTask) and task.rule:
            units = max(1, task.shape.rows // task.unit)
            rows = min(units * task.unit, task.shape.rows) - 1
            return max(0, rows * task.rule.stride - task.rule.offset), units
    first = problem[0]
    if isinstance(first, PackTask):
        return first.shape.rows, first.shape.rows // first.unit
    needs = [1]
    for task in problem:
        if isinstance(task, ConvTask) and task.unit:
            needs.append(-(-task.operands()["y"].shape.rows // task.unit))
        elif isinstance(task, UnpackTask):
            needs.append(task.shape.rows)
    return first.shape.rows, max(needs)


def _table(problem: Problem, source: int, target: int) -> NDArray[np.int64]:
    """The round of one item that lies densely at `source`, and goes densely to `target`."""
    first, last = problem[0], problem[-1]
    length, units = _item(problem)
    piece = segment_table.Segment(0, 0, 0, 0, length, target, 0, last.shape.rows, last.shape.rows)
    if isinstance(first, PackTask):
        size = first.dtype.itemsize
        piece = piece._replace(
            source=source,
            type=segment_table.SOURCE_TYPES.index(first.dtype),
            row_stride=dense_strides(first.shape)[1] * size,
            inner_stride=size,
            length=min(length, first.shape.rows),
        )
    _, row, column, size = (stride * last.dtype.itemsize for stride in dense_strides(last.shape))
    return np.array(
        segment_table.repeated(
            piece, units, 1, segment_table.Strides(0, 0, row, column, size, True)
        )
    )
