"""What the sm_90 GEMMs share, as pipeline.cuh and ptx/hopper.cuh have it."""

from collections.abc import Sequence
from typing import NamedTuple

from dnnwrap.backends.cuda import tensor_maps
from dnnwrap.backends.cuda.driver import DeviceFacts
from dnnwrap.backends.cuda.kernels import args
from dnnwrap.backends.cuda.kernels.output import RUN, SPAN, Output, OutputArgs
from dnnwrap.base import dtypes
from dnnwrap.base.dtypes import DType
from dnnwrap.lowering.protocols import Launch, TensorArg, TensorArgs
from dnnwrap.lowering.tasks import Task
from dnnwrap.ops.conv import Conv

ROW_BYTES, BLOCK_K = 128, 64
BLOCK_N = (32, 64, 96, 128, 160, 192, 256)
STAGES = (2, 3, 4, 5, 6, 8)
_RING_BYTES = 2048  # for its barriers and its alignment
_PTX_TYPES = {dtypes.FLOAT16: "f16", dtypes.BFLOAT16: "bf16", dtypes.FLOAT32: "tf32"}


def suits(task: Task[Conv], gpu: DeviceFacts) -> bool:
    is_whole = not (task.op.in_channels % RUN or task.op.out_channels % SPAN)
    return gpu.capability == (9, 0) and task.dtype in dtypes.HALVES and is_whole


def widest_tile(channels: int, most: int) -> int:
    """Of the tiles that make the fewest for these channels, the one that wastes the least."""
    count = args.ceil_div(channels, most)
    return next(each for each in BLOCK_N if each * count >= channels)


class TileScheduler(NamedTuple):
    output: OutputArgs
    channel_tiles: args.Divisor
    steps: int


class Pipeline(NamedTuple):
    block_m: int  # pixels of a tile
    block_n: int  # and its channels
    warpgroups: int
    stages: int
    pingpong_groups: int = 1
    split_k: int = 1
    multicast: int = 1  # blocks that share each load of x. It divides the tiles across.
    stage_rows: int = 0  # besides the weights'
    spare_bytes: int = 0
    keeps_channels: bool = False  # all of a block's tiles must have the same
    starts_early: bool = True  # while the launch before it still runs

    @property
    def shared_bytes(self) -> int:
        rows = self.stages * (self.block_n + self.stage_rows)
        return _RING_BYTES + rows * ROW_BYTES + self.spare_bytes

    def fits(self, gpu: DeviceFacts) -> bool:
        return self.shared_bytes <= gpu.shared_bytes

    def most_stages(self, gpu: DeviceFacts) -> int:
        fitting = (each for each in STAGES if self._replace(stages=each).fits(gpu))
        return max(fitting, default=self.stages)

    def macros(self, dtype: DType) -> args.Macros:
        return {
            "BLOCK_M": self.block_m,
            "WARPGROUPS": self.warpgroups,
            "PINGPONG_GROUPS": self.pingpong_groups,
            "STAGES": self.stages,
            "SHARED_BYTES": self.shared_bytes,
            "SPLIT_K": self.split_k,
            "MULTICAST": self.multicast,
            "CLUSTER": self.split_k * self.multicast,
            **wgmma_macros(self.block_n, dtype, other=BLOCK_K * (dtype in dtypes.HALVES)),
        }

    def tiles(self, out: Output) -> tuple[int, int]:
        down = args.ceil_div(out.pixels, self.block_m)
        return down, args.ceil_div(out.shape.channels, self.block_n)

    def blocks(self, out: Output, gpu: DeviceFacts) -> int:
        down, across = self.tiles(out)
        if self.split_k > 1:
            return down * across * self.split_k
        if self.keeps_channels:
            return across * min(down, max(gpu.multiprocessors // across, 1))
        return min(down * across, gpu.multiprocessors // self.multicast * self.multicast)

    def scheduler(self, task: Task[Conv], out: Output, tensors: TensorArgs) -> TileScheduler:
        return TileScheduler(out.fields(tensors), args.divisor(self.tiles(out)[1]), steps(task))

    def weights(self, task: Task[Conv]) -> tensor_maps.Tiled:
        return weight_boxes(task.op.fan_in, task.op.out_channels, self.block_n)

    def launcher(
        self,
        function: args.Loaded,
        gpu: DeviceFacts,
        out: Output,
        fields: args.Struct,
        tensors: TensorArgs,
        maps: Sequence[tuple[tensor_maps.Layout, TensorArg]],
    ) -> Launch:
        blocks, threads = self.blocks(out, gpu), (1 + self.warpgroups) * 128
        table, shared, early = out.table_slot(tensors), self.shared_bytes, self.starts_early
        return args.launcher(function, blocks, threads, fields, table, shared, maps, early)


def weight_boxes(
    line: int, channels: int, block_n: int, block_k: int = BLOCK_K
) -> tensor_maps.Tiled:
    """The output channels are cut into four axes, to land in `channel_in_column`'s order."""
    sizes, strides = (2, 4, 4), (line, RUN * line, 2 * line, SPAN * line)
    box = (block_k, *sizes, block_n // SPAN)
    return tensor_maps.Tiled((line, *sizes, channels // SPAN), strides, box)


def halves(task: Task[Conv]) -> int:
    """The room that a pixel of x takes."""
    return task.op.in_channels * task.dtype.itemsize // 2


def steps(task: Task[Conv]) -> int:
    return task.op.rows.size * task.op.columns.size * args.ceil_div(halves(task), BLOCK_K)


def wgmma_macros(block_n: int, dtype: DType, other: int = 0) -> args.Macros:
    """For tiles of so many columns, and maybe of another number."""
    macros: args.Macros = {"BLOCK_N": block_n, **_wgmma_macros("TILE", block_n, dtype)}
    macros["UNTRANSPOSED"] = '", 0"' if dtype in dtypes.HALVES else '""'  # TF32 has no other way
    if other not in (0, block_n):
        macros |= {"OTHER_N": other, **_wgmma_macros("OTHER", other, dtype)}
    return macros


def _wgmma_macros(name: str, columns: int, dtype: DType) -> args.Macros:
    count, kind = columns // 2, _PTX_TYPES[dtype]
    shape = f"m64n{columns}k{32 // dtype.itemsize}"
    instruction = f"wgmma.mma_async.sync.aligned.{shape}.f32.{kind}.{kind}"
    return {
        f"{name}_WGMMA": f'"{instruction} {{{_operands(0, count)}}}, "',
        f"{name}_FROM_SHARED": f'"{_operands(count, 2)}"',
        f"{name}_FROM_REGISTERS": f'"{{{_operands(count, 4)}}}, {_operands(count + 4, 1)}"',
        f"{name}_ACC(KIND, acc)": ", ".join(f"KIND(acc[{i}])" for i in range(count)),
    }


def _operands(first: int, length: int) -> str:
    return ", ".join(f"%{number}" for number in range(first, first + length))
