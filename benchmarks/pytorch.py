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
    return {"wenet": _fused_wenet, "whisper": _fused_whisper}[family](state)


def _fused_wenet(state: State) -> Forward:
    convs = [(channels_last(w), b) for w, b in (_pair(state, "conv.0"), _pair(state, "conv.2"))]
    weight, bias = _pair(state, "out.0")
    permuted = weight.unflatten(1, (len(convs[1][0]), -1)).transpose(1, 2).flatten(1)

    def forward(x: Tensor) -> Tensor:
        x = x[..., None].permute(0, 3, 1, 2)
        for conv in convs:
            x = torch.cudnn_convolution_relu(x, *conv, (2, 2), (0, 0), (1, 1), 1)
        return functional.linear(x.permute(0, 2, 3, 1).flatten(2), permuted, bias)

    return forward


def _fused_whisper(state: State) -> Forward:
    """PyTorch has no convolution with GELU, so channels-last is all that can be done by hand."""
    pairs = (_pair(state, "conv1"), _pair(state, "conv2"))
    convs = [(channels_last(weight[:, :, None]), bias) for weight, bias in pairs]

    def forward(x: Tensor) -> Tensor:
        x = channels_last(x[:, :, None])
        for stride, conv in enumerate(convs, start=1):
            x = functional.gelu(functional.conv2d(x, *conv, (1, stride), (0, 1)))
        return x[:, :, 0].transpose(1, 2) + state["embed_positions.weight"][: x.shape[3]]

    return forward


def compiled(family: str, state: State) -> Forward:
    from torch._inductor import config

    # Freezing folds only the parameters of a module.
    module = torch.nn.Module()
    module.tensors = torch.nn.ParameterList(state.values())
    module.forward = lambda x: plain(family, dict(zip(state, module.tensors, strict=True)))(x)
    config.freezing = True
    torch.compiler.reset()
    return torch.compile(module.eval(), mode="max-autotune-no-cudagraphs", dynamic=False)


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
