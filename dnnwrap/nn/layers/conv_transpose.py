"""The transposed convolution layers."""

from typing import ClassVar

from dnnwrap import runtime as runtimes
from dnnwrap.base import checks
from dnnwrap.base.errors import InputError
from dnnwrap.ir.graph import Graph, Value
from dnnwrap.lowering.io_spec import IOSpec
from dnnwrap.nn import geometry
from dnnwrap.nn.geometry import Ints, Padding, Space
from dnnwrap.nn.layer import Weight
from dnnwrap.nn.module import Module
from dnnwrap.nn.transposed import Transposed
from dnnwrap.runtime import Runtime


class _ConvTranspose(Module):
    _SPACE: ClassVar[Space]
    _may_lack_batch = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Ints,
        stride: Ints = 1,
        padding: Padding = 0,
        output_padding: Ints = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Ints = 1,
        padding_mode: str = "zeros",
        device: object = None,
        dtype: object = None,
        *,
        activation: geometry.AnyActivation = None,
        layout: str = "NCHW",
        out_layout: str | None = None,
        weight_layout: str = "IOHW",
        runtime: Runtime | None = None,
    ) -> None:
        space, sizes = self._SPACE, (kernel_size, stride, padding, dilation, groups)
        with checks.blamed(type(self).__name__):
            if padding_mode != "zeros":
                raise InputError(
                    f"padding_mode must be 'zeros', as in PyTorch, not {padding_mode!r}."
                )
            self._op = Transposed.parse(
                space.rank, (in_channels, out_channels, *sizes), output_padding
            )
            conv, axes = self._op.conv, space.transposed_weight_axes(weight_layout)
            self._io_specs = space.io_specs(layout, out_layout, conv.in_channels)
            super().__init__(dtype, runtimes.choose(runtime, device), space.rank + 2)
            self.activation = geometry.parse_activation(activation)
            shape = tuple(self._op.weight_shape["NHWC".index(axis)] for axis in axes)
            self._weights["weight"] = Weight(axes, shape, self.dtype, fan_in=self._op.fan_in)
            if checks.boolean("bias", bias):
                self._weights["bias"] = Weight("C", (conv.out_channels,), self.dtype)
        windows = conv.windows()[: space.rank]
        self.in_channels, self.out_channels = conv.in_channels, conv.out_channels
        self.kernel_size, self.stride, self.padding, self.dilation = geometry.sizes(windows)
        self.output_padding, self.groups = self._op.output_padding[: space.rank], conv.groups

    def io_specs(self, rank: int) -> tuple[IOSpec, IOSpec]:
        return self._io_specs

    def add_to(self, graph: Graph, name: str, x: Value, residual: Value | None = None) -> Value:
        constants = {key: weight.constant for key, weight in self._weights.items()}
        y = self._op.add_to(graph, name, x, constants["weight"], constants.get("bias"))
        return geometry.add_epilogue(graph, name, y, residual, self.activation)

    def __repr__(self) -> str:
        names = ("kernel_size", "stride", "padding", "output_padding", "groups", "dilation")
        shown = ", ".join(f"{name}={getattr(self, name)}" for name in names)
        return (
            f"{type(self).__name__}({self.in_channels}, {self.out_channels}, {shown}, "
            f"bias={'bias' in self._weights}, activation={self.activation!r}, "
            f"dtype={self.dtype.name!r})"
        )


class ConvTranspose1d(_ConvTranspose):
    """activation(conv_transpose(x) + bias + residual) in one dimension. See docs/layers.md."""

    _SPACE = geometry.LINE


class ConvTranspose2d(_ConvTranspose):
    """activation(conv_transpose(x) + bias + residual) in two dimensions. See docs/layers.md."""

    _SPACE = geometry.PLANE
