"""Scratch tensors on which candidates are checked and timed, so that the caller's never are."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dnnwrap.base.arrays import dense_strides
from dnnwrap.ir.types import TensorSpec
from dnnwrap.lowering import segment_table
from dnnwrap.lowering.protocols import NO_SLOT, Backend, TensorArg
from dnnwrap.lowering.tasks import Problem, Task, is_link, is_shortcut, with_input_shape


class BenchmarkInputs:
    """In a packed problem, every table describes the same micro-batch, of one item."""

    def __init__(
        self, backend: Backend, owner: ExitStack, problem: Problem, workspace: int
    ) -> None:
        self.problem = problem
        self.addresses: list[int] = []
        self.tensors: list[dict[str, TensorArg]] = [{} for _ in problem]
        tables = []
        for index, task in enumerate(problem):
            for role, spec in task.operands.items():
                is_passed_on = index and role == ("y" if task.op.is_in_place else "x")
                slot = self.tensors[index - 1]["y"].slot if is_passed_on else NO_SLOT
                if is_shortcut(problem, index, role):
                    slot = self.tensors[0]["x"].slot
                elif not is_passed_on and not is_link(problem, index, role):
                    slot = len(self.addresses)
                    if role == "table":
                        tables.append(slot)
                        self.addresses.append(0)
                    else:
                        self.addresses.append(_scratch(backend, owner, task, role, spec))
                self.tensors[index][role] = TensorArg(slot, spec.shape, spec.strides)
        self.workspace_slot = len(self.addresses)
        self.addresses.append(backend.allocate(owner, workspace))

        x, y = self.tensors[0].get("x"), self.tensors[-1]["y"]
        # Where the values lie, even if the slot holds a table that points at them.
        self.x_address, self.y_address = self.addresses[(x or y).slot], self.addresses[y.slot]
        if tables:
            table = _table(problem, self.x_address, self.y_address)
            owner.callback(lambda: table)  # which keeps it alive
            on_device = backend.place(owner, table.copy())
            for slot in tables:
                self.addresses[slot] = on_device
            if x and problem[0].is_segmented("x"):
                self.addresses[x.slot] = table.ctypes.data
            if problem[-1].is_segmented("y"):
                self.addresses[y.slot] = table.ctypes.data


def activation_bytes(problem: Problem) -> int:
    return sum(
        spec.nbytes
        for index, task in enumerate(problem)
        for role, spec in task.operands.items()
        if role != "weight" and not is_link(problem, index, role)
        if not (index and task.op.is_in_place and role == "y")
    )


def bytes_with_links(problem: Problem) -> int:
    """What running the tasks one at a time takes."""
    links = (task.y for task in problem[:-1] if not task.op.is_in_place)
    return activation_bytes(problem) + sum(link.nbytes for link in links)


def shrunk_to_fit(
    problem: Problem, nbytes: int, size: Callable[[Problem], int] = activation_bytes
) -> Problem:
    """Halve the batch, then the rows, then the columns, for as long as that is needed."""
    least = [1, 1, 1]
    for task in reversed(problem):
        sizes = zip(task.op.rules(), least[1:], task.op.least_size, strict=True)
        least = [1, *(max(1, rule.shortest_input(size), own) for rule, size, own in sizes)]
        if task.rule:  # it works in whole units of whole rows
            least[1:] = max(least[1], task.alignment), task.shape.columns
    for axis, name in enumerate(("batch", "rows", "columns")):
        while size(problem) > nbytes and problem[0].shape[axis] > least[axis]:
            half = max(problem[0].shape[axis] // 2, least[axis])
            problem = with_input_shape(problem, problem[0].shape._replace(**{name: half}))
    return problem


def specified_rows(problem: Problem) -> int:
    """How many rows of y, from the first, a candidate must get right in a trial."""
    length, units = _item(problem)
    valid = known = problem[0].shape.rows  # the item's rows, and those with the padding after it
    for task in problem:
        end = min(units * task.alignment, task.shape.rows)
        if task.rule:
            rows = min(task.rule(length) if length else 0, end)
            valid = min(valid, rows)
            if task.op.halo_value is None:
                known = valid
            elif known >= rows:
                known = end
        window = task.op.windows()[0]
        inside = window if known == task.shape.rows else replace(window, after=0)
        known = inside.output_length(known)
        if task.alignment:
            known = min(known, units * task.y_alignment)
        valid = min(window.output_length(valid), known)
    return max(valid, 0)


def _scratch(
    backend: Backend, owner: ExitStack, task: Task[Any], role: str, spec: TensorSpec
) -> int:
    address = backend.allocate(owner, spec.nbytes)
    # Zeros would run faster than real data does. Totals in float64 are started anew.
    if role not in (*task.op.scratch, "y") and spec.dtype != np.float64:
        backend.fill_random(address, spec.size, spec.dtype, deviation(task, role))
    return address


def deviation(task: Task[Any], role: str) -> float:
    """Of an operand's random values, such that the results are near one."""
    return task.op.fan_in**-0.5 if role == "weight" else 1.0


def _item(problem: Problem) -> tuple[int, int]:
    """The length and the units of the longest item that fits, with a row of halo if one is read."""
    for task in problem:
        if task.rule and not task.is_segmented("x"):
            units = max(1, task.shape.rows // task.alignment)
            rows = min(units * task.alignment, task.shape.rows) - 1
            length = task.rule.shortest_input(rows)
            length -= task.rule(length) > rows  # where a step of the input adds several rows
            is_whole = length > 0 and task.rule(length) >= max(1, task.op.least_size[0])
            return length * is_whole, units
    first = problem[0]
    if first.is_segmented("x"):
        return first.shape.rows, first.shape.rows // first.alignment
    needs = (-(-task.y.shape.rows // task.y_alignment) for task in problem if task.alignment)
    return first.shape.rows, max(needs, default=1)


def _table(problem: Problem, source: int, target: int) -> NDArray[np.int64]:
    """That of one item which lies densely at `source`, and goes densely to `target`."""
    first, last = problem[0], problem[-1]
    (length, units), rows = _item(problem), last.shape.rows
    segment = segment_table.Segment(0, 0, 0, 0, length, target, 0, rows, rows)
    if first.is_segmented("x"):
        size = first.dtype.itemsize
        segment = segment._replace(
            source=source,
            type=segment_table.SOURCE_TYPES.index(first.dtype),
            row_stride=dense_strides(first.shape)[1] * size,
            inner_stride=size,
            length=min(length, first.shape.rows),
        )
    _, row, column, size = (stride * last.dtype.itemsize for stride in dense_strides(last.shape))
    strides = segment_table.Strides(0, 0, row, column, size, True)
    return np.array(segment_table.repeated(segment, units, 1, strides))
