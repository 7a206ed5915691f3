"""A separable convolution of few rows of streams, which reads its taps where they lie."""

from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from dnnwrap.backends.cuda.driver import DeviceFacts
from dnnwrap.backends.cuda.kernels import args, output
from dnnwrap.backends.cuda.kernels.conv.separable import depthwise_macros
from dnnwrap.backends.cuda.kernels.family import Built, Family, NoKnobs, Pass
from dnnwrap.backends.cuda.kernels.streams import few_rows, push
from dnnwrap.ir.function import Function
from dnnwrap.ir.graph import Epilogue
from dnnwrap.ir.window import Window
from dnnwrap.lowering.protocols import Launch, TensorArgs
from dnnwrap.lowering.tasks import Problem, Task, only
from dnnwrap.ops.conv import Conv
from dnnwrap.ops.norms import LayerNorm
from dnnwrap.ops.streams import GatherTaps

_SOURCE = Path(__file__).with_suffix(".cu")
_THREADS = 512
_ROW_NOTE_BYTES = 128  # its target and its push
_MOST_TAPS = 32  # that are unrolled
_MOST_HISTORY = 64  # rows, whose outputs one block takes in turn


class _Args(NamedTuple):
    gather: push.Gather
    output: output.OutputArgs
    depthwise_weight: args.Pointer
    depthwise_bias: args.Pointer
    scale: args.Pointer
    shift: args.Pointer
    eps: float
    weights: args.Pointer


class _Output(output.Output):
    @property
    def vector(self) -> int:
        return 4  # a lane's sums in a row


class _Separable(NamedTuple):
    gather: Task[GatherTaps]
    depthwise: Task[Conv]
    norm: Task[LayerNorm] | None
    out: _Output

    @property
    def shared_bytes(self) -> int:
        taps, notes = self.depthwise.operands["weight"].nbytes, few_rows.BAND * _ROW_NOTE_BYTES
        return few_rows.band_bytes(self.out.task) + taps + notes


def _separable(problem: Problem, gpu: DeviceFacts) -> _Separable | None:
    gather, depthwise = push.gathering(problem[:1]), only(problem[1:2], Conv)
    norm = only(problem[2:3], LayerNorm)
    first = problem[: 3 if norm else 2]
    if not (gather and depthwise and (last := output.dense_conv(problem[len(first) :]))):
        return None
    (pointwise, rest), conv, taps = last, depthwise.op, gather.op.window.size
    is_fit = (
        push.is_plain(gather)
        and taps <= _MOST_TAPS
        and gather.op.history <= _MOST_HISTORY
        and conv.groups == conv.in_channels == conv.out_channels
        and (conv.rows, conv.columns) == (Window(taps, taps), Window())
        and not gather.op.as_channels
        and all(map(_is_within_row, first))
        and few_rows.suits(pointwise, gpu)
    )
    out = _Output(pointwise, gather.alignment, rest, others=(gather,))
    return _Separable(gather, depthwise, norm, out) if is_fit else None


def _is_within_row(task: Task[Any]) -> bool:
    """A kernel holds only one user's function, which is left for its output."""
    epilogue = task.epilogue
    has_other_bias = epilogue.bias and not task.op.convolves
    is_users = isinstance(epilogue.activation, Function)
    return not (task.pitches or epilogue.residual or has_other_bias or is_users)


def _build(problem: Problem, gpu: DeviceFacts, knobs: NoKnobs) -> Built | None:
    if not (found := _separable(problem, gpu)):
        return None
    gather, depthwise, norm, out = found
    macros = out.macros() | depthwise_macros(depthwise)
    macros |= {
        "TAPS": gather.op.window.size,
        "DILATION": gather.op.window.dilation,
        "HISTORY": gather.op.history,
        "NORMALIZES": norm is not None,
        "NORM_ACTIVATION": args.activation(norm.epilogue if norm else Epilogue(), for_halves=True),
        "OUT_CHANNELS": out.shape.channels,
        "SHARED_BYTES": found.shared_bytes,
    }
    kernel = args.kernel(_SOURCE, "stream_separable", _Args, macros)
    return [Pass(kernel, partial(_bind, found))], 0


def _bind(found: _Separable, function: args.Loaded, tensors: TensorArgs) -> Launch:
    gather, _, norm, out = found
    fields = _Args(
        gather=push.Gather.of(gather, tensors[0], out.rule_stages),
        output=out.fields(tensors),
        depthwise_weight=args.pointer(tensors[1], "weight"),
        depthwise_bias=args.pointer(tensors[1], "bias"),
        scale=args.pointer(tensors[2], "scale"),
        shift=args.pointer(tensors[2], "shift"),
        eps=norm.op.eps if norm else 0.0,
        weights=args.pointer(tensors[-1 - len(out.rest)], "weight"),
    )
    blocks = args.ceil_div(out.pixels, few_rows.BAND)
    return args.launcher(
        function, blocks, _THREADS, fields, out.table_slot(tensors), found.shared_bytes
    )


FAMILY = Family("stream_separable", _build)
