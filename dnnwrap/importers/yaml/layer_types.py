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
from dnnwrap.nn.layers import activations, branches, frames, padding
from dnnwrap.nn.layers.conv import Conv1d, Conv2d
from dnnwrap.nn.layers.conv_transpose import ConvTranspose1d, ConvTranspose2d
from dnnwrap.nn.layers.formula import Formula
from dnnwrap.nn.layers.linear import Linear
from dnnwrap.nn.layers.norms import BatchNorm2d, BiasNorm, GroupNorm, LayerNorm, RMSNorm
from dnnwrap.nn.layers.pooling import GLU, AvgPool1d, AvgPool2d, MaxPool1d, MaxPool2d

_BY_AXIS = ("kernel_size", "stride", "padding", "dilation", "output_padding", "multiple", "crop")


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
        has_axis = isinstance(columns, int) and not self.is_flat and self.type.is_ragged
        return columns if has_axis else None  # type: ignore[return-value]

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


def _conv_transpose2d(frame: Frame, **options: Any) -> Layer:
    layout = "IOWH" if frame.is_freq_first else "IOHW"
    options = _time_first(frame, "conv_transpose2d", options)
    return ConvTranspose2d(frame.channels, dtype=frame.dtype, weight_layout=layout, **options)


def _conv_transpose1d(frame: Frame, **options: Any) -> Layer:
    _require_flat(frame, "conv_transpose1d")
    return ConvTranspose1d(frame.channels, dtype=frame.dtype, **options)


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


def _pad(frame: Frame, mode: object = "zeros", **options: Any) -> Layer:
    if not options:
        raise InputError("give padding, multiple or both.")
    options = options if frame.is_flat else _time_first(frame, "pad", options)
    sides, crops = (_sides(frame, key, options.get(key, 0)) for key in ("padding", "crop"))
    chosen, rank = geometry.parse_padding_mode("mode", mode), 2 - frame.is_flat
    if "multiple" in options or "crop" in options:
        multiples = (*geometry.for_each_axis("multiple", options.get("multiple", 1), rank), 1)
        axes = [
            (*map(_padded_or_cropped, *pairs), multiple)
            for *pairs, multiple in zip(sides, crops, multiples, strict=False)
        ]
        return padding.Resize(axes, chosen, frame.dtype)
    amounts = [side for pair in reversed(sides[:rank]) for side in pair]
    return _PADS[chosen][rank - 1](amounts, dtype=frame.dtype)


def _padded_or_cropped(added: int, removed: int) -> int:
    if added and removed:
        raise InputError(f"a side has a padding of {added} and a crop of {removed}. Give it one.")
    return added - removed


def _crop(frame: Frame, **options: Any) -> Layer:
    options = options if frame.is_flat else _time_first(frame, "crop", options)
    axes = [(-before, -after, 1) for before, after in _sides(frame, "crop", options["crop"])]
    return padding.Resize(axes, "zeros", frame.dtype)


def _sides(frame: Frame, key: str, amounts: object) -> list[tuple[int, int]]:
    """Before and after, along time and along the other axis."""
    if isinstance(amounts, str):
        raise InputError(f"{key} must be numbers here, not {amounts!r}.")
    return [
        (w.before, w.after) for w in geometry.parse_windows(2 - frame.is_flat, 1, 1, amounts, 1)
    ]


def _slice(frame: Frame, channels: Any) -> Layer:
    if not isinstance(channels, list | tuple) or len(channels) != 2:
        raise InputError(f"channels must be [first, end], not {checks.shown(channels)}.")
    start, stop = (checks.integer("channels", each, least=0) for each in channels)
    if not start < stop <= frame.channels:
        raise InputError(
            f"it receives {frame.channels} channels, and has none from {start} to {stop}."
        )
    return branches.Slice(start, stop, frame.dtype)


def _stats_pool(statistics: tuple[str, ...], frame: Frame, **options: Any) -> Layer:
    return branches.StatsPool(statistics, frame.dtype, **options)


def _snake(has_beta: bool, frame: Frame, log_scale: bool = False) -> Layer:
    return activations.Snake(frame.channels, has_beta, log_scale, frame.dtype)


def _prelu(frame: Frame, shared: object = False) -> Layer:
    return activations.PReLU(_parameters(frame, shared), dtype=frame.dtype)


def _scale(frame: Frame, key: str = "weight", shared: object = False) -> Layer:
    return activations.Scale(key, _parameters(frame, shared), frame.dtype)


def _parameters(frame: Frame, shared: object) -> int:
    return 1 if checks.boolean("shared", shared) else frame.channels


def _standardize(frame: Frame, is_named: bool) -> Layer:
    _require_flat(frame, "standardize")
    return frames.Standardize(frame.channels, is_named, frame.dtype)


def _flatten(frame: Frame) -> Layer:
    if frame.frequencies is None:
        raise InputError("flatten needs a freq axis, and there is none here. Remove the layer.")
    return frames.Flatten(frame.frequencies, frame.dtype)


def _normalize(frame: Frame) -> Layer:
    if frame.is_flat or (frame.frequencies == 1 and frame.channels > 1):
        return frames.Normalize("C", frame.channels, frame.dtype)
    if frame.channels > 1 or frame.frequencies is None:
        raise InputError("normalize needs frames with one axis: frequencies or channels, not both.")
    return frames.Normalize("W", frame.frequencies, frame.dtype)


def _positions(frame: Frame, count: object) -> Layer:
    _require_flat(frame, "positions")
    return frames.Positions(checks.integer("count", count), frame.channels, frame.dtype)


def _require_flat(frame: Frame, kind: str) -> None:
    if frame.type.columns != 1:  # a single frequency is as good as none
        cure = "Put a flatten first" if frame.frequencies else "An image takes only 2-D layers"
        raise InputError(f"{kind} needs frames without a freq or width axis. {cure}.")


def _time_first(frame: Frame, kind: str, options: dict[str, Any]) -> dict[str, Any]:
    if frame.is_flat and frame.type.is_ragged:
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
    ("stride", "padding", "dilation", "groups", "bias", "activation", "padding_mode"),
)
_TRANSPOSED_KEYS = _CONV_KEYS[0], (*_CONV_KEYS[1][:-1], "output_padding")
_STD_KEYS = (), ("name", "logits", "correction", "eps", "min_variance")
_JOIN_KEYS = (), ("name", "inputs", "branches")
_PADS: dict[str, tuple[Callable[..., Layer], ...]] = {
    "zeros": (padding.ZeroPad1d, padding.ZeroPad2d),
    "reflect": (padding.ReflectionPad1d, padding.ReflectionPad2d),
    "replicate": (padding.ReplicationPad1d, padding.ReplicationPad2d),
}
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
    "pad": LayerType(_pad, (), ("name", "padding", "multiple", "mode", "crop")),
    "crop": LayerType(_crop, ("crop",), ("name",)),
    "conv_transpose2d": LayerType(_conv_transpose2d, *_TRANSPOSED_KEYS),
    "conv_transpose1d": LayerType(_conv_transpose1d, *_TRANSPOSED_KEYS),
    "rms_norm": LayerType(
        lambda frame, **options: RMSNorm(frame.channels, dtype=frame.dtype, **options),
        ("name",),
        ("eps", "elementwise_affine", "activation"),
    ),
    "bias_norm": LayerType(lambda frame: BiasNorm(frame.channels, frame.dtype), ("name",)),
    "leaky_relu": LayerType(
        lambda frame, negative_slope: activations.LeakyReLU(negative_slope, frame.dtype),
        ("negative_slope",),
        ("name",),
    ),
    "prelu": LayerType(_prelu, ("name",), ("shared",)),
    "snake": LayerType(partial(_snake, False), ("name",), ("log_scale",)),
    "snake_beta": LayerType(partial(_snake, True), ("name",), ("log_scale",)),
    "scale": LayerType(_scale, ("name",), ("key", "shared")),
    "formula": LayerType(
        lambda frame, formula: Formula(formula, frame.channels, frame.dtype),
        ("formula",),
        ("name", "inputs"),
    ),
    "slice": LayerType(_slice, ("channels",), ("name",)),
    "concat": LayerType(lambda frame: branches.Concat(frame.dtype), *_JOIN_KEYS),
    **{
        how: LayerType(
            partial(lambda how, frame: branches.Combine(how, frame.dtype), how), *_JOIN_KEYS
        )
        for how in ("add", "average", "multiply")
    },
    "mean_pool": LayerType(partial(_stats_pool, ("mean",)), (), ("name", "logits")),
    "std_pool": LayerType(partial(_stats_pool, ("std",)), *_STD_KEYS),
    "stats_pool": LayerType(partial(_stats_pool, ("mean", "std")), *_STD_KEYS),
    "standardize": LayerType(_standardize, (), ("name",)),
    "flatten": LayerType(_flatten, (), ("name",)),
    "normalize": LayerType(_normalize, ("name",), ("optional",)),
    "positions": LayerType(_positions, ("name", "count")),
}
