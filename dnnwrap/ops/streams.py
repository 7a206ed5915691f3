"""Ops that read and write the state of streams, whose address each segment has."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from dnnwrap.ir.frontier import Frontier
from dnnwrap.ir.op import Array, Op
from dnnwrap.ir.types import MemoryFormat, TensorSpec, TensorType
from dnnwrap.ir.window import LengthRule, Window


@dataclass(frozen=True)
class GatherTaps(Op):
    """An im2col along time: for each new output of a window, a row for each of its taps.

    x has only the rows that this push has made final. The `history` rows before them are the
    stream's state, which it also moves on. Rows count from the start of the stream.
    """

    name = "gather_taps"
    reads_lengths = True
    takes_epilogue = False

    window: Window  # its padding after the input plays no part
    spacing: int  # the window moves over rows of x that lie so far apart, with zeros between
    mode: str  # of the padding: zeros, reflect, replicate or symmetric
    value: float  # of the padding, in the mode "zeros"
    whole: LengthRule  # the rows of x in a stream that has ended
    x_final: Frontier
    y_final: Frontier  # of the window's outputs
    history: int = 0
    offset: int = 0  # of its state within a stream's, in bytes
    as_channels: bool = False  # the same memory, with an output's taps as one row

    @property
    def label(self) -> str:
        return "stream state"

    def rules(self) -> tuple[LengthRule, LengthRule]:
        outputs = LengthRule().then(LengthRule(0, self.window.stride, self.spacing))
        taps = 1 if self.as_channels else self.window.size
        return outputs.then(LengthRule(scale=taps)), LengthRule()

    def infer(self, x: TensorType, *others: TensorType) -> TensorType:
        channels = x.channels and x.channels * (self.window.size if self.as_channels else 1)
        return x.resized(*self.rules())._replace(channels=channels)

    def first_read(self, output: Any) -> Any:
        """The first row of x that this output or a later one reads. It is negative in padding."""
        return (output * self.window.stride - self.window.before) // self.spacing

    def sources(self, outputs: range, length: int) -> Array:
        """The row of x for each of their taps, where it has so many. Padding lies outside those."""
        window = self.window
        starts = np.arange(outputs.start, outputs.stop)[:, None] * window.stride - window.before
        at, between = np.divmod(starts + np.arange(window.size) * window.dilation, self.spacing)
        if self.mode == "replicate":
            at = at.clip(0, length - 1)
        elif self.mode != "zeros":
            repeats = self.mode == "symmetric"  # the edge's own row
            period = max(2 * (length - 1 + repeats), 1)
            at = np.minimum(at % period, period - repeats - at % period)
        return np.where(between == 0, at, -1).ravel()


@dataclass(frozen=True)
class KeepRows(Op):
    """Each segment's rows, but for the first `skip`, become its saved rows.

    y is only room for the table.
    """

    name = "keep_rows"
    takes_epilogue = False

    def tensors(self, x: TensorSpec, items: int) -> dict[str, TensorSpec]:
        return {"x": x._replace(format=MemoryFormat.SEGMENTED), "y": x}
