"""The epilogue and the stores of the tensor-core kernels: the host's side of output.cuh."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from dnnwrap.backends.cuda.kernels import args
from dnnwrap.base import dtypes
from dnnwrap.base.dtypes import DType
from dnnwrap.ir.graph import Epilogue
from dnnwrap.ir.types import Shape
from dnnwrap.lowering.protocols import TensorArgs
from dnnwrap.lowering.tasks import Problem, Task
from dnnwrap.ops.conv import Conv
from dnnwrap.ops.movement import Unpack

SPAN, RUN = 32, 8
SPLIT_K = (1, 2, 3, 4, 6, 8, 12, 16)
_FEWEST_STEPS_PER_SPLIT = 3


class OutputArgs(NamedTuple):
    y: args.Pointer
    bias: args.Pointer
    residual: args.Pointer
    positions: args.Pointer
    partial_sums: args.Pointer
    table: args.Pointer
    pixels: int
    channels: int
    unit_pixels: int
    columns: args.Divisor
    split_k: args.Divisor


@dataclass(frozen=True)
class Output:
    shape: Shape
    dtype: DType
    epilogue: Epilogue
    alignment: int = 0  # rows in a unit
    unpack: Task[Unpack] | None = None
    split_k: int = 1

    @classmethod
    def of(cls, task: Task[Conv], unpack: Task[Unpack] | None = None, split_k: int = 1) -> "Output":
        y = task.y
        return cls(y.shape, y.dtype, task.epilogue, task.y_alignment, unpack, split_k)

    @property
    def pixels(self) -> int:
        return math.prod(self.shape[:3])

    def macros(self) -> args.Macros:
        epilogue, unpack = self.epilogue, self.unpack
        if self.split_k > 1:  # the kernel then serves any epilogue
            epilogue, unpack = Epilogue(), None
        return args.epilogue_macros(self.dtype, epilogue) | {
            "ACTIVATION": args.activation(epilogue, for_halves=True),
            "UNPACK": unpack is not None,
            "POSITIONS": unpack is not None and unpack.op.positions,
            "VECTOR": args.widest_vector(self.shape.channels, self.dtype),
            "WRITES_PARTIALS": self.split_k > 1,
        }

    def fields(self, tensors: TensorArgs) -> OutputArgs:
        by_role, last = tensors[-2 if self.unpack else -1], tensors[-1]
        return OutputArgs(
            y=0 if self.unpack else args.pointer(by_role, "y"),
            bias=args.pointer(by_role, "bias"),
            residual=args.pointer(by_role, "residual"),
            positions=args.pointer(last, "positions"),
            partial_sums=args.pointer(last, "workspace"),
            table=args.pointer(last, "table") if self.alignment or self.unpack else 0,
            pixels=self.pixels,
            channels=self.shape.channels,
            unit_pixels=(1 if self.unpack else self.alignment) * self.shape.columns,
            columns=args.divisor(self.shape.columns),
            split_k=args.divisor(self.split_k),
        )

    def table_slot(self, tensors: TensorArgs) -> int | None:
        return tensors[-1]["y"].slot if self.unpack else None


def dense_conv(problem: Problem) -> tuple[Task[Conv], Task[Unpack] | None] | None:
    """A convolution that suits the tensor cores, with any unpacking that it can do as it writes."""
    match problem:
        case (Task(op=Conv()) as task,):
            unpack = None
        case (Task(op=Conv()) as task, Task(op=Unpack()) as unpack) if not unpack.epilogue:
            pass
        case _:
            return None
    is_dense = task.op.groups == 1 and task.dtype != dtypes.FLOAT32
    return (task, unpack) if is_dense and has_32_bit_positions(task) else None


def has_32_bit_positions(task: Task[Conv]) -> bool:
    axes = zip(task.shape[1:3], task.op.windows(), strict=True)
    return all(length + window.before + window.after < 2**31 for length, window in axes)


def split_k_to_fill(blocks: int, tiles: int, steps: int) -> int:
    """How far to split the sums of so many tiles, to give work to about so many blocks."""
    most = min(blocks // tiles, steps // _FEWEST_STEPS_PER_SPLIT)
    return max(split_k for split_k in SPLIT_K if split_k <= max(most, 1))
