"""NumPy's candidates: one for each task."""

import re
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np

from dnnwrap.backends.cpu import (
    audio,
    conv,
    elementwise,
    group_norm,
    item_stats,
    movement,
    ops,
    streams,
)
from dnnwrap.backends.cpu.compiler import Compiler, Loop
from dnnwrap.backends.cpu.epilogue import Tensors
from dnnwrap.base import arrays, dtypes
from dnnwrap.ir.function import Function
from dnnwrap.ir.types import Shape
from dnnwrap.lowering.protocols import Candidate, Executable, Launch, Space, TensorArgs
from dnnwrap.lowering.tasks import Problem, Task, only
from dnnwrap.ops.audio.log_mel import LogMel
from dnnwrap.ops.audio.resample import Resample
from dnnwrap.ops.audio.stats import ApplyStats, FeatureStats
from dnnwrap.ops.conv import Conv
from dnnwrap.ops.elementwise import StridedLoop
from dnnwrap.ops.movement import Copy, FillHalo, Pack, Unpack
from dnnwrap.ops.norms import GroupNorm, PartialStats
from dnnwrap.ops.padding import Pad
from dnnwrap.ops.pointwise import Pointwise
from dnnwrap.ops.reductions import ItemStats, Statistics
from dnnwrap.ops.streams import GatherTaps, KeepRows
from dnnwrap.tuning.store import Store

# By the name of its engine. Any other op runs by its reference.
_FUNCTIONS: dict[type, tuple[str, Callable[..., None]]] = {
    Copy: ("move", movement.copy),
    Pack: ("pack", movement.pack),
    Unpack: ("unpack", movement.unpack),
    FillHalo: ("fill_halo", movement.fill_halo),
    GatherTaps: ("gather_taps", streams.gather_taps),
    KeepRows: ("keep_rows", streams.keep_rows),
    Pad: ("pad", movement.pad),
    Pointwise: ("pointwise", ops.pointwise),
    ItemStats: ("item_stats", item_stats.item_stats),
    GroupNorm: ("group_norm", group_norm.group_norm),
    PartialStats: ("partial_stats", group_norm.partial_stats),
    Statistics: ("statistics", ops.statistics),
    Resample: ("resample", audio.resample),
    LogMel: ("log_mel", audio.log_mel),
    FeatureStats: ("feature_stats", audio.feature_stats),
    ApplyStats: ("apply_stats", audio.apply_stats),
}
_TILED_GEMM = re.compile(r"gemm\(rows=([1-9][0-9]{0,9})\)")  # plain "gemm" picks its own tile


class NumPyProvider:
    name = "numpy"

    def __init__(self, store: Store | None = None) -> None:
        self._compiler = Compiler(store)

    def candidates(self, problem: Problem, workspace_limit: int) -> list[Candidate]:
        if loop := only(problem, StridedLoop):
            build = partial(elementwise.executable, loop.op, self._compiler)
            return [Candidate(self.name, "elementwise", 0, lambda owner: build())]
        if task := only(problem, Conv):
            tile = conv.gemm_tile(task, workspace_limit)
            return [self._direct(task) if tile is None else self._gemm("gemm", task, tile)]
        if len(problem) > 1:
            return []
        engine, function = _FUNCTIONS.get(type(problem[0].op), ("in_tiles", ops.in_tiles))
        return [self._candidate(engine, problem[0], partial(function, problem[0]))]

    def precompile(self, problems: Iterable[Problem], workspace_limit: int) -> None:
        """At most a user's function compiles."""

    def lookup(
        self, owner: ExitStack, problem: Problem, engine: str, workspace_limit: int
    ) -> Candidate | None:
        if (task := only(problem, Conv)) and engine == "direct":
            return self._direct(task)
        if task and engine != "gemm":
            if not (named := _TILED_GEMM.fullmatch(engine)):
                return None
            candidate = self._gemm(engine, task, min(int(named[1]), _output_rows(task)))
            return candidate if candidate.workspace <= workspace_limit else None
        # There is only ever one, and it is right for any size.
        return next(iter(self.candidates(problem, workspace_limit)), None)

    def space(self, problem: Problem, engine: str) -> Space | None:
        task, named = only(problem, Conv), _TILED_GEMM.fullmatch(engine)
        if not task or not (named or engine == "gemm"):
            return None
        most = _output_rows(task)
        rows = int(named[1]) if named else conv.gemm_tile(task, sys.maxsize) or 1
        steps = (base << shift for base in (1, 3) for shift in range(most.bit_length()))
        values = sorted({min(step, most) for step in steps} | {rows, most})
        return Space({"rows": values}, {"rows": rows}, "gemm(rows={rows})".format_map)

    def _direct(self, task: Task[Conv]) -> Candidate:
        return self._candidate("direct", task, partial(ops.in_tiles, task))

    def _gemm(self, engine: str, task: Task[Conv], tile: int) -> Candidate:
        gemm = partial(conv.gemm, task, tile)
        return self._candidate(engine, task, gemm, conv.gemm_workspace(task, tile))

    def _candidate(
        self, engine: str, task: Task[Any], function: Callable[[Tensors], None], workspace: int = 0
    ) -> Candidate:
        def build(owner: ExitStack) -> Executable:
            activation, custom = task.epilogue.activation, None
            if isinstance(activation, Function):
                custom = self._compiler.loop(activation, dtypes.FLOAT32)
            return Executable(partial(_bind, task, function, workspace, custom))

        return Candidate(self.name, engine, workspace, build)


def _output_rows(task: Task[Conv]) -> int:
    y = task.y.shape
    return y.batch * y.rows


def _bind(
    task: Task[Any],
    function: Callable[[Tensors], None],
    workspace: int,
    custom: Loop | None,
    places: TensorArgs,
    workspace_slot: int,
) -> Launch:
    floats = Shape(1, 1, 1, workspace // dtypes.FLOAT32.itemsize)
    layouts = {role: (*arg[1:3], task.operands[role].dtype) for role, arg in places[0].items()}
    fixed = {
        role: arrays.at_address(arg.address, *layouts[role])
        for role, arg in places[0].items()
        if arg.address is not None
    }
    moving = [(role, arg.slot) for role, arg in places[0].items() if role not in fixed]
    if workspace:
        layouts["workspace"] = floats, (0, 0, 0, 1), dtypes.FLOAT32
        moving.append(("workspace", workspace_slot))

    def launch(addresses: Sequence[int], stream: int) -> None:
        tensors = Tensors(fixed)
        for role, slot in moving:
            tensors[role] = arrays.at_address(addresses[slot], *layouts[role])
        tensors.custom = custom
        with np.errstate(all="ignore"):  # NaN and infinity pass quietly, as on a GPU
            function(tensors)

    return launch
