"""Layer norm and RMS norm over each pixel's channels."""

import math
from functools import partial
from pathlib import Path
from typing import NamedTuple

from dnnwrap.backends.cuda.driver import DeviceFacts
from dnnwrap.backends.cuda.kernels import args
from dnnwrap.backends.cuda.kernels.family import Built, Family, NoKnobs, Pass
from dnnwrap.lowering.protocols import Launch, TensorArgs
from dnnwrap.lowering.tasks import Problem, Task
from dnnwrap.ops.norms import LayerNorm, RmsNorm

_SOURCE = Path(__file__).with_suffix(".cu")
_THREADS, _WARP = 128, 32
_MOST_KEPT = 4


class _Args(NamedTuple):
    x: args.Pointer
    y: args.Pointer
    pixels: args.Pixels
    channels: int
    scale: args.Pointer
    shift: args.Pointer
    eps: float
    epilogue: args.EpilogueArgs


def _build(problem: Problem, gpu: DeviceFacts, knobs: NoKnobs) -> Built | None:
    task = problem[0]
    if len(problem) > 1 or not isinstance(task.op, LayerNorm | RmsNorm):
        return None
    vector = args.widest_vector(task.shape.channels, task.dtype)
    vectors = task.shape.channels // vector
    lanes = min(1 << (vectors.bit_length() - 1), _WARP)
    macros = args.epilogue_macros(task.dtype, task.epilogue)
    macros |= {"VECTOR": vector, "LANES": lanes, "RMS": isinstance(task.op, RmsNorm)}
    macros["KEPT"] = min(args.ceil_div(vectors, lanes), _MOST_KEPT)
    kernel = args.kernel(_SOURCE, "layer_norm", _Args, macros)
    return [Pass(kernel, partial(_bind, task, lanes))], 0


def _bind(
    task: Task[LayerNorm | RmsNorm], lanes: int, function: args.Loaded, tensors: TensorArgs
) -> Launch:
    [by_role] = tensors
    fields = _Args(
        x=args.pointer(by_role, "x"),
        y=args.pointer(by_role, "y"),
        pixels=args.pixels(task.shape),
        channels=task.shape.channels,
        scale=args.pointer(by_role, "scale"),
        shift=args.pointer(by_role, task.op.inputs[2]),
        eps=task.op.eps,
        epilogue=args.epilogue(by_role),
    )
    blocks = args.ceil_div(math.prod(task.shape[:3]) * lanes, _THREADS)
    return args.launcher(function, blocks, _THREADS, fields)


FAMILY = Family("layer_norm", _build)
