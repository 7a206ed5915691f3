"""The log mel spectrogram, from framing to the log."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from dnnwrap.ir.op import Array, Op
from dnnwrap.ir.types import TensorType
from dnnwrap.ir.window import Window
from dnnwrap.ops.audio.filters import WINDOWS, Doubles, MelBank

# With np.pad's name for each.
PADDING_MODES: dict[str, Any] = {
    "zeros": "constant",
    "reflect": "reflect",
    "symmetric": "symmetric",
}

_VALUES_AT_ONCE = 1 << 16  # which stay in the cache


@dataclass(frozen=True)
class LogMel(Op):
    """ln(max(mels + offset, floor)) * log_scale + log_shift, for each frame.

    Pre-emphasis is Kaldi's: within a frame, whose first sample follows itself. Padding of zeros
    stays zero through it, as in NeMo.
    """

    name = "log_mel"
    reads_lengths = True
    takes_epilogue = False
    halo, halo_value = 0, 0.0

    frames: Window
    padding_mode: str
    removes_dc: bool
    preemphasis: float
    window: str
    gain: float  # of the samples
    fft_size: int
    takes_root: bool  # of the power plus `eps`
    eps: float
    bank: MelBank
    offset: float
    floor: float
    log_scale: float
    log_shift: float
    has_columns: bool = False  # its bins are those, and not channels

    @cached_property
    def weights(self) -> tuple[Doubles, Doubles]:
        """The window with the gain, and the mel filters."""
        return WINDOWS[self.window](self.frames.size) * self.gain, self.bank.weights(self.fft_size)

    @property
    def least_size(self) -> tuple[int, int]:
        return self.copied_rows if self.padding_mode == "reflect" else 0, 0

    @property
    def copied_rows(self) -> int:
        widest = max(self.frames.before, self.frames.after)
        return widest + 1 if widest and self.padding_mode != "zeros" else 0

    def windows(self) -> tuple[Window, Window]:
        return self.frames, Window()

    def infer(self, x: TensorType, *others: TensorType) -> TensorType:
        columns, channels = (self.bank.bins, 1) if self.has_columns else (1, self.bank.bins)
        return x.resized(*self.rules())._replace(columns=columns, channels=channels)

    def write(self, samples: Array, y: Array) -> None:
        """One item's (frames, bins), a block at a time and in float64."""
        size, hop, step = self.frames.size, self.frames.stride, _VALUES_AT_ONCE // self.fft_size
        (window, bank), padded = self.weights, np.zeros((min(step, len(y)), self.fft_size))
        for first in range(0, len(y), step):
            rows, start = y[first : first + step], first * hop - self.frames.before
            frames = padded[: len(rows)]
            self._frame(samples, start, start + (len(rows) - 1) * hop + size, frames[:, :size])
            frames[:, :size] *= window
            squares = np.fft.rfft(frames).view(np.float64)
            np.square(squares, out=squares)
            power = squares[:, ::2] + squares[:, 1::2]
            mels = (np.sqrt(power + self.eps) if self.takes_root else power) @ bank
            levels = np.log(np.maximum(mels + self.offset, self.floor))
            rows[...] = levels * self.log_scale + self.log_shift

    def _frame(self, samples: Array, start: int, stop: int, frames: Doubles) -> None:
        size, hop, emphasis = self.frames.size, self.frames.stride, self.preemphasis
        before, after = max(-start, 0), max(stop - len(samples), 0)
        if before or after:
            low = max(start - size, 0)  # a reflection may reach further in than the span does
            near = samples[low : stop + size]
            span = np.pad(near, (before, after), PADDING_MODES[self.padding_mode])
            span = span[start + before - low :][: stop - start].astype(np.float64)
        else:
            span = samples[start:stop].astype(np.float64)
        given = sliding_window_view(span, size)[::hop]
        if emphasis:
            frames[:, 1:] = sliding_window_view(span[1:] - emphasis * span[:-1], size - 1)[::hop]
            frames[:, 0] = given[:, 0] - emphasis * given[:, 0]
        else:
            frames[...] = given
        if self.removes_dc:
            frames -= given.mean(axis=1, keepdims=True) * (1 - emphasis)
        if (before or after) and self.padding_mode == "zeros":
            at = sliding_window_view(np.arange(start, stop), size)[::hop]
            frames[(at < 0) | (at >= len(samples))] = 0
