"""The first half of a Conformer's convolution module, for few rows, in place of packing."""

from functools import partial
from pathlib import Path
from typing import NamedTuple

from dnnwrap.backends.cuda.driver import DeviceFacts
from dnnwrap.backends.cuda.kernels import args
from dnnwrap.backends.cuda.kernels.family import Built, Family, NoKnobs, Pass
from dnnwrap.backends.cuda.kernels.output import RUN
from dnnwrap.backends.cuda.kernels.ragged import upload
from dnnwrap.backends.cuda.kernels.streams import few_rows, push
from dnnwrap.ir.frontier import Frontier
from dnnwrap.ir.graph import Epilogue
from dnnwrap.ir.window import LengthRule, Window
from dnnwrap.lowering.protocols import Launch, TensorArgs
from dnnwrap.lowering.segment_table import SOURCE_TYPES
from dnnwrap.lowering.tasks import Problem, Task
from dnnwrap.ops.movement import Pack
from dnnwrap.ops.pointwise import Glu
from dnnwrap.ops.streams import GatherTaps

_SOURCE = Path(__file__).with_suffix(".cu")
_THREADS, _ROWS, _CHANNELS = 256, 32, 64
_ALL = Frontier(LengthRule())
_NO_PADDING = GatherTaps(Window(), 1, "zeros", 0.0, LengthRule(), _ALL, _ALL)


class _Args(NamedTuple):
    gather: push.Gather
    table: args.Pointer
    weights: args.Pointer
    bias: args.Pointer
    y: args.Pointer
    rows: int
    channels: int
    slices: args.Divisor


def _build(problem: Problem, gpu: DeviceFacts, knobs: NoKnobs) -> Built | None:
    if len(problem) < 3 or problem[0].op != Pack() or problem[-1].op != Glu():
        return None
    pack, *padding, conv, glu = problem
    unpadded = Task(_NO_PADDING, pack.shape, pack.dtype, alignment=pack.alignment)
    gather = push.gathering(tuple(padding) or (unpadded,))
    is_fit = (
        gather is not None
        and push.is_plain(gather)
        and (gather.op.window.size, gather.op.history) == (1, 0)
        and few_rows.suits(conv, gpu)
        and conv.epilogue == Epilogue(conv.epilogue.bias)
        and not (glu.epilogue or glu.y.shape.channels % RUN)
        and pack.alignment > 0
        and not any(task.pitches for task in problem)
    )
    if not (gather and is_fit):
        return None
    macros = args.epilogue_macros(conv.dtype, conv.epilogue) | args.packing_macros(gather)
    macros |= {"IN_CHANNELS": conv.shape.channels, "IS_PADDED": bool(padding)}
    macros["SOURCE_TYPE"] = SOURCE_TYPES.index(conv.dtype)
    shared = _ROWS // few_rows.BAND * few_rows.band_bytes(conv)
    kernel = args.kernel(_SOURCE, "pack_glu", _Args, macros | {"SHARED_BYTES": shared})
    return [upload.of("x"), Pass(kernel, partial(_bind, gather, glu, shared))], 0


def _bind(
    gather: Task[GatherTaps],
    glu: Task[Glu],
    shared: int,
    function: args.Loaded,
    tensors: TensorArgs,
) -> Launch:
    (pack, *_, conv, last), y = tensors, glu.y.shape
    slices = args.ceil_div(y.channels, _CHANNELS)
    fields = _Args(
        gather=push.Gather.of(gather, {}),
        table=args.pointer(pack, "table"),
        weights=args.pointer(conv, "weight"),
        bias=args.pointer(conv, "bias"),
        y=args.pointer(last, "y"),
        rows=y.rows,
        channels=y.channels,
        slices=args.divisor(slices),
    )
    blocks = args.ceil_div(y.rows, _ROWS) * slices
    return args.launcher(function, blocks, _THREADS, fields, pack["x"].slot, shared)


FAMILY = Family("pack_glu", _build)
