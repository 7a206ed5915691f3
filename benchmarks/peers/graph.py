"""The front-ends in PyTorch with everything channels-last, to be captured in a CUDA graph."""

from functools import partial

import torch
from torch.nn import functional

from benchmarks.peers import architectures, eager
from benchmarks.peers.tensors import (
    Forward,
    State,
    Tensor,
    batch_norm,
    channels_last,
    norm_over_channels,
    pair,
)


def forward(model: str, state: State) -> Forward:
    return partial(run, model, laid_out(model, state))


def run(model: str, state: State, x: Tensor) -> Tensor:
    """With a state that is laid out."""
    return _FAMILIES[architectures.family(model)](model, state, x)


def laid_out(model: str, state: State) -> State:
    """Convolutions as 2-D and channels-last, and a Linear's columns in the order they meet."""

    def kernel(weight: Tensor) -> Tensor:
        if weight.ndim == 3:
            return weight[:, :, None]
        # WeSpeaker's are (freq, time). Turning them saves turning every input.
        return weight.transpose(2, 3) if architectures.family(model) == "wespeaker" else weight

    changed = {key: channels_last(kernel(each)) for key, each in state.items() if each.ndim > 2}
    if linear := architectures.LINEAR_AFTER_FLATTEN.get(model):
        by_channel = state[f"{linear}.weight"].unflatten(1, (len(state["conv.2.weight"]), -1))
        changed[f"{linear}.weight"] = by_channel.transpose(1, 2).flatten(1)
    return {**state, **changed}


def as_image(x: Tensor) -> Tensor:
    """A view of (batch, height, width) with one channel, and channels-last strides."""
    return x[..., None].permute(0, 3, 1, 2)


def flatten_and_project(model: str, state: State, x: Tensor) -> Tensor:
    linear = architectures.LINEAR_AFTER_FLATTEN[model]
    return functional.linear(x.permute(0, 2, 3, 1).flatten(2), *pair(state, linear))


def _wenet(model: str, state: State, x: Tensor) -> Tensor:
    x = as_image(x)
    for layer, stride in architectures.WENET_STRIDES[model].items():
        x = functional.conv2d(x, *pair(state, layer), stride=stride).relu()
    return flatten_and_project(model, state, x)


def _nemo(model: str, state: State, x: Tensor) -> Tensor:
    def halve(layer: str, x: Tensor) -> Tensor:
        _, channels, frames, bins = x.shape
        y = functional.conv2d(x, *pair(state, layer), 2, 2 if is_causal else 1, groups=channels)
        # Cropping the result copies a quarter of what padding the input unevenly would.
        return y[:, :, : frames // 2 + 1, : bins // 2 + 1] if is_causal else y

    is_causal = architectures.is_causal(model)
    x = halve("conv.0", as_image(x)).relu_()
    for depthwise, pointwise in architectures.NEMO_PAIRS:
        x = functional.conv2d(halve(depthwise, x), *pair(state, pointwise)).relu_()
    return flatten_and_project(model, state, x)


def _whisper(model: str, state: State, x: Tensor) -> Tensor:
    x = channels_last(x[:, :, None])
    for stride, layer in enumerate(("conv1", "conv2"), start=1):
        x = functional.gelu(functional.conv2d(x, *pair(state, layer), (1, stride), (0, 1)))
    return x[:, :, 0].transpose(1, 2) + state["embed_positions.weight"][: x.shape[3]]


def _wav2vec2(model: str, state: State, x: Tensor) -> Tensor:
    x = as_image(x[:, None])
    for layer, stride in architectures.WAV2VEC2_STRIDES.items():
        x = functional.conv2d(x, *pair(state, f"{layer}.conv"), (1, stride))
        norm = f"{layer}.layer_norm"
        if model == "wav2vec2-large":
            x = norm_over_channels(state, norm, x)
        elif f"{norm}.weight" in state:
            x = _norm_over_time(state, norm, x)
        x = functional.gelu(x)
    return x[:, :, 0].transpose(1, 2)


def _norm_over_time(state: State, layer: str, x: Tensor) -> Tensor:
    """On a GPU, `group_norm` would transpose the model's largest tensor there and back."""
    variance, mean = torch.var_mean(x, dim=3, correction=0, keepdim=True)
    weight, bias = (state[f"{layer}.{key}"][:, None, None] for key in ("weight", "bias"))
    scale = weight * (variance.float() + architectures.EPSILON).rsqrt()
    return torch.addcmul((bias - mean * scale).to(x.dtype), x, scale.to(x.dtype))


def _conformer(model: str, state: State, x: Tensor) -> Tensor:
    is_causal, context = architectures.is_causal(model), architectures.CONFORMER_CONTEXT
    x, padding = (functional.pad(x, (0, 0, context, 0)), 0) if is_causal else (x, context // 2)
    x = x[:, None].permute(0, 3, 1, 2)
    x = functional.glu(functional.conv2d(x, *pair(state, "pointwise_conv1")), dim=1)
    x = functional.conv2d(x, *pair(state, "depthwise_conv"), 1, (0, padding), groups=x.shape[1])
    x = functional.silu((norm_over_channels if is_causal else batch_norm)(state, "norm", x))
    return functional.conv2d(x, *pair(state, "pointwise_conv2"))[:, :, 0].transpose(1, 2)


def _resnet(model: str, state: State, x: Tensor) -> Tensor:
    return eager.resnet(model, state, x if x.ndim == 4 else as_image(x))


_FAMILIES = {
    "wenet": _wenet,
    "nemo": _nemo,
    "whisper": _whisper,
    "wav2vec2": _wav2vec2,
    "conformer": _conformer,
    "wespeaker": _resnet,
    "resnet18": _resnet,
}
