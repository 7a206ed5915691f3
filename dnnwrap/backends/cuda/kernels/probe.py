"""Checking a convolution that is not ours: its values, and where it lets NaN through."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dnnwrap.backends.cuda import driver
from dnnwrap.backends.cuda.compiler import Kernel, Loader
from dnnwrap.backends.cuda.kernels import args
from dnnwrap.backends.cuda.kernels.conv import direct
from dnnwrap.base import dtypes
from dnnwrap.base.dtypes import DType
from dnnwrap.ir.graph import Epilogue
from dnnwrap.ir.window import Window
from dnnwrap.lowering.protocols import Launch, Rejected
from dnnwrap.lowering.tasks import Task
from dnnwrap.ops.conv import Conv
from dnnwrap.tuning import check

_SOURCE = Path(__file__).with_suffix(".cu")
_SAMPLES, _THREADS = 4096, 64
_NANS_PER_WINDOW = 0.35  # so that a lost NaN and a stray one both show
_ALWAYS = 2**32
# This sum lies midway between two values of bfloat16, which are 512 apart.
_LARGE_X, _LARGE_SUM, _CANCELLING = 16, 66_304, -65_280
_ROUNDING_SLACK, _SLACK_PER_TERM = 32, 2**-10  # the tensor cores truncate as they add


class _FillArgs(NamedTuple):
    target: args.Pointer
    count: int  # type: ignore[assignment]  # it hides tuple.count
    mean: float
    deviation: float
    nan_odds: int
    nan_index: int
    low: int
    high: int


class _SampleArgs(NamedTuple):
    conv: direct.DirectArgs
    pairs: args.Pointer
    count: int  # type: ignore[assignment]  # it hides tuple.count


def kernel(function: str, dtype: DType, epilogue: Epilogue) -> Kernel:
    macros = args.conv_macros(dtype, epilogue)
    if function == "fill":
        return args.kernel(_SOURCE, function, _FillArgs, macros | {"T": dtype.name})
    return args.kernel(_SOURCE, function, _SampleArgs, macros)


class Probe:
    def __init__(self, owner: ExitStack, loader: Loader, stream: int) -> None:
        self._loader = loader
        self._stream = stream
        self._pairs = driver.allocate(owner, _SAMPLES * 2 * dtypes.FLOAT32.itemsize)

    def fill(
        self,
        address: int,
        count: int,
        dtype: DType,
        deviation: float = 1.0,
        nan_odds: int = 0,
        nan_index: int = -1,
        integers: tuple[int, int] = (-128, 127),
        mean: float = 0.0,
    ) -> None:
        fields = _FillArgs(
            target=address,
            count=count,
            mean=float(mean),
            deviation=float(deviation),
            nan_odds=nan_odds,
            nan_index=nan_index,
            low=integers[0],
            high=integers[1],
        )
        self._launch(kernel("fill", dtype, Epilogue()), count, fields, ())

    def check(
        self,
        task: Task[Conv],
        launch: Launch,
        tensors: args.ByRole,
        addresses: Sequence[int],
        allow_tf32: bool,
    ) -> None:
        """Raise Rejected unless `launch` computes `task`. The tensors are scratch."""
        if task.dtype == dtypes.INT8:
            self._check_exact(task, launch, tensors, addresses)
            return
        x = (addresses[tensors["x"].slot], task.operands["x"].size, task.dtype)
        odds = int(_ALWAYS * _NANS_PER_WINDOW / task.op.fan_in)
        self.fill(*x, nan_odds=odds, nan_index=_first_element_read(task))
        expected, found = self._sample(task, launch, tensors, addresses)
        self.fill(*x)
        if (np.isnan(expected) != np.isnan(found)).any():
            raise Rejected("it loses or spreads NaN")

        expected, found = self._sample(task, launch, tensors, addresses)
        tolerance = check.tolerance((task,), allow_tf32)
        scale = max(float(np.linalg.norm(expected)), math.sqrt(len(expected)) / 2)
        if not np.linalg.norm(found - expected) <= tolerance * scale:
            raise Rejected(f"its error is over {tolerance:g}")
        for added in ("bias", "residual"):
            if task.dtype in dtypes.HALVES and added in task.operands:
                self._check_rounding(task, added, launch, tensors, addresses)

    def _check_rounding(
        self,
        task: Task[Conv],
        added: str,
        launch: Launch,
        tensors: args.ByRole,
        addresses: Sequence[int],
    ) -> None:
        """With sums past float16's largest value, which `added` mostly cancels."""
        fan_in = task.op.fan_in
        weight = float(task.dtype.type(_LARGE_SUM / _LARGE_X / fan_in))
        fills = {
            role: (addresses[tensors[role].slot], task.operands[role].size, task.dtype)
            for role in ("x", "weight", added)
        }
        self.fill(*fills["x"], mean=_LARGE_SUM / weight / fan_in)
        self.fill(*fills["weight"], 0, mean=weight)
        self.fill(*fills[added], 0, mean=_CANCELLING)
        expected, found = self._sample(task, launch, tensors, addresses)
        for role, tensor in fills.items():
            self.fill(*tensor, fan_in**-0.5 if role == "weight" else 1)
        allowed = (
            _ROUNDING_SLACK
            + _SLACK_PER_TERM * fan_in
            + 4 * check.tolerance((task,), False) * np.abs(expected)
        )
        if not (np.abs(found - expected) <= allowed).all():
            raise Rejected(f"it rounds its sums before it adds the {added}")

    def _check_exact(
        self, task: Task[Conv], launch: Launch, tensors: args.ByRole, addresses: Sequence[int]
    ) -> None:
        """First with values so large that an engine which adds them as floats must round."""
        specs = {role: spec for role, spec in task.operands.items() if role != "y"}
        spare = (2**31 - 1 - 127**2 * task.op.fan_in) // 2  # for the bias, and for the residual
        large = {dtypes.INT8: (125, 127), dtypes.INT32: (0, spare)}
        for is_large in (True, False):
            for role, (shape, dtype, *_) in specs.items():
                bounds = large[dtype] if is_large else (-128, 127)
                self.fill(addresses[tensors[role].slot], math.prod(shape), dtype, integers=bounds)
            expected, found = self._sample(task, launch, tensors, addresses)
            if (expected != found).any():
                raise Rejected("its integers are not exact")

    def _sample(
        self, task: Task[Conv], launch: Launch, tensors: args.ByRole, addresses: Sequence[int]
    ) -> NDArray[np.float64]:
        outputs, dtype = math.prod(tensors["y"].shape), dtypes.of_sums(task.dtype)
        # An engine must not read what y held before, and must write all of it.
        self.fill(addresses[tensors["y"].slot], task.y.size, dtype, nan_odds=_ALWAYS)
        launch(addresses, self._stream)
        pairs = np.empty((min(outputs, _SAMPLES), 2), dtype if dtype.kind == "i" else np.float32)
        fields = _SampleArgs(conv=direct.fields(task, tensors), pairs=self._pairs, count=len(pairs))
        self._launch(kernel("sample", task.dtype, task.epilogue), len(pairs), fields, addresses)
        driver.copy_to_host(pairs.ctypes.data, self._pairs, pairs.nbytes, self._stream)
        return pairs.T.astype(np.float64)

    def _launch(
        self, kernel: Kernel, threads: int, fields: args.Struct, addresses: Sequence[int]
    ) -> None:
        blocks = args.ceil_div(threads, _THREADS)
        loaded = args.Loaded(self._loader.load(kernel))
        args.launcher(loaded, blocks, _THREADS, fields)(addresses, self._stream)


def _first_element_read(task: Task[Conv]) -> int:
    """A small problem could draw no NaN at all, so one goes where a window is sure to meet it."""
    row, column = map(_first_position_read, task.op.windows(), task.shape[1:3])
    return (row * task.shape.columns + column) * args.pitch(task, "x")


def _first_position_read(window: Window, length: int) -> int:
    positions = (
        output * window.stride - window.before + tap * window.dilation
        for output in range(window.output_length(length))
        for tap in range(window.size)
    )
    return next((position for position in positions if 0 <= position < length), 0)
