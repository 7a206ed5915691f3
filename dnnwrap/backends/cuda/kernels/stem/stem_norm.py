"""A one-channel convolution with the group norm or layer norm that follows it."""

import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from dnnwrap.backends.cuda.driver import DeviceFacts
from dnnwrap.backends.cuda.kernels import args
from dnnwrap.backends.cuda.kernels.family import Built, Family, Knob, Pass, Tunable
from dnnwrap.backends.cuda.kernels.output import SPAN, Output, OutputArgs
from dnnwrap.backends.cuda.kernels.stem import stem
from dnnwrap.lowering.protocols import Launch, TensorArgs
from dnnwrap.lowering.tasks import Problem, Task
from dnnwrap.ops.conv import Conv
from dnnwrap.ops.norms import GroupNorm, LayerNorm

_SOURCE = Path(__file__).with_suffix(".cu")
_STATISTICS = Path(__file__).with_name("stem_statistics.cu")
_MOST_WARPS, _STATIC_SHARED_BYTES = 16, 48 << 10
_MOST_TAPS_FOR_STATISTICS = 12  # a thread keeps all their products in registers
_STATISTICS_THREADS, _STATISTICS_CHUNK, _STATISTICS_BLOCKS = 256, 4096, 256


class _Knobs(NamedTuple):
    pixels: int  # of a block
    spans: int  # of a warp


_TABLE = {
    "pixels": Knob("pixels", (32, 64, 128, 256, 512)),
    "spans": Knob("spans", (1, 2)),
}


class _Args(NamedTuple):
    stem: stem.Stem
    items: args.Items
    scale: args.Pointer
    shift: args.Pointer
    eps: float
    output: OutputArgs


class _StatisticsArgs(NamedTuple):
    stem: stem.Stem
    items: args.Items
    scale: args.Pointer
    shift: args.Pointer
    affine: args.Pointer
    most_items: int
    group_width: int
    eps: float


class _Fused(NamedTuple):
    conv: Task[Conv]
    norm: Task[Any]
    eps: float

    @property
    def is_layer_norm(self) -> bool:
        return isinstance(self.norm.op, LayerNorm)

    @property
    def output(self) -> Output:
        # A group norm's chunks already end with their items.
        alignment = self.conv.y_alignment if self.is_layer_norm else 0
        return Output(self.norm, alignment)

    def chunks(self, pixels: int) -> int:
        return math.prod(self.norm.shape[:3]) // pixels + self.norm.most_items

    def macros(self, pixels: int) -> args.Macros:
        return stem.macros(self.conv) | args.items_macros(self.norm, pixels)

    def items(self, tensors: TensorArgs) -> args.Items:
        return args.items(tensors[1], self.norm)


def _fused(problem: Problem) -> _Fused | None:
    match problem:
        case (Task(op=Conv()) as task, Task(op=GroupNorm()) as norm):
            if task.op.fan_in > _MOST_TAPS_FOR_STATISTICS:
                return None
            found = _Fused(task, norm, norm.op.eps)
        case (Task(op=Conv()) as task, Task(op=LayerNorm(eps=eps)) as layer_norm):
            found = _Fused(task, layer_norm, eps)
        case _:
            return None
    is_fit = stem.is_stem(task) and stem.has_one_stage(found.norm)
    return found if is_fit and not task.epilogue.activation else None


def _usual(problem: Problem, gpu: DeviceFacts) -> Iterator[_Knobs]:
    if found := _fused(problem):
        is_large = found.output.pixels >= 1024 * gpu.multiprocessors
        for pixels in (128, 256) if is_large else (64,):
            yield _Knobs(pixels, 1 if found.norm.shape.channels % (2 * SPAN) else 2)


def _build(problem: Problem, gpu: DeviceFacts, knobs: _Knobs) -> Built | None:
    if not (found := _fused(problem)):
        return None
    norm = found.norm
    warps, rest = divmod(norm.shape.channels, knobs.spans * SPAN)
    pairs = 1 + (warps if found.is_layer_norm else 1)  # of floats, for each pixel
    shared_bytes = knobs.pixels * (stem.PATCH_BYTES + 8 * pairs)
    if rest or warps > _MOST_WARPS or shared_bytes > _STATIC_SHARED_BYTES:
        return None
    macros = found.output.macros() | found.macros(knobs.pixels)
    macros |= {"LAYER_NORM": found.is_layer_norm, "WARPS": warps, "SPANS": knobs.spans}
    kernel = args.kernel(_SOURCE, "stem_norm", _Args, macros)
    main = Pass(kernel, partial(_bind, found, knobs, warps))
    if found.is_layer_norm:
        return [main], 0

    chunks, size = found.chunks(_STATISTICS_CHUNK), found.conv.op.fan_in + 1
    grids = {"patch_moments": chunks, "stem_statistics": min(norm.most_items, _STATISTICS_BLOCKS)}
    passes = [
        Pass(
            args.kernel(_STATISTICS, function, _StatisticsArgs, found.macros(_STATISTICS_CHUNK)),
            partial(_bind_statistics, found, norm, blocks),
        )
        for function, blocks in grids.items()
    ]
    affine_bytes = norm.most_items * 2 * norm.shape.channels * 4
    return [*passes, main], affine_bytes + chunks * size * (size + 1) // 2 * 8


def _bind(
    found: _Fused, knobs: _Knobs, warps: int, function: args.Loaded, tensors: TensorArgs
) -> Launch:
    scale = "scale" if found.is_layer_norm else "workspace"
    # Only the convolution has the micro-batch's table where the norm is of single pixels.
    out = found.output.fields([{**tensors[0], **tensors[1]}])
    fields = _Args(
        stem=stem.fields(found.conv, tensors),
        items=found.items(tensors),
        scale=args.pointer(tensors[1], scale),
        shift=args.pointer(tensors[1], "shift"),
        eps=found.eps,
        output=out,
    )
    return args.launcher(function, found.chunks(knobs.pixels), warps * 32, fields)


def _bind_statistics(
    found: _Fused, norm: Task[GroupNorm], blocks: int, function: args.Loaded, tensors: TensorArgs
) -> Launch:
    fields = _StatisticsArgs(
        stem=stem.fields(found.conv, tensors),
        items=found.items(tensors),
        scale=args.pointer(tensors[1], "scale"),
        shift=args.pointer(tensors[1], "shift"),
        affine=args.pointer(tensors[1], "workspace"),
        most_items=norm.most_items,
        group_width=norm.op.channels // norm.op.groups,
        eps=found.eps,
    )
    return args.launcher(function, blocks, _STATISTICS_THREADS, fields)


FAMILY = Family("stem_norm", _build, Tunable(_Knobs, _TABLE, _usual))
