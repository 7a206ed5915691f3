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
_DIRECT = (1, 1)
_MOST_FRAMES = 16  # half a warp, which is what one access to complex values in shared memory serves
_MOST_POINTS = 1 << 13  # complex ones, in a block's shared memory
_WARP, _LEAST_THREADS, _MOST_THREADS = 32, 128, 256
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
    threads = _threads(frames * half // radices[-1])
    levels = args.ceil_div((half + _TAPS) * frames, 4) * 4 + frames * (found.width + found.vector)
    shared = max(8 * frames * ((op.fft_size + 1) // 2 | 1), 4 * levels)
    macros: args.Macros = {"TILE": frames, "FRAMES": frames, "THREADS": threads}
    macros |= {"FIRST_RADIX": radices[0], "LATER_RADICES": ", ".join(map(str, radices[1:]))}
    macros["SHARED_BYTES"] = shared
    macros["BLOCKS_AT_ONCE"] = min(_THREADS_AT_ONCE // threads, gpu.shared_bytes // shared)
    return found.passes(_SOURCE, "log_mel", _Args, macros | _recipe(op), shared_bytes=shared), 0


def _threads(butterflies: int) -> int:
    """For the last pass, in the fewest rounds and those alike."""
    a_round = args.ceil_div(butterflies, args.ceil_div(butterflies, _MOST_THREADS))
    return args.ceil_div(max(a_round, _LEAST_THREADS), _WARP) * _WARP


@functools.cache
def _radices(fft_size: int) -> tuple[int, ...]:
    """Of the FFT of half the size: the fewest from two up, and of those the most alike."""
    half = fft_size // 2
    usable = [radix for radix in _RADICES if fft_size % (2 * radix) == 0]
    for passes in range(2, half.bit_length()):
        ways = combinations_with_replacement(usable, passes)
        if found := [each for each in ways if math.prod(each) == half]:
            return min(found)
    return _DIRECT


@functools.lru_cache(16)
def _recipe(op: LogMel) -> args.Macros:
    window, bank = op.weights
    radices = _radices(op.fft_size)
    angles = 2 * np.pi / op.fft_size * np.arange(op.fft_size)
    roots = np.stack([np.cos(angles), -np.sin(angles)], axis=1).round(15)
    turns = np.outer(range(radices[0]), range(op.fft_size // 2 // radices[0]))
    filters, weights = [], list[float]()
    for number, column in enumerate(bank.T):
        first, last = np.flatnonzero(column)[[0, -1]]
        first = max(first - (first + number) % 2, 0)  # so neighbours read from different banks
        steps = args.ceil_div(last + 1 - first, _TAPS)
        filters.append(f"{{{len(weights)}, {first}, {steps}}}")
        weights += np.pad(column[first:], (0, _TAPS))[: steps * _TAPS].tolist()
    numbers: dict[str, Any] = {
        "PREEMPHASIS": [op.preemphasis],
        "WINDOW_VALUES": window / (1 if radices == _DIRECT else 2),
        "ROOT_VALUES": roots.ravel(),
        "TWIDDLE_VALUES": roots[2 * turns].ravel(),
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
