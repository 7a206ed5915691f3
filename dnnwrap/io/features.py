"""Audio features as each toolkit trains on them, from 16 kHz samples within ±1."""

from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass, fields
from typing import Any, ClassVar

import numpy as np

from dnnwrap.base import checks
from dnnwrap.base.errors import InputError
from dnnwrap.base.strict_yaml import Section
from dnnwrap.io.audio import channels
from dnnwrap.io.audio.blocks import RATE, Floats
from dnnwrap.io.audio.channels import Channel
from dnnwrap.io.audio.recording import DEFAULT_READING
from dnnwrap.io.audio.resampling import RESAMPLERS

_WINDOWS = ("povey", "hamming", "hanning")
_WINDOW_SAMPLES, _HOP = 400, 160
_FEWEST_BINS = 3
# The keys that say how a recording becomes the samples that a recipe takes, with their defaults.
READING = dict(zip(("channel", "resampler"), DEFAULT_READING, strict=True))


@dataclass(frozen=True)
class Recipe(ABC):
    """A subclass's fields are its keys in a model's file."""

    needs_bins: ClassVar[bool] = True
    piece_frames: ClassVar[int | None] = None  # where each run of so many is an item of its own
    channel: Channel = DEFAULT_READING[0]
    resampler: str = DEFAULT_READING[1]

    @abstractmethod
    def __call__(self, samples: Floats, bins: int) -> Floats:
        """(time, bins), or (time,) where it needs no bins."""


@dataclass(frozen=True)
class _KaldiFbank(Recipe):
    window: str = "povey"
    subtract_mean: bool = False

    def __call__(self, samples: Floats, bins: int) -> Floats:
        import kaldi_native_fbank as knf

        _check_bins(bins, most=126)
        options = knf.FbankOptions()
        options.frame_opts.dither = 0
        options.frame_opts.window_type = self.window
        options.mel_opts.num_bins = bins
        frames = _frames(knf.OnlineFbank(options), samples, bins, scale=32768)
        return _centred(frames) if self.subtract_mean else frames


@dataclass(frozen=True)
class _Nemo(Recipe):
    normalize: bool = True

    def __call__(self, samples: Floats, bins: int) -> Floats:
        import kaldi_native_fbank as knf

        _check_bins(bins, most=192)
        options = knf.FbankOptions()
        options.frame_opts.dither = options.frame_opts.preemph_coeff = 0
        options.frame_opts.remove_dc_offset = False
        options.frame_opts.window_type = "hanning"
        options.mel_opts.num_bins = bins
        options.mel_opts.low_freq = 0
        options.mel_opts.is_librosa = True
        options.use_log_fbank = False
        # NeMo emphasises the whole signal and centres its frames. Kaldi does neither.
        emphasised = np.concatenate([samples[:1], samples[1:] - 0.97 * samples[:-1]])
        padded = np.pad(emphasised, _WINDOW_SAMPLES // 2)
        power = _frames(knf.OnlineFbank(options), padded, bins)[: len(samples) // _HOP]
        level = np.log(power + 2**-24)
        if not self.normalize:
            return level
        centred = _centred(level)
        deviation: Floats = np.sqrt(_sum_over_time(centred**2, divisor=len(centred) - 1))
        return centred / (deviation + np.float32(1e-5))


@dataclass(frozen=True)
class _Whisper(Recipe):
    piece_frames: ClassVar[int] = 3000

    def __call__(self, samples: Floats, bins: int) -> Floats:
        _check_bins(bins, most=149)
        step = self.piece_frames * _HOP
        starts = range(0, max(len(samples), 1), step)
        return np.concatenate([self._piece(samples[at : at + step], bins) for at in starts])

    def _piece(self, samples: Floats, bins: int) -> Floats:
        import kaldi_native_fbank as knf

        options = knf.WhisperFeatureOptions()
        options.dim = bins
        filled = np.pad(samples, (0, self.piece_frames * _HOP - len(samples)))
        # knf's frames sit half a hop later than Whisper's. Padded so, its second is our first.
        shifted = np.pad(filled, (240, 200), mode="reflect")
        power = _frames(knf.OnlineWhisperFbank(options), shifted, bins)[1 : self.piece_frames + 1]
        level = np.log10(np.maximum(power, 1e-10))
        return (np.maximum(level, level.max() - 8) + 4) / 4


@dataclass(frozen=True)
class _Waveform(Recipe):
    needs_bins: ClassVar[bool] = False
    normalize: bool = True

    def __call__(self, samples: Floats, bins: int) -> Floats:
        if not self.normalize:
            return samples
        centred = _centred(samples)
        variance = _sum_over_time(centred**2, divisor=len(centred))
        return centred / np.sqrt(variance + np.float32(1e-7))


@dataclass(frozen=True)
class Refused(Recipe):
    """In place of features that a checkpoint's configuration asks for, and that we cannot make."""

    reason: str = ""

    def __call__(self, samples: Floats, bins: int) -> Floats:
        raise InputError(self.reason)


_RECIPES: dict[str, type[Recipe]] = {
    "kaldi_fbank": _KaldiFbank,
    "nemo": _Nemo,
    "whisper": _Whisper,
    "waveform": _Waveform,
}
_STORED: dict[str, type[Recipe]] = {**_RECIPES, "refused": Refused}


def parse(section: Section) -> Recipe:
    """The recipe that a model file's `features` mapping names."""
    if "type" not in section:
        raise section.error(f"features needs a type. The choices are: {', '.join(_RECIPES)}.")
    with section.blamed("type"):
        recipe = _RECIPES[checks.choice("feature type", section["type"], _RECIPES)]
    section.check_keys(["type", *(field.name for field in fields(recipe))])
    return recipe(**{key: _option(section, key) for key in section if key != "type"})


def described(recipe: Any) -> dict[str, Any]:
    """As a model file's `features` mapping, without keys that an older reader need not know."""
    kind = next(name for name, each in _STORED.items() if each is type(recipe))
    given = {k: v for k, v in asdict(recipe).items() if (k, v) not in READING.items()}
    return {"type": kind, **given}


def from_description(type: str, **options: Any) -> Recipe:
    return _STORED[checks.choice("feature type", type, _STORED)](**options)


def _option(section: Section, key: str) -> Any:
    with section.blamed(key):
        if key == "channel":
            return channels.parse(key, section[key])
        if choices := {"window": _WINDOWS, "resampler": tuple(RESAMPLERS)}.get(key):
            return checks.choice(key, section[key], choices)
        return checks.boolean(key, section[key])


def _check_bins(bins: int, most: int) -> None:
    """Past `most`, some mel filter is so narrow that it holds no frequency of the FFT."""
    if not _FEWEST_BINS <= bins <= most:
        raise InputError(
            f"the model's input has {bins} bins, but its audio features can have only "
            f"{_FEWEST_BINS} to {most}. Change the input's size, or save the features as .npy."
        )


def _frames(computer: Any, samples: Floats, bins: int, scale: int = 1) -> Floats:
    """A second at a time, so that neither the samples nor the frames are held twice."""
    frames, done = np.empty((len(samples) // _HOP + 1, bins), np.float32), 0
    for start in range(0, len(samples), RATE):
        computer.accept_waveform(RATE, (samples[start : start + RATE] * scale).tolist())
        if start + RATE >= len(samples):
            computer.input_finished()
        ready = computer.num_frames_ready
        for index in range(done, ready):
            frames[index] = computer.get_frame(index)
        computer.pop(ready - done)
        done = ready
    return frames[:done]


def _centred(values: Floats) -> Floats:
    return values - _sum_over_time(values, divisor=len(values))


def _sum_over_time(values: Floats, divisor: int) -> Floats:
    """In float64, or the mean of silence would leave a remainder for a norm to magnify."""
    return (values.sum(axis=0, dtype=np.float64) / max(divisor, 1)).astype(np.float32)
