"""HiFi-GAN."""

from torch.nn.functional import leaky_relu

from benchmarks.peers.networks.layers import (
    conv_same,
    conv_transpose,
    from_frames,
    resampling_stride,
)
from benchmarks.peers.tensors import State, Tensor

_SLOPE, _LAST_SLOPE = 0.1, 0.01


def speecht5(state: State, x: Tensor) -> Tensor:
    return _generator(state, "upsampler", (x - state["mean"]) / state["scale"])


def original(state: State, x: Tensor) -> Tensor:
    return _generator(state, "ups", x)


def _generator(state: State, upsamplers: str, x: Tensor) -> Tensor:
    x = conv_same(state, "conv_pre", from_frames(state, "conv_pre", x))
    for stage in range(4):
        layer = f"{upsamplers}.{stage}"
        stride = resampling_stride(state, layer)
        x = conv_transpose(state, layer, leaky_relu(x, _SLOPE), stride, stride // 2)
        a, b, c = [_branch(state, f"resblocks.{3 * stage + index}", x) for index in range(3)]
        x = (a + b + c) / 3
    return conv_same(state, "conv_post", leaky_relu(x, _LAST_SLOPE)).tanh().flatten(1)


def _branch(state: State, name: str, x: Tensor) -> Tensor:
    for step, dilation in enumerate((1, 3, 5)):
        y = conv_same(state, f"{name}.convs1.{step}", leaky_relu(x, _SLOPE), dilation)
        x = x + conv_same(state, f"{name}.convs2.{step}", leaky_relu(y, _SLOPE))
    return x
