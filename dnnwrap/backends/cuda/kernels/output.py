"""The epilogue and the stores of the tensor-core kernels: the host's side of output.cuh."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from dnnwrap.backends.cuda.kernels import args
from dnnwrap.backends.cuda.kernels.expression import Expression, ExpressionArgs, are_pointwise
from dnnwrap.base import dtypes
from dnnwrap.ir.graph import Epilogue
from dnnwrap.ir.types import Shape
from dnnwrap.lowering.protocols import TensorArgs
from dnnwrap.lowering.tasks import Problem, Task, only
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
    y_pitch: int
    residual_pitch: int
    columns: args.Divisor
    vectors: args.Divisor
    split_k: args.Divisor
    alignment: args.Divisor
    expression: ExpressionArgs


@dataclass(frozen=True)
class Output:
    task: Task[Any]  # whose result and epilogue it is
    alignment: int = 0  # rows in a unit
    rest: Problem = ()  # an unpacking, or pointwise tasks
    split_k: int = 1
    others: Problem = ()  # whose length rules the same kernel holds

    @classmethod
    def of(cls, task: Task[Conv], rest: Problem = (), split_k: int = 1) -> "Output":
        return cls(task, task.y_alignment, rest, split_k)

    @property
    def shape(self) -> Shape:
        return self.task.y.shape

    @property
    def pixels(self) -> int:
        return math.prod(self.shape[:3])

    @property
    def vector(self) -> int:
        return args.widest_vector(self.shape.channels, self.task.y.dtype)

    @property
    def rule_stages(self) -> int:
        return args.rule_stages(self.expression.packed, *self.others)

    @property
    def unpack(self) -> Task[Unpack] | None:
        return only(self.rest, Unpack)

    @property
    def expression(self) -> Expression:
        return Expression((self.task, *self.rest) if self.rest and not self.unpack else ())

    def macros(self, block_n: int = 0) -> args.Macros:
        """For tiles of so many channels, where that is known."""
        epilogue, unpack, dtype = self.task.epilogue, self.unpack, self.task.y.dtype
        if self.split_k > 1:  # the kernel then serves any epilogue
            epilogue, unpack = Epilogue(), None
        return {
            **args.epilogue_macros(dtype, epilogue),
            **self.expression.macros(),
            "RULE_STAGES": self.rule_stages,
            "ACTIVATION": args.activation(epilogue, for_halves=dtype in dtypes.HALVES),
            "UNPACK": unpack is not None,
            "POSITIONS": unpack is not None and unpack.op.positions,
            "VECTOR": self.vector,
            "WHOLE_TILES": block_n > 0 and self.shape.channels % block_n == 0,
            "WRITES_PARTIALS": self.split_k > 1,
        }

    def fields(self, tensors: TensorArgs) -> OutputArgs:
        by_role, last = tensors[-1 - len(self.rest)], tensors[-1]
        return OutputArgs(
            y=0 if self.unpack else args.pointer(last, "y"),
            bias=args.pointer(by_role, "bias"),
            residual=args.pointer(by_role, "residual"),
            positions=args.pointer(last, "positions"),
            partial_sums=args.pointer(last, "workspace"),
            table=args.pointer({**by_role, **last}, "table")
            if self.alignment or self.unpack
            else 0,
            pixels=self.pixels,
            channels=self.shape.channels,
            y_pitch=args.pitch(self.task, "y"),
            residual_pitch=args.pitch(self.task, "residual"),
            columns=args.divisor(self.shape.columns),
            vectors=args.divisor(self.shape.channels // self.vector),
            split_k=args.divisor(self.split_k),
            alignment=args.divisor(max((self.unpack or self).alignment, 1)),
            expression=self.expression.fields(tensors, self.rule_stages),
        )

    def table_slot(self, tensors: TensorArgs) -> int | None:
        return tensors[-1]["y"].slot if self.unpack else None


def dense_conv(problem: Problem, in_float32: bool = False) -> tuple[Task[Conv], Problem] | None:
    """A convolution that suits the tensor cores, with the tasks that it can do as it writes."""
    task, rest = only(problem[:1], Conv), problem[1:]
    if not task or task.op.groups > 1 or (task.dtype == dtypes.FLOAT32) != in_float32:
        return None
    if unpack := only(rest, Unpack):
        # A tile's stores to channels-first targets would each touch a sector of their own.
        can_write = not unpack.epilogue and unpack.op == Unpack(unpack.op.positions)
    else:
        can_write = are_pointwise(rest)
    return (task, rest) if can_write and has_32_bit_positions(task) else None


def has_32_bit_positions(task: Task[Conv]) -> bool:
    axes = zip(task.shape[1:3], task.op.windows(), strict=True)
    return all(length + window.before + window.after < 2**31 for length, window in axes)


def split_k_to_fill(blocks: int, tiles: int, steps: int) -> int:
    """How far to split the sums of so many tiles, to give work to about so many blocks."""
    most = min(blocks // tiles, steps // _FEWEST_STEPS_PER_SPLIT)
    return max(split_k for split_k in SPLIT_K if split_k <= max(most, 1))
