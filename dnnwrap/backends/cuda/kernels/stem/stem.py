"""Finding a one-channel convolution that need not be stored, for stem.cuh and stem_reader.cuh."""

from typing import Any, NamedTuple

from dnnwrap.backends.cuda.kernels import args, output
from dnnwrap.base import dtypes
from dnnwrap.lowering.protocols import TensorArgs
from dnnwrap.lowering.tasks import Problem, Task
from dnnwrap.ops.activations import ACTIVATIONS
from dnnwrap.ops.conv import Conv
from dnnwrap.ops.movement import FillHalo

PATCH_BYTES = 32
_MOST_TAPS = 15  # the patch's last value is for the bias


class Stem(NamedTuple):
    x: args.Pointer
    weight: args.Pointer
    bias: args.Pointer
    rows: args.Window
    columns: args.Window
    height: int
    width: int
    channels: int


class StemReader(NamedTuple):
    stem: Stem
    rows: args.Window
    columns: args.Window
    pixels: args.Pixels
    packing: args.Packing
    alignment: args.Divisor


def is_stem(task: Task[Any]) -> bool:
    if not isinstance(task.op, Conv) or task.dtype not in dtypes.HALVES:
        return False
    # Fused, its input lives as long as its result would have, so it must be no larger.
    operands = task.operands
    return (
        task.op.in_channels == 1
        and task.op.fan_in <= _MOST_TAPS
        and not task.epilogue.residual
        and operands["x"].nbytes <= operands["y"].nbytes
        and output.has_32_bit_positions(task)
    )


def has_one_stage(task: Task[Any] | None) -> bool:
    """Whether its length rule is as short as the blank one in the kernel's output."""
    return not (task and task.rule and task.rule.inner)


def macros(task: Task[Conv]) -> args.Macros:
    return {
        "T": task.dtype.name,
        "STEM_ROWS": task.op.rows.size,
        "STEM_COLUMNS": task.op.columns.size,
        "STEM_BIAS": task.epilogue.bias,
    }


def fields(task: Task[Conv], tensors: TensorArgs) -> Stem:
    by_role, y = tensors[0], task.y.shape
    rows, columns = args.windows(task.op, task.shape)
    return Stem(
        x=args.pointer(by_role, "x"),
        weight=args.pointer(by_role, "weight"),
        bias=args.pointer(by_role, "bias"),
        rows=rows,
        columns=columns,
        height=y.rows,
        width=y.columns,
        channels=y.channels,
    )


class Reading(NamedTuple):
    stem: Task[Conv]
    halo: Task[FillHalo] | None
    reader: Task[Conv]

    def macros(self) -> args.Macros:
        return macros(self.stem) | {
            "HALO": self.halo is not None,
            "STEM_ACTIVATION": args.activation(self.stem.epilogue, for_halves=True),
            "STEM_RELU": self.stem.epilogue.activation == "relu",
            "KERNEL_ROWS": self.reader.op.rows.size,
            "KERNEL_COLUMNS": self.reader.op.columns.size,
        }

    def fields(self, tensors: TensorArgs) -> StemReader:
        conv, halo = self.reader.op, self.halo
        alignment = halo.alignment if halo else conv.rows.stride
        rows, columns = args.windows(conv, self.reader.shape)
        return StemReader(
            stem=fields(self.stem, tensors),
            rows=rows,
            columns=columns,
            pixels=args.pixels(conv.output_shape(self.reader.shape)),
            packing=args.packing(tensors[1], halo),
            alignment=args.divisor(alignment // conv.rows.stride),
        )


def reading(problem: Problem) -> Reading | None:
    match problem:
        case (Task(op=Conv()) as stem, Task(op=Conv()) as reader):
            halo = None
        case (
            Task(op=Conv()) as stem,
            Task(op=FillHalo(value=0)) as halo,
            Task(op=Conv()) as reader,
        ):
            pass
        case _:
            return None
    name = stem.epilogue.activation
    keeps_zero = name is None or (isinstance(name, str) and ACTIVATIONS[name].keeps_zero)
    is_fit = is_stem(stem) and keeps_zero and has_one_stage(halo)
    return Reading(stem, halo, reader) if is_fit and output.has_32_bit_positions(reader) else None
