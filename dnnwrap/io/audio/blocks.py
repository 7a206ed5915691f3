"""What every decoder gives, and the limits on it. docs/audio.md states these."""

from collections.abc import Generator
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from dnnwrap.base.errors import InputError
from dnnwrap.base.samples import HIGHEST_RATE, LOWEST_RATE

Floats = NDArray[np.float32]

DEFAULT_RATE = 16_000  # of a model's features
MAX_SAMPLES = 2**31 - 1  # of a channel, before and after resampling
BLOCK_FRAMES = 1 << 16


class Block(NamedTuple):
    samples: NDArray[Any]  # (frames, channels): float32 within ±1, or int16
    rate: int  # which may change where files were joined
    start: int  # the frames before it, counted at that rate
    fault: str | None = None  # why it only stands in for frames that are lost

    @property
    def stop(self) -> int:
        return self.start + len(self.samples)

    def sound(self) -> NDArray[Any]:
        """Damage fails only the segments that it lies in."""
        if self.fault:
            raise damaged(self.fault)
        return self.samples


class Decoder(Protocol):
    rate: int  # at the start, like the next
    channels: int
    can_seek: bool
    warnings: list[str]  # of what it has left out so far

    def blocks(self, start: int, target: int) -> Generator[Block, None, None]:
        """From that frame if it can seek, and else from the first.

        `target` is the rate that they will be resampled to, at which the length is limited too.
        """


def check_size(rate: int, frames: int, target: int = 0) -> None:
    if not LOWEST_RATE <= rate <= HIGHEST_RATE:
        raise InputError(
            f"its sample rate is {rate} Hz, outside the limits of {LOWEST_RATE} to {HIGHEST_RATE}. "
            "Give it its true rate, in Hz."
        )
    if (samples := frames * max(rate, target) // rate) > MAX_SAMPLES:
        raise InputError(
            f"it lasts {frames / rate / 3600:.1f} hours, or {samples} samples, over the limit of "
            f"{MAX_SAMPLES}. Split it, or encode it again if it is not that long."
        )


def damaged(fault: str) -> InputError:
    return InputError(
        f"it is cut short or damaged: {fault}. Copy it again, or encode it again to keep what is "
        "there."
    )
