"""The way out of the tensor-core kernels, field for field as output.cuh has it."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dnnwrap.backends.cuda.compiler import Kernel
from dnnwrap.backends.cuda.kernels import arguments as struct
from dnnwrap.backends.cuda.kernels.family import Built
from dnnwrap.backends.cuda.kernels.offer import Pass
from dnnwrap.base import dtypes
from dnnwrap.base.dtypes import DType
from dnnwrap.ir.ops import Shape
from dnnwrap.lowering.protocols import Launch, TensorArgs
from dnnwrap.lowering.tasks import ConvTask, Epilogue, Problem, UnpackTask

SPAN, RUN = 32, 8
PARTS = (1, 2, 3, 4, 6, 8, 12, 16)
_ADD_PARTS, _THREADS = Path(__file__).parent / "gemm" / "add_parts.cu", 128
_NUMBER_BYTES = 4
_FEWEST_STEPS_A_PART = 3


@dataclass(frozen=True)
class Output:
    shape: Shape
    dtype: DType
    epilogue: Epilogue
    unit: int = 0  # in rows
    unpack: UnpackTask | None = None
    parts: int = 1

    @classmethod
    def of(cls, task: ConvTask, unpack: UnpackTask | None = None, parts: int = 1) -> "Output":
        y = task.operands()["y"]
        return cls(y.shape, y.dtype, task.epilogue, task.unit, unpack, parts)

    @property
    def pixels(self) -> int:
        return math.prod(self.shape[:3])

    def macros(self) -> struct.Macros:
        epilogue, unpack = self.epilogue, self.unpack
        if self.parts > 1:  # the kernel then serves any epilogue
            epilogue, unpack = Epilogue(), None
        return self._macros(epilogue, unpack) | {"SPLIT": self.parts > 1}

    def fields(self, places: TensorArgs) -> struct.Field:
        by_role, last = places[-2 if self.unpack else -1], places[-1]
        return (
            0 if self.unpack else struct.pointer(by_role, "y"),
            [struct.pointer(by_role, role) for role in ("bias", "residual")],
            [struct.pointer(last, role) for role in ("positions", "workspace")],
            struct.pointer(last, "table") if self.unit or self.unpack else 0,
            self.pixels,
            self.shape.channels,
            (1 if self.unpack else self.unit) * self.shape.columns,
            struct.divisor(self.shape.columns),
            struct.divisor(self.parts),
        )

    def round_slot(self, places: TensorArgs) -> int | None:
        return places[-1]["y"].slot if self.unpack else None

    def after(self, main: Pass) -> Built:
        """The kernel that writes here, with what finishes its work."""
        if self.parts == 1:
            return [main], 0
        macros = self._macros(self.epilogue, self.unpack) | {"SPLIT": False}
        finish = Pass(Kernel.of(_ADD_PARTS, "add_parts", macros), self._bind_add_parts)
        return [main, finish], self.parts * self.pixels * self._runs * RUN * _NUMBER_BYTES

    @property
    def _runs(self) -> int:
        return struct.ceil_div(self.shape.channels, RUN)

    def _macros(self, epilogue: Epilogue, unpack: UnpackTask | None) -> struct.Macros:
        return struct.epilogue_macros(self.dtype, epilogue) | {
            "ACTIVATION": struct.activation(epilogue, for_halves=True),
            "UNPACK": unpack is not None,
            "POSITIONS": unpack is not None and unpack.positions,
            "VECTOR": struct.widest_vector(self.shape.channels, self.dtype),
        }

    def _bind_add_parts(self, function: Any, places: TensorArgs) -> Launch:
        fields = self.fields(places), struct.divisor(self._runs)
        blocks = struct.ceil_div(self.pixels * self._runs, _THREADS)
        return struct.launcher(function, blocks, _THREADS, fields, self.round_slot(places))


def dense_conv(problem: Problem) -> tuple[ConvTask, UnpackTask | None] | None:
    """A convolution that suits the tensor cores, with any unpacking that it can do as it writes."""
    match problem:
        case (ConvTask() as task,):
            unpack = None
        case (ConvTask() as task, UnpackTask() as unpack) if not unpack.epilogue:
            pass
        case _:
            return None
    is_dense = task.conv.groups == 1 and task.dtype != dtypes.FLOAT32
    return (task, unpack) if is_dense and has_32_bit_positions(task) else None


def has_32_bit_positions(task: ConvTask) -> bool:
    axes = zip(task.shape[1:3], task.conv.windows(), strict=True)
    return all(length + window.before + window.after < 2**31 for length, window in axes)


def parts_to_fill(blocks: int, tiles: int, steps: int) -> int:
    """How far to split the sums of so many tiles, to give work to about so many blocks."""
    most = min(blocks // tiles, steps // _FEWEST_STEPS_A_PART)
    return max(parts for parts in PARTS if parts <= max(most, 1))
