"""Features' statistics over each item, and their use."""

from pathlib import Path
from typing import NamedTuple

from dnnwrap.backends.cuda.driver import DeviceFacts
from dnnwrap.backends.cuda.kernels import args
from dnnwrap.backends.cuda.kernels.audio.tiles import Tiles, chain
from dnnwrap.backends.cuda.kernels.family import Built, Family, NoKnobs
from dnnwrap.lowering.tasks import Problem
from dnnwrap.ops.audio.stats import ApplyStats, FeatureStats, tile_rows, walkers

_GATHER, _APPLY = (Path(__file__).with_name(f"{name}_stats.cu") for name in ("feature", "apply"))
_WARP, _THREADS, _VECTORS_A_THREAD = 32, 256, 4


class _GatherArgs(NamedTuple):
    tiles: Tiles
    moments: args.Pointer
    totals: args.Pointer


class _ApplyArgs(NamedTuple):
    tiles: Tiles
    stats: args.Pointer


def _gather(problem: Problem, gpu: DeviceFacts, knobs: NoKnobs) -> Built | None:
    if len(problem) > 1 or not (found := chain(problem, FeatureStats)):
        return None
    op, width, roles = found.task.op, found.width, ("moments", "totals")
    macros: args.Macros = {"KIND": op.kind.upper(), "IS_PARTIAL": op.is_partial}
    macros |= {"WALKERS": walkers(width), "TILE": tile_rows(width), "CORRECTION": op.correction}
    macros["THREADS"] = args.ceil_div(walkers(width) * width, _WARP) * _WARP
    for name in ("dynamic_range", "variance_eps", "std_eps"):
        macros[name.upper()] = repr(float(getattr(op, name)))
    by_tile = found.passes(_GATHER, "tile_totals", _GatherArgs, macros, roles)
    items = found.task.most_items
    by_item = found.passes(_GATHER, "feature_stats", _GatherArgs, macros, roles, blocks=items)
    return by_tile + by_item, 0


def _apply(problem: Problem, gpu: DeviceFacts, knobs: NoKnobs) -> Built | None:
    if not (found := chain(problem, ApplyStats)) or found.packs:
        return None
    tile = _THREADS * _VECTORS_A_THREAD * found.vector // found.width
    macros: args.Macros = {"IS_FLOOR": found.task.op.is_floor, "TILE": tile, "THREADS": _THREADS}
    return found.passes(_APPLY, "apply_stats", _ApplyArgs, macros, ["stats"]), 0


FAMILIES = Family("feature_stats", _gather), Family("apply_stats", _apply)
