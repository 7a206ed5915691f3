"""The convolution layers."""

from dataclasses import replace
from typing import ClassVar

from dnnwrap import runtime as runtimes
from dnnwrap.base import checks, dtypes
from dnnwrap.ir.graph import Graph, Value
from dnnwrap.lowering.io_spec import IOSpec
from dnnwrap.nn import geometry
from dnnwrap.nn.geometry import Ints, Padding, Space
from dnnwrap.nn.layer import Weight
from dnnwrap.nn.module import Module
from dnnwrap.ops import padding as padding_ops
from dnnwrap.ops.conv import Conv
from dnnwrap.runtime import Runtime


class ConvModule(Module):
    """One convolution with its bias and activation."""

    def __init__(
        self,
        conv: Conv,
        weight_axes: str,
        bias: object,
        activation: object,
        dtype: object,
        runtime: Runtime,
        rank: int | None = None,
    ) -> None:
        super().__init__(dtype, runtime, rank)
        self.op = conv
        self.activation = geometry.parse_activation(activation)
        shape = tuple(conv.weight_shape["NHWC".index(axis)] for axis in weight_axes)
        self._weights["weight"] = Weight(weight_axes, shape, self.dtype, may_be_folded=True)
        if checks.boolean("bias", bias):
            self._weights["bias"] = Weight(
                "C", (conv.out_channels,), self.dtype, may_be_folded=True
            )

    def add_to(self, graph: Graph, name: str, x: Value, residual: Value | None = None) -> Value:
        x, conv = self._padded(graph, name, x)
        constants = {key: weight.constant for key, weight in self._weights.items()}
        operands = (x, constants["weight"], constants.get("bias"), residual)
        return geometry.add_conv(graph, name, conv, operands, self.activation)

    def _padded(self, graph: Graph, name: str, x: Value) -> tuple[Value, Conv]:
        return x, self.op

    def _repr_with(self, *arguments: object) -> str:
        rest = f"bias={'bias' in self._weights}, activation={self.activation!r}"
        described = ", ".join(map(str, (self.op.in_channels, self.op.out_channels, *arguments)))
        return f"{type(self).__name__}({described}, {rest}, dtype={self.dtype.name!r})"


class _ConvNd(ConvModule):
    _SPACE: ClassVar[Space]
    _may_lack_batch = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Ints,
        stride: Ints = 1,
        padding: Padding = 0,
        dilation: Ints = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: object = None,
        dtype: object = None,
        *,
        activation: geometry.AnyActivation = None,
        layout: str = "NCHW",
        out_layout: str | None = None,
        weight_layout: str = "OIHW",
        accumulate: object = None,
        runtime: Runtime | None = None,
    ) -> None:
        space = self._SPACE
        with checks.blamed(type(self).__name__):
            self.padding_mode = geometry.parse_padding_mode("padding_mode", padding_mode)
            conv = geometry.parse_conv(
                space.rank,
                in_channels,
                out_channels,
                kernel_size,
                stride,
                padding,
                dilation,
                groups,
            )
            conv = geometry.accumulating(conv, accumulate, dtypes.parse(dtype))
            self._io_specs = space.io_specs(layout, out_layout, conv.in_channels)
            axes, chosen = space.weight_axes(weight_layout), runtimes.choose(runtime, device)
            super().__init__(conv, axes, bias, activation, dtype, chosen, space.rank + 2)
        windows = conv.windows()[: space.rank]
        self.in_channels, self.out_channels = conv.in_channels, conv.out_channels
        self.kernel_size, self.stride, self.padding, self.dilation = geometry.sizes(windows)
        self.groups = conv.groups

    def io_specs(self, rank: int) -> tuple[IOSpec, IOSpec]:
        return self._io_specs

    def _padded(self, graph: Graph, name: str, x: Value) -> tuple[Value, Conv]:
        windows = self.op.windows()
        if self.padding_mode == "zeros" or not any(each.is_padded for each in windows):
            return x, self.op
        along, across = (padding_ops.Padding(each.before, each.after) for each in windows)
        pad = padding_ops.Pad(along, across, self.padding_mode)
        rows, columns = (replace(each, before=0, after=0) for each in windows)
        return graph.add(name, pad, x), replace(self.op, rows=rows, columns=columns)

    def __repr__(self) -> str:
        names = ("kernel_size", "stride", "padding", "dilation", "groups")
        mode = [f"padding_mode={self.padding_mode!r}"] * (self.padding_mode != "zeros")
        narrow = ["accumulate='float16'"] * self.op.may_sum_in_float16
        return self._repr_with(*(f"{name}={getattr(self, name)}" for name in names), *mode, *narrow)


class Conv2d(_ConvNd):
    """activation(conv(x) + bias + residual) in two dimensions. See docs/layers.md."""

    _SPACE = geometry.PLANE


class Conv1d(_ConvNd):
    """activation(conv(x) + bias + residual) in one dimension. See docs/layers.md."""

    _SPACE = geometry.LINE
