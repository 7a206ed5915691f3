"""The convolution stacks of DAC and Mimi."""

from torch.nn import functional

from benchmarks.peers.networks.layers import (
    conv,
    conv_same,
    conv_transpose,
    from_frames,
    resampling_stride,
    taps,
    to_frames,
)
from benchmarks.peers.tensors import State, Tensor

_DAC_BLOCKS = tuple(f"block.{index}" for index in range(4))


def dac_encoder(state: State, x: Tensor) -> Tensor:
    x = conv_same(state, "conv1", from_frames(state, "conv1", x[..., None]))
    for block in _DAC_BLOCKS:
        x = _snake(state, f"{block}.snake1", _dac_units(state, block, x))
        stride = resampling_stride(state, f"{block}.conv1")
        x = conv(state, f"{block}.conv1", x, stride, (stride + 1) // 2)
    return to_frames(conv_same(state, "conv2", _snake(state, "snake1", x)))


def dac_decoder(state: State, x: Tensor) -> Tensor:
    x = conv_same(state, "conv1", from_frames(state, "conv1", x))
    for block in _DAC_BLOCKS:
        x = _snake(state, f"{block}.snake1", x)
        stride = resampling_stride(state, f"{block}.conv_t1")
        x = conv_transpose(state, f"{block}.conv_t1", x, stride, (stride + 1) // 2)
        x = _dac_units(state, block, x)
    return conv_same(state, "conv2", _snake(state, "snake1", x)).tanh().flatten(1)


def _dac_units(state: State, block: str, x: Tensor) -> Tensor:
    for number, dilation in enumerate((1, 3, 9), start=1):
        unit = f"{block}.res_unit{number}"
        y = conv_same(state, f"{unit}.conv1", _snake(state, f"{unit}.snake1", x), dilation)
        x = x + conv(state, f"{unit}.conv2", _snake(state, f"{unit}.snake2", y))
    return x


def _snake(state: State, layer: str, x: Tensor) -> Tensor:
    alpha = state[f"{layer}.alpha"]
    return x + (alpha * x).sin().square() * (1 / (alpha + 1e-9))


def mimi_encoder(state: State, x: Tensor) -> Tensor:
    x = _causal(state, "layers.0.conv", from_frames(state, "layers.0.conv", x[..., None]))
    for index in (3, 6, 9, 12):
        layer = f"layers.{index}.conv"
        x = functional.elu(_mimi_block(state, f"layers.{index - 2}", x))
        x = _causal(state, layer, x, resampling_stride(state, layer))
    return to_frames(_causal(state, "layers.14.conv", functional.elu(x)))


def mimi_decoder(state: State, x: Tensor) -> Tensor:
    x = _causal(state, "layers.0.conv", from_frames(state, "layers.0.conv", x))
    for index in (2, 5, 8, 11):
        layer = f"layers.{index}.conv"
        stride = resampling_stride(state, layer)
        x = conv_transpose(state, layer, functional.elu(x), stride)[..., :-stride]
        x = _mimi_block(state, f"layers.{index + 1}", x)
    return _causal(state, "layers.14.conv", functional.elu(x)).flatten(1)


def _mimi_block(state: State, layer: str, x: Tensor) -> Tensor:
    y = _causal(state, f"{layer}.block.1.conv", functional.elu(x))
    return x + conv(state, f"{layer}.block.3.conv", functional.elu(y))


def _causal(state: State, layer: str, x: Tensor, stride: int = 1) -> Tensor:
    # In Python's integers: upstream reads them from the device, which no CUDA graph can hold.
    padding = (taps(state, layer) - stride, -x.shape[-1] % stride)
    return conv(state, layer, functional.pad(x, padding), stride)
