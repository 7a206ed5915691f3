"""1-D layers on (batch, channels, time), or on a channels-last (batch, channels, 1, time)."""

import torch

from benchmarks.peers.tensors import State, Tensor, pair


def from_frames(state: State, first_layer: str, x: Tensor) -> Tensor:
    """A view of (batch, time, channels) with the rank of a layer's weight."""
    return x[:, None].permute(0, 3, 1, 2) if state[f"{first_layer}.weight"].ndim == 4 else x.mT


def to_frames(x: Tensor) -> Tensor:
    return x.flatten(2).mT


def taps(state: State, layer: str) -> int:
    return state[f"{layer}.weight"].shape[-1]


def conv(
    state: State, layer: str, x: Tensor, stride: int = 1, padding: int = 0, dilation: int = 1
) -> Tensor:
    if x.ndim == 3:
        return torch.conv1d(x, *pair(state, layer), stride, padding, dilation)
    return torch.conv2d(x, *pair(state, layer), (1, stride), (0, padding), (1, dilation))


def conv_same(state: State, layer: str, x: Tensor, dilation: int = 1) -> Tensor:
    return conv(state, layer, x, 1, dilation * (taps(state, layer) // 2), dilation)


def conv_transpose(state: State, layer: str, x: Tensor, stride: int, padding: int = 0) -> Tensor:
    if x.ndim == 3:
        return torch.conv_transpose1d(x, *pair(state, layer), stride, padding)
    return torch.conv_transpose2d(x, *pair(state, layer), (1, stride), (0, padding))


def resampling_stride(state: State, layer: str) -> int:
    """In these codecs and vocoders, a kernel that resamples is two strides long."""
    return taps(state, layer) // 2
