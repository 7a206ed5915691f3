"""The batch sizes and the lengths that an audit is asked for."""

import re
from collections.abc import Iterable, Mapping

import numpy as np

from dnnwrap.base import checks
from dnnwrap.base.errors import InputError

Sizes = int | str | Iterable[int | tuple[int, int] | range]

_PART = re.compile(r"\s*([0-9]{1,30})\s*(?::\s*([0-9]{1,30})\s*)?")


def parse(name: str, given: object) -> list[range]:
    """In order, and with none that overlap. A tuple of two is a range with both its ends."""
    if isinstance(given, str):
        parts: list[object] = [_from_text(name, given, part) for part in given.split(",")]
    elif _is_pair(given) or (isinstance(given, range) and given.step == 1):
        parts = [given]
    elif isinstance(given, np.ndarray):
        parts = list(given.ravel())
    elif isinstance(given, Iterable) and not isinstance(given, bytes | Mapping):
        parts = list(given)
    else:
        parts = [given]
    if not parts:
        raise InputError(f"{name} is empty. Give a size, a list of them, or (first, last).")
    merged: list[range] = []
    for each in sorted((_range(name, part) for part in parts), key=lambda each: each.start):
        if merged and each.start < merged[-1].stop:
            merged[-1] = range(merged[-1].start, max(each.stop, merged[-1].stop))
        else:
            merged.append(each)
    return merged


def _is_pair(given: object) -> bool:
    return isinstance(given, tuple) and len(given) == 2 and not isinstance(given[0], tuple | range)


def _from_text(name: str, whole: str, part: str) -> tuple[int, int]:
    if not (match := _PART.fullmatch(part)):
        raise InputError(
            f"{name} must be sizes or ranges, such as 1,32 or 100:3000, not {whole!r}."
        )
    return int(match[1]), int(match[2] or match[1])


def _range(name: str, part: object) -> range:
    ends = part if isinstance(part, tuple) and len(part) == 2 else (part, part)
    if isinstance(part, range) and part.step == 1:
        ends = part.start, part.stop - 1
    first, last = (checks.integer(name, end) for end in ends)
    if first > last:
        raise InputError(f"{name} runs from {first} down to {last}. Give the smaller one first.")
    return range(first, last + 1)
