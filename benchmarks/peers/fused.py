"""The channels-last form with cuDNN's fused calls, which PyTorch has for ReLU alone."""

from functools import partial

import torch
from torch.nn import functional

from benchmarks.peers import architectures, graph
from benchmarks.peers.tensors import Forward, State, Tensor, pair

FAMILIES = ("wenet", "wespeaker", "resnet18")


def forward(model: str, state: State) -> Forward:
    if architectures.family(model) == "wenet":
        return partial(_wenet, model, graph.laid_out(model, state))
    return partial(_resnet, model, graph.laid_out(model, _folded(model, state)))


def _conv_relu(state: State, layer: str, x: Tensor, stride: int, padding: int) -> Tensor:
    geometry = ((stride, stride), (padding, padding), (1, 1), 1)
    return torch.cudnn_convolution_relu(x, *pair(state, layer), *geometry)


def _wenet(model: str, state: State, x: Tensor) -> Tensor:
    x = graph.as_image(x)
    for layer, stride in architectures.WENET_STRIDES[model].items():
        x = _conv_relu(state, layer, x, stride, padding=0)
    return graph.flatten_and_project(model, state, x)


def _resnet(model: str, state: State, x: Tensor) -> Tensor:
    if model == "resnet18":
        x = functional.max_pool2d(_conv_relu(state, "conv1", x, stride=2, padding=3), 3, 2, 1)
    else:
        x = _conv_relu(state, "conv1", graph.as_image(x), stride=1, padding=1)
    for name, stride, projection in architectures.blocks(model):
        skip = functional.conv2d(x, *pair(state, projection), stride) if projection else x
        x = _conv_relu(state, f"{name}.conv1", x, stride, padding=1)
        weight, bias = pair(state, f"{name}.conv2")
        x = torch.cudnn_convolution_add_relu(x, weight, skip, 1, bias, (1, 1), (1, 1), (1, 1), 1)
    return x


def _folded(model: str, state: State) -> State:
    """A ResNet's convolutions, with each batch norm in the one before it."""
    exact, folded = {key: each.double() for key, each in state.items()}, {}

    def fold(name: str, conv: str, norm: str) -> None:
        deviation = (exact[f"{norm}.running_var"] + architectures.EPSILON).sqrt()
        scale = exact[f"{norm}.weight"] / deviation
        folded[f"{name}.weight"] = exact[f"{conv}.weight"] * scale[:, None, None, None]
        folded[f"{name}.bias"] = exact[f"{norm}.bias"] - exact[f"{norm}.running_mean"] * scale

    fold("conv1", "conv1", "bn1")
    for name, _, projection in architectures.blocks(model):
        for index in (1, 2):
            fold(f"{name}.conv{index}", f"{name}.conv{index}", f"{name}.bn{index}")
        if projection:
            fold(projection, f"{projection}.0", f"{projection}.1")
            # PyTorch would add the projection's bias in a pass of its own.
            folded[f"{name}.conv2.bias"] += folded.pop(f"{projection}.bias")
    return {key: each.to(state["conv1.weight"].dtype) for key, each in folded.items()}
