"""Log mel spectrograms that are made with NumPy alone."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from dnnwrap.base.errors import InputError
from dnnwrap.base.strict_yaml import Section
from dnnwrap.io.audio.blocks import Floats
from dnnwrap.io.features import filters, stft
from dnnwrap.io.features.recipe import Recipe, check_bins, sum_over_time
from dnnwrap.io.features.stft import Doubles, Framing

EDGES = ("centered", "hifigan")
LOGS = {"log10": np.log10, "ln": np.log}

_MOST_BINS = 512
_MOST_OVERLAP = 32  # FFTs over one sample, which bounds the work and the result's size


@dataclass(frozen=True)
class Mel(Recipe):
    """Of magnitudes, as vocoders take them. The defaults are SpeechT5's."""

    takes_any_rate: ClassVar[bool] = True
    fft_size: int = 1024
    window_size: int = 1024
    hop: int = 256
    low: float = 80.0
    high: float | None = 7600.0
    edges: str = "centered"
    log: str = "log10"
    floor: float = 1e-10
    eps: float = 0.0

    def __call__(self, samples: Floats, bins: int) -> Floats:
        size, bank = self.fft_size, self._bank(bins)
        padding = (size if self.edges == "centered" else size - self.hop) // 2
        if len(samples) <= padding:
            raise InputError(
                f"it has {len(samples)} samples at {self.sample_rate} Hz, but features with "
                f"fft_size: {size} and edges: {self.edges} reflect {padding} at each end, and so "
                f"need at least {padding + 1}. Pad it with silence, or give a longer recording."
            )
        spare = size - self.window_size
        window = np.pad(stft.periodic_window(self.window_size, 0.5), (spare // 2, -(spare // -2)))

        def levels(frames: Doubles) -> Doubles:
            magnitudes = np.sqrt(stft.power(frames * window, size) + self.eps)
            return LOGS[self.log](np.maximum(magnitudes @ bank, self.floor))

        return Framing(size, self.hop, padding, padding, "reflect").map(samples, bins, levels)

    def check(self, section: Section) -> None:
        size, window, hop, half = self.fft_size, self.window_size, self.hop, self.sample_rate / 2
        if window > size:
            cure = "Lower window_size, or raise fft_size."
            message = f"window_size is {window}, over the fft_size of {size}. {cure}"
            raise section.error(message, "window_size")
        if hop > window:
            cure = "Lower hop, or raise window_size."
            message = f"hop is {hop}, so the window_size of {window} would skip samples. {cure}"
            raise section.error(message, "hop")
        if hop < (least := -(size // -_MOST_OVERLAP)):
            cure = "Raise hop, which counts samples, or lower fft_size."
            message = f"hop is {hop}, under the limit of {least} for an fft_size of {size}. {cure}"
            raise section.error(message, "hop")
        if self._high > half:
            cure = "Lower high, or write null for half the rate."
            message = f"high is {self._high:g} Hz, over half the sample_rate, {half:g}. {cure}"
            raise section.error(message, "high")
        if self.low + 1 > self._high:
            cure = "Lower low, or raise high."
            message = f"low is {self.low:g} Hz, but high is only {self._high:g}. {cure}"
            raise section.error(message, "low")

    @property
    def _high(self) -> float:
        return self.sample_rate / 2 if self.high is None else self.high

    def _bank(self, bins: int) -> Doubles:
        check_bins(bins, _MOST_BINS, fewest=1)
        frequencies = _frequencies(self.fft_size, self.sample_rate)
        bank = filters.slaney(frequencies, bins, self.low, self._high)
        if empty := np.count_nonzero(~bank.any(axis=0)):
            raise InputError(
                f"the model's input has {bins} bins, but {empty} of that many mel filters from "
                f"{self.low:g} to {self._high:g} Hz hold no frequency of an FFT of "
                f"{self.fft_size}. Raise fft_size, move low and high apart, or take fewer bins."
            )
        return bank


@dataclass(frozen=True)
class SpeechBrain(Recipe):
    """Decibels within 80 of the item's loudest, less each bin's mean."""

    def __call__(self, samples: Floats, bins: int) -> Floats:
        check_bins(bins, most=88)
        bank = filters.speechbrain(_frequencies(400, self.sample_rate), bins, 0, 8000)
        window = stft.periodic_window(400, 0.54)

        def decibels(frames: Doubles) -> Doubles:
            return 10 * np.log10(np.maximum(stft.power(frames * window, 400) @ bank, 1e-10))

        levels = Framing(400, 160, 200, 200, "constant").map(samples, bins, decibels)
        np.maximum(levels, levels.max() - 80, out=levels)
        levels -= sum_over_time(levels, divisor=len(levels))
        return levels


@dataclass(frozen=True)
class Icefall(Recipe):
    """Kaldi's filter bank of samples within ±1, with snip_edges off and high_freq at -400."""

    def __call__(self, samples: Floats, bins: int) -> Floats:
        check_bins(bins, most=124)
        bank = filters.kaldi(_frequencies(512, self.sample_rate), bins, 20, 7600)
        povey = np.hanning(400) ** 0.85

        def levels(frames: Doubles) -> Doubles:
            frames = frames - frames.mean(axis=1, keepdims=True)
            frames[:, 1:] -= 0.97 * frames[:, :-1]  # the window is zero at the first sample
            energies = stft.power(frames * povey, 512) @ bank
            return np.log(np.maximum(energies, np.finfo(np.float32).eps))

        # Frame t is centred on sample 160t + 80, and the last is the last whose centre is there.
        return Framing(400, 160, 120, 200, "symmetric").map(samples, bins, levels)


def _frequencies(fft_size: int, rate: int) -> Doubles:
    return np.arange(fft_size // 2 + 1, dtype=np.float64) * rate / fft_size
