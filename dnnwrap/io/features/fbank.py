"""The 16 kHz filter banks that kaldi-native-fbank makes."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from dnnwrap.io.audio.blocks import DEFAULT_RATE, Floats
from dnnwrap.io.features.recipe import Recipe, centred, check_bins, sum_over_time

WINDOWS = ("povey", "hamming", "hanning")
_WINDOW_SAMPLES, _HOP = 400, 160


@dataclass(frozen=True)
class KaldiFbank(Recipe):
    window: str = "povey"
    subtract_mean: bool = False

    def __call__(self, samples: Floats, bins: int) -> Floats:
        import kaldi_native_fbank as knf

        check_bins(bins, most=126)
        options = knf.FbankOptions()
        options.frame_opts.dither = 0
        options.frame_opts.window_type = self.window
        options.mel_opts.num_bins = bins
        frames = _frames(knf.OnlineFbank(options), samples, bins, scale=32768)
        return centred(frames) if self.subtract_mean else frames


@dataclass(frozen=True)
class Nemo(Recipe):
    normalize: bool = True

    def __call__(self, samples: Floats, bins: int) -> Floats:
        import kaldi_native_fbank as knf

        check_bins(bins, most=192)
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
        level = centred(level)
        deviation: Floats = np.sqrt(sum_over_time(level**2, divisor=len(level) - 1))
        return level / (deviation + np.float32(1e-5))


@dataclass(frozen=True)
class Whisper(Recipe):
    piece_frames: ClassVar[int] = 3000

    def __call__(self, samples: Floats, bins: int) -> Floats:
        check_bins(bins, most=149)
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


def _frames(computer: Any, samples: Floats, bins: int, scale: int = 1) -> Floats:
    """A second at a time, so that neither the samples nor the frames are held twice."""
    frames, done = np.empty((len(samples) // _HOP + 1, bins), np.float32), 0
    for start in range(0, len(samples), DEFAULT_RATE):
        computer.accept_waveform(
            DEFAULT_RATE, (samples[start : start + DEFAULT_RATE] * scale).tolist()
        )
        if start + DEFAULT_RATE >= len(samples):
            computer.input_finished()
        ready = computer.num_frames_ready
        for index in range(done, ready):
            frames[index] = computer.get_frame(index)
        computer.pop(ready - done)
        done = ready
    return frames[:done]
