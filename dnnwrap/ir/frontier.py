"""How far a stream has come in one tensor."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from dnnwrap.ir.window import LengthRule, Rational


@dataclass(frozen=True)
class Frontier:
    """The rows that are final, from the frames that have arrived: `times` the rule's, if any."""

    rule: LengthRule  # of one stage
    least_frames: int = 0  # before which there are none
    times: int = 1

    @classmethod
    def of(cls, step: Rational, after: Rational, least_frames: int) -> "Frontier":
        """Where row j depends on the frames up to j * step + after."""
        scale = math.lcm(step.denominator, after.denominator)
        stride = int(step * scale)
        return cls(LengthRule(stride - 1 - int(after * scale), stride, scale), least_frames)

    def __call__(self, frames: Any) -> Any:
        """Of a number or of an array."""
        return np.maximum(self.rule(frames), 0) * ((frames >= self.least_frames) * self.times)
