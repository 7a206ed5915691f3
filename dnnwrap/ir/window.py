"""How a window moves along one axis, and what follows for lengths."""

import math
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property

Rational = int | Fraction


@dataclass(frozen=True)
class Window:
    size: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0  # padding
    after: int = 0

    @property
    def extent(self) -> int:
        return self.dilation * (self.size - 1) + 1

    @property
    def is_padded(self) -> bool:
        return self.before > 0 or self.after > 0

    def output_length(self, length: int) -> int:
        return (length + self.before + self.after - self.extent) // self.stride + 1

    def shortest_input(self, outputs: int = 1) -> int:
        return max(1, (outputs - 1) * self.stride + self.extent - self.before - self.after)


@dataclass(frozen=True)
class LengthRule:
    """(scale * n + offset) // stride, where n is a length or else what `inner` makes of it.

    Any chain of windows is one such stage. Only upsampling what has been rounded down adds another.
    """

    offset: int = 0
    stride: int = 1
    scale: int = 1
    inner: "LengthRule | None" = None

    @classmethod
    def of(cls, window: Window) -> "LengthRule":
        return cls(window.before + window.after - window.extent + window.stride, window.stride)

    def __call__(self, length: int) -> int:
        n = self.inner(length) if self.inner else length
        return (self.scale * n + self.offset) // self.stride

    def __str__(self) -> str:
        n = f"({self.inner})" if self.inner else "n"
        n = n if self.scale == 1 else f"{self.scale} * {n}"
        grown = f"{n} {'-' if self.offset < 0 else '+'} {abs(self.offset)}" if self.offset else n
        return grown if self.stride == 1 else f"({grown}) // {self.stride}"

    @property
    def stages(self) -> list["LengthRule"]:
        """The innermost first."""
        return [*self.inner.stages, self] if self.inner else [self]

    @cached_property
    def step(self) -> Rational:
        """The input's rows for each of these."""
        return ratio(self.stride, self.scale) * (self.inner.step if self.inner else 1)

    @property
    def period(self) -> int:
        """The least shift of the input that shifts every stage by whole rows."""
        return math.lcm(*(each.step.numerator for each in self.stages))

    @property
    def lookahead(self) -> Rational:
        """Row j exists once the input has row j * step + lookahead."""
        own = ratio(self.stride - self.offset - 1, self.scale)
        return own * self.inner.step + self.inner.lookahead if self.inner else own

    def shortest_input(self, outputs: int) -> int:
        n = -((self.offset - outputs * self.stride) // self.scale)
        return self.inner.shortest_input(n) if self.inner else n

    def then(self, later: "LengthRule") -> "LengthRule":
        """In a normal form, so that branches which agree have equal rules."""
        first = self.then(later.inner) if later.inner else self
        common = math.gcd(later.scale, later.stride)
        offset, stride, scale = (n // common for n in (later.offset, later.stride, later.scale))
        if scale == 1:
            merged = first.offset + offset * first.stride, first.stride * stride, first.scale
        elif first.stride == 1:
            merged = first.offset * scale + offset, stride, first.scale * scale
        else:
            carried, rest = divmod(first.offset, first.stride)
            return LengthRule(offset + carried * scale, stride, scale, replace(first, offset=rest))
        if math.gcd(*merged[1:]) == 1:
            return LengthRule(*merged, first.inner)
        return (first.inner or LengthRule()).then(LengthRule(*merged))


def ratio(numerator: int, denominator: int) -> Rational:
    """An int where it can be, since those are far quicker."""
    whole, rest = divmod(numerator, denominator)
    return Fraction(numerator, denominator) if rest else whole
