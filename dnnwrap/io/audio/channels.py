"""One channel of several, or their average."""

from typing import Any, Final, Literal

import numpy as np
from numpy.typing import NDArray

from dnnwrap.base import checks
from dnnwrap.base.errors import InputError
from dnnwrap.base.samples import as_floats, check_floats

Channel = int | Literal["average"]

AVERAGE: Final = "average"
_CANCELLED = 0.1  # of the energy that the average of unrelated channels would have


def parse(name: str, value: object) -> Channel:
    if isinstance(value, str) and value.lower() == AVERAGE:
        return AVERAGE
    try:
        return checks.integer(name, value, least=0)
    except InputError:
        raise InputError(
            f"{name} must be a channel's number, from 0, or 'average', not {checks.shown(value)}."
        ) from None


class Downmix:
    """Takes the blocks of one utterance."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._energy = self._expected_energy = 0.0

    def __call__(self, samples: NDArray[Any]) -> NDArray[Any]:
        """A single channel of int16 stays that."""
        count = samples.shape[1]
        if self._channel != AVERAGE and self._channel >= count:
            raise InputError(
                f"it has no channel {self._channel}: it has {count}, counted from 0. Choose one "
                "that it has."
            )
        if self._channel != AVERAGE or count == 1:
            return _checked(samples[:, 0 if self._channel == AVERAGE else self._channel])
        samples = as_floats(samples)
        mixed = _checked(np.ascontiguousarray(samples.T)).mean(axis=0)
        self._energy += float(np.square(mixed).sum())
        self._expected_energy += float(np.square(samples).sum()) / count**2
        return mixed

    def warnings(self) -> list[str]:
        if self._energy >= _CANCELLED * self._expected_energy:
            return []
        return [
            "its channels are out of phase, and cancel in their average. Choose one, with "
            "channel=0 or --channel 0."
        ]


def _checked(samples: NDArray[Any]) -> NDArray[Any]:
    if samples.dtype != np.int16:
        check_floats(samples)
    return samples
