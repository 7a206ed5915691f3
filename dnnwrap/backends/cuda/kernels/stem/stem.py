"""Finding a one-channel convolution that need not be stored, for stem.cuh and stem_reader.cuh."""

from typing import NamedTuple

from dnnwrap.backends.cuda.kernels import args, output
from dnnwrap.base import dtypes
from dnnwrap.ir.window import LengthRule
from dnnwrap.lowering.protocols import TensorArgs
from dnnwrap.lowering.tasks import ConvTask, GapTask, Problem, Task

PATCH_BYTES = 32
_MOST_TAPS = 15  # the patch's last value is for the bias
_KEEP_ZERO = (None, "relu", "gelu", "gelu_tanh", "silu", "tanh")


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
    table: args.Pointer
    offset: int
    stride: int
    stem_alignment: int
    alignment: args.Divisor


def is_stem(task: Task) -> bool:
    if not isinstance(task, ConvTask) or task.dtype not in dtypes.HALVES:
        return False
    # Fused, its input lives as long as its result would have, so it must be no larger.
    operands = task.operands()
    return (
        task.conv.in_channels == 1
        and task.conv.fan_in <= _MOST_TAPS
        and not task.epilogue.residual
        and operands["x"].nbytes <= operands["y"].nbytes
        and output.has_32_bit_positions(task)
    )


def macros(task: ConvTask) -> args.Macros:
    return {
        "T": task.dtype.name,
        "STEM_ROWS": task.conv.rows.size,
        "STEM_COLUMNS": task.conv.columns.size,
        "STEM_BIAS": task.epilogue.bias,
    }


def fields(task: ConvTask, tensors: TensorArgs) -> Stem:
    by_role, y = tensors[0], task.conv.output_shape(task.shape)
    rows, columns = args.windows(task.conv, task.shape)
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
    stem: ConvTask
    halo: GapTask | None
    reader: ConvTask

    def macros(self) -> args.Macros:
        return macros(self.stem) | {
            "HALO": self.halo is not None,
            "STEM_ACTIVATION": args.activation(self.stem.epilogue, for_halves=True),
            "STEM_RELU": self.stem.epilogue.activation == "relu",
            "KERNEL_ROWS": self.reader.conv.rows.size,
            "KERNEL_COLUMNS": self.reader.conv.columns.size,
        }

    def fields(self, tensors: TensorArgs) -> StemReader:
        conv, halo = self.reader.conv, self.halo
        rule, alignment = (halo.rule, halo.unit) if halo else (LengthRule(), conv.rows.stride)
        rows, columns = args.windows(conv, self.reader.shape)
        return StemReader(
            stem=fields(self.stem, tensors),
            rows=rows,
            columns=columns,
            pixels=args.pixels(conv.output_shape(self.reader.shape)),
            table=args.pointer(tensors[1], "table"),
            offset=rule.offset,
            stride=rule.stride,
            stem_alignment=alignment,
            alignment=args.divisor(alignment // conv.rows.stride),
        )


def reading(problem: Problem) -> Reading | None:
    match problem:
        case (ConvTask() as stem, ConvTask() as reader):
            halo = None
        case (ConvTask() as stem, GapTask(value=0) as halo, ConvTask() as reader):
            pass
        case _:
            return None
    is_fit = is_stem(stem) and stem.epilogue.activation in _KEEP_ZERO
    return Reading(stem, halo, reader) if is_fit and output.has_32_bit_positions(reader) else None
