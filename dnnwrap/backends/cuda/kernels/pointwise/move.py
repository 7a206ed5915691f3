"""Changes of layout and dtype, and an epilogue on its own."""

import functools
import math
from pathlib import Path
from typing import NamedTuple

from dnnwrap.backends.cuda.driver import DeviceFacts
from dnnwrap.backends.cuda.kernels import args
from dnnwrap.backends.cuda.kernels.family import Built, Family, NoKnobs, Pass
from dnnwrap.base.dtypes import DType
from dnnwrap.ir.graph import Epilogue
from dnnwrap.ir.types import MemoryFormat
from dnnwrap.lowering.protocols import Launch, TensorArgs
from dnnwrap.lowering.tasks import Problem, only
from dnnwrap.ops.movement import Copy

_SOURCE = Path(__file__).with_suffix(".cu")
_THREADS, _TILE = 256, 64
_FEWEST_CHANNELS_FOR_TILES = 8


class _Args(NamedTuple):
    x: args.Tensor
    y: args.Tensor
    pixels: args.Pixels
    channels: int
    parts: args.Divisor
    mean: args.Pointer
    scale: args.Pointer
    epilogue: args.EpilogueArgs


def _build(function: str, problem: Problem, gpu: DeviceFacts, knobs: NoKnobs) -> Built | None:
    if not (task := only(problem, Copy)):
        return None
    found = _pass(task.op, task.shape.channels, task.dtype, task.epilogue)
    return ([found], 0) if found.kernel.function == function else None


@functools.lru_cache(256)  # a layer with a separate activation asks again for each new shape
def _pass(op: Copy, channels: int, source_dtype: DType, epilogue: Epilogue) -> Pass:
    dtype, source, target = op.dtype, op.source, op.target
    is_tiled = (source.is_planar or target.is_planar) and channels >= _FEWEST_CHANNELS_FOR_TILES
    vector = args.widest_vector(channels, dtype) if source is target is MemoryFormat.DENSE else 1
    macros = args.epilogue_macros(dtype, epilogue)
    macros |= {"SOURCE": source_dtype.name, "NORMALIZE": op.normalize, "VECTOR": vector}
    macros |= {
        "SOURCE_PLANAR": source.is_planar,
        "TARGET_PLANAR": target.is_planar,
    }
    function = "move_tiles" if is_tiled else "move_vectors"
    kernel = args.kernel(_SOURCE, function, _Args, macros)
    return Pass(kernel, functools.partial(_bind, is_tiled, vector))


def _bind(is_tiled: bool, vector: int, function: args.Loaded, tensors: TensorArgs) -> Launch:
    [by_role] = tensors
    y = by_role["x"].shape
    pixels, parts = math.prod(y[:3]), args.ceil_div(y.channels, _TILE if is_tiled else vector)
    blocks = (
        args.ceil_div(pixels, _TILE) * parts
        if is_tiled
        else args.ceil_div(pixels * parts, _THREADS)
    )
    fields = _Args(
        x=args.tensor(by_role, "x"),
        y=args.tensor(by_role, "y"),
        pixels=args.pixels(y),
        channels=y.channels,
        parts=args.divisor(parts),
        mean=args.pointer(by_role, "mean"),
        scale=args.pointer(by_role, "scale"),
        epilogue=args.epilogue(by_role),
    )
    return args.launcher(function, blocks, _THREADS, fields)


FAMILIES = tuple(
    Family(name, functools.partial(_build, name)) for name in ("move_tiles", "move_vectors")
)
