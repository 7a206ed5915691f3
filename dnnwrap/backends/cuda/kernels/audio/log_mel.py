"""The log mel spectrogram in one kernel. Its window, twiddles and filters are compiled into it."""

import functools
import math
from itertools import combinations_with_replacement
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dnnwrap.backends.cuda.driver import DeviceFacts
from dnnwrap.backends.cuda.kernels import args
from dnnwrap.backends.cuda.kernels.audio.tiles import Tiles, chain
from dnnwrap.backends.cuda.kernels.family import Built, Family, NoKnobs
from dnnwrap.lowering.tasks import Problem
from dnnwrap.ops.audio.log_mel import LogMel

_SOURCE = Path(__file__).with_suffix(".cu")
_RADICES = (20, 18, 16, 15, 14, 12, 10, 9, 8, 7, 6, 5, 4, 3, 2)
_MOST_FRAMES = 16  # half a warp, which is what one access to complex values in shared memory serves
_MOST_POINTS = 1 << 13  # complex ones, in a block's shared memory
_WARP, _LEAST_THREADS, _MOST_THREADS = 32, 128, 320
_THREADS_AT_ONCE = 1024  # on a multiprocessor, which leaves each 64 registers
_TAPS = 4


class _Args(NamedTuple):
    tiles: Tiles


def _build(problem: Problem, gpu: DeviceFacts, knobs: NoKnobs) -> Built | None:
    if not (found := chain(problem, LogMel)):
        return None
    op = found.task.op
    half, radices = op.fft_size // 2, _radices(op.fft_size)
    frames = min(_MOST_FRAMES, 1 << (_MOST_POINTS // half).bit_length() - 1)
    butterflies = frames * half // (radices[0] or 1)
    threads = args.ceil_div(min(max(butterflies, _LEAST_THREADS), _MOST_THREADS), _WARP) * _WARP
    if butterflies > _MOST_THREADS:
        threads = 256
    levels = args.ceil_div((half + _TAPS) * frames, 4) * 4 + frames * (found.width + found.vector)
    shared = max(8 * frames * ((op.fft_size + 1) // 2 | 1), 4 * levels)
    macros: args.Macros = {"TILE": frames, "FRAMES": frames, "THREADS": threads}
    macros |= {"RADICES": ", ".join(map(str, radices)), "SHARED_BYTES": shared}
    macros["BLOCKS_AT_ONCE"] = min(_THREADS_AT_ONCE // threads, gpu.shared_bytes // shared)
    return found.passes(_SOURCE, "log_mel", _Args, macros | _recipe(op), shared_bytes=shared), 0


@functools.cache
def _radices(fft_size: int) -> tuple[int, ...]:
    """Of the FFT of half the size: the fewest, and of those the most alike. (0,) if it has none."""
    half = fft_size // 2
    usable = [radix for radix in _RADICES if fft_size % (2 * radix) == 0]
    for passes in range(1, half.bit_length()):
        ways = combinations_with_replacement(usable, passes)
        if found := [each for each in ways if math.prod(each) == half]:
            return min(found)
    return (0,)


@functools.lru_cache(16)
def _recipe(op: LogMel) -> args.Macros:
    window, bank = op.weights
    angles = 2 * np.pi / op.fft_size * np.arange(op.fft_size)
    filters, weights = [], list[float]()
    for column in bank.T:
        first, last = np.flatnonzero(column)[[0, -1]]
        steps = args.ceil_div(last + 1 - first, _TAPS)
        filters.append(f"{{{len(weights)}, {first}, {steps}}}")
        weights += np.pad(column[first:], (0, _TAPS))[: steps * _TAPS].tolist()
    numbers: dict[str, Any] = {
        "PREEMPHASIS": [op.preemphasis],
        "WINDOW_VALUES": window / (2 if _radices(op.fft_size)[0] else 1),
        "ROOT_VALUES": np.stack([np.cos(angles), -np.sin(angles)], axis=1).round(15).ravel(),
        "EPS": [op.eps],
        "WEIGHT_VALUES": weights,
        "OFFSET": [op.offset],
        "FLOOR": [op.floor],
        "LOG2_SCALE": [op.log_scale * math.log(2)],
        "LOG_SHIFT": [op.log_shift],
    }
    return {
        **{"SIZE": op.frames.size, "HOP": op.frames.stride, "BEFORE": op.frames.before},
        **{"MODE": op.padding_mode.upper(), "REMOVES_DC": op.removes_dc, "FFT_SIZE": op.fft_size},
        **{"TAKES_ROOT": op.takes_root, "FILTER_VALUES": ", ".join(filters)},
        **{name: args.floats(values) for name, values in numbers.items()},
    }


FAMILY = Family("log_mel", _build)
