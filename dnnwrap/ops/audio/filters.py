"""Analysis windows, and banks of triangular mel filters. Each toolkit draws them differently."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import ArrayLike, NDArray

Doubles = NDArray[np.float64]

# Slaney's scale is linear up to 1 kHz, which is 15 mels. Then each 27 mels multiply by 6.4.
_KNEE_HZ, _KNEE_MELS, _LOG_STEP = 1000, 15, math.log(6.4) / 27


def _periodic(window: Callable[[int], Doubles], size: int) -> Doubles:
    return window(size + 1)[:-1]


# The symmetric ones have Kaldi's names.
WINDOWS: dict[str, Callable[[int], Doubles]] = {
    "povey": lambda size: np.hanning(size) ** 0.85,
    "hamming": np.hamming,
    "hanning": np.hanning,
    "periodic_hamming": partial(_periodic, np.hamming),
    "periodic_hann": partial(_periodic, np.hanning),
}


def _slaney(frequencies: Doubles, bins: int, low: float, high: float) -> Doubles:
    """Straight in Hz, with an area of 1."""
    mels = np.linspace(_slaney_mels(low), _slaney_mels(high), bins + 2)
    above = _KNEE_HZ * np.exp((mels - _KNEE_MELS) * _LOG_STEP)
    hz = np.where(mels < _KNEE_MELS, mels * _KNEE_HZ / _KNEE_MELS, above)
    return _triangles(frequencies, hz[:-2], hz[1:-1], hz[2:]) * 2 / (hz[2:] - hz[:-2])


def _htk(frequencies: Doubles, bins: int, low: float, high: float) -> Doubles:
    """Straight in Hz, with a peak of 1."""
    hz = 700 * np.expm1(np.linspace(_htk_mels(low), _htk_mels(high), bins + 2))
    return _triangles(frequencies, hz[:-2], hz[1:-1], hz[2:])


def _kaldi(frequencies: Doubles, bins: int, low: float, high: float) -> Doubles:
    """Straight in HTK mels, with a peak of 1."""
    mels = np.linspace(_htk_mels(low), _htk_mels(high), bins + 2)
    return _triangles(_htk_mels(frequencies), mels[:-2], mels[1:-1], mels[2:])


def _speechbrain(frequencies: Doubles, bins: int, low: float, high: float) -> Doubles:
    """Centred evenly in HTK mels but symmetric in Hz, with a peak of 1."""
    hz = 700 * np.expm1(np.linspace(_htk_mels(low), _htk_mels(high), bins + 2))
    below, centres = hz[:-2], hz[1:-1]
    return _triangles(frequencies, below, centres, 2 * centres - below)


MEL_SCALES = {"slaney": _slaney, "htk": _htk, "kaldi": _kaldi, "speechbrain": _speechbrain}


@dataclass(frozen=True)
class MelBank:
    scale: str
    bins: int
    low: float  # in Hz, like the next two
    high: float
    sample_rate: int

    def weights(self, fft_size: int) -> Doubles:
        """(frequencies, bins)"""
        frequencies = np.arange(fft_size // 2 + 1, dtype=np.float64) * self.sample_rate / fft_size
        return MEL_SCALES[self.scale](frequencies, self.bins, self.low, self.high)


def _slaney_mels(hz: float) -> float:
    if hz < _KNEE_HZ:
        return hz * _KNEE_MELS / _KNEE_HZ
    return _KNEE_MELS + math.log(hz / _KNEE_HZ) / _LOG_STEP


def _htk_mels(hz: ArrayLike) -> Doubles:
    """Without its constant factor, which cancels."""
    return np.log1p(np.asarray(hz, np.float64) / 700)


def _triangles(points: Doubles, starts: Doubles, peaks: Doubles, ends: Doubles) -> Doubles:
    rising = (points[:, None] - starts) / (peaks - starts)
    falling = (ends - points[:, None]) / (ends - peaks)
    return np.minimum(rising, falling).clip(min=0)
