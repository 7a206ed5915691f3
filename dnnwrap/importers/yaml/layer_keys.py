"""The type and the keys that describe a layer in a model file: the inverse of layer_types."""

from collections.abc import Sequence
from typing import Any

from dnnwrap.base.errors import InputError
from dnnwrap.importers.yaml.layer_types import Frame
from dnnwrap.nn.layer import Layer
from dnnwrap.nn.layers import activations, branches, frames, norms, padding, pooling
from dnnwrap.nn.layers.conv import Conv1d, Conv2d
from dnnwrap.nn.layers.conv_transpose import ConvTranspose1d, ConvTranspose2d
from dnnwrap.nn.layers.formula import Formula
from dnnwrap.nn.layers.linear import Linear
from dnnwrap.nn.layers.op_module import OpModule
from dnnwrap.ops.padding import Pad

Keys = dict[str, Any]

_NO_WINDOW = {"kernel_size": 1, "stride": 1, "padding": (0, 0), "dilation": 1, "output_padding": 0}
_DEFAULTS = {
    **{"padding": 0, "dilation": 1, "output_padding": 0, "multiple": 1, "crop": 0, "groups": 1},
    **{"padding_mode": "zeros", "mode": "zeros", "activation": None, "divisor_override": None},
    **dict.fromkeys(("bias", "affine", "elementwise_affine", "count_include_pad"), True),
    **dict.fromkeys(("ceil_mode", "shared", "log_scale"), False),
    **{"key": "weight", "correction": 0, "min_variance": 0},
}
_USUAL_EPS = {"batch_norm": 1e-5, "group_norm": 1e-5, "layer_norm": 1e-5, "rms_norm": None}


def described(layer: Layer, x: Frame) -> tuple[str, Keys]:
    """Without the keys that have their defaults."""
    kind, keys = _described(layer, x)
    keys.setdefault("activation", getattr(layer, "activation", None))
    stride = keys.get("kernel_size") if "pool" in kind else 1
    defaults = {**_DEFAULTS, "stride": stride, "eps": _USUAL_EPS.get(kind, 0)}
    keys = {k: v for k, v in keys.items() if k not in defaults or v != defaults[k]}
    return kind, ({"padding": 0} | keys if kind == "pad" and keys.keys() <= {"mode"} else keys)


def _described(layer: Layer, x: Frame) -> tuple[str, Keys]:
    weights = layer.weights()
    bias, is_affine = {"bias": "bias" in weights}, "weight" in weights
    affine_bias = bias if is_affine else {}
    shared = {"shared": x.channels > 1 and all(each.shape == (1,) for each in weights.values())}
    match layer:
        case Conv1d() | Conv2d() if layer.op.may_sum_in_float16:
            raise InputError("a model file has no accumulate. Make the layer without it.")
        case Conv1d() | Conv2d() | ConvTranspose1d() | ConvTranspose2d():
            kind = "conv" if isinstance(layer, Conv1d | Conv2d) else "conv_transpose"
            kind, keys = _windowed(kind, layer, x, "groups", "padding_mode")
            return kind, {"out_channels": layer.out_channels, **keys, **bias}
        case Linear() if (x.frequencies or 1) > 1:
            return "conv2d", {"out_channels": layer.out_features, "kernel_size": 1, **bias}
        case Linear():
            return "linear", {"out_features": layer.out_features, **bias}
        case pooling.MaxPool1d() | pooling.MaxPool2d():
            return _windowed("max_pool", layer, x, "ceil_mode")
        case pooling.AvgPool1d() | pooling.AvgPool2d():
            others = "ceil_mode", "count_include_pad", "divisor_override"
            return _windowed("avg_pool", layer, x, *others)
        case padding.Resize(_op=op) | OpModule(op=Pad() as op):
            return _pad(op, x)
        case norms.BatchNorm1d() | norms.BatchNorm2d():
            return "batch_norm", {"eps": layer.eps, "affine": is_affine, **affine_bias}
        case norms.GroupNorm():
            keys = {"num_groups": layer.num_groups, "eps": layer.eps, "affine": is_affine}
            return "group_norm", keys | affine_bias
        case norms.LayerNorm():
            return "layer_norm", {"eps": layer.eps, "elementwise_affine": is_affine, **affine_bias}
        case norms.RMSNorm():
            return "rms_norm", {"eps": layer.eps, "elementwise_affine": is_affine}
        case norms.BiasNorm():
            return "bias_norm", {}
        case pooling.GLU():
            return "glu", {}
        case frames.Activation():
            return "activation", {"activation": layer._name}
        case activations.LeakyReLU():
            return "leaky_relu", {"negative_slope": layer._slope}
        case activations.PReLU():
            return "prelu", shared
        case activations.Scale():
            return "scale", {"key": next(iter(weights)), **shared}
        case activations.Snake():
            return "snake_beta" if "beta" in weights else "snake", {"log_scale": layer._is_log}
        case Formula():
            return "formula", {"formula": layer.formula}
        case branches.Combine():
            return layer._how, {}
        case branches.Concat():
            return "concat", {}
        case branches.Slice():
            return "slice", {"channels": [layer._op.start, layer._op.stop]}
        case branches.StatsPool(_has=(has_mean, True), _floors=(eps, least)):
            keys = {"correction": layer._correction, "eps": eps, "min_variance": least}
            return "stats_pool" if has_mean else "std_pool", keys
        case branches.StatsPool():
            return "mean_pool", {}
        case frames.Flatten() | frames.Normalize() | frames.Standardize():
            return type(layer).__name__.lower(), {}
        case frames.Positions():
            return "positions", {"count": layer._op.count}
    raise InputError(f"a model file has no type for a {type(layer).__name__}. Pickle the model.")


def _windowed(kind: str, layer: Any, x: Frame, *others: str) -> tuple[str, Keys]:
    """In the rank that these frames take, which need not be the layer's."""
    rank = len(layer.kernel_size)
    if x.type.is_ragged and (x.is_flat or x.type.columns != 1):
        rank = 2 - x.is_flat
    keys = {
        key: _by_axis(getattr(layer, key), nothing, rank, x)
        for key, nothing in _NO_WINDOW.items()
        if hasattr(layer, key)
    }
    return f"{kind}{rank}d", keys | {k: getattr(layer, k) for k in others if hasattr(layer, k)}


def _pad(op: Pad, x: Frame) -> tuple[str, Keys]:
    axes, rank = (op.rows, op.columns), 2 - x.is_flat
    keys = {"multiple": _by_axis([each.multiple for each in axes], 1, rank, x), "mode": op.mode}
    for key, sign in (("crop", -1), ("padding", 1)):
        sides = [(max(sign * each.before, 0), max(sign * each.after, 0)) for each in axes]
        keys = {key: _by_axis(sides, (0, 0), rank, x), **keys}
    return "crop" if op.label == "crop" else "pad", keys


def _by_axis(values: Sequence[Any], nothing: object, rank: int, x: Frame) -> Any:
    """In its shortest spelling. `nothing` is the value for an axis that the layer leaves alone."""
    along, across, *_ = *values, nothing
    if rank == 1 and across != nothing:
        raise InputError(
            "it works across frequencies, but its frames have none, which a model file cannot say. "
            "Give the input a freq axis."
        )
    along, across = (v[0] if isinstance(v, tuple) and v[0] == v[1] else v for v in (along, across))
    if rank == 1 or (along == across and isinstance(along, int)):
        return along
    return [across, along] if x.is_freq_first else [along, across]
