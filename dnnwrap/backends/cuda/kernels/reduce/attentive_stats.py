"""Softmax-weighted statistics, with the 1x1 convolution that makes their logits."""

from functools import partial
from pathlib import Path
from typing import NamedTuple

from dnnwrap.backends.cuda.driver import DeviceFacts
from dnnwrap.backends.cuda.kernels import args
from dnnwrap.backends.cuda.kernels.family import Built, Family, Pass, Presets
from dnnwrap.backends.cuda.kernels.output import SPAN
from dnnwrap.backends.cuda.kernels.reduce import item_stats
from dnnwrap.base import dtypes
from dnnwrap.ir.graph import Epilogue
from dnnwrap.ir.window import Window
from dnnwrap.lowering.protocols import Launch, TensorArgs
from dnnwrap.lowering.tasks import Problem, Task, only
from dnnwrap.ops.conv import Conv
from dnnwrap.ops.reductions import ItemStats

_SOURCE = Path(__file__).with_suffix(".cu")
_THREADS, _WARPS = 128, 4
_MOST_CHANNELS = 128  # of x, whose weights a warp keeps in registers


class _Knobs(NamedTuple):
    chunk: int
    spans: int  # for each warp


class _Args(NamedTuple):
    x: args.Pointer
    weight: args.Pointer
    bias: args.Pointer
    values: args.Pointer
    moments: args.Pointer
    items: args.Items
    x_pitch: int
    channels: int
    spans: int
    blocks: args.Divisor


def _build(problem: Problem, gpu: DeviceFacts, knobs: _Knobs) -> Built | None:
    conv, stats = only(problem[:1], Conv), only(problem[1:], ItemStats)
    if not (conv and stats and stats.op.is_weighted and conv.dtype in dtypes.HALVES):
        return None
    inputs, outputs = conv.op.in_channels, conv.op.out_channels
    is_plain = conv.op.windows() == (Window(), Window())
    if not is_plain or conv.op.groups > 1 or conv.epilogue != Epilogue(bias=conv.epilogue.bias):
        return None
    if inputs % SPAN or outputs % SPAN or inputs > _MOST_CHANNELS:
        return None
    macros = item_stats.macros(stats, knobs.chunk)
    macros |= {"T": conv.dtype.name, "IN_CHANNELS": inputs, "BIAS": conv.epilogue.bias}
    kernel = args.kernel(_SOURCE, "attentive_stats", _Args, macros)
    joining = item_stats.launch_of(stats, knobs.chunk, by_item=True)
    return [Pass(kernel, partial(_bind, conv, stats, knobs)), joining], 0


def _bind(
    conv: Task[Conv],
    stats: Task[ItemStats],
    knobs: _Knobs,
    function: args.Loaded,
    tensors: TensorArgs,
) -> Launch:
    blocks = args.ceil_div(conv.op.out_channels, knobs.spans * _WARPS * SPAN)
    fields = _Args(
        x=args.pointer(tensors[0], "x"),
        weight=args.pointer(tensors[0], "weight"),
        bias=args.pointer(tensors[0], "bias"),
        values=args.pointer(tensors[1], "values"),
        moments=args.pointer(tensors[1], "moments"),
        items=args.items(tensors[1], stats),
        x_pitch=args.pitch(conv, "x"),
        channels=conv.op.out_channels,
        spans=knobs.spans,
        blocks=args.divisor(blocks),
    )
    chunks = fields.items.pixels.count // knobs.chunk + stats.most_items
    shared = knobs.chunk * conv.op.in_channels * conv.dtype.itemsize
    return args.launcher(function, chunks * blocks, _THREADS, fields, shared_bytes=shared)


_SETTINGS = _Knobs(256, 2), _Knobs(256, 1), _Knobs(64, 1)
_PRESETS = {"(pixels={}, spans={})".format(*each): each for each in _SETTINGS}
FAMILY = Family("attentive_stats", _build, Presets(_PRESETS))
