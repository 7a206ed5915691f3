"""What the sm_90 products share, as pipeline.cuh and ptx/hopper.cuh have it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from dnnwrap.backends.cuda import tensor_maps
from dnnwrap.backends.cuda.driver import DeviceFacts
from dnnwrap.backends.cuda.kernels import arguments as struct
from dnnwrap.backends.cuda.kernels.output import RUN, SPAN, Output
from dnnwrap.base import dtypes
from dnnwrap.base.dtypes import DType
from dnnwrap.lowering.protocols import Launch, TensorArg, TensorArgs
from dnnwrap.lowering.tasks import ConvTask

ROW_BYTES, DEPTH = 128, 64
CHANNELS = (32, 64, 96, 128, 160, 192, 256)
STAGES = (2, 3, 4, 5, 6, 8)
_RING_BYTES = 2048  # for its barriers and its alignment
_PTX_TYPES = {dtypes.FLOAT16: "f16", dtypes.BFLOAT16: "bf16"}


def suits(task: ConvTask, gpu: DeviceFacts) -> bool:
    is_whole = not (task.conv.in_channels % RUN or task.conv.out_channels % SPAN)
    return gpu.capability == (9, 0) and task.dtype in _PTX_TYPES and is_whole


def widest_tile(channels: int, most: int) -> int:
    """Of the tiles that make the fewest for these channels, the one that wastes the least."""
    count = struct.ceil_div(channels, most)
    return next(each for each in CHANNELS if each * count >= channels)


class Pipeline(NamedTuple):
    pixels: int  # of a tile
    channels: int
    warpgroups: int
    stages: int
    teams: int = 1
    parts: int = 1
    stage_rows: int = 0  # besides the weights'
    spare_bytes: int = 0
    keeps_channels: bool = False  # all of a block's tiles must have the same

    @property
    def shared_bytes(self) -> int:
        rows = self.stages * (self.channels + self.stage_rows)
        return _RING_BYTES + rows * ROW_BYTES + self.spare_bytes

    def fits(self, gpu: DeviceFacts) -> bool:
        return self.shared_bytes <= gpu.shared_bytes

    def most_stages(self, gpu: DeviceFacts) -> int:
        fitting = (each for each in STAGES if self._replace(stages=each).fits(gpu))
        return max(fitting, default=self.stages)

    def macros(self, dtype: DType) -> struct.Macros:
        return {
            "TILE_PIXELS": self.pixels,
            "TILE_CHANNELS": self.channels,
            "WARPGROUPS": self.warpgroups,
            "TEAMS": self.teams,
            "STAGES": self.stages,
            "PARTS": self.parts,
            **_product_macros("TILE", self.channels, dtype),
            **_product_macros("NARROW", DEPTH, dtype),
        }

    def tiles(self, out: Output) -> tuple[int, int]:
        down = struct.ceil_div(out.pixels, self.pixels)
        return down, struct.ceil_div(out.shape.channels, self.channels)

    def blocks(self, out: Output, gpu: DeviceFacts) -> int:
        down, across = self.tiles(out)
        if self.parts > 1:
            return down * across * self.parts
        if self.keeps_channels:
            return across * min(down, max(gpu.multiprocessors // across, 1))
        return min(down * across, gpu.multiprocessors)

    def launcher(
        self,
        function: Any,
        gpu: DeviceFacts,
        task: ConvTask,
        out: Output,
        fields: struct.Field,
        places: TensorArgs,
        weight: TensorArg,
        maps: Sequence[tuple[tensor_maps.Layout, TensorArg]] = (),
    ) -> Launch:
        """`fields` follow the struct `Jobs`, and `maps` follow the weight's."""
        jobs = out.fields(places), struct.divisor(self.tiles(out)[1]), steps(task)
        return struct.launcher(
            function,
            self.blocks(out, gpu),
            (1 + self.warpgroups) * 128,
            (jobs, fields),
            out.round_slot(places),
            self.shared_bytes,
            [(self._weight_boxes(task), weight), *maps],
        )

    def _weight_boxes(self, task: ConvTask) -> tensor_maps.Boxes:
        """The output channels are cut into four axes, to land in `channel_in_column`'s order."""
        line, spans = task.conv.fan_in, task.conv.out_channels // SPAN
        sizes, strides = (2, 4, 4), (line, RUN * line, 2 * line, SPAN * line)
        box = (DEPTH, *sizes, self.channels // SPAN)
        return tensor_maps.Boxes((line, *sizes, spans), strides, box)


def steps(task: ConvTask) -> int:
    conv = task.conv
    return conv.rows.size * conv.columns.size * struct.ceil_div(conv.in_channels, DEPTH)


def _product_macros(name: str, columns: int, dtype: DType) -> struct.Macros:
    count, kind = columns // 2, _PTX_TYPES[dtype]

    def operands(first: int, length: int) -> str:
        return ", ".join(f"%{number}" for number in range(first, first + length))

    instruction = f"wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.{kind}.{kind}"
    return {
        f"{name}_PRODUCT": f'"{instruction} {{{operands(0, count)}}}, "',
        f"{name}_FROM_SHARED": f'"{operands(count, 2)}"',
        f"{name}_FROM_REGISTERS": f'"{{{operands(count, 4)}}}, {operands(count + 4, 1)}"',
        f"{name}_SUMS(KIND, sums)": ", ".join(f"KIND(sums[{i}])" for i in range(count)),
    }
