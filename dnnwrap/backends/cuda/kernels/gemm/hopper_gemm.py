"""Dense convolution of halves with sm_90's TMA and wgmma."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from dnnwrap.backends.cuda.driver import DeviceFacts
from dnnwrap.backends.cuda.kernels import args, im2col, output, pipeline
from dnnwrap.backends.cuda.kernels.family import Built, Family, Knob, Pass, Tunable
from dnnwrap.backends.cuda.kernels.output import Output
from dnnwrap.backends.cuda.kernels.pipeline import Pipeline
from dnnwrap.lowering.protocols import Launch, Priority, TensorArgs
from dnnwrap.lowering.tasks import Problem, Task
from dnnwrap.ops.conv import Conv
from dnnwrap.ops.reductions import Statistics

_SOURCE = Path(__file__).with_suffix(".cu")
_BAND = 64
_FRAGMENT, _BARRIER_BYTES = 8 * output.SPAN, 16  # as cluster_reduce.cuh has them
_STATS_BYTES = 16  # a channel's, as partial_stats.cuh has them
_RESERVED_BYTES = 1024  # of shared memory, by the driver for each block
_SPLIT_K = (1, 2, 3, 4, 6, 8)  # a cluster has at most 8 blocks
_MOST_ACC = 160  # that a thread can keep in registers beside its epilogue


class _Knobs(NamedTuple):
    block_m: int  # pixels of a tile
    block_n: int  # and its channels
    warpgroups: int
    pingpong_groups: int = 1  # with two, the warpgroups take tiles in turns
    stages: int = 2
    split_k: int = 1

    def pipeline(self, has_statistics: bool = False) -> Pipeline:
        fragments = args.ceil_div(self.block_m * self.block_n // _FRAGMENT, self.split_k)
        spare = fragments * self.split_k * _FRAGMENT * 4 + _BARRIER_BYTES if self.split_k > 1 else 0
        if has_statistics:
            spare = (4 * self.warpgroups * self.block_n + 1) * _STATS_BYTES
        return Pipeline(
            **self._asdict(),
            stage_rows=self.block_m,
            spare_bytes=spare,
            keeps_channels=has_statistics,
        )


_TABLE = {
    "pixels": Knob("block_m", (64, 128, 256)),
    "channels": Knob("block_n", pipeline.BLOCK_N),
    "warpgroups": Knob("warpgroups", (1, 2)),
    "teams": Knob("pingpong_groups", (1, 2)),
    "stages": Knob("stages", pipeline.STAGES),
    "parts": Knob("split_k", _SPLIT_K),
}


class _Statistics(NamedTuple):
    results: Annotated[Sequence[args.Pointer], "2"]
    by_block: args.Pointer
    finished: args.Pointer


class _Args(NamedTuple):
    scheduler: pipeline.TileScheduler
    windows: im2col.Im2col
    statistics: _Statistics


def _usual(problem: Problem, gpu: DeviceFacts) -> Iterator[_Knobs]:
    has_statistics = _has_statistics(problem)
    found = output.dense_conv(problem[:1] if has_statistics else problem)
    if not found or not pipeline.suits(found[0], gpu):
        return
    out, steps = Output.of(*found), pipeline.steps(im2col.restated(found[0]))
    tile = partial(pipeline.widest_tile, out.shape.channels)
    cooperative = _Knobs(256, tile(128), 2)
    if 2 * math.prod(cooperative.pipeline().tiles(out)) >= gpu.multiprocessors:
        settings = [
            _Knobs(128, tile(128), 2, pingpong_groups=2),
            _Knobs(128, tile(160), 2, pingpong_groups=2),
            cooperative,
        ]
    else:
        settings = [_Knobs(128, tile(128), 2), *(_Knobs(64, tile(n), 1) for n in (128, 64, 32))]
        is_tiny = 8 * math.prod(settings[0].pipeline().tiles(out)) < gpu.multiprocessors
        settings = settings[2:] if is_tiny else settings[:3]
    for knobs in settings:
        tiles = math.prod(knobs.pipeline().tiles(out))
        # A cluster lies within one group of multiprocessors, which leaves some of them over.
        split_k = output.split_k_to_fill(gpu.multiprocessors * 7 // 8, tiles, steps)
        is_whole = knobs.pingpong_groups > 1 or has_statistics
        split = knobs._replace(split_k=1 if is_whole else min(split_k, _SPLIT_K[-1]))
        # Larger work of the same size class will have more blocks, so two should fit at once.
        room = gpu.shared_bytes if split.split_k == 1 else gpu.shared_bytes // 2 - _RESERVED_BYTES
        stages = split.pipeline(has_statistics).most_stages(gpu._replace(shared_bytes=room))
        yield split._replace(stages=stages)


def _build(problem: Problem, gpu: DeviceFacts, knobs: _Knobs) -> Built | None:
    has_statistics = _has_statistics(problem)
    found = output.dense_conv(problem[:1] if has_statistics else problem)
    pipe = knobs.pipeline(has_statistics)
    if not found or not pipeline.suits(found[0], gpu) or not pipe.fits(gpu):
        return None
    task, out = im2col.restated(found[0]), Output.of(*found)
    bands, rest = divmod(knobs.block_m * knobs.pingpong_groups, _BAND * knobs.warpgroups)
    if rest or knobs.pingpong_groups > knobs.warpgroups or bands * knobs.block_n // 2 > _MOST_ACC:
        return None
    is_whole = knobs.pingpong_groups > 1 or has_statistics
    if knobs.split_k > (1 if is_whole else pipeline.steps(task)):
        return None
    if not im2col.can_gather(task.op):
        return None
    macros = out.macros() | pipe.macros(task.dtype) | {"STATISTICS": has_statistics}
    kernel = args.kernel(_SOURCE, "hopper_gemm", _Args, macros, is_specific=True)
    workspace = pipe.blocks(out, gpu) * knobs.block_n * _STATS_BYTES * has_statistics
    return [Pass(kernel, partial(_bind, task, out, pipe, gpu), has_statistics)], workspace


def _has_statistics(problem: Problem) -> bool:
    return len(problem) == 2 and isinstance(problem[1].op, Statistics)


def _bind(
    task: Task[Conv],
    out: Output,
    pipe: Pipeline,
    gpu: DeviceFacts,
    function: Any,
    tensors: TensorArgs,
) -> Launch:
    stats = tensors[1] if pipe.keeps_channels else {}
    statistics = _Statistics(
        results=(args.pointer(stats, "y"), args.pointer(stats, "squares")),
        by_block=args.pointer(stats, "workspace"),
        finished=args.pointer(stats, "counter"),
    )
    scheduler = pipe.scheduler(task, out, tensors[:1] if stats else tensors)
    fields = _Args(scheduler, im2col.fields(task), statistics)
    weights, x = pipe.weights(task), im2col.tensor_map(task, pipe.block_m)
    maps = (weights, tensors[0]["weight"]), (x, tensors[0]["x"])
    return pipe.launcher(function, gpu, out, fields, tensors, maps)


FAMILY = Family("hopper_gemm", _build, Tunable(_Knobs, _TABLE, _usual), Priority.LOW)
