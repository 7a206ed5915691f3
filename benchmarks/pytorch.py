"""The front-ends in PyTorch: as upstream writes them, fused by hand, and compiled."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.nn import functional

Tensor = Any
State = Mapping[str, Tensor]
Forward = Callable[[Tensor], Tensor]


def _pair(state: State, layer: str) -> tuple[Tensor, Tensor]:
    return state[f"{layer}.weight"], state[f"{layer}.bias"]


def channels_last(tensor: Tensor) -> Tensor:
    # `contiguous` would leave the strides of a tensor with one channel as they are.
    return torch.empty_like(tensor, memory_format=torch.channels_last).copy_(tensor)


def plain(family: str, state: State) -> Forward:
    def wenet(x: Tensor) -> Tensor:
        x = functional.conv2d(x[:, None], *_pair(state, "conv.0"), stride=2).relu()
        x = functional.conv2d(x, *_pair(state, "conv.2"), stride=2).relu()
        return functional.linear(x.transpose(1, 2).flatten(2), *_pair(state, "out.0"))

    def whisper(x: Tensor) -> Tensor:
        x = functional.gelu(functional.conv1d(x, *_pair(state, "conv1"), padding=1))
        x = functional.gelu(functional.conv1d(x, *_pair(state, "conv2"), stride=2, padding=1))
        return x.transpose(1, 2) + state["embed_positions.weight"][: x.shape[2]]

    return {"wenet": wenet, "whisper": whisper}[family]


def hand_fused(family: str, state: State) -> Forward:
    """PyTorch has no convolution with GELU, so for Whisper this is only channels-last."""

    def conv_relu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return torch.cudnn_convolution_relu(x, weight, bias, (2, 2), (0, 0), (1, 1), 1)

    return _on_channels_last(family, _laid_out(state), conv_relu)


def compiled(family: str, state: State) -> Forward:
    """From the channels-last form: given upstream's, it transposes between the layers."""
    from torch._inductor import config

    def conv_relu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return functional.conv2d(x, weight, bias, stride=2).relu()

    def forward(x: Tensor) -> Tensor:
        frozen = dict(zip(state, module.tensors, strict=True))
        return _on_channels_last(family, frozen, conv_relu)(x)

    # Freezing folds only the parameters of a module.
    module = torch.nn.Module()
    module.tensors, module.forward = torch.nn.ParameterList(_laid_out(state).values()), forward
    config.freezing = True
    torch.compiler.reset()
    return torch.compile(module.eval(), mode="max-autotune-no-cudagraphs", dynamic=False)


def _laid_out(state: State) -> State:
    """Convolutions as 2-D and channels-last, and the Linear's columns in the order they meet."""
    changed = {
        key: channels_last(weight if weight.ndim == 4 else weight[:, :, None])
        for key, weight in state.items()
        if weight.ndim > 2
    }
    if "out.0.weight" in state:
        by_channel = state["out.0.weight"].unflatten(1, (len(state["conv.2.weight"]), -1))
        changed["out.0.weight"] = by_channel.transpose(1, 2).flatten(1)
    return {**state, **changed}


def _on_channels_last(family: str, state: State, conv_relu: Callable[..., Tensor]) -> Forward:
    def wenet(x: Tensor) -> Tensor:
        x = conv_relu(x[..., None].permute(0, 3, 1, 2), *_pair(state, "conv.0"))
        x = conv_relu(x, *_pair(state, "conv.2"))
        return functional.linear(x.permute(0, 2, 3, 1).flatten(2), *_pair(state, "out.0"))

    def whisper(x: Tensor) -> Tensor:
        x = channels_last(x[:, :, None])
        for stride, layer in enumerate(("conv1", "conv2"), start=1):
            x = functional.gelu(functional.conv2d(x, *_pair(state, layer), (1, stride), (0, 1)))
        return x[:, :, 0].transpose(1, 2) + state["embed_positions.weight"][: x.shape[3]]

    return {"wenet": wenet, "whisper": whisper}[family]


def in_cuda_graph(forward: Forward, x: Tensor) -> Callable[[], Tensor]:
    """A call copies its input to where the graph reads it, as a user's would have to."""
    static, graph = x.clone(), torch.cuda.CUDAGraph()
    for _ in range(3):
        forward(static)
    with torch.cuda.graph(graph):
        result = forward(static)

    def call(keep_alive: Forward = forward) -> Tensor:
        static.copy_(x)
        graph.replay()
        return result

    return call
