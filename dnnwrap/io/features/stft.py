"""The short-time Fourier transform, a block of frames at a time, and in float64."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from dnnwrap.io.audio.blocks import Floats

Doubles = NDArray[np.float64]

_VALUES_AT_ONCE = 1 << 17


class Framing(NamedTuple):
    size: int
    hop: int
    before: int  # samples of padding
    after: int
    mode: Literal["constant", "reflect", "symmetric"]  # as in np.pad

    def map(self, samples: Floats, width: int, function: Callable[[Doubles], Doubles]) -> Floats:
        """(time, width), by a function from (frames, size) to (frames, width)."""
        count = max((self.before + len(samples) + self.after - self.size) // self.hop + 1, 0)
        result = np.empty((count, width), np.float32)
        step = max(_VALUES_AT_ONCE // max(self.size, width), 1)
        for first in range(0, count, step):
            rows = result[first : first + step]
            start = first * self.hop - self.before
            span = self._span(samples, start, start + (len(rows) - 1) * self.hop + self.size)
            rows[:] = function(sliding_window_view(span, self.size)[:: self.hop])
        return result

    def _span(self, samples: Floats, start: int, stop: int) -> Doubles:
        """A part of the padded samples, so that the whole is never copied."""
        before, after = max(-start, 0), max(stop - len(samples), 0)
        # A reflection may reach further in than the span does.
        low, high = max(start - self.size, 0), stop + self.size
        padded = np.pad(samples[low:high], (before, after), self.mode)
        return padded[start + before - low :][: stop - start].astype(np.float64)


def periodic_window(size: int, mean: float) -> Doubles:
    """A mean of 0.5 is Hann's, and 0.54 Hamming's."""
    return mean - (1 - mean) * np.cos(2 * np.pi / size * np.arange(size))


def power(frames: Doubles, fft_size: int) -> Doubles:
    spectrum = np.fft.rfft(frames, fft_size)
    return spectrum.real**2 + spectrum.imag**2
