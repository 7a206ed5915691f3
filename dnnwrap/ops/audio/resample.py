"""A change of the sample rate, as a polyphase convolution with a windowed sinc."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from dnnwrap.base import dtypes
from dnnwrap.ir.op import Array, Op
from dnnwrap.ir.types import Shape, TensorSpec, TensorType
from dnnwrap.ir.window import LengthRule, Window
from dnnwrap.ops.audio.filters import Doubles

PHASES = 8  # neighbouring outputs that are made together, since they read nearly the same inputs

_VALUES_AT_ONCE = 1 << 18
_SOXR_BETA = 13.04


class _LowPass(NamedTuple):
    cutoff: float  # of the lower rate's Nyquist frequency
    reach: float  # to each side, in samples at the lower rate
    window: Callable[[Doubles], Doubles]  # from -1 to 1
    rounds_up: bool  # the number of outputs, or else to the nearest


def _kaiser(at: Doubles) -> Doubles:
    return np.i0(_SOXR_BETA * np.sqrt(1 - at * at)) / np.i0(_SOXR_BETA)


FILTERS = {
    # Fitted to the impulse response of soxr's HQ: flat to 0.913, and 120 dB down from 1.
    "soxr": _LowPass(0.95687, 97, _kaiser, rounds_up=False),
    # Its defaults. They are so short that they leave images, which models have learnt.
    "torchaudio": _LowPass(0.99, 6 / 0.99, lambda at: np.cos(at * np.pi / 2) ** 2, rounds_up=True),
}


@dataclass(frozen=True)
class Resample(Op):
    """Output n lies at input n * down / up. Zeros lie around an item.

    Its weight has, for each group of PHASES outputs, the taps on the inputs from `first_input` on.
    """

    name = "resample"
    inputs = ("x", "weight")
    reads_lengths = True
    takes_epilogue = False
    halo, halo_value = 0, 0.0

    up: int
    down: int
    filter: str

    @classmethod
    def between(cls, rate: int, target: int, filter: str) -> Self:
        common = math.gcd(rate, target)
        return cls(target // common, rate // common, filter)

    @property
    def reach(self) -> int:
        """The inputs on each side of an output that it reads."""
        return math.ceil(FILTERS[self.filter].reach / min(self.up / self.down, 1))

    @property
    def fan_in(self) -> int:
        return 2 * self.reach

    @property
    def weight_shape(self) -> Shape:
        taps = self.fan_in - (PHASES - 1) * self.down // -self.up
        return Shape(math.lcm(self.up, PHASES) // PHASES, taps, 1, PHASES)

    def first_input(self, group: int) -> int:
        return group * PHASES * self.down // self.up + 1 - self.reach

    def taps(self, distances: Doubles) -> Array:
        """For inputs that lie so far from an output."""
        cutoff, reach, window, _ = FILTERS[self.filter]
        ratio = min(self.up / self.down, 1)
        at = distances * ratio
        tapered = np.sinc(cutoff * at) * window((at / reach).clip(-1, 1)) * (abs(at) < reach)
        return (cutoff * ratio * tapered).astype(np.float32)

    def weight(self) -> Array:
        weight = np.empty(self.weight_shape, np.float32)
        inputs, phases = np.arange(weight.shape[1])[:, None, None], np.arange(PHASES)
        for group, own in enumerate(weight):
            outputs = (group * PHASES + phases) * self.down / self.up
            own[...] = self.taps(self.first_input(group) + inputs - outputs)
        return weight

    def windows(self) -> tuple[Window, Window]:
        reach = -(self.reach * max(self.up, self.down) // -self.down)
        return Window(2 * reach + 1, before=reach, after=reach), Window()

    def rules(self) -> tuple[LengthRule, LengthRule]:
        offset = self.down - 1 if FILTERS[self.filter].rounds_up else self.down // 2
        return LengthRule(offset, self.down, self.up), LengthRule()

    def infer(self, x: TensorType, *others: TensorType) -> TensorType:
        return x.resized(*self.rules())

    def parameters(self, x: TensorSpec, items: int) -> dict[str, TensorSpec]:
        return {"weight": TensorSpec(self.weight_shape, dtypes.FLOAT32)}

    def write(self, samples: Array, weight: Array, y: Array) -> None:
        """One item's samples, a block of the filter's periods at a time.

        In float64, so that BLAS's order of summing does not show in the log of an empty band.
        """
        groups, taps = weight.shape[:2]
        period, step = groups * PHASES, max(_VALUES_AT_ONCE // taps // groups, 16)
        advance = period * self.down // self.up
        for first in range(0, len(y), step * period):
            outputs = y[first : first + step * period]
            count, start = -(len(outputs) // -period), self.first_input(first // PHASES)
            span = np.zeros(count * advance + taps)
            given = samples[max(start, 0) : start + len(span)]
            span[max(-start, 0) :][: len(given)] = given
            windows = sliding_window_view(span, taps)
            sums = np.empty((count, groups, PHASES), np.float32)
            for group in range(groups):
                own = windows[self.first_input(group) - self.first_input(0) :: advance][:count]
                sums[:, group] = np.ascontiguousarray(own) @ weight[group, :, 0]
            outputs[...] = sums.ravel()[: len(outputs)]
