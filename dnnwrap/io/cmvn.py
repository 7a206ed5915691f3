"""WeNet's global CMVN files: sums over the training frames, as JSON or a Kaldi text matrix."""

import math
import reprlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dnnwrap.io import texts
from dnnwrap.io.faults import FileFault, reading

MAX_BYTES = 1 << 20
_VARIANCE_FLOOR = 1e-20  # WeNet's
# Sums kept in float32 can put a constant bin's variance below zero, by this share of its mean².
_ROUNDING = 0.01
_JSON_KEYS = ("mean_stat", "var_stat", "frame_num")
_RECOMPUTE = "Compute the statistics again."


class _Statistics(NamedTuple):
    sums: list[float]
    squares: list[float]
    frames: float


def read(path: Path) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Each bin's mean, and the inverse of its standard deviation."""
    with reading(path):
        content = texts.read(path, MAX_BYTES)
        text = texts.decode(content)
        if text.lstrip().startswith("{"):
            return _normalizer(_from_json(text))
        if text.lstrip().startswith("["):
            return _normalizer(_from_kaldi(text))
        if b"\0BDM " in content or b"\0BFM " in content:
            raise FileFault(
                "is a binary Kaldi matrix. Convert it with `copy-matrix --binary=false IN OUT`."
            )
        raise FileFault(
            f"is not a CMVN file: it starts with {text.lstrip()[:20]!r}. Pass WeNet's global_cmvn, "
            f"as JSON with {', '.join(_JSON_KEYS)}, or as a Kaldi text matrix."
        )


def _from_json(text: str) -> _Statistics:
    fields = texts.parse_json(text)
    if missing := [key for key in _JSON_KEYS if key not in fields]:
        raise FileFault(f"lacks {', '.join(missing)}. Pass WeNet's global_cmvn file.")
    sums, squares = (_numbers(key, fields[key]) for key in _JSON_KEYS[:2])
    if len(sums) != len(squares):
        raise FileFault(
            f"has {len(sums)} values in mean_stat and {len(squares)} in var_stat, "
            f"where each needs one for every bin. {_RECOMPUTE}"
        )
    return _Statistics(sums, squares, _number("frame_num", fields["frame_num"]))


def _from_kaldi(text: str) -> _Statistics:
    """Two rows: the sums and then the frame count; the sums of squares and then a zero."""
    inside, bracket, rest = text.strip()[1:].partition("]")
    if not bracket:
        raise EOFError
    if rest:
        raise FileFault(
            f"has {rest.strip()[:20]!r} after its matrix. Pass one matrix of global statistics."
        )
    values = _numbers("its matrix", inside.split())
    rows = [len(line.split()) for line in inside.splitlines() if line.strip()]
    is_ragged = len(rows) == 2 and rows[0] != rows[1]  # WeNet takes other line breaks too
    if is_ragged or len(values) < 4 or len(values) % 2 or values[-1] != 0:
        raise FileFault(
            f"has rows of {reprlib.repr(rows)} values, but needs two rows of one length: the sums "
            "and the frame count, then the sums of squares and 0. "
            "Make it with `compute-cmvn-stats --binary=false`."
        )
    bins = len(values) // 2 - 1
    return _Statistics(values[:bins], values[bins + 1 : -1], values[bins])


def _numbers(place: str, values: object) -> list[float]:
    if not isinstance(values, list) or not values:
        raise FileFault(
            f"has {reprlib.repr(values)} as {place}, not a list of numbers. {_RECOMPUTE}"
        )
    return [_number(f"value {i} of {place}", value) for i, value in enumerate(values, 1)]


def _number(place: str, value: object) -> float:
    try:
        number = float(value) if isinstance(value, str | float) else math.nan
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise FileFault(f"has {reprlib.repr(value)} as {place}, not a finite number. {_RECOMPUTE}")
    return number


def _normalizer(statistics: _Statistics) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    if statistics.frames <= 0:
        raise FileFault(f"counts {statistics.frames:g} frames, so it has no mean. {_RECOMPUTE}")
    with np.errstate(over="ignore", invalid="ignore"):
        mean = np.array(statistics.sums) / statistics.frames
        variance = np.array(statistics.squares) / statistics.frames - mean**2
        is_sound = np.isfinite(variance) & (variance >= -_ROUNDING * mean**2)
    if not is_sound.all():
        first = int(is_sound.argmin())
        raise FileFault(
            f"gives bin {first} a variance of {variance[first]:g}. It must hold sums and sums of "
            f"squares over the frames, not means and variances. {_RECOMPUTE}"
        )
    return mean, 1 / np.sqrt(np.maximum(variance, _VARIANCE_FLOOR))
