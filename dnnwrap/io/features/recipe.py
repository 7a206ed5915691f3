"""Recipes as data, and the ops that follow from them. A field is a key in a model's file."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from dnnwrap.base.errors import InputError
from dnnwrap.io.audio.blocks import DEFAULT_RATE, Floats
from dnnwrap.io.audio.channels import Channel
from dnnwrap.io.audio.recording import DEFAULT_READING
from dnnwrap.ir.window import Window
from dnnwrap.nn.interface import FeatureOps
from dnnwrap.ops.audio.filters import MelBank
from dnnwrap.ops.audio.log_mel import LogMel
from dnnwrap.ops.audio.stats import FeatureStats

EDGES = ("centered", "hifigan", "snip", "kaldi")
LOGS = {"log10": 1 / math.log(10), "ln": 1.0, "db": 10 / math.log(10)}

_MOST_BINS = 512


@dataclass(frozen=True)
class Recipe(ABC):
    needs_bins: ClassVar[bool] = True

    type: str
    channel: Channel = DEFAULT_READING[0]
    resampler: str = DEFAULT_READING[1]
    sample_rate: int = DEFAULT_RATE

    @abstractmethod
    def ops(self, bins: int) -> FeatureOps: ...

    def __call__(self, samples: Floats, bins: int) -> Floats:
        """(time, bins), or (time,) where it needs no bins. It needs no runtime and no arena."""
        ops = self.ops(bins)
        if not (size := ops.chunk_size):
            return self._of_item(ops, samples)
        chunks = (samples[at : at + size] for at in range(0, len(samples), size))
        return np.concatenate([self._of_item(ops, _padded(each, size)) for each in chunks])

    def _of_item(self, ops: FeatureOps, samples: Floats) -> Floats:
        if log_mel := ops.log_mel:
            if len(samples) < (least := log_mel.least_size[0]):
                raise InputError(
                    f"it has {len(samples)} samples at {self.sample_rate} Hz, but the features "
                    f"reflect {least - 1} at its edges, and so need at least {least}. Pad it with "
                    "silence, or give a longer recording."
                )
            frames = max(log_mel.frames.output_length(len(samples)), 0)
            x = y = np.empty((frames, log_mel.bank.bins), np.float32)
            log_mel.write(samples, y)
        else:
            x = samples[:, None]
            y = np.empty_like(x) if ops.stats else x
        for each in ops.stats:
            each.application.write(x, each.result(each.totals(x), len(x)), y)
        return y if log_mel else _padded(y[:, 0], ops.multiple)


@dataclass(frozen=True)
class Refused(Recipe):
    """In place of features that a checkpoint's configuration asks for, and that we cannot make."""

    reason: str = ""

    def ops(self, bins: int) -> FeatureOps:
        raise InputError(self.reason)


@dataclass(frozen=True)
class Waveform(Recipe):
    needs_bins: ClassVar[bool] = False

    normalize: bool = True
    multiple: int = 1

    def ops(self, bins: int) -> FeatureOps:
        stats = [FeatureStats("variance", variance_eps=1e-7)] * self.normalize
        return FeatureOps(None, stats, self.multiple)


@dataclass(frozen=True)
class Spectrogram(Recipe):
    """In the order of the work. The defaults are SpeechT5's."""

    chunk_size: int | None = None
    gain: float = 1.0
    window_size: int = 1024
    hop: int = 256
    edges: str = "centered"
    padding_mode: str = "reflect"
    drop_last: bool = False
    remove_dc: bool = False
    preemphasis: float = 0.0
    window: str = "periodic_hann"
    fft_size: int = 1024
    power: int = 1
    eps: float = 0.0
    mel_scale: str = "slaney"
    low: float = 80.0
    high: float | None = 7600.0
    log_offset: float = 0.0
    floor: float = 1e-10
    log: str = "log10"
    dynamic_range: float | None = None
    shift: float = 0.0
    scale: float = 1.0
    subtract_mean: bool = False
    normalize: bool = False

    @property
    def highest(self) -> float:
        return self.sample_rate / 2 if self.high is None else self.high

    def ops(self, bins: int) -> FeatureOps:
        log_mel = LogMel(
            frames=self._frames(),
            padding_mode=self.padding_mode,
            removes_dc=self.remove_dc,
            preemphasis=self.preemphasis,
            window=self.window,
            gain=self.gain,
            fft_size=self.fft_size,
            takes_root=self.power == 1,
            eps=self.eps,
            bank=MelBank(self.mel_scale, bins, self.low, self.highest, self.sample_rate),
            offset=self.log_offset,
            floor=max(self.floor, float(np.finfo(np.float32).tiny)),
            log_scale=LOGS[self.log] * self.scale,
            log_shift=self.shift * self.scale,
        )
        self._check_bins(log_mel)
        stats = []
        if self.dynamic_range is not None:
            stats.append(FeatureStats("maximum", self.dynamic_range * self.scale))
        if self.normalize:
            stats.append(FeatureStats("variance", correction=1, std_eps=1e-5))
        elif self.subtract_mean:
            stats.append(FeatureStats("mean"))
        return FeatureOps(log_mel, stats, chunk_size=self.chunk_size)

    def _frames(self) -> Window:
        size, hop, before, after = self.window_size, self.hop, 0, 0
        if self.edges == "kaldi":  # frame t is centered on t * hop + hop // 2, if that is there
            before = size // 2 - hop // 2
            after = size - before - hop + hop // 2
        elif self.edges != "snip":  # what is padded is the transform, with the window in its middle
            padding, spare = (
                (self.fft_size - hop * (self.edges == "hifigan")) // 2,
                self.fft_size - size,
            )
            before, after = padding - spare // 2, padding + spare // -2
        return Window(size, hop, before=before, after=after - hop * self.drop_last)

    def _check_bins(self, log_mel: LogMel) -> None:
        if (bins := log_mel.bank.bins) > _MOST_BINS:
            raise InputError(
                f"the model's input has {bins} bins, but its audio features can have only 1 to "
                f"{_MOST_BINS}. Change the input's size, or save the features as .npy."
            )
        if empty := np.count_nonzero(~log_mel.weights[1].any(axis=0)):
            raise InputError(
                f"the model's input has {bins} bins, but {empty} of that many mel filters from "
                f"{self.low:g} to {self.highest:g} Hz hold no frequency of an FFT of "
                f"{self.fft_size}. Raise fft_size, move low and high apart, or take fewer bins."
            )


def _padded(samples: Floats, multiple: int) -> Floats:
    missing = -len(samples) % multiple
    return np.pad(samples, (0, missing)) if missing else samples
