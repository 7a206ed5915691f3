"""Polyphase resampling."""

from pathlib import Path
from typing import NamedTuple

from dnnwrap.backends.cuda.driver import DeviceFacts
from dnnwrap.backends.cuda.kernels import args
from dnnwrap.backends.cuda.kernels.audio.tiles import Tiles, chain
from dnnwrap.backends.cuda.kernels.family import Built, Family, NoKnobs
from dnnwrap.lowering.tasks import Problem
from dnnwrap.ops.audio.resample import PHASES, Resample

_SOURCE = Path(__file__).with_suffix(".cu")
_MOST_OUTPUTS, _MOST_INPUTS = 1 << 12, 1 << 14  # of a tile
_WARP, _LEAST_THREADS = 32, 128


class _Args(NamedTuple):
    tiles: Tiles
    weight: args.Pointer


def _build(problem: Problem, gpu: DeviceFacts, knobs: NoKnobs) -> Built | None:
    if not (found := chain(problem, Resample)):
        return None
    op = found.task.op
    groups, taps, _, _ = op.weight_shape

    def span(outputs: int) -> int:
        return args.ceil_div(outputs * op.down, op.up) + taps

    # Whole periods if one fits, and else a part of one.
    counts = [1 << shift for shift in reversed(range(10))]
    sizes = [(n * groups * PHASES, n) for n in counts] + [(n * PHASES, 1) for n in counts]
    tile, periods = next(
        each for each in sizes if each[0] <= _MOST_OUTPUTS and span(each[0]) <= _MOST_INPUTS
    )
    threads = max(args.ceil_div(tile // PHASES, _WARP) * _WARP, _LEAST_THREADS)
    shared = 4 * (tile + span(tile) + span(tile) // 32)
    macros: args.Macros = {"UP": op.up, "DOWN": op.down, "REACH": op.reach, "PHASES": PHASES}
    macros |= {"GROUPS": groups, "TAPS": taps, "PERIODS": periods, "SPAN": span(tile)}
    macros |= {"TILE": tile, "THREADS": threads, "SHARED_BYTES": shared}
    return found.passes(_SOURCE, "resample", _Args, macros, ["weight"], shared), 0


FAMILY = Family("resample", _build)
