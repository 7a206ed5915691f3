"""The host's side of few_rows.cuh."""

from typing import Any

from dnnwrap.backends.cuda.driver import DeviceFacts
from dnnwrap.backends.cuda.kernels import args
from dnnwrap.backends.cuda.kernels.output import RUN, SPAN
from dnnwrap.base import dtypes
from dnnwrap.ir.window import Window
from dnnwrap.lowering.tasks import Task
from dnnwrap.ops.conv import Conv

BAND = 16
_MOST_IN_CHANNELS = 512  # that a warp's registers hold
_MOST_BANDS_EACH = 2  # multiprocessor. With more, reading the weights for each costs too much.


def suits(task: Task[Any], gpu: DeviceFacts) -> bool:
    """Whether it is a small pointwise convolution of halves, in one dimension."""
    conv, x = task.op, task.shape
    return (
        isinstance(conv, Conv)
        and conv.rows == conv.columns == Window()
        and conv.groups == x.batch == x.columns == 1
        and task.dtype in dtypes.HALVES
        and conv.in_channels % RUN == conv.out_channels % RUN == 0
        and conv.in_channels <= _MOST_IN_CHANNELS
        and x.rows <= BAND * _MOST_BANDS_EACH * gpu.multiprocessors
    )


def band_bytes(task: Task[Conv]) -> int:
    spans = args.ceil_div(task.op.in_channels, SPAN) | 1
    return BAND * spans * SPAN * task.dtype.itemsize
