"""Convolutions, dense layers and pools."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from dnnwrap.importers.building.builder import Builder
from dnnwrap.importers.building.tensors import Constant, Step, Tensor, Unsupported
from dnnwrap.ir.window import Window
from dnnwrap.nn.layers import pooling
from dnnwrap.nn.layers.conv import Conv1d, Conv2d
from dnnwrap.nn.layers.conv_transpose import ConvTranspose1d, ConvTranspose2d
from dnnwrap.nn.layers.linear import Linear

Sides = tuple[int, int, int]  # before, after, and a multiple

_NO_SIDES = (0, 0, 1)
_POOLS = {
    "max": (pooling.MaxPool1d, pooling.MaxPool2d),
    "avg": (pooling.AvgPool1d, pooling.AvgPool2d),
}


@dataclass(frozen=True)
class _Conv:
    """With its windows and its weight on our axes."""

    windows: tuple[Window, ...]
    groups: int
    weight: Constant
    bias: Constant | None
    output_padding: tuple[int, ...] | None  # of a transposed one

    def added(self, b: Builder, x: Step) -> Step:
        options = _options(self.windows) | {"groups": self.groups, "bias": self.bias is not None}
        first, second = self.weight.shape[:2]
        kinds: tuple[Any, ...] = Conv1d, Conv2d
        channels = second * self.groups, first
        if self.output_padding is not None:
            kinds, channels = (ConvTranspose1d, ConvTranspose2d), channels[::-1]
            options["output_padding"] = self.output_padding
        layer = kinds[len(self.windows) - 1](*channels, dtype=b.dtype, **options)
        return b.add("conv", (x, self), layer, x, weight=self.weight, bias=self.bias)


def conv(
    b: Builder,
    x: Tensor,
    weight: Constant,
    bias: Constant | None,
    windows: Sequence[Window],
    groups: int,
    output_padding: Sequence[int] | None = None,
) -> Tensor:
    """On (batch, channels, ...). With `output_padding` it is transposed."""
    x, axes, order = _spatial(b, x, windows)
    others = [dim for dim in range(len(windows)) if dim not in order]
    moved = (0, 1, *(2 + dim for dim in (*order, *others)))
    shape = [weight.shape[dim] for dim in moved[: 2 + len(order)]]
    layer = _Conv(
        tuple(windows[dim] for dim in order),
        groups,
        weight.mapped(lambda w: w.transpose(moved).reshape(shape), *shape),
        bias,
        None if output_padding is None else tuple(output_padding[dim] for dim in order),
    )
    step = x.step
    match step:
        case Step("pad", (source, (before, after, multiple), columns, "zeros")):
            rows = layer.windows[0]
            # A last window that holds only the added zeros is never whole, so all may be added.
            is_free = rows.stride == multiple and not rows.extent % multiple and not rows.is_padded
            if is_free and min(before, after) >= 0 and columns == _NO_SIDES and not output_padding:
                rows = replace(rows, before=before, after=after + multiple - 1)
                step, layer = source, replace(layer, windows=(rows, *layer.windows[1:]))
    return b.tensor(layer.added(b, step), axes)


def cropped(b: Builder, step: Step, rows: Sides, columns: Sides) -> Step | None:
    """A convolution that leaves out what a crop of its result would."""
    if step.op != "conv" or columns != _NO_SIDES or max(rows[:2]) > 0 or rows[2] > 1:
        return None
    x, layer = step.operands
    window, *others = layer.windows
    factor = window.stride if layer.output_padding is None else -1
    before, after = window.before + factor * rows[0], window.after + factor * rows[1]
    if min(before, after) < 0:
        return None
    return replace(layer, windows=(replace(window, before=before, after=after), *others)).added(
        b, x
    )


def linear(b: Builder, x: Tensor, weight: Constant, bias: Constant | None) -> Tensor:
    """On the last axis, with a weight of (outputs, inputs)."""
    if len(weight.shape) != 2 or (bias and bias.shape != weight.shape[:1]):
        raise Unsupported("its weight is not a matrix, or its bias not a vector")
    outputs, inputs = weight.shape
    if x.axes[-1] == "WC":  # we flatten the other way round
        channels = x.channels
        weight = weight.mapped(lambda w: w.reshape(outputs, -1, channels).mT.reshape(outputs, -1))
        x = replace(x, axes=(*x.axes[:-1], "CW"))
    x = b.along_channels(x, -1)
    if x.step.is_flat or not isinstance(x.step.type.columns, int):
        step = _dense(b, x.step, weight, bias)
    else:
        shape = outputs, inputs, 1, 1
        weight = weight.mapped(lambda w: w.reshape(shape), *shape)
        step = _Conv((Window(), Window()), 1, weight, bias, None).added(b, x.step)
    return b.tensor(step, (*x.axes[:-1], "C"))


def with_bias(b: Builder, step: Step, bias: Constant) -> Step | None:
    """A convolution or a dense layer that has none, made again with one."""
    if step.op not in ("conv", "linear") or "bias" in step.weights:
        return None
    if step.op == "linear":
        return _dense(b, step.inputs[0], step.weights["weight"], bias)
    x, layer = step.operands
    return replace(layer, bias=bias).added(b, x)


def _dense(b: Builder, x: Step, weight: Constant, bias: Constant | None) -> Step:
    outputs, inputs = weight.shape
    layer = Linear(inputs, outputs, bias is not None, dtype=b.dtype)
    return b.add("linear", (), layer, x, weight=weight, bias=bias)


def pool(b: Builder, x: Tensor, kind: str, windows: Sequence[Window], **options: Any) -> Tensor:
    """`kind` is "max" or "avg", and the options are those of its layer."""
    x, axes, order = _spatial(b, x, windows)
    options |= _options([windows[dim] for dim in order])
    if kind == "avg":
        del options["dilation"]
    layer = _POOLS[kind][len(order) - 1](dtype=b.dtype, **options)
    return b.tensor(b.add(f"{kind}_pool", (), layer, x.step), axes)


def _spatial(
    b: Builder, x: Tensor, windows: Sequence[Window]
) -> tuple[Tensor, tuple[str, ...], list[int]]:
    """The tensor, its result's axes, and which windows move along our rows and our columns."""
    if len(x.axes) != 2 + len(windows) or len(windows) > 2:
        raise Unsupported("it is not on a batch in one or two dimensions")
    if x.step.is_flat and not x.axes[1] and "C" in x.axes[2:]:
        raise Unsupported("it moves along an axis that an earlier op has taken for channels")
    x = b.along_channels(x, 1)
    if len(windows) == 1 and "W" not in x.axes:
        x = b.flattened(x)
    batch, _, *given = x.axes
    is_swapped = len(given) == 2 and (given[0] == "W" or given[1] == "H")
    letters = "WH" if is_swapped else "HW"[: len(given)]
    if any(axis not in own for axis, own in zip((batch, *given), "N" + letters, strict=True)):
        raise Unsupported("it does not move along time")
    order = [letters.index(letter) for letter in sorted(letters)]
    if x.step.is_flat and len(order) == 2 and windows[order.pop()] != Window():
        raise Unsupported("it moves along an axis of size one")
    return x, ("N", "C", *letters), order


def _options(windows: Sequence[Window]) -> dict[str, Any]:
    return {
        "kernel_size": [each.size for each in windows],
        "stride": [each.stride for each in windows],
        "padding": [(each.before, each.after) for each in windows],
        "dilation": [each.dilation for each in windows],
    }
