"""NumPy's candidates: one for each task."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial

import numpy as np

from dnnwrap import arrays, dtypes
from dnnwrap.backends.cpu import conv, group_norm, moves, ops
from dnnwrap.backends.cpu.epilogue import Tensors
from dnnwrap.planning.protocols import Candidate, Launch, Operation, Places
from dnnwrap.planning.tasks import (
    ConvTask,
    GapTask,
    GroupNormTask,
    MoveTask,
    OpTask,
    PackTask,
    Problem,
    TallyTask,
    Task,
    UnpackTask,
)

_FUNCTIONS: dict[type, Callable[..., None]] = {
    MoveTask: moves.move,
    PackTask: moves.pack,
    UnpackTask: moves.unpack,
    GapTask: moves.fill_gaps,
    OpTask: ops.in_tiles,
    GroupNormTask: group_norm.group_norm,
    TallyTask: group_norm.tally,
}


class NumPyProvider:
    name = "numpy"

    def candidates(self, problem: Problem, workspace_limit: int) -> list[Candidate]:
        match problem:
            case (task,) if type(task) in _FUNCTIONS:
                function = _FUNCTIONS[type(task)]
                return [self._candidate(function.__name__, task, partial(function, task))]
            case (ConvTask() as task,):
                tile = conv.gemm_tile(task, workspace_limit)
                if tile is None:
                    return [self._candidate("direct", task, partial(conv.direct, task))]
                gemm = partial(conv.gemm, task, tile)
                return [self._candidate("gemm", task, gemm, conv.gemm_workspace(task, tile))]
        return []

    def recall(
        self, owner: ExitStack, problem: Problem, engine: str, workspace_limit: int
    ) -> Candidate | None:
        # There is only ever one, and it is right for any size.
        return next(iter(self.candidates(problem, workspace_limit)), None)

    def _candidate(
        self, engine: str, task: Task, function: Callable[[Tensors], None], workspace: int = 0
    ) -> Candidate:
        operation = Operation(partial(_bind, task, function, workspace))
        return Candidate(self.name, engine, workspace, lambda owner: operation)


def _bind(
    task: Task,
    function: Callable[[Tensors], None],
    workspace: int,
    places: Places,
    workspace_slot: int,
) -> Launch:
    specs = task.operands()

    def launch(addresses: Sequence[int], stream: int) -> None:
        tensors = {
            role: arrays.at_address(addresses[slot], shape, strides, specs[role].dtype)
            for role, (slot, shape, strides, _) in places[0].items()
        }
        floats = (workspace // dtypes.FLOAT32.itemsize,)
        tensors["workspace"] = arrays.at_address(
            addresses[workspace_slot], floats, (1,), dtypes.FLOAT32
        )
        with np.errstate(all="ignore"):  # NaN and infinity pass quietly, as on a GPU
            function(tensors)

    return launch
