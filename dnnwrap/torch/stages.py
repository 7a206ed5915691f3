"""PyTorch's layers as dnnwrap's."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from dnnwrap.base.dtypes import DType
from dnnwrap.nn.layer import Layer
from dnnwrap.nn.layers.conv import Conv1d, Conv2d
from dnnwrap.nn.layers.frames import Positions
from dnnwrap.nn.layers.linear import Linear
from dnnwrap.nn.layers.norms import BatchNorm1d, BatchNorm2d, GroupNorm, LayerNorm

Module = Any  # mypy is not shown PyTorch
Tensor = Any

CONVS = {nn.Conv1d: Conv1d, nn.Conv2d: Conv2d}
BATCH_NORMS = {nn.BatchNorm1d: BatchNorm1d, nn.BatchNorm2d: BatchNorm2d}
_ACTIVATIONS = {nn.ReLU: "relu", nn.SiLU: "silu", nn.Tanh: "tanh", nn.Sigmoid: "sigmoid"}
_SETTINGS = {
    **dict.fromkeys(CONVS, ("stride", "padding", "dilation", "groups", "padding_mode")),
    **dict.fromkeys([*BATCH_NORMS, nn.LayerNorm], ("eps",)),
    nn.GroupNorm: ("eps", "num_groups"),
    nn.GELU: ("approximate",),
}
_OF_TRANSFORMERS = {
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
    "SiLUActivation": "silu",
}


class Unsupported(Exception):
    """Why a module is left to PyTorch. It never reaches a user as an error."""


class Equivalent:
    """A forward that gives what its module's own would."""


class Stage(NamedTuple):
    module: Module
    activation: str | None = None

    def layer(self, dtype: DType) -> Layer:
        """With the module's weights as they are now."""
        layer = self._without_weights(dtype)
        layer.load_state_dict({key: getattr(self.module, key) for key in layer.weights()})
        return layer

    def _without_weights(self, dtype: DType) -> Layer:
        """Sizes come from the tensors, since pruning leaves a module's own counts stale."""
        m, kind = self.module, type(self.module)
        if kind is nn.Embedding:
            return Positions(len(m.weight), m.weight.shape[1], dtype)
        options: dict[str, Any] = {"bias": m.bias is not None, "activation": self.activation}
        if kind in CONVS:
            outputs, depth, *kernel = m.weight.shape
            sizes = (depth * m.groups, outputs, tuple(kernel), m.stride)
            return CONVS[kind](*sizes, m.padding, m.dilation, m.groups, dtype=dtype, **options)
        if kind in BATCH_NORMS:
            return BATCH_NORMS[kind](
                len(m.running_mean), m.eps, affine=m.affine, dtype=dtype, **options
            )
        if kind is nn.GroupNorm:
            return GroupNorm(m.num_groups, m.num_channels, m.eps, m.affine, dtype=dtype, **options)
        if kind is nn.LayerNorm:
            return LayerNorm(
                m.normalized_shape, m.eps, m.elementwise_affine, dtype=dtype, **options
            )
        return Linear(m.weight.shape[1], len(m.weight), dtype=dtype, **options)


def activation_of(module: Module) -> str | None:
    kind = type(module)
    if kind is nn.GELU:
        return "gelu" if module.approximate == "none" else "gelu_tanh"
    if kind.__module__ == "transformers.activations":
        return _OF_TRANSFORMERS.get(kind.__name__)
    return _ACTIVATIONS.get(kind)


def is_of_transformers(module: Module, endings: str | tuple[str, ...]) -> bool:
    """Whether its forward is that of a class of transformers whose name ends so."""
    owner = next(kind for kind in type(module).__mro__ if "forward" in vars(kind))
    return owner.__module__.startswith("transformers.") and owner.__name__.endswith(endings)


def settings_of(module: Module) -> list[Any]:
    """All but its tensors that its result depends on."""
    return [type(module), *[getattr(module, name) for name in _SETTINGS.get(type(module), ())]]


def is_hooked(module: Module) -> bool:
    if module._forward_hooks or module._forward_pre_hooks:
        return True
    return "forward" in vars(module) and not isinstance(module.forward, Equivalent)


def check(module: Module, *kinds: type) -> Module:
    """The module, if it is exactly of one of these kinds and does no more than they do."""
    name = type(module).__name__
    if kinds and type(module) not in kinds:
        wanted = " or ".join(f"nn.{each.__name__}" for each in kinds)
        raise Unsupported(f"{name} is not a plain {wanted}")
    if is_hooked(module):
        raise Unsupported(f"{name} has a hook, or a forward of its own")
    if getattr(module, "padding_mode", "zeros") != "zeros":
        raise Unsupported(f"{name} has padding_mode={module.padding_mode!r}")
    if type(module) in BATCH_NORMS and module.running_mean is None:
        raise Unsupported(f"{name} has no running statistics")
    if any(type(each) not in (nn.Parameter, torch.Tensor) for each in module.parameters(False)):
        raise Unsupported(f"{name} has a weight that is no plain tensor")
    return module


def checked_activation(module: Module) -> str:
    if (activation := activation_of(check(module))) is None:
        raise Unsupported(f"dnnwrap lacks the activation {type(module).__name__}")
    return activation


def size_after(stages: Sequence[Stage], size: Sequence[int]) -> list[int]:
    """(batch, channels, ...) after the convolutions among them."""
    batch, channels, *lengths = size
    for conv, _ in stages:
        if type(conv) in CONVS:
            channels = conv.weight.shape[0]
            if conv.padding != "same":
                lengths = [_length_after(conv, axis, each) for axis, each in enumerate(lengths)]
    return [batch, channels, *lengths]


def _length_after(conv: Module, axis: int, length: int) -> int:
    padding = 0 if conv.padding == "valid" else conv.padding[axis]
    extent = conv.dilation[axis] * (conv.weight.shape[2 + axis] - 1) + 1
    return (length + 2 * padding - extent) // conv.stride[axis] + 1
