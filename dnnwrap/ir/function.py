"""A user's C++ function, with the numbers that it is called with."""

import math
import numbers
import struct
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from dnnwrap.base import checks
from dnnwrap.base.errors import InputError

_INT64 = range(-(2**63), 2**63)
_REALS, _WHOLES = (float, np.floating), (int, np.bool_, numbers.Integral)
_DOUBLE, _WORD = struct.Struct("d"), struct.Struct("q")


class Scalar(NamedTuple):
    """A number in both forms, so that one compiled function takes an int as well as a float."""

    name: str
    whole: int
    bits: int  # of a double, which keeps -0.0 apart from 0.0, and NaN equal to itself

    @classmethod
    def of(cls, name: str, value: object) -> Self:
        return cls(name, *words_of(name, value))

    @property
    def value(self) -> int | float:
        """A number that gives both forms again."""
        is_whole = self == self.of(self.name, self.whole)
        return self.whole if is_whole else _DOUBLE.unpack(_WORD.pack(self.bits))[0]


def words_of(name: str, value: Any) -> tuple[int, int]:
    if isinstance(value, _REALS):
        real = float(value)
        is_within = abs(real) < 2.0**63
        whole = int(real) if is_within else 0 if math.isnan(real) else _INT64[-(real > 0)]
    elif isinstance(value, _WHOLES):
        if (whole := int(value)) not in _INT64:
            raise InputError(f"the scalar {name!r} is past 64 bits. Pass it as a float.")
        real = float(whole)
    else:
        raise InputError(
            f"the scalar {name!r} must be an int, a float or a bool, not {value!r:.80}. "
            "Pass an array as an input."
        )
    return whole, _WORD.unpack(_DOUBLE.pack(real))[0]


@dataclass(frozen=True)
class Function:
    """Its parameters are the inputs, then the scalars, then any outputs that it does not return."""

    source: str
    name: str
    inputs: int
    scalars: tuple[Scalar, ...] = ()
    outputs: int = 1
    returns: bool = True
    optional_inputs: int = 0  # parameters after its inputs that have defaults in the source

    def __str__(self) -> str:
        return self.name

    @property
    def words(self) -> list[int]:
        """Its scalars, as compiled code reads them."""
        return [word for each in self.scalars for word in each[1:]]

    def taking(self, inputs: int) -> Self:
        if not self.inputs <= inputs <= self.inputs + self.optional_inputs:
            raise InputError(
                f"it takes {self.inputs} inputs, not {inputs}. Pass any scalars by keyword."
            )
        return replace(self, inputs=inputs, optional_inputs=0)

    def position(self, scalar: str) -> int:
        known = [each.name for each in self.scalars]
        if scalar not in known:
            raise InputError(f"it has no scalar {scalar!r}. {checks.suggestion(scalar, known)}")
        return known.index(scalar)

    def given(self, values: Mapping[str, object]) -> Self:
        scalars = list(self.scalars)
        for name, value in values.items():
            scalars[self.position(name)] = Scalar.of(name, value)
        return replace(self, scalars=tuple(scalars))


def _built_in(name: str, inputs: int, result: str) -> Function:
    parameters = ", ".join(["T x", "T y"][:inputs])
    return Function(
        f"template <typename T> T {name}({parameters}) {{ return {result}; }}", name, inputs
    )


# A CPU needs no compiler for these.
ADD, MUL, COPY = (
    _built_in("add", 2, "x + y"),
    _built_in("mul", 2, "x * y"),
    _built_in("copy", 1, "x"),
)
