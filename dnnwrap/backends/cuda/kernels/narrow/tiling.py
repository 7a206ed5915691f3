"""The tiles of narrow_gemm.cu: their sizes, and which settings are worth timing."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from dnnwrap.backends.cuda import tensor_maps
from dnnwrap.backends.cuda.driver import DeviceFacts
from dnnwrap.backends.cuda.kernels.args import ceil_div
from dnnwrap.backends.cuda.kernels.family import Knob
from dnnwrap.backends.cuda.kernels.narrow.layers import MOST_PADDING, Sizes

_BAND, _SLICE, _ATOM = 64, 16, 8  # the last in lines, after which the swizzle repeats
_BARRIER_BYTES = 2048  # with the alignment
# That a thread can keep beside its epilogue, by the number of warpgroups.
_MOST_ACC = {1: 192, 2: 192, 3: 96, 4: 64}
# In cycles, roughly. They only rank the settings.
_VALUE, _PASS, _LOAD = 0.1, 700, 1200
_DOUBT = 1.1  # how far behind the first a setting may seem, and still be timed


class Knobs(NamedTuple):
    warpgroups: int
    bands: int  # of a pass
    passes: int  # of the first convolution over a tile
    buffers: int
    stages: int  # of each warpgroup's ring. With none, the weights stay in shared memory.
    block_k: int


TABLE = {
    "warpgroups": Knob("warpgroups", tuple(_MOST_ACC)),
    "bands": Knob("bands", (1, 2, 3, 4)),
    "passes": Knob("passes", (1, 2, 3, 4, 5, 6)),
    "buffers": Knob("buffers", (1, 2)),
    "stages": Knob("stages", (0, 2, 3, 4, 6)),
    "depth": Knob("block_k", (32, 64)),
}


class Tiling(NamedTuple):
    knobs: Knobs
    rows: tuple[int, int, int]  # of x, of what the last convolution reads, and of y
    passes: tuple[int, int]  # of the first convolution, if there are two, and of the last
    boxes: int  # of TMA's, in a plane
    box_rows: int
    plane_lines: int
    shared_bytes: int
    tiles: int


def tiling(sizes: Sizes, knobs: Knobs, gpu: DeviceFacts) -> Tiling | None:
    """None if these knobs do not fit."""
    convs, pitch, span = sizes.convs, sizes.y.columns + sizes.padding, knobs.bands * _BAND
    is_unit = len(convs) > 1
    widest = max(conv.out_channels for conv in convs)
    if knobs.bands * widest // 2 > _MOST_ACC[knobs.warpgroups] or pitch > tensor_maps.MOST_BOX:
        return None
    made, halos = knobs.passes * span // pitch, [conv.rows.extent - 1 for conv in convs]
    y_rows = made - halos[-1] * is_unit
    if y_rows < 1 or any(conv.in_channels % knobs.block_k for conv in convs):
        return None
    x_rows = made + halos[0]
    boxes = ceil_div(x_rows, tensor_maps.MOST_BOX)
    box_rows = _whole_atoms(ceil_div(x_rows, boxes)) if boxes > 1 else x_rows
    passes = ceil_div(made * pitch, span) * is_unit, ceil_div(y_rows * pitch, span)

    # The positions that are dropped read past the rows.
    read = max(n * span + halo * pitch for n, halo in zip(passes[::-1], halos[::-1], strict=False))
    lead = MOST_PADDING * (is_unit and pitch > 1)
    plane_lines = _whole_atoms(lead + max(read, boxes * box_rows * pitch) + 2 * sizes.padding)
    values = knobs.buffers * plane_lines * max(conv.in_channels for conv in convs)
    values = knobs.warpgroups * (values + knobs.stages * widest * knobs.block_k)
    values += 0 if knobs.stages else sum(math.prod(conv.weight_shape) for conv in convs)
    shared = _BARRIER_BYTES + sizes.constant_bytes + 2 * values
    rows = x_rows, y_rows + halos[-1], y_rows
    tiles = sizes.y.batch * ceil_div(sizes.y.rows, y_rows)
    found = Tiling(knobs, rows, passes, boxes, box_rows, plane_lines, shared, tiles)
    return found if shared <= gpu.shared_bytes else None


def _whole_atoms(lines: int) -> int:
    return ceil_div(lines, _ATOM) * _ATOM


@functools.lru_cache(256)
def likely_fastest(sizes: Sizes, gpu: DeviceFacts) -> list[Knobs]:
    """In order, and at most one for each number of warpgroups."""
    ranked = sorted((_cycles(sizes, each, gpu), each.knobs) for each in _tilings(sizes, gpu))
    best: dict[int, Knobs] = {}
    for cycles, knobs in ranked:
        if cycles <= _DOUBT * ranked[0][0]:
            best.setdefault(knobs.warpgroups, knobs)
    return list(best.values())


def _tilings(sizes: Sizes, gpu: DeviceFacts) -> Iterator[Tiling]:
    values = (TABLE[name].values for name in ("warpgroups", "bands", "buffers"))
    weights = [(0, 64), (0, 32), (4, 64), (3, 64), (6, 32), (4, 32), (3, 32)]  # the best first
    for warpgroups, bands, buffers in itertools.product(*values):
        for passes in TABLE["passes"].values:
            sized = warpgroups, bands, passes, buffers
            settings = (Knobs(*sized, *each) for each in weights)
            if found := next(filter(None, (tiling(sizes, each, gpu) for each in settings)), None):
                yield found


def _cycles(sizes: Sizes, tile: Tiling, gpu: DeviceFacts) -> float:
    """A warpgroup's own work is serial, and those of a block share the tensor cores."""
    knobs, tiles = tile.knobs, tile.tiles
    tensor = values = 0.0
    for passes, conv in zip(tile.passes[::-1], sizes.convs[::-1], strict=False):
        # Below 64 channels, reading x from shared memory takes longer than multiplying.
        each = max(conv.out_channels / 2, 16 + conv.out_channels / 4)
        if knobs.stages:  # each pass fetches all the weights again
            each = max(each + conv.out_channels / 4 / knobs.bands, conv.out_channels / knobs.bands)
        tensor += passes * knobs.bands * conv.fan_in / _SLICE * each
        values += passes * knobs.bands * _BAND * conv.out_channels
    if sizes.is_transformed:
        values += tile.rows[0] * (sizes.y.columns + sizes.padding) * sizes.convs[0].in_channels
    loads = (1 + tile.passes[1] * sizes.may_add_x) * (knobs.buffers == 1)
    own = tensor + _VALUE * values + _PASS * sum(tile.passes) + _LOAD * loads
    in_block = ceil_div(tiles, gpu.multiprocessors)
    serial, shared = ceil_div(in_block, knobs.warpgroups) * own, in_block * tensor
    return math.hypot(serial, shared)
