"""The samples themselves."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from dnnwrap.io.audio.blocks import Floats
from dnnwrap.io.features.recipe import Recipe, centred, sum_over_time


@dataclass(frozen=True)
class Waveform(Recipe):
    needs_bins: ClassVar[bool] = False
    takes_any_rate: ClassVar[bool] = True
    normalize: bool = True
    multiple: int = 1

    def __call__(self, samples: Floats, bins: int) -> Floats:
        if self.normalize:
            samples = centred(samples)
            samples /= np.sqrt(sum_over_time(samples**2, divisor=len(samples)) + np.float32(1e-7))
        missing = -len(samples) % self.multiple
        return np.pad(samples, (0, missing)) if missing else samples
