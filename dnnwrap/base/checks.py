"""Checks of plain values, shared by Python arguments, YAML keys and command-line flags."""

import difflib
import numbers
import reprlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from dnnwrap.base.errors import InputError

_LARGEST_FLOAT = 3.4e38
LARGEST_INTEGER = 2**31 - 1  # cuDNN narrows sizes to 32 bits

_BRIEF = reprlib.Repr()
_BRIEF.maxlevel, _BRIEF.maxstring, _BRIEF.maxother = 2, 200, 200


def shown(value: object) -> str:
    """Its repr, cut short where a file has made it long."""
    return _BRIEF.repr(dict(value) if isinstance(value, dict) else value)


def integer(name: str, value: object, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise InputError(f"{name} must be an integer of at least {least}, not {_given(value)}.")
    if int(value) > LARGEST_INTEGER:
        raise InputError(
            f"{name} is {shown(int(value))}, over the limit of {LARGEST_INTEGER}. Lower it."
        )
    return int(value)


def _given(value: object) -> str:
    """What was found in place of a number."""
    if not isinstance(value, str):
        return shown(value)
    cure = ". Write a pair as [3, 3]" if value.startswith("(") else ""
    return f"the text {shown(value)}{cure}"


def fraction(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= float(value) <= 1:
        raise InputError(f"{name} must be a number from 0 to 1, not {_given(value)}.")
    return float(value)


def number(name: str, value: object) -> float:
    """That float32 can hold."""
    is_real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not is_real or not abs(value) < _LARGEST_FLOAT:  # type: ignore[arg-type]
        raise InputError(f"{name} must be a finite number, not {_given(value)}.")
    return float(value)  # type: ignore[arg-type]


def boolean(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise InputError(f"{name} must be true or false, not {shown(value)}.")
    return bool(value)


def text(name: str, value: object) -> str:
    if not isinstance(value, str) or not value:
        cure = " Put it in quotes." if isinstance(value, int | float) else ""
        raise InputError(f"{name} must be text, not {shown(value)}.{cure}")
    return value


def choice(name: str, value: object, options: Collection[str]) -> str:
    """Return the option that `value` spells, in any case."""
    for option in options:
        if isinstance(value, str) and value.lower() == option.lower():
            return option
    raise InputError(f"unknown {name} {shown(value)}. {suggestion(value, options)}")


def nearest(word: object, options: Iterable[str], count: int = 1, cutoff: float = 0.5) -> list[str]:
    by_lower_case = {option.lower(): option for option in options}
    found = difflib.get_close_matches(str(word).lower(), by_lower_case, count, cutoff)
    return [by_lower_case[match] for match in found]


def suggestion(word: object, options: Collection[str]) -> str:
    longer = [option for option in options if option.startswith(str(word))]
    guess = "".join(f"Did you mean {match!r}? " for match in nearest(word, longer or options))
    return f"{guess}The choices are: {', '.join(options) or 'none'}."


def listing(items: Sequence[str], most: int = 6) -> str:
    rest = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(items[:most]) + rest


@contextmanager
def blamed(culprit: str) -> Iterator[None]:
    """Put a layer's or a file's name in front of an error raised in the block."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{culprit}: {error}") from error.__cause__
