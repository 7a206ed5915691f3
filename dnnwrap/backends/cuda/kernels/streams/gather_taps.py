"""Gathering a window's taps from each stream's state and its new rows."""

from functools import partial
from pathlib import Path
from typing import NamedTuple

from dnnwrap.backends.cuda.driver import DeviceFacts
from dnnwrap.backends.cuda.kernels import args
from dnnwrap.backends.cuda.kernels.family import Built, Family, NoKnobs, Pass
from dnnwrap.backends.cuda.kernels.streams import push
from dnnwrap.lowering.protocols import Launch, TensorArgs
from dnnwrap.lowering.tasks import Problem, Task
from dnnwrap.ops.streams import GatherTaps

_SOURCE = Path(__file__).with_suffix(".cu")
_THREADS, _TILE = 256, 1024
_MOST_LANES, _MOST_STATE_BLOCKS = 32, 1024


class _Args(NamedTuple):
    gather: push.Gather
    y: args.Pointer
    y_rows: int
    words: args.Divisor
    lanes: args.Divisor
    slabs: args.Divisor
    tiles: args.Divisor
    outputs: int
    taps: args.Divisor
    state_blocks: int


def _build(problem: Problem, gpu: DeviceFacts, knobs: NoKnobs) -> Built | None:
    if not (task := push.gathering(problem)):
        return None
    vector = args.widest_vector(task.shape.columns * task.shape.channels, task.dtype)
    macros: args.Macros = {**args.packing_macros(task), "T": task.dtype.name, "VECTOR": vector}
    kernel = args.kernel(_SOURCE, "gather_taps", _Args, macros | {"MODE": task.op.mode.upper()})
    return [Pass(kernel, partial(_bind, task, vector))], 0


def _bind(
    task: Task[GatherTaps], vector: int, function: args.Loaded, tensors: TensorArgs
) -> Launch:
    [by_role], op, window = tensors, task.op, task.op.window
    row_size = task.shape.columns * task.shape.channels
    words, units = row_size // vector, args.ceil_div(task.shape.rows, task.alignment)
    lanes, outputs = min(words, _MOST_LANES), task.alignment * op.spacing // window.stride
    slabs, tiles = (
        args.ceil_div(words, lanes),
        args.ceil_div(outputs * window.size * words, _TILE),
    )
    state_blocks = min(units * slabs, _MOST_STATE_BLOCKS) if op.history else 0
    fields = _Args(
        gather=push.Gather.of(task, by_role),
        y=args.pointer(by_role, "y"),
        y_rows=task.y.size // row_size,
        words=args.divisor(words),
        lanes=args.divisor(lanes),
        slabs=args.divisor(slabs),
        tiles=args.divisor(tiles),
        outputs=outputs,
        taps=args.divisor(window.size),
        state_blocks=state_blocks,
    )
    return args.launcher(function, state_blocks + units * tiles, _THREADS, fields)


FAMILY = Family("gather_taps", _build)
