"""Norms, and the other layers that work along the channels."""

import numpy as np

from dnnwrap.importers.building.builder import Builder
from dnnwrap.importers.building.tensors import Constant, Step, Tensor, Unsupported
from dnnwrap.nn.layer import Layer
from dnnwrap.nn.layers import norms, pooling

Maybe = Constant | None


def batch_norm(
    b: Builder, x: Tensor, weight: Maybe, bias: Maybe, mean: Constant, var: Constant, eps: float
) -> Tensor:
    x, weight = b.along_channels(x, 1), _scale(weight, bias)
    affine = weight is not None
    layer = norms.BatchNorm2d(x.channels, eps, affine=affine, bias=bool(bias), dtype=b.dtype)
    return _added(b, x, layer, weight=weight, bias=bias, running_mean=mean, running_var=var)


def group_norm(
    b: Builder, x: Tensor, groups: int, weight: Maybe, bias: Maybe, eps: float
) -> Tensor:
    x, weight = b.along_channels(x, 1), _scale(weight, bias)
    if x.axes[0] != "N" * ("N" in x.letters):
        raise Unsupported("it normalizes over something other than an item")
    layer = norms.GroupNorm(groups, x.channels, eps, bool(weight), bias=bool(bias), dtype=b.dtype)
    return _added(b, x, layer, weight=weight, bias=bias)


def layer_norm(b: Builder, x: Tensor, weight: Maybe, bias: Maybe, eps: float) -> Tensor:
    """Over the last axis."""
    x, weight = b.along_channels(x, -1), _scale(weight, bias)
    layer = norms.LayerNorm(x.channels, eps, bool(weight), bool(bias), dtype=b.dtype)
    return _added(b, x, layer, weight=weight, bias=bias)


def rms_norm(b: Builder, x: Tensor, weight: Maybe, eps: float | None) -> Tensor:
    """Over the last axis."""
    x = b.along_channels(x, -1)
    return _added(b, x, norms.RMSNorm(x.channels, eps, bool(weight), dtype=b.dtype), weight=weight)


def glu(b: Builder, x: Tensor, dim: int) -> Tensor:
    return _added(b, b.along_channels(x, dim), pooling.GLU(dtype=b.dtype))


def with_affine(b: Builder, step: Step, op: str, given: Constant) -> Step | None:
    """A norm made again with the scale ("mul") or the bias ("add") that follows it."""
    weight, bias = (given, None) if op == "mul" else (step.weights.get("weight"), given)
    if "bias" in step.weights or (op == "mul" and step.weights) or not step.inputs:
        return None
    x = b.tensor(step.inputs[0], "NC")  # the norms need no more of its axes
    match step.layer:
        case norms.GroupNorm(num_groups=groups, eps=eps):
            return group_norm(b, x, groups, weight, bias, eps).step
        case norms.LayerNorm(eps=eps):
            return layer_norm(b, x, weight, bias, eps).step
        case norms.RMSNorm(eps=eps) if not bias:
            return rms_norm(b, x, weight, eps).step
    return None


def _scale(weight: Maybe, bias: Maybe) -> Maybe:
    """Our norms have no bias without one."""
    return weight or (bias and bias.mapped(np.ones_like))


def _added(b: Builder, x: Tensor, layer: Layer, **weights: Maybe) -> Tensor:
    return b.tensor(b.add(type(layer).__name__.lower(), (), layer, x.step, **weights), x.axes)
