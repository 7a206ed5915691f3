"""A one-channel convolution, recomputed inside the depthwise one that follows it."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from dnnwrap.backends.cuda.driver import DeviceFacts
from dnnwrap.backends.cuda.kernels import args
from dnnwrap.backends.cuda.kernels.family import Built, Family, Knob, Pass, Tunable
from dnnwrap.backends.cuda.kernels.output import Output, OutputArgs
from dnnwrap.backends.cuda.kernels.stem import stem
from dnnwrap.lowering.protocols import Launch, TensorArgs
from dnnwrap.lowering.tasks import Problem

_SOURCE = Path(__file__).with_suffix(".cu")
_MOST_WEIGHTS = 72  # that a thread can keep in registers beside its accumulators


class _Knobs(NamedTuple):
    pixels: int  # of a block
    warps: int
    vector: int


_TABLE = {
    "pixels": Knob("pixels", (16, 32, 64, 128, 256)),
    "warps": Knob("warps", (1, 2, 4, 8, 16)),
    "vector": Knob("vector", (2, 4, 8)),
}


class _Args(NamedTuple):
    reader: stem.StemReader
    weight: args.Pointer
    channel_tiles: args.Divisor
    output: OutputArgs


def _usual(problem: Problem, gpu: DeviceFacts) -> Iterator[_Knobs]:
    if not (found := stem.reading(problem)):
        return
    conv, out = found.reader.op, Output.of(found.reader)
    vectors = [each for each in _TABLE["vector"].values if _suits(found, each)]
    for vector in vectors[-2:]:
        needed = args.ceil_div(conv.out_channels, 4 * vector)
        warps = next(each for each in _TABLE["warps"].values if each >= min(needed, 8))
        is_large = out.pixels >= 256 * gpu.multiprocessors and conv.fan_in <= 9
        yield _Knobs(256 if is_large else 32, warps, vector)


def _suits(found: stem.Reading, vector: int) -> bool:
    conv = found.reader.op
    is_depthwise = conv.groups == conv.in_channels == conv.out_channels
    return is_depthwise and not conv.groups % vector and vector * conv.fan_in <= _MOST_WEIGHTS


def _build(problem: Problem, gpu: DeviceFacts, knobs: _Knobs) -> Built | None:
    found = stem.reading(problem)
    if not found or not _suits(found, knobs.vector):
        return None
    shared_bytes = found.reader.op.fan_in * knobs.pixels * stem.PATCH_BYTES
    if shared_bytes > gpu.shared_bytes:
        return None
    macros = Output.of(found.reader).macros() | found.macros()
    macros |= {"PIXELS": knobs.pixels, "WARPS": knobs.warps, "VECTOR": knobs.vector}
    macros["SHARED_BYTES"] = shared_bytes
    kernel = args.kernel(_SOURCE, "stem_depthwise", _Args, macros)
    return [Pass(kernel, partial(_bind, found, knobs, shared_bytes))], 0


def _bind(
    found: stem.Reading,
    knobs: _Knobs,
    shared_bytes: int,
    function: args.Loaded,
    tensors: TensorArgs,
) -> Launch:
    out = Output.of(found.reader)
    across = args.ceil_div(out.shape.channels, knobs.warps * 4 * knobs.vector)
    fields = _Args(
        reader=found.fields(tensors),
        weight=args.pointer(tensors[-1], "weight"),
        channel_tiles=args.divisor(across),
        output=out.fields(tensors),
    )
    blocks = args.ceil_div(out.pixels, knobs.pixels) * across
    return args.launcher(function, blocks, knobs.warps * 32, fields, shared_bytes=shared_bytes)


FAMILY = Family("stem_depthwise", _build, Tunable(_Knobs, _TABLE, _usual))
