"""What every kind of features has, and the steps that several share."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from dnnwrap.base.errors import InputError
from dnnwrap.base.strict_yaml import Section
from dnnwrap.io.audio.blocks import DEFAULT_RATE, Floats
from dnnwrap.io.audio.channels import Channel
from dnnwrap.io.audio.recording import DEFAULT_READING


@dataclass(frozen=True)
class Recipe(ABC):
    """A subclass's fields are its keys in a model's file."""

    needs_bins: ClassVar[bool] = True
    takes_any_rate: ClassVar[bool] = False
    piece_frames: ClassVar[int | None] = None  # where each run of so many is an item of its own
    channel: Channel = DEFAULT_READING[0]
    resampler: str = DEFAULT_READING[1]
    sample_rate: int = DEFAULT_RATE

    @abstractmethod
    def __call__(self, samples: Floats, bins: int) -> Floats:
        """(time, bins), or (time,) where it needs no bins."""

    def check(self, section: Section) -> None:
        """That the keys agree with each other. `section` is where they were written."""
        if self.sample_rate != DEFAULT_RATE and not self.takes_any_rate:
            raise section.error(
                f"sample_rate is {self.sample_rate}, but {section['type']} features are made only "
                f"at {DEFAULT_RATE} Hz. Remove the key, or use the type mel or waveform.",
                "sample_rate",
            )


@dataclass(frozen=True)
class Refused(Recipe):
    """In place of features that a checkpoint's configuration asks for, and that we cannot make."""

    reason: str = ""

    def __call__(self, samples: Floats, bins: int) -> Floats:
        raise InputError(self.reason)


def check_bins(bins: int, most: int, fewest: int = 3) -> None:
    """With a fixed FFT, `most` is the last count at which every mel filter holds a frequency."""
    if not fewest <= bins <= most:
        raise InputError(
            f"the model's input has {bins} bins, but its audio features can have only "
            f"{fewest} to {most}. Change the input's size, or save the features as .npy."
        )


def centred(values: Floats) -> Floats:
    return values - sum_over_time(values, divisor=len(values))


def sum_over_time(values: Floats, divisor: int) -> Floats:
    """In float64, or the mean of silence would leave a remainder for a norm to magnify."""
    return (values.sum(axis=0, dtype=np.float64) / max(divisor, 1)).astype(np.float32)
