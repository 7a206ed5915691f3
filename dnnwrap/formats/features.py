"""Audio features as each toolkit trains on them: from 16 kHz samples to (time, bins)."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dnnwrap.errors import InputError
from dnnwrap.formats.audio import RATE

Floats = NDArray[np.float32]

_WHISPER_SECONDS, _WHISPER_FRAMES = 30, 3000


def _kaldi_fbank(samples: Floats, bins: int) -> Floats:
    import kaldi_native_fbank as knf

    options = knf.FbankOptions()
    options.frame_opts.dither = 0
    options.mel_opts.num_bins = bins
    return _frames(knf.OnlineFbank(options), samples * 32768, bins)


def _whisper(samples: Floats, bins: int) -> Floats:
    import kaldi_native_fbank as knf

    if len(samples) > _WHISPER_SECONDS * RATE:
        raise InputError(
            f"it lasts {len(samples) / RATE:.2f} s, but Whisper takes at most "
            f"{_WHISPER_SECONDS} s. Split it."
        )
    options = knf.WhisperFeatureOptions()
    options.dim = bins
    window = np.pad(samples, (0, _WHISPER_SECONDS * RATE - len(samples)))
    # knf's frames sit half a hop later than Whisper's. With this padding, its second is our first.
    shifted = np.pad(window, (240, 200), mode="reflect")
    power = _frames(knf.OnlineWhisperFbank(options), shifted, bins)[1 : _WHISPER_FRAMES + 1]
    level = np.log10(np.maximum(power, 1e-10))
    return (np.maximum(level, level.max() - 8) + 4) / 4


def _frames(computer: Any, samples: Floats, bins: int) -> Floats:
    for start in range(0, len(samples), RATE):  # a list takes eight times the array's memory
        computer.accept_waveform(RATE, samples[start : start + RATE].tolist())
    computer.input_finished()
    frames = np.empty((computer.num_frames_ready, bins), np.float32)
    for index in range(len(frames)):
        frames[index] = computer.get_frame(index)
    return frames


RECIPES: dict[str, Callable[[Floats, int], Floats]] = {
    "kaldi_fbank": _kaldi_fbank,
    "whisper": _whisper,
}
