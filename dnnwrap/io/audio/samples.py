"""Samples that the caller has decoded."""

from collections.abc import Generator

import numpy as np

from dnnwrap.base import arrays, checks, dtypes
from dnnwrap.base.errors import InputError
from dnnwrap.io.audio.blocks import BLOCK_FRAMES, Block, check_size

MAX_CHANNELS = 64  # more are features, or a batch

# Silence and full scale, as WAV files hold them.
_INTEGERS = {"uint8": (128, 2**7), "int16": (0, 2**15), "int32": (0, 2**31)}


class Samples:
    can_seek = True

    def __init__(self, samples: object, rate: object) -> None:
        if np.isscalar(samples):
            raise InputError(f"the first of the pair is {samples!r:.80}. Give (samples, rate).")
        array = arrays.to_numpy(samples)
        is_float = array.dtype.kind == "f" or array.dtype == dtypes.BFLOAT16
        if not is_float and array.dtype.name not in _INTEGERS:
            raise InputError(
                f"its samples are {array.dtype}. Give floats within ±1, or {', '.join(_INTEGERS)}."
            )
        if array.ndim not in (1, 2) or (array.ndim == 2 and min(array.shape) > MAX_CHANNELS):
            raise InputError(
                f"its samples have shape {array.shape}. Give (frames,), or with up to "
                f"{MAX_CHANNELS} channels, (frames, channels) or (channels, frames)."
            )
        # soundfile puts the channels last and torchaudio first, so they are the shorter axis.
        array = np.atleast_2d(array)
        self._array = array if len(array) > array.shape[1] else array.T
        self._zero, self._full_scale = _INTEGERS.get(array.dtype.name, (0, 1))
        if isinstance(rate, float | np.floating) and float(rate).is_integer():
            rate = int(rate)
        self.rate = checks.integer("the rate", rate)
        self.channels = self._array.shape[1]
        self.warnings: list[str] = []
        check_size(self.rate, len(self._array))

    def blocks(self, start: int, target: int) -> Generator[Block, None, None]:
        check_size(self.rate, len(self._array), target)
        for at in range(start, len(self._array) if self.channels else 0, BLOCK_FRAMES):
            samples = self._array[at : at + BLOCK_FRAMES].astype(np.float32)
            samples -= self._zero
            samples /= self._full_scale
            yield Block(samples, self.rate, at)
