"""Causal models in PyTorch, for a batch of streams, with a hand-written cache for each layer."""

import torch
from torch.nn import functional as F

from benchmarks.peers.tensors import Forward, State, Tensor


class _Caches:
    """They are updated in place, so that a CUDA graph can replay a push."""

    def __init__(self) -> None:
        self._kept: dict[str, Tensor] = {}

    def before(self, name: str, x: Tensor, count: int, start: Tensor | float = 0) -> Tensor:
        """x of (batch, channels, time), after the last frames of the earlier ones."""
        if not count:
            return x
        if name not in self._kept:
            self._kept[name] = x.new_zeros(*x.shape[:2], count) + start
        joined = torch.cat([self._kept[name], x], -1)
        self._kept[name].copy_(joined[..., -count:])
        return joined


def mimi_decoder(state: State) -> Forward:
    caches = _Caches()

    def conv(name: str, x: Tensor) -> Tensor:
        weight, bias = state[f"{name}.conv.weight"], state[f"{name}.conv.bias"]
        return F.conv1d(caches.before(name, x, weight.shape[2] - 1), weight, bias)

    def upsample(name: str, x: Tensor) -> Tensor:
        weight, bias = state[f"{name}.conv.weight"], state[f"{name}.conv.bias"]
        stride = weight.shape[2] // 2
        return F.conv_transpose1d(caches.before(name, x, 1), weight, bias, stride, stride)

    def forward(x: Tensor) -> Tensor:
        x, number = conv("layers.0", x.mT), 2
        while f"layers.{number + 1}.block.1.conv.weight" in state:
            x, block = upsample(f"layers.{number}", F.elu(x)), f"layers.{number + 1}.block"
            x = x + conv(f"{block}.3", F.elu(conv(f"{block}.1", F.elu(x))))
            number += 3
        return conv(f"layers.{number}", F.elu(x))[:, 0]

    return forward


def conformer_conv(state: State) -> Forward:
    caches, depthwise = _Caches(), state["depthwise_conv.weight"]
    scale, shift = (state[f"norm.{key}"].to(depthwise.dtype) for key in ("weight", "bias"))
    width, _, taps = depthwise.shape
    start = F.glu(state["pointwise_conv1.bias"], 0)[:, None]  # WeNet pads before that layer

    def dense(name: str, x: Tensor) -> Tensor:
        return F.linear(x, state[f"{name}.weight"][..., 0], state[f"{name}.bias"])

    def forward(x: Tensor) -> Tensor:
        x = caches.before("depthwise", F.glu(dense("pointwise_conv1", x)).mT, taps - 1, start)
        x = F.conv1d(x, depthwise, state["depthwise_conv.bias"], groups=width).mT
        x = F.layer_norm(x, (width,), scale, shift)
        return dense("pointwise_conv2", F.silu(x))

    return forward


FORWARDS = {"mimi-decoder": mimi_decoder, "conformer-conv-causal": conformer_conv}
