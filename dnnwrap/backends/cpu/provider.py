"""NumPy's candidates: one for each task."""

import re
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial

import numpy as np

from dnnwrap.backends.cpu import conv, group_norm, maps, moves, ops
from dnnwrap.backends.cpu.compiler import Compiler, Loop
from dnnwrap.backends.cpu.epilogue import Tensors
from dnnwrap.base import arrays, dtypes
from dnnwrap.ir.function import Function
from dnnwrap.lowering.protocols import Candidate, Executable, Launch, Space, TensorArgs
from dnnwrap.lowering.tasks import (
    ConvTask,
    Epilogue,
    GapTask,
    GroupNormTask,
    MapTask,
    MoveTask,
    OpTask,
    PackTask,
    Problem,
    StatisticsTask,
    TallyTask,
    Task,
    UnpackTask,
)
from dnnwrap.tuning.store import Store

_FUNCTIONS: dict[type, Callable[..., None]] = {
    MoveTask: moves.move,
    PackTask: moves.pack,
    UnpackTask: moves.unpack,
    GapTask: moves.fill_gaps,
    OpTask: ops.in_tiles,
    GroupNormTask: group_norm.group_norm,
    TallyTask: group_norm.tally,
    StatisticsTask: ops.statistics,
}
_TILED_GEMM = re.compile(r"gemm\(rows=([1-9][0-9]{0,9})\)")  # plain "gemm" picks its own tile


class NumPyProvider:
    name = "numpy"

    def __init__(self, store: Store | None = None) -> None:
        self._compiler = Compiler(store)

    def candidates(self, problem: Problem, workspace_limit: int) -> list[Candidate]:
        match problem:
            case (task,) if type(task) in _FUNCTIONS:
                function = _FUNCTIONS[type(task)]
                return [self._candidate(function.__name__, task, partial(function, task))]
            case (MapTask() as task,):
                operation = partial(maps.operation, task, self._compiler)
                return [Candidate(self.name, "elementwise", 0, lambda owner: operation())]
            case (ConvTask() as task,):
                tile = conv.gemm_tile(task, workspace_limit)
                if tile is None:
                    return [self._candidate("direct", task, partial(conv.direct, task))]
                return [self._gemm("gemm", task, tile)]
        return []

    def precompile(self, problems: Iterable[Problem], workspace_limit: int) -> None:
        """At most a user's function compiles."""

    def lookup(
        self, owner: ExitStack, problem: Problem, engine: str, workspace_limit: int
    ) -> Candidate | None:
        match problem:
            case (ConvTask() as task,) if engine == "direct":
                return self._candidate(engine, task, partial(conv.direct, task))
            case (ConvTask() as task,) if engine != "gemm":
                if not (named := _TILED_GEMM.fullmatch(engine)):
                    return None
                candidate = self._gemm(engine, task, min(int(named[1]), _output_rows(task)))
                return candidate if candidate.workspace <= workspace_limit else None
        # There is only ever one, and it is right for any size.
        return next(iter(self.candidates(problem, workspace_limit)), None)

    def space(self, problem: Problem, engine: str) -> Space | None:
        task, named = problem[0], _TILED_GEMM.fullmatch(engine)
        if len(problem) > 1 or not isinstance(task, ConvTask) or not (named or engine == "gemm"):
            return None
        most = _output_rows(task)
        rows = int(named[1]) if named else conv.gemm_tile(task, sys.maxsize) or 1
        steps = (base << shift for base in (1, 3) for shift in range(most.bit_length()))
        values = sorted({min(step, most) for step in steps} | {rows, most})
        return Space({"rows": values}, {"rows": rows}, "gemm(rows={rows})".format_map)

    def _gemm(self, engine: str, task: ConvTask, tile: int) -> Candidate:
        gemm = partial(conv.gemm, task, tile)
        return self._candidate(engine, task, gemm, conv.gemm_workspace(task, tile))

    def _candidate(
        self, engine: str, task: Task, function: Callable[[Tensors], None], workspace: int = 0
    ) -> Candidate:
        def build(owner: ExitStack) -> Executable:
            activation, custom = getattr(task, "epilogue", Epilogue()).activation, None
            if isinstance(activation, Function):
                custom = self._compiler.loop(activation, dtypes.FLOAT32)
            return Executable(partial(_bind, task, function, workspace, custom))

        return Candidate(self.name, engine, workspace, build)


def _output_rows(task: ConvTask) -> int:
    y = task.conv.output_shape(task.shape)
    return y.batch * y.rows


def _bind(
    task: Task,
    function: Callable[[Tensors], None],
    workspace: int,
    custom: Loop | None,
    places: TensorArgs,
    workspace_slot: int,
) -> Launch:
    specs = task.operands()

    def launch(addresses: Sequence[int], stream: int) -> None:
        tensors = Tensors(
            (role, arrays.at_address(addresses[slot], shape, strides, specs[role].dtype))
            for role, (slot, shape, strides, _) in places[0].items()
        )
        tensors.custom = custom
        floats = (workspace // dtypes.FLOAT32.itemsize,)
        tensors["workspace"] = arrays.at_address(
            addresses[workspace_slot], floats, (1,), dtypes.FLOAT32
        )
        with np.errstate(all="ignore"):  # NaN and infinity pass quietly, as on a GPU
            function(tensors)

    return launch
