"""Softmax-weighted statistics on sm_90, with the 1x1 convolution that makes their logits."""

import math
from functools import partial
from pathlib import Path
from typing import NamedTuple

from dnnwrap.backends.cuda import tensor_maps
from dnnwrap.backends.cuda.driver import DeviceFacts
from dnnwrap.backends.cuda.kernels import args, pipeline
from dnnwrap.backends.cuda.kernels.family import Built, Family, Pass, Presets
from dnnwrap.backends.cuda.kernels.reduce import item_stats
from dnnwrap.ir.graph import Epilogue
from dnnwrap.ir.window import Window
from dnnwrap.lowering.protocols import Launch, TensorArgs
from dnnwrap.lowering.tasks import Problem, Task, only
from dnnwrap.ops.conv import Conv
from dnnwrap.ops.reductions import ItemStats

_SOURCE = Path(__file__).with_suffix(".cu")
_WARPGROUPS, _STAGES = 4, 4
_BOX_CHANNELS, _BOX_PIXELS, _SLICE = 64, 64, 16
_BARRIER_BYTES = 2048  # with the alignment
_MOST_CHANNELS = 128  # of x, whose weights a warp keeps in registers


class _Args(NamedTuple):
    weight: args.Pointer
    bias: args.Pointer
    moments: args.Pointer
    items: args.Items
    channels: int
    tiles: args.Divisor


def _build(problem: Problem, gpu: DeviceFacts, chunk: int) -> Built | None:
    conv, stats = only(problem[:1], Conv), only(problem[1:], ItemStats)
    if not (conv and stats and stats.op.is_weighted and pipeline.suits(conv, gpu)):
        return None
    inputs, is_plain = conv.op.in_channels, conv.op.windows() == (Window(), Window())
    if not is_plain or conv.op.groups > 1 or conv.epilogue != Epilogue(bias=conv.epilogue.bias):
        return None
    if inputs % _SLICE or inputs > _MOST_CHANNELS or _pixels(conv) > tensor_maps.MOST_PIXELS:
        return None
    macros = item_stats.macros(stats, chunk) | pipeline.wgmma_macros(_BOX_PIXELS, conv.dtype)
    macros |= {"T": conv.dtype.name, "IN_CHANNELS": inputs, "BIAS": conv.epilogue.bias}
    macros |= {"WARPGROUPS": _WARPGROUPS, "STAGES": _STAGES}
    kernel = args.kernel(_SOURCE, "attentive_stats", _Args, macros, is_specific=True)
    joining = item_stats.launch_of(stats, chunk, by_item=True)
    return [Pass(kernel, partial(_bind, conv, stats, gpu)), joining], 0


def _pixels(conv: Task[Conv]) -> int:
    return math.prod(conv.shape[:3])


def _bind(
    conv: Task[Conv],
    stats: Task[ItemStats],
    gpu: DeviceFacts,
    function: args.Loaded,
    tensors: TensorArgs,
) -> Launch:
    inputs, outputs = conv.op.in_channels, conv.op.out_channels
    tiles = args.ceil_div(outputs, _WARPGROUPS * _BOX_CHANNELS)
    fields = _Args(
        weight=args.pointer(tensors[0], "weight"),
        bias=args.pointer(tensors[0], "bias"),
        moments=args.pointer(tensors[1], "moments"),
        items=args.items(tensors[1], stats),
        channels=outputs,
        tiles=args.divisor(tiles),
    )

    def boxes(channels: int, pitch: int) -> tensor_maps.Tiled:
        sizes, box = (channels, _pixels(conv), 1, 1), (_BOX_CHANNELS, _BOX_PIXELS, 1, 1)
        return tensor_maps.Tiled(sizes, (pitch, *[pitch * _pixels(conv)] * 2), box)

    maps = (
        (boxes(inputs, args.pitch(conv, "x")), tensors[0]["x"]),
        (boxes(outputs, outputs), tensors[1]["values"]),
    )
    lines = _STAGES * (args.ceil_div(inputs, _BOX_CHANNELS) + _WARPGROUPS) * _BOX_PIXELS
    shared = _BARRIER_BYTES + lines * pipeline.ROW_BYTES
    blocks = tiles * max(gpu.multiprocessors // tiles, 1)
    return args.launcher(function, blocks, (1 + _WARPGROUPS) * 128, fields, None, shared, maps)


_CHUNKS = Presets({f"(pixels={chunk})": chunk for chunk in (512, 128)})
FAMILY = Family("attentive_stats", _build, _CHUNKS)
