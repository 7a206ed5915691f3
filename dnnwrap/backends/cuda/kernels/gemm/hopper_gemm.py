"""Dense convolution of halves with sm_90's TMA and wgmma."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, NamedTuple

from dnnwrap.backends.cuda.driver import DeviceFacts
from dnnwrap.backends.cuda.kernels import args, im2col, output, pipeline
from dnnwrap.backends.cuda.kernels.family import Built, Family, Knob, Pass, Tunable
from dnnwrap.backends.cuda.kernels.output import Output
from dnnwrap.backends.cuda.kernels.pipeline import Pipeline
from dnnwrap.backends.cuda.kernels.reduce import item_stats
from dnnwrap.base import dtypes
from dnnwrap.ir.types import Shape
from dnnwrap.lowering.protocols import Launch, Priority, TensorArgs
from dnnwrap.lowering.tasks import Problem, Task, only
from dnnwrap.ops.conv import Conv
from dnnwrap.ops.reductions import ItemStats, Statistics

_SOURCE = Path(__file__).with_suffix(".cu")
_BAND = 64
_LARGE_M = 256  # a block that takes so many pixels at once is bound by the L2 cache
_LONG_SUM, _MANY_WAVES = 48, 8  # in steps, and in tiles for each multiprocessor
_FRAGMENT, _BARRIER_BYTES = 8 * output.SPAN, 16  # as cluster_reduce.cuh has them
_STATS_BYTES = 16  # a channel's, as partial_stats.cuh has them
_MOMENTS_BYTES, _MOST_POOLED = 20, 128  # a channel's, and channels, as item_moments.cuh has them
_RESERVED_BYTES = 1024  # of shared memory, by the driver for each block
_SPLIT_K = (1, 2, 3, 4, 6, 8)  # a cluster has at most 8 blocks
_MOST_ACC = 160  # that a thread can keep in registers beside its epilogue
_NO_POOLING = Task(ItemStats(), Shape(1, 1, 1, 1), dtypes.FLOAT16)


class _Group(NamedTuple):
    conv: Task[Conv]
    out: Output
    reduction: Problem  # of its result, if any

    @property
    def has_statistics(self) -> bool:
        return only(self.reduction, Statistics) is not None

    @property
    def pooling(self) -> Task[ItemStats] | None:
        return only(self.reduction, ItemStats)


class _Knobs(NamedTuple):
    block_m: int  # pixels of a tile
    block_n: int  # and its channels
    warpgroups: int
    pingpong_groups: int = 1  # with two, the warpgroups take tiles in turns
    stages: int = 2
    split_k: int = 1

    def pipeline(self, group: _Group) -> Pipeline:
        fragments = args.ceil_div(self.block_m * self.block_n // _FRAGMENT, self.split_k)
        spare = fragments * self.split_k * _FRAGMENT * 4 + _BARRIER_BYTES if self.split_k > 1 else 0
        if group.has_statistics:
            spare = (4 * self.warpgroups * self.block_n + 1) * _STATS_BYTES
        if group.pooling:
            spare = self.warpgroups * self.block_n * _MOMENTS_BYTES
        if self.split_k == 1:
            spare += self.warpgroups * group.out.expression.tables * self.block_n * 4
        across = args.ceil_div(group.out.shape.channels, self.block_n)
        is_large = self.block_m * self.pingpong_groups >= _LARGE_M and self.split_k == 1
        multicast = math.gcd(across, 2) if is_large else 1
        return Pipeline(
            **self._asdict(),
            multicast=multicast,
            # Without multicast, the GPU merges neighbours' loads of x, which an early launch would
            # place far apart.
            starts_early=not is_large or multicast > 1 or across == 1,
            stage_rows=self.block_m,
            spare_bytes=spare,
            keeps_channels=group.has_statistics,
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


class _Pooling(NamedTuple):
    moments: args.Pointer
    items: args.Items


class _Args(NamedTuple):
    scheduler: pipeline.TileScheduler
    windows: im2col.Im2col
    statistics: _Statistics
    pooling: _Pooling


def _group(problem: Problem, gpu: DeviceFacts) -> _Group | None:
    count = len(problem) - isinstance(problem[-1].op, Statistics | ItemStats)
    found = output.dense_conv(problem[:count])
    if not found or not pipeline.suits(found[0], gpu):
        return None
    out = replace(Output.of(*found), others=problem[count:])
    group = _Group(im2col.restated(found[0]), out, problem[count:])
    if (group.has_statistics and out.rest) or (group.pooling and group.pooling.op.is_weighted):
        return None
    return group if im2col.can_gather(group.conv.op) else None


def _usual(problem: Problem, gpu: DeviceFacts) -> Iterator[_Knobs]:
    if not (group := _group(problem, gpu)):
        return
    out, steps = group.out, pipeline.steps(group.conv)
    tile = partial(pipeline.widest_tile, out.shape.channels)

    def tiles(knobs: _Knobs) -> int:
        return math.prod(knobs.pipeline(group).tiles(out))

    def padded(block_n: int) -> int:
        return args.ceil_div(out.shape.channels, block_n) * block_n

    cooperative = _Knobs(256, tile(128), 2)
    if steps >= _LONG_SUM and tiles(cooperative) >= _MANY_WAVES * gpu.multiprocessors:
        settings = [cooperative]  # ping-pong loads a third more, and has little epilogue to hide
    elif 2 * tiles(cooperative) >= gpu.multiprocessors:
        # A tile that pads more can tie in a trial, where the power limit levels all, and then lose.
        widths = (n for n in map(tile, (128, 160)) if padded(n) <= padded(cooperative.block_n))
        settings = [*(_Knobs(128, n, 2, pingpong_groups=2) for n in widths), cooperative]
    else:
        settings = [_Knobs(128, tile(128), 2), *(_Knobs(64, tile(n), 1) for n in (128, 64, 32))]
        settings = settings[2:] if 8 * tiles(settings[0]) < gpu.multiprocessors else settings[:3]
    for knobs in settings:
        # A cluster lies within one group of multiprocessors, which leaves some of them over.
        split_k = output.split_k_to_fill(gpu.multiprocessors * 7 // 8, tiles(knobs), steps)
        is_whole = knobs.pingpong_groups > 1 or group.reduction
        split = knobs._replace(split_k=1 if is_whole else min(split_k, _SPLIT_K[-1]))
        # Larger work of the same size class will have more blocks, so two should fit at once.
        room = gpu.shared_bytes if split.split_k == 1 else gpu.shared_bytes // 2 - _RESERVED_BYTES
        stages = split.pipeline(group).most_stages(gpu._replace(shared_bytes=room))
        yield split._replace(stages=stages)


def _build(problem: Problem, gpu: DeviceFacts, knobs: _Knobs) -> Built | None:
    if not (group := _group(problem, gpu)) or not (pipe := knobs.pipeline(group)).fits(gpu):
        return None
    (task, out, reduction), pooling = group, group.pooling
    bands, rest = divmod(knobs.block_m * knobs.pingpong_groups, _BAND * knobs.warpgroups)
    if rest or knobs.pingpong_groups > knobs.warpgroups or bands * knobs.block_n // 2 > _MOST_ACC:
        return None
    is_whole = knobs.pingpong_groups > 1 or reduction
    if knobs.split_k > (1 if is_whole else pipeline.steps(task)):
        return None
    if pooling and (knobs.block_n > _MOST_POOLED or bands > 2):
        return None
    macros = item_stats.macros(pooling or _NO_POOLING, bands * _BAND) | out.macros(knobs.block_n)
    macros |= pipe.macros(task.dtype) | {"STATISTICS": group.has_statistics, "POOLS": bool(pooling)}
    kernel = args.kernel(_SOURCE, "hopper_gemm", _Args, macros, is_specific=True)
    passes = [Pass(kernel, partial(_bind, group, pipe, gpu), group.has_statistics)]
    passes += [item_stats.launch_of(pooling, bands * _BAND, by_item=True)] if pooling else []
    return passes, pipe.blocks(out, gpu) * knobs.block_n * _STATS_BYTES * group.has_statistics


def _bind(
    group: _Group, pipe: Pipeline, gpu: DeviceFacts, function: args.Loaded, tensors: TensorArgs
) -> Launch:
    task, out, reduction = group
    stats, pooled = (tensors[-1] if each else {} for each in (group.has_statistics, group.pooling))
    fields = _Args(
        scheduler=pipe.scheduler(task, out, tensors[: len(tensors) - len(reduction)]),
        windows=im2col.fields(task),
        statistics=_Statistics(
            results=(args.pointer(stats, "y"), args.pointer(stats, "squares")),
            by_block=args.pointer(stats, "workspace"),
            finished=args.pointer(stats, "counter"),
        ),
        pooling=_Pooling(
            moments=args.pointer(pooled, "moments"),
            items=args.items(pooled, group.pooling or _NO_POOLING, out.rule_stages),
        ),
    )
    weights, x = pipe.weights(task), im2col.tensor_map(task, pipe.block_m // pipe.multicast)
    maps = (weights, tensors[0]["weight"]), (x, tensors[0]["x"])
    return pipe.launcher(function, gpu, out, fields, tensors, maps)


FAMILY = Family("hopper_gemm", _build, Tunable(_Knobs, _TABLE, _usual), Priority.LOW)
