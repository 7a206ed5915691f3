"""A 1-D convolution to one channel, such as a vocoder's last."""

from functools import partial
from pathlib import Path
from typing import NamedTuple

from dnnwrap.backends.cuda.driver import DeviceFacts
from dnnwrap.backends.cuda.kernels import args, output
from dnnwrap.backends.cuda.kernels.family import Built, Family, NoKnobs, Pass
from dnnwrap.backends.cuda.kernels.output import SPAN, Output, OutputArgs
from dnnwrap.base import dtypes
from dnnwrap.ir.window import Window
from dnnwrap.lowering.protocols import Launch, TensorArgs
from dnnwrap.lowering.tasks import Problem

_SOURCE = Path(__file__).with_suffix(".cu")
_THREADS, _ROWS = 256, 512
_MOST_TAPS, _MOST_CHANNELS = 16, 256  # whose weights a warp keeps in registers


class _Args(NamedTuple):
    output: OutputArgs
    x: args.Pointer
    weight: args.Pointer
    x_pitch: int
    y_rows: int
    rows: args.Window
    tiles: args.Divisor


def _build(problem: Problem, gpu: DeviceFacts, knobs: NoKnobs) -> Built | None:
    if not (found := output.dense_conv(problem)):
        return None
    task, conv = found[0], found[0].op
    is_suited = (
        task.dtype in dtypes.HALVES
        and conv.out_channels == conv.rows.stride == task.shape.columns == 1
        and conv.columns == Window()
        and conv.in_channels % SPAN == 0
        and conv.in_channels <= _MOST_CHANNELS
        and conv.rows.size <= _MOST_TAPS
        and conv.rows.extent <= _ROWS // 2
    )
    if not is_suited:
        return None
    out = Output.of(*found)
    macros = out.macros() | {"IN_CHANNELS": conv.in_channels, "TAPS": conv.rows.size}
    return [Pass(args.kernel(_SOURCE, "one_output", _Args, macros), partial(_bind, out))], 0


def _bind(out: Output, function: args.Loaded, tensors: TensorArgs) -> Launch:
    task = out.task
    tiles = args.ceil_div(out.shape.rows, _ROWS + 1 - task.op.rows.extent)
    fields = _Args(
        output=out.fields(tensors),
        x=args.pointer(tensors[0], "x"),
        weight=args.pointer(tensors[0], "weight"),
        x_pitch=args.pitch(task, "x"),
        y_rows=out.shape.rows,
        rows=args.windows(task.op, task.shape)[0],
        tiles=args.divisor(tiles),
    )
    blocks = tiles * task.shape.batch
    return args.launcher(function, blocks, _THREADS, fields, out.table_slot(tensors))


FAMILY = Family("one_output", _build)
