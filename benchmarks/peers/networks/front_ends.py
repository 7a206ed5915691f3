"""The front-ends of Zipformer and Moonshine."""

import torch
from torch.nn import functional

from benchmarks.peers import graph
from benchmarks.peers.networks.layers import conv, from_frames, to_frames
from benchmarks.peers.tensors import State, Tensor, pair


def zipformer(state: State, x: Tensor) -> Tensor:
    x = graph.as_image(x)
    for layer, stride, padding in (("conv.0", 1, (0, 1)), ("conv.4", 2, 0), ("conv.7", (1, 2), 0)):
        x = _swoosh(torch.conv2d(x, *pair(state, layer), stride, padding), 1, 0.313261687)
    y = torch.conv2d(x, *pair(state, "convnext.depthwise_conv"), padding=3, groups=x.shape[1])
    y = _swoosh(torch.conv2d(y, *pair(state, "convnext.pointwise_conv1")), 4, 0.035)
    x = x + torch.conv2d(y, *pair(state, "convnext.pointwise_conv2"))
    x = functional.linear(x.transpose(1, 2).flatten(2), *pair(state, "out"))
    mean_square = (x - state["out_norm.bias"]).square().mean(dim=-1, keepdim=True)
    return x * (state["out_norm.log_scale"].exp() * mean_square.rsqrt())


def _swoosh(x: Tensor, shift: float, offset: float) -> Tensor:
    return functional.softplus(x - shift) - 0.08 * x - offset


def moonshine(state: State, x: Tensor) -> Tensor:
    x = conv(state, "conv1", from_frames(state, "conv1", x[..., None]), stride=64).tanh()
    x = functional.group_norm(x, 1, *pair(state, "groupnorm"))
    x = functional.gelu(conv(state, "conv2", x, stride=3))
    return to_frames(functional.gelu(conv(state, "conv3", x, stride=2)))
