"""What audio samples and their rates must be."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from dnnwrap.base.errors import InputError

LOWEST_RATE, HIGHEST_RATE = 1000, 1_000_000

_INT16_FULL_SCALE = 1 << 15
_MAX_PEAK = 100  # floats may pass full scale, but not by 40 dB


def default_length(frames: int, sample_rate: int | None) -> int:
    """So many frames of 10 ms, in samples where there is a rate."""
    return frames if sample_rate is None else frames * sample_rate // 100


def as_floats(samples: NDArray[Any]) -> NDArray[Any]:
    return samples / np.float32(_INT16_FULL_SCALE) if samples.dtype == np.int16 else samples


def check_floats(samples: NDArray[Any]) -> None:
    with np.errstate(invalid="ignore"):
        peak = float(np.maximum(samples.max(initial=0), -samples.min(initial=0)))
    if not np.isfinite(peak):
        raise InputError("it holds samples that are NaN or infinite. Decode or encode it again.")
    if peak > _MAX_PEAK:
        raise InputError(
            f"its samples reach {peak:g}, over the limit of {_MAX_PEAK}: in floats, full scale is "
            "1. If they were 16-bit integers, divide them by 32768."
        )
