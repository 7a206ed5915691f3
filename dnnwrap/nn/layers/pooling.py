"""GLU and pooling."""

from dataclasses import replace

from dnnwrap.base import checks
from dnnwrap.base.errors import InputError
from dnnwrap.ir.window import Window
from dnnwrap.lowering.io_spec import IOSpec
from dnnwrap.nn import geometry
from dnnwrap.nn.geometry import Ints, Padding
from dnnwrap.nn.layers.op_module import OpModule, SpatialModule
from dnnwrap.ops import pooling as ops
from dnnwrap.ops.pointwise import Glu
from dnnwrap.runtime import Runtime


class GLU(OpModule):
    """The first half of an axis, times the sigmoid of its second half. See docs/layers.md."""

    _SHOWN = ("dim",)

    def __init__(
        self,
        dim: int = -1,
        *,
        device: object = None,
        dtype: object = None,
        runtime: Runtime | None = None,
    ) -> None:
        with checks.blamed("GLU"):
            self.dim = checks.integer("dim", dim, least=-4)
            super().__init__(Glu(), None, device, dtype, runtime)

    def io_specs(self, rank: int) -> tuple[IOSpec, IOSpec]:
        axis = self.dim + rank if self.dim < 0 else self.dim
        if axis not in (1, rank - 1) or not 0 <= axis < rank:
            raise InputError(
                f"GLU: dim is {self.dim}, but in an input of {rank} axes it must be the channels: "
                "the last axis, or the one after the batch."
            )
        return geometry.io_specs_of_any_rank("GLU", rank, axis == rank - 1, None)


class _MaxPool(SpatialModule):
    _SHOWN = ("kernel_size", "stride", "padding", "dilation", "ceil_mode")

    def __init__(
        self,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Padding = 0,
        dilation: Ints = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
        *,
        activation: geometry.AnyActivation = None,
        layout: str = "NCHW",
        device: object = None,
        dtype: object = None,
        runtime: Runtime | None = None,
    ) -> None:
        rank = self._SPACE.rank
        with checks.blamed(type(self).__name__):
            if checks.boolean("return_indices", return_indices):
                raise InputError("return_indices=True is not supported.")
            self.ceil_mode = checks.boolean("ceil_mode", ceil_mode)
            windows = _pool_windows(rank, kernel_size, stride, padding, dilation)
            op = ops.MaxPool(*(map(_rounding_up, windows) if ceil_mode else windows))
            super().__init__(op, activation, layout, device, dtype, runtime)
        self.kernel_size, self.stride, self.padding, self.dilation = geometry.sizes(windows[:rank])


def _pool_windows(
    rank: int, kernel_size: Ints, stride: Ints | None, padding: Padding, dilation: Ints
) -> tuple[Window, Window]:
    step = kernel_size if stride is None else stride
    windows = geometry.parse_windows(rank, kernel_size, step, padding, dilation)
    if any(max(each.before, each.after) >= each.extent for each in windows):
        raise InputError(
            f"with padding={padding!r}, a window would hold nothing but padding. Pad by "
            "less than the kernel's size."
        )
    return windows


def _rounding_up(window: Window) -> Window:
    """A last, partial window counts, unless it would start past the input."""
    return replace(window, after=min(window.after + window.stride, window.extent) - 1)


class MaxPool1d(_MaxPool):
    """The largest value of each window, in one dimension. See docs/layers.md."""

    _SPACE = geometry.LINE


class MaxPool2d(_MaxPool):
    """The largest value of each window, in two dimensions. See docs/layers.md."""

    _SPACE = geometry.PLANE


class _AvgPool(SpatialModule):
    _SHOWN = (
        "kernel_size",
        "stride",
        "padding",
        "ceil_mode",
        "count_include_pad",
        "divisor_override",
    )

    def __init__(
        self,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Padding = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
        *,
        activation: geometry.AnyActivation = None,
        layout: str = "NCHW",
        device: object = None,
        dtype: object = None,
        runtime: Runtime | None = None,
    ) -> None:
        rank = self._SPACE.rank
        with checks.blamed(type(self).__name__):
            self.ceil_mode = checks.boolean("ceil_mode", ceil_mode)
            self.count_include_pad = checks.boolean("count_include_pad", count_include_pad)
            self.divisor_override = (
                None
                if divisor_override is None
                else checks.integer("divisor_override", divisor_override)
            )
            windows = _pool_windows(rank, kernel_size, stride, padding, 1)
            # What ceil_mode adds after the input never counts.
            counted = [(w.before, w.after) if count_include_pad else (0, 0) for w in windows]
            rows, columns = map(_rounding_up, windows) if ceil_mode else windows
            op = ops.AvgPool(rows, columns, tuple(counted), self.divisor_override or 0)
            super().__init__(op, activation, layout, device, dtype, runtime)
        self.kernel_size, self.stride, self.padding, _ = geometry.sizes(windows[:rank])


class AvgPool1d(_AvgPool):
    """The mean of each window, in one dimension. See docs/layers.md."""

    _SPACE = geometry.LINE


class AvgPool2d(_AvgPool):
    """The mean of each window, in two dimensions. See docs/layers.md."""

    _SPACE = geometry.PLANE
