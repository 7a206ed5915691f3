"""Dense convolution of halves with sm_90's copy engine and warpgroup products."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from dnnwrap.backends.cuda import tensor_maps
from dnnwrap.backends.cuda.compiler import Kernel
from dnnwrap.backends.cuda.driver import DeviceFacts
from dnnwrap.backends.cuda.kernels import arguments as struct
from dnnwrap.backends.cuda.kernels import output, pipeline
from dnnwrap.backends.cuda.kernels.family import Built, Family
from dnnwrap.backends.cuda.kernels.offer import Pass
from dnnwrap.backends.cuda.kernels.output import Output
from dnnwrap.backends.cuda.kernels.pipeline import Pipeline
from dnnwrap.base.arrays import dense_strides
from dnnwrap.ir.window import Window
from dnnwrap.lowering.protocols import Launch, Priority, TensorArgs
from dnnwrap.lowering.tasks import ConvTask, Problem, StatisticsTask

_SOURCE = Path(__file__).with_suffix(".cu")
_BAND = 64
_PIECE, _BARRIER_BYTES = 8 * output.SPAN, 16  # as inbox.cuh has them
_TALLY_BYTES = 16  # a channel's, as statistics.cuh has them
_RESERVED_BYTES = 1024  # of shared memory, by the driver for each block
_PARTS = (1, 2, 3, 4, 6, 8)  # a cluster has at most 8 blocks
_MOST_SUMS = 160  # that a thread can keep in registers beside its epilogue


class _Knobs(NamedTuple):
    pixels: int  # of a tile
    channels: int
    warpgroups: int
    teams: int = 1
    stages: int = 2
    parts: int = 1

    def pipeline(self, has_statistics: bool = False) -> Pipeline:
        pieces = struct.ceil_div(self.pixels * self.channels // _PIECE, self.parts) * self.parts
        spare = pieces * _PIECE * 4 + _BARRIER_BYTES if self.parts > 1 else 0
        if has_statistics:
            spare = (4 * self.warpgroups * self.channels + 1) * _TALLY_BYTES
        return Pipeline(
            **self._asdict(),
            stage_rows=self.pixels,
            spare_bytes=spare,
            keeps_channels=has_statistics,
        )


_VALUES = {
    "pixels": (64, 128, 256),
    "channels": pipeline.CHANNELS,
    "warpgroups": (1, 2),
    "teams": (1, 2),
    "stages": pipeline.STAGES,
    "parts": _PARTS,
}


def _usual(problem: Problem, gpu: DeviceFacts) -> Iterator[_Knobs]:
    has_statistics = _has_statistics(problem)
    found = output.dense_conv(problem[:1] if has_statistics else problem)
    if not found or not pipeline.suits(found[0], gpu):
        return
    out, steps = Output.of(*found), pipeline.steps(_restated(found[0]))
    tile = partial(pipeline.widest_tile, out.shape.channels)
    shared = _Knobs(256, tile(128), 2)
    if 2 * math.prod(shared.pipeline().tiles(out)) >= gpu.multiprocessors:
        settings = [_Knobs(128, tile(128), 2, teams=2), _Knobs(128, tile(160), 2, teams=2), shared]
    else:
        settings = [_Knobs(128, tile(128), 2), *(_Knobs(64, tile(n), 1) for n in (128, 64, 32))]
        is_tiny = 8 * math.prod(settings[0].pipeline().tiles(out)) < gpu.multiprocessors
        settings = settings[2:] if is_tiny else settings[:3]
    for knobs in settings:
        tiles = math.prod(knobs.pipeline().tiles(out))
        # A cluster lies within one group of multiprocessors, which leaves some of them over.
        parts = output.parts_to_fill(gpu.multiprocessors * 7 // 8, tiles, steps)
        is_whole = knobs.teams > 1 or has_statistics
        split = knobs._replace(parts=1 if is_whole else min(parts, _PARTS[-1]))
        # Larger work of the same size class will have more blocks, so two should fit at once.
        room = gpu.shared_bytes if split.parts == 1 else gpu.shared_bytes // 2 - _RESERVED_BYTES
        stages = split.pipeline(has_statistics).most_stages(gpu._replace(shared_bytes=room))
        yield split._replace(stages=stages)


def _build(problem: Problem, gpu: DeviceFacts, knobs: _Knobs) -> Built | None:
    has_statistics = _has_statistics(problem)
    found = output.dense_conv(problem[:1] if has_statistics else problem)
    frame = knobs.pipeline(has_statistics)
    if not found or not pipeline.suits(found[0], gpu) or not frame.fits(gpu):
        return None
    task, out = _restated(found[0]), Output.of(*found)
    bands, rest = divmod(knobs.pixels * knobs.teams, _BAND * knobs.warpgroups)
    if rest or knobs.teams > knobs.warpgroups or bands * knobs.channels // 2 > _MOST_SUMS:
        return None
    if knobs.parts > (pipeline.steps(task) if knobs.teams == 1 and not has_statistics else 1):
        return None
    if not all(map(_is_gathered, task.conv.windows())):
        return None
    macros = out.macros() | frame.macros(task.dtype) | {"STATISTICS": has_statistics}
    kernel = Kernel.of(_SOURCE, "hopper_gemm", macros, is_specific=True)
    workspace = frame.blocks(out, gpu) * knobs.channels * _TALLY_BYTES * has_statistics
    return [Pass(kernel, partial(_bind, task, out, frame, gpu), has_statistics)], workspace


def _has_statistics(problem: Problem) -> bool:
    return len(problem) == 2 and isinstance(problem[1], StatisticsTask)


def _restated(task: ConvTask) -> ConvTask:
    """The same sums, with a lone column laid along the axis that the copy engine walks first."""
    task = task.with_columns_as_channels()
    if task.shape.columns > 1 or task.conv.columns != Window():
        return task
    conv = replace(task.conv, rows=Window(), columns=task.conv.rows)
    return replace(task, shape=task.shape._replace(rows=1, columns=task.shape.rows), conv=conv)


def _corners(window: Window) -> tuple[int, int]:
    return -window.before, window.after - (window.extent - 1)


def _is_gathered(window: Window) -> bool:
    return (
        window.stride <= tensor_maps.MOST_STEP
        and window.extent - 1 <= tensor_maps.MOST_OFFSET
        and max(map(abs, _corners(window))) <= tensor_maps.MOST_CORNER
    )


def _bind(
    task: ConvTask,
    out: Output,
    frame: Pipeline,
    gpu: DeviceFacts,
    function: Any,
    places: TensorArgs,
) -> Launch:
    conv, x = task.conv, task.shape
    (top, bottom), (left, right) = map(_corners, conv.windows())
    windows = tensor_maps.Windows(
        x[::-1],
        dense_strides(x)[2::-1],
        (left, top),
        (right, bottom),
        (conv.columns.stride, conv.rows.stride),
        pipeline.DEPTH,
        frame.pixels,
    )
    sums = places[1] if frame.keeps_channels else {}
    fields = (
        struct.windows(conv, x),
        struct.pixels(conv.output_shape(x)),
        conv.in_channels,
        struct.divisor(struct.ceil_div(conv.in_channels, pipeline.DEPTH)),
        struct.divisor(conv.columns.size),
        [struct.pointer(sums, role) for role in ("y", "squares", "workspace", "counter")],
    )
    weight, maps = places[0]["weight"], [(windows, places[0]["x"])]
    return frame.launcher(
        function, gpu, task, out, fields, places[:1] if sums else places, weight, maps
    )


FAMILY = Family("hopper_gemm", _Knobs, _VALUES, _usual, _build, Priority.LOW)
