"""The layer types of a model file: their keys, and the layer that each makes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from dnnwrap.base import checks
from dnnwrap.base.dtypes import DType
from dnnwrap.base.errors import InputError
from dnnwrap.ir.types import TensorType
from dnnwrap.nn import geometry
from dnnwrap.nn.layer import Layer
from dnnwrap.nn.layers import frames
from dnnwrap.nn.layers.conv import Conv1d, Conv2d
from dnnwrap.nn.layers.linear import Linear
from dnnwrap.nn.layers.norms import BatchNorm2d, GroupNorm, LayerNorm
from dnnwrap.nn.layers.pooling import (
    GLU,
    AvgPool1d,
    AvgPool2d,
    MaxPool1d,
    MaxPool2d,
    ZeroPad1d,
    ZeroPad2d,
)

_BY_AXIS = ("kernel_size", "stride", "padding", "dilation")


@dataclass(frozen=True)
class Frame:
    """What a layer receives."""

    type: TensorType
    is_flat: bool  # it has no second axis
    is_freq_first: bool  # in the kernels of the checkpoint, and in the file's pairs

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def frequencies(self) -> int | None:
        """None where there are none, as in an image, whose width is free."""
        columns = self.type.columns
        return columns if isinstance(columns, int) and not self.is_flat else None

    @property
    def channels(self) -> int:
        assert self.type.channels is not None
        return self.type.channels


def _conv2d(frame: Frame, **options: Any) -> Layer:
    layout = "OIWH" if frame.is_freq_first else "OIHW"
    options = _time_first(frame, "conv2d", options)
    return Conv2d(frame.channels, dtype=frame.dtype, weight_layout=layout, **options)


def _conv1d(frame: Frame, **options: Any) -> Layer:
    _require_flat(frame, "conv1d")
    return Conv1d(frame.channels, dtype=frame.dtype, **options)


def _linear(frame: Frame, **options: Any) -> Layer:
    if frame.frequencies is not None:  # in an image, it works on each pixel
        _require_flat(frame, "linear")
    return Linear(frame.channels, dtype=frame.dtype, **options)


def _batch_norm(frame: Frame, **options: Any) -> Layer:
    return BatchNorm2d(frame.channels, dtype=frame.dtype, **options)


def _group_norm(frame: Frame, **options: Any) -> Layer:
    return GroupNorm(num_channels=frame.channels, dtype=frame.dtype, **options)


def _layer_norm(frame: Frame, **options: Any) -> Layer:
    return LayerNorm(frame.channels, dtype=frame.dtype, **options)


def _pool2d(kind: str, layer: Callable[..., Layer], frame: Frame, **options: Any) -> Layer:
    return layer(dtype=frame.dtype, **_time_first(frame, kind, options))


def _pool1d(kind: str, layer: Callable[..., Layer], frame: Frame, **options: Any) -> Layer:
    _require_flat(frame, kind)
    return layer(dtype=frame.dtype, **options)


def _pad(frame: Frame, **options: Any) -> Layer:
    if isinstance(options["padding"], str):
        raise InputError(f"padding must be numbers here, not {options['padding']!r}.")
    padding = (options if frame.is_flat else _time_first(frame, "pad", options))["padding"]
    rows, columns = geometry.parse_windows(1 if frame.is_flat else 2, 1, 1, padding, 1)
    if frame.is_flat:
        return ZeroPad1d((rows.before, rows.after), dtype=frame.dtype)
    return ZeroPad2d((columns.before, columns.after, rows.before, rows.after), dtype=frame.dtype)


def _flatten(frame: Frame) -> Layer:
    if frame.frequencies is None:
        raise InputError("flatten needs a freq axis, and there is none here. Remove the layer.")
    return frames.Flatten(frame.frequencies, frame.dtype)


def _normalize(frame: Frame) -> Layer:
    if frame.is_flat:
        return frames.Normalize("C", frame.channels, frame.dtype)
    if frame.channels > 1 or frame.frequencies is None:
        raise InputError("normalize needs frames with one axis: frequencies or channels, not both.")
    return frames.Normalize("W", frame.frequencies, frame.dtype)


def _positions(frame: Frame, count: object) -> Layer:
    _require_flat(frame, "positions")
    return frames.Positions(checks.integer("count", count), frame.channels, frame.dtype)


def _require_flat(frame: Frame, kind: str) -> None:
    if not frame.is_flat:
        cure = "Put a flatten first" if frame.frequencies else "An image takes only 2-D layers"
        raise InputError(f"{kind} needs frames without a freq or width axis. {cure}.")


def _time_first(frame: Frame, kind: str, options: dict[str, Any]) -> dict[str, Any]:
    if frame.is_flat:
        raise InputError(
            f"{kind} needs a freq or width axis, and there is none here. "
            f"Use {kind.replace('2d', '1d')}."
        )
    return options | {
        key: value[::-1]
        for key, value in options.items()
        if frame.is_freq_first and key in _BY_AXIS and isinstance(value, list | tuple)
    }


class LayerType(NamedTuple):
    build: Callable[..., Layer]
    required: tuple[str, ...]
    others: tuple[str, ...] = ()


_CONV_KEYS = (
    ("name", "out_channels", "kernel_size"),
    ("stride", "padding", "dilation", "groups", "bias", "activation"),
)
_NORM_KEYS = ("eps", "affine", "bias", "activation")
_POOL_KEYS = ("name", "stride", "padding", "ceil_mode", "activation")
_MAX_KEYS = ("kernel_size",), (*_POOL_KEYS, "dilation")
_AVG_KEYS = ("kernel_size",), (*_POOL_KEYS, "count_include_pad", "divisor_override")

TYPES = {
    "conv2d": LayerType(_conv2d, *_CONV_KEYS),
    "conv1d": LayerType(_conv1d, *_CONV_KEYS),
    "linear": LayerType(_linear, ("name", "out_features"), ("bias", "activation")),
    "batch_norm": LayerType(_batch_norm, ("name",), _NORM_KEYS),
    "group_norm": LayerType(_group_norm, ("name", "num_groups"), _NORM_KEYS),
    "layer_norm": LayerType(
        _layer_norm, ("name",), ("eps", "elementwise_affine", "bias", "activation")
    ),
    "glu": LayerType(lambda frame: GLU(dtype=frame.dtype), (), ("name",)),
    "activation": LayerType(
        lambda frame, activation: frames.Activation(activation, frame.dtype),
        ("activation",),
        ("name",),
    ),
    "max_pool2d": LayerType(partial(_pool2d, "max_pool2d", MaxPool2d), *_MAX_KEYS),
    "max_pool1d": LayerType(partial(_pool1d, "max_pool1d", MaxPool1d), *_MAX_KEYS),
    "avg_pool2d": LayerType(partial(_pool2d, "avg_pool2d", AvgPool2d), *_AVG_KEYS),
    "avg_pool1d": LayerType(partial(_pool1d, "avg_pool1d", AvgPool1d), *_AVG_KEYS),
    "pad": LayerType(_pad, ("padding",), ("name",)),
    "flatten": LayerType(_flatten, (), ("name",)),
    "normalize": LayerType(_normalize, ("name",), ("optional",)),
    "positions": LayerType(_positions, ("name", "count")),
}
