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

_VALUES_AT_ONCE = 1 << 17  # which stay in the cache
_BINS_A_BAND = 16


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

    def write(self, samples: Array, y: Array, first: int = 0) -> None:
        """An item's (frames, bins) from frame `first` on, a block at a time."""
        from scipy.fft import rfft  # NumPy's takes several times as long in float32

        size, hop, step = self.frames.size, self.frames.stride, _VALUES_AT_ONCE // self.fft_size
        padded = np.zeros((min(step, len(y)), self.fft_size), np.float32)
        for at in range(0, len(y), step):
            rows, start = y[at : at + step], (first + at) * hop - self.frames.before
            frames = padded[: len(rows)]
            self._frame(samples, start, start + (len(rows) - 1) * hop + size, frames[:, :size])
            spectra = np.abs(rfft(frames))
            if not self.takes_root:
                np.square(spectra, out=spectra)
            elif self.eps:
                spectra = np.sqrt(np.square(spectra, out=spectra) + self.eps)
            for frequencies, bins, weights in self._bands:
                np.matmul(spectra[:, frequencies], weights, out=rows[:, bins])
            rows += self.offset
            np.log(np.maximum(rows, self.floor, out=rows), out=rows)
            rows *= self.log_scale
            rows += self.log_shift

    @cached_property
    def _bands(self) -> list[tuple[slice, slice, Array]]:
        """The filters in a few groups, each without the frequencies where it is zero."""
        bands = []
        for first in range(0, self.bank.bins, _BINS_A_BAND):
            bins = slice(first, first + _BINS_A_BAND)
            weights = self.weights[1][:, bins].astype(np.float32)
            low, high = np.flatnonzero(weights.any(axis=1))[[0, -1]]
            bands.append((slice(low, high + 1), bins, weights[low : high + 1]))
        return bands

    def _frame(self, samples: Array, start: int, stop: int, frames: Array) -> None:
        size, hop, emphasis = self.frames.size, self.frames.stride, self.preemphasis
        before, after = max(-start, 0), max(stop - len(samples), 0)
        if before or after:
            low = max(start - size, 0)  # a reflection may reach further in than the span does
            near = samples[low : stop + size]
            span = np.pad(near, (before, after), PADDING_MODES[self.padding_mode])
            span = span[start + before - low :][: stop - start]
        else:
            span = samples[start:stop]
        given = values = sliding_window_view(span, size)[::hop]
        window, dc = self.weights[0], np.zeros(1, np.float32)
        if emphasis:  # rounded once, as by a fused multiply-add, since it cancels most of a sample
            emphasized = span.astype(np.float64)
            emphasized[1:] -= emphasis * emphasized[:-1]
            values = sliding_window_view(emphasized.astype(np.float32), size)[::hop]
        if self.removes_dc:
            dc = np.einsum("fs->f", given) * ((1 - emphasis) / size)
            values = np.subtract(values, dc[:, None], out=frames)
        np.multiply(values, window, out=frames)
        if emphasis:
            frames[:, 0] = (given[:, 0] * (1 - emphasis) - dc) * window[0]
        if (before or after) and self.padding_mode == "zeros" and (emphasis or self.removes_dc):
            at = sliding_window_view(np.arange(start, stop), size)[::hop]
            frames[(at < 0) | (at >= len(samples))] = 0
