"""The front-ends in PyTorch, in upstream's layouts. In float64, these are the right answers."""

from functools import partial

from torch.nn import functional

from benchmarks.peers import architectures
from benchmarks.peers.tensors import Forward, State, Tensor, batch_norm, norm_over_channels, pair


def forward(model: str, state: State) -> Forward:
    return partial(_FAMILIES[architectures.family(model)], model, state)


def _wenet(model: str, state: State, x: Tensor) -> Tensor:
    x = x[:, None]
    for layer, stride in architectures.WENET_STRIDES[model].items():
        x = functional.conv2d(x, *pair(state, layer), stride).relu()
    return _flatten_and_project(model, state, x)


def _nemo(model: str, state: State, x: Tensor) -> Tensor:
    def halve(layer: str, x: Tensor) -> Tensor:
        x, padding = (functional.pad(x, (2, 1, 2, 1)), 0) if is_causal else (x, 1)
        return functional.conv2d(x, *pair(state, layer), 2, padding, groups=x.shape[1])

    is_causal = architectures.is_causal(model)
    x = halve("conv.0", x[:, None]).relu_()
    for depthwise, pointwise in architectures.NEMO_PAIRS:
        x = functional.conv2d(halve(depthwise, x), *pair(state, pointwise)).relu_()
    return _flatten_and_project(model, state, x)


def _flatten_and_project(model: str, state: State, x: Tensor) -> Tensor:
    linear = architectures.LINEAR_AFTER_FLATTEN[model]
    return functional.linear(x.transpose(1, 2).flatten(2), *pair(state, linear))


def _whisper(model: str, state: State, x: Tensor) -> Tensor:
    x = functional.gelu(functional.conv1d(x, *pair(state, "conv1"), padding=1))
    x = functional.gelu(functional.conv1d(x, *pair(state, "conv2"), stride=2, padding=1))
    return x.transpose(1, 2) + state["embed_positions.weight"][: x.shape[2]]


def _wav2vec2(model: str, state: State, x: Tensor) -> Tensor:
    x = x[:, None]
    for layer, stride in architectures.WAV2VEC2_STRIDES.items():
        x = functional.conv1d(x, *pair(state, f"{layer}.conv"), stride)
        norm = f"{layer}.layer_norm"
        if model == "wav2vec2-large":
            x = norm_over_channels(state, norm, x)
        elif f"{norm}.weight" in state:
            x = functional.group_norm(x, x.shape[1], *pair(state, norm))
        x = functional.gelu(x)
    return x.transpose(1, 2)


def _conformer(model: str, state: State, x: Tensor) -> Tensor:
    is_causal, context = architectures.is_causal(model), architectures.CONFORMER_CONTEXT
    x = x.transpose(1, 2)
    x, padding = (functional.pad(x, (context, 0)), 0) if is_causal else (x, context // 2)
    x = functional.glu(functional.conv1d(x, *pair(state, "pointwise_conv1")), dim=1)
    x = functional.conv1d(x, *pair(state, "depthwise_conv"), padding=padding, groups=x.shape[1])
    x = functional.silu((norm_over_channels if is_causal else batch_norm)(state, "norm", x))
    return functional.conv1d(x, *pair(state, "pointwise_conv2")).transpose(1, 2)


def _wespeaker(model: str, state: State, x: Tensor) -> Tensor:
    return resnet(model, state, x.transpose(1, 2)[:, None].contiguous()).transpose(2, 3)


def resnet(model: str, state: State, x: Tensor) -> Tensor:
    """Either ResNet, on an image. It keeps the layout that the image and the weights have."""

    def normed(conv: str, norm: str, x: Tensor, stride: int) -> Tensor:
        weight = state[f"{conv}.weight"]
        x = functional.conv2d(x, weight, None, stride, weight.shape[2] // 2)
        return batch_norm(state, norm, x)

    if model == "resnet18":
        x = functional.max_pool2d(normed("conv1", "bn1", x, 2).relu_(), 3, 2, 1)
    else:
        x = normed("conv1", "bn1", x, 1).relu_()
    for name, stride, projection in architectures.blocks(model):
        skip = normed(f"{projection}.0", f"{projection}.1", x, stride) if projection else x
        x = normed(f"{name}.conv1", f"{name}.bn1", x, stride).relu_()
        x = normed(f"{name}.conv2", f"{name}.bn2", x, 1).add_(skip).relu_()
    return x


_FAMILIES = {
    "wenet": _wenet,
    "nemo": _nemo,
    "whisper": _whisper,
    "wav2vec2": _wav2vec2,
    "conformer": _conformer,
    "wespeaker": _wespeaker,
    "resnet18": resnet,
}
