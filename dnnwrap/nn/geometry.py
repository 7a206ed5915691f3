"""Layers' arguments, as PyTorch spells them, checked and turned into graph terms."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dnnwrap.base import checks, dtypes
from dnnwrap.base.dtypes import DType
from dnnwrap.base.errors import InputError
from dnnwrap.ir.graph import Graph, Value
from dnnwrap.ir.window import Window
from dnnwrap.lowering.io_spec import IOSpec
from dnnwrap.nn.elementwise import Elementwise
from dnnwrap.ops.activations import ACTIVATIONS
from dnnwrap.ops.conv import Conv
from dnnwrap.ops.padding import MODES
from dnnwrap.ops.pointwise import Activation, Add, Bias

Ints = int | Sequence[int]
Padding = str | int | Sequence[int | Sequence[int]]
AnyActivation = str | Elementwise | None

ACTIVATION_NAMES = (*ACTIVATIONS, "swish", "identity", "none")
_MOST_INT8_PRODUCTS = (2**31 - 1) // 128**2


@dataclass(frozen=True)
class Space:
    """One or two dimensions. A layout maps its name to the graph's axes; 1-D runs along rows."""

    rank: int
    layouts: Mapping[str, str]
    weight_layouts: Mapping[str, str]
    axis_names: Mapping[str, str]

    def io_specs(
        self, layout: object, out_layout: object, channels: int | None
    ) -> tuple[IOSpec, IOSpec]:
        source = self._axes("layout", layout, self.layouts)
        result = (
            source if out_layout is None else self._axes("out_layout", out_layout, self.layouts)
        )
        in_memory = "NHWC" if out_layout is None else result
        return (
            IOSpec("input", source, self._names(source), channels),
            IOSpec("output", result, self._names(result), memory_format=in_memory),
        )

    def weight_axes(self, weight_layout: object) -> str:
        return self._axes("weight_layout", weight_layout, self.weight_layouts)

    def transposed_weight_axes(self, weight_layout: object) -> str:
        """A transposed convolution's weight has the input's channels where another has its own."""
        swapped = {
            k.translate(str.maketrans("IO", "OI")): v for k, v in self.weight_layouts.items()
        }
        return self._axes("weight_layout", weight_layout, swapped)

    def _axes(self, name: str, layout: object, table: Mapping[str, str]) -> str:
        return table[checks.choice(name, layout, table)]

    def _names(self, axes: str) -> tuple[str, ...]:
        return tuple(self.axis_names[axis] for axis in axes)


PLANE = Space(
    2,
    {"NCHW": "NCHW", "NHWC": "NHWC"},
    {"OIHW": "NCHW", "OHWI": "NHWC", "HWIO": "HWCN", "OIWH": "NCWH"},
    {"N": "batch", "C": "channels", "H": "height", "W": "width"},
)
# The 2-D names serve here too, so that one setting can go to both kinds of layer.
LINE = Space(
    1,
    {"NCL": "NCH", "NLC": "NHC", "NCW": "NCH", "NWC": "NHC", "NCHW": "NCH", "NHWC": "NHC"},
    {"OIL": "NCH", "OLI": "NHC", "LIO": "HCN", "OIW": "NCH", "OWI": "NHC", "WIO": "HCN"}
    | {"OIHW": "NCH", "OHWI": "NHC", "HWIO": "HCN"},
    {"N": "batch", "C": "channels", "H": "length"},
)


_CHANNELS_FIRST = {2: "NC", 3: "NCH", 4: "NCHW"}
_CHANNELS_LAST = {1: "C", 2: "NC", 3: "NHC", 4: "NHWC"}


def is_channels_last(layout: object) -> bool:
    """For a layer that takes several ranks, this is all that a layout says."""
    return LINE.layouts[checks.choice("layout", layout, LINE.layouts)].endswith("C")


def io_specs_of_any_rank(
    layer: str, rank: int, channels_last: bool, channels: int | None
) -> tuple[IOSpec, IOSpec]:
    by_rank = _CHANNELS_LAST if channels_last else _CHANNELS_FIRST
    if rank not in by_rank:
        raise InputError(
            f"{layer}: the input has {rank} axes, but must have {min(by_rank)} to 4. Reshape it."
        )
    axes = by_rank[rank]
    names = tuple("channels" if axis == "C" else "*" for axis in axes)
    return IOSpec("input", axes, names, channels), IOSpec("output", axes, names)


def parse_conv(
    rank: int,
    in_channels: object,
    out_channels: object,
    kernel_size: object,
    stride: object,
    padding: object,
    dilation: object,
    groups: object,
) -> Conv:
    group_count = checks.integer("groups", groups)
    channels = []
    for name, value in (("in_channels", in_channels), ("out_channels", out_channels)):
        channels.append(checks.integer(name, value))
        if channels[-1] % group_count:
            raise InputError(f"{name} ({value}) must be a multiple of groups ({groups}).")
    rows, columns = parse_windows(rank, kernel_size, stride, padding, dilation)
    return Conv(channels[0], channels[1], rows, columns, group_count)


def accumulating(conv: Conv, accumulate: object, dtype: DType) -> Conv:
    """The convolution, with its sums no narrower than `accumulate`."""
    usual = dtypes.INT32 if dtype == dtypes.INT8 else dtypes.FLOAT32
    name = usual.name if accumulate is None else dtypes.name_of(accumulate)
    allowed = [usual.name, *["float16"] * (dtype == dtypes.FLOAT16)]
    if name not in allowed:
        raise InputError(
            f"accumulate={accumulate!r} does not go with {dtype}, which is summed in "
            f"{' or '.join(allowed)}. Leave it out."
        )
    return replace(conv, may_sum_in_float16=name == "float16")


def parse_windows(
    rank: int, kernel_size: object, stride: object, padding: object, dilation: object
) -> tuple[Window, Window]:
    kernel = for_each_axis("kernel_size", kernel_size, rank)
    strides = for_each_axis("stride", stride, rank)
    dilations = for_each_axis("dilation", dilation, rank)
    bare = [Window(*each) for each in zip(kernel, strides, dilations, strict=True)]
    windows = [
        Window(window.size, window.stride, window.dilation, *pads)
        for window, pads in zip(bare, _pads(padding, bare), strict=True)
    ]
    return windows[0], windows[1] if rank == 2 else Window()


def sizes(windows: Sequence[Window]) -> tuple[tuple[Any, ...], ...]:
    """kernel_size, stride, padding and dilation, as a layer shows them."""
    by_axis = ((w.size, w.stride, (w.before, w.after), w.dilation) for w in windows)
    return tuple(zip(*by_axis, strict=True))


def parse_activation(activation: object) -> AnyActivation:
    if activation is None:
        return None
    if isinstance(activation, Elementwise):
        function = activation.function
        if (function.inputs, function.outputs) != (1, 1):
            raise InputError(
                f"an activation has one input and one output, but {function} has "
                f"{function.inputs} and {function.outputs}. Give its scalars defaults."
            )
        return activation
    name = checks.choice("activation", activation, ACTIVATION_NAMES)
    return {"swish": "silu", "identity": None, "none": None}.get(name, name)


def check_is_exact(conv: Conv, activation: AnyActivation) -> None:
    if activation not in (None, "relu"):
        raise InputError(
            f"activation={activation!r} has no integer result. With int8, use 'relu' or None."
        )
    if conv.fan_in > _MOST_INT8_PRODUCTS:
        raise InputError(
            f"each output sums {conv.fan_in} products, but int32 is sure to hold only "
            f"{_MOST_INT8_PRODUCTS}. Split the input channels."
        )


def add_conv(
    graph: Graph,
    layer: str,
    conv: Conv,
    operands: tuple[Value, Value | None, Value | None, Value | None],
    activation: AnyActivation,
) -> Value:
    """activation(conv(x, weight) + bias + residual), of those four. The weight may be unloaded."""
    x, weight, bias, residual = operands
    y = graph.add(layer, conv, x, weight)
    if bias:
        y = graph.add(layer, Bias(), y, bias)
    return add_epilogue(graph, layer, y, residual, activation)


def add_epilogue(
    graph: Graph, layer: str, y: Value, residual: Value | None, activation: AnyActivation
) -> Value:
    if residual:
        y = graph.add(layer, Add(), y, residual)
    named = activation.function if isinstance(activation, Elementwise) else activation
    return graph.add(layer, Activation(named), y) if named else y


def for_each_axis(name: str, value: object, rank: int, least: int = 1) -> list[int]:
    values = list(value) if isinstance(value, list | tuple) else [value]
    if len(values) not in (1, rank):
        raise InputError(f"{name} must be an integer or {rank} of them, not {value!r}.")
    return [checks.integer(name, each, least) for each in values] * (rank // len(values))


def parse_padding_mode(name: str, mode: object) -> str:
    if mode == "circular":
        raise InputError(
            f"{name}='circular' is not supported, since an item's first output would wait for its "
            "end. Pad the input yourself, and pass padding=0."
        )
    return checks.choice(name, mode, MODES)


def _pads(padding: object, windows: Sequence[Window]) -> list[tuple[int, int]]:
    rank = len(windows)
    if isinstance(padding, str):
        if checks.choice("padding", padding, ("same", "valid")) == "valid":
            return [(0, 0)] * rank
        if any(window.stride > 1 for window in windows):
            raise InputError(
                "padding='same' needs stride 1, since frameworks disagree on what it means with "
                "a larger one. Give a (before, after) pair for each axis."
            )
        return [((window.extent - 1) // 2, window.extent // 2) for window in windows]
    axes = list(padding) if isinstance(padding, list | tuple) else [padding]
    if rank == 1 and len(axes) == 2:
        axes = [axes]
    pairs = [axis if isinstance(axis, list | tuple) else (axis, axis) for axis in axes]
    if len(pairs) not in (1, rank) or any(len(pair) != 2 for pair in pairs):
        raise InputError(
            "padding must be an integer, 'same', 'valid', or one integer or (before, after) pair "
            f"for each of {rank} axes, not {padding!r}."
        )
    checked = [(checks.integer("padding", a, 0), checks.integer("padding", b, 0)) for a, b in pairs]
    return checked * (rank // len(checked))
