"""Scratch tensors on which candidates are checked and timed, so that the caller's never are."""

import math
from contextlib import ExitStack

import numpy as np
from numpy.typing import NDArray

from dnnwrap.arrays import dense_strides
from dnnwrap.planning import rounds
from dnnwrap.planning.protocols import NO_SLOT, Backend, Place
from dnnwrap.planning.tasks import (
    Access,
    ConvTask,
    GapTask,
    GroupNormTask,
    OpTask,
    PackTask,
    Problem,
    Spec,
    TallyTask,
    Task,
    UnpackTask,
    with_input_shape,
)


class Trial:
    def __init__(
        self, backend: Backend, owner: ExitStack, problem: Problem, workspace: int
    ) -> None:
        self.addresses: list[int] = []
        self.places: list[dict[str, Place]] = [{} for _ in problem]
        for index, task in enumerate(problem):
            for role, spec in task.operands().items():
                slot = NO_SLOT
                if not _is_link(problem, index, role):
                    slot = len(self.addresses)
                    self.addresses.append(_scratch(backend, owner, task, role, spec))
                order = (0, 3, 1, 2) if spec.access is Access.PLANAR else None
                self.places[index][role] = Place(slot, spec.shape, dense_strides(spec.shape, order))
        self.workspace_slot = len(self.addresses)
        self.addresses.append(backend.allocate(owner, workspace))


def activation_bytes(problem: Problem) -> int:
    return sum(
        spec.nbytes
        for index, task in enumerate(problem)
        for role, spec in task.operands().items()
        if role != "weight" and not _is_link(problem, index, role)
    )


def shrunk_to_fit(problem: Problem, nbytes: int) -> Problem:
    """Halve the batch, then the rows, then the columns, for as long as that is needed."""
    least = [1, 1, 1]
    for task in reversed(problem):
        if isinstance(task, PackTask | GapTask | GroupNormTask) and task.unit:
            # These work in whole units of whole rows.
            least[1:] = max(least[1], task.unit), task.shape.columns
        if isinstance(task, ConvTask | OpTask):
            rows, columns = (task.conv if isinstance(task, ConvTask) else task.op).windows()
            least = [1, rows.shortest_input(least[1]), columns.shortest_input(least[2])]
    for axis, name in enumerate(("batch", "rows", "columns")):
        while activation_bytes(problem) > nbytes and problem[0].shape[axis] > least[axis]:
            half = max(problem[0].shape[axis] // 2, least[axis])
            problem = with_input_shape(problem, problem[0].shape._replace(**{name: half}))
    return problem


def _is_link(problem: Problem, index: int, role: str) -> bool:
    return (role == "x" and index > 0) or (role == "y" and index < len(problem) - 1)


def _scratch(backend: Backend, owner: ExitStack, task: Task, role: str, spec: Spec) -> int:
    if role == "table" and isinstance(task, GapTask | GroupNormTask) and task.rule:
        units = max(1, task.shape.rows // task.unit)
        rows = min(units * task.unit, task.shape.rows) - 1
        length = max(0, rows * task.rule.stride - task.rule.offset)
        return backend.place(owner, _table(spec, 0, length, units))
    if role == "table" and isinstance(task, ConvTask):
        units = -(-task.operands()["y"].shape.rows // task.unit)
        return backend.place(owner, _table(spec, 0, 0, units))
    if role == "table" and isinstance(task, TallyTask):
        return backend.place(owner, _table(task.operands()["x"], 0, 0, 1))
    address = backend.allocate(owner, spec.nbytes)
    if role not in ("table", "moments", "totals", "y"):
        # Zeros would run faster than real data does.
        fan_in = task.conv.fan_in if role == "weight" and isinstance(task, ConvTask) else 1
        backend.fill_random(address, math.prod(spec.shape), spec.dtype, fan_in**-0.5)
    if (role, type(task)) not in (("x", PackTask), ("y", UnpackTask)):
        return address
    units = spec.shape.rows // (task.unit if isinstance(task, PackTask) else 1)
    table = _table(spec, address, spec.shape.rows, units)
    owner.callback(lambda: table)  # which keeps it alive
    return table.ctypes.data


def _table(spec: Spec, address: int, length: int, units: int) -> NDArray[np.int64]:
    """The round of one item that lies densely at an address."""
    size, rows = spec.dtype.itemsize, spec.shape.rows
    _, row, column, _ = (stride * size for stride in dense_strides(spec.shape))
    type = rounds.SOURCE_TYPES.index(spec.dtype) if address else 0
    piece = rounds.Piece(address, type, row, size, length, address, 0, rows, rows)
    return np.array(rounds.repeated(piece, units, 1, rounds.Strides(0, 0, row, column, size, True)))
