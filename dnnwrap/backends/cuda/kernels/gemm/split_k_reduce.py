"""The second launch of a split-K GEMM, which adds the partial sums in the workspace."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from dnnwrap.backends.cuda.kernels import args
from dnnwrap.backends.cuda.kernels.family import Built, Pass
from dnnwrap.backends.cuda.kernels.output import RUN, Output, OutputArgs
from dnnwrap.lowering.protocols import Launch, TensorArgs

_SOURCE = Path(__file__).with_suffix(".cu")
_THREADS, _ACC_BYTES = 128, 4


class _Args(NamedTuple):
    output: OutputArgs
    runs: args.Divisor


def after(gemm: Pass, out: Output) -> Built:
    """The GEMM, and its reduction if it is split."""
    if out.split_k == 1:
        return [gemm], 0
    runs = args.ceil_div(out.shape.channels, RUN)
    kernel = args.kernel(_SOURCE, "split_k_reduce", _Args, replace(out, split_k=1).macros())
    workspace = out.split_k * out.pixels * runs * RUN * _ACC_BYTES
    return [gemm, Pass(kernel, partial(_bind, out, runs))], workspace


def _bind(out: Output, runs: int, function: args.Loaded, tensors: TensorArgs) -> Launch:
    fields = _Args(output=out.fields(tensors), runs=args.divisor(runs))
    blocks = args.ceil_div(out.pixels * runs, _THREADS)
    return args.launcher(function, blocks, _THREADS, fields, out.table_slot(tensors))
