"""What the peers share in handling PyTorch's tensors."""

import gc
from collections.abc import Callable, Mapping
from typing import Any

import torch

Tensor = Any
State = Mapping[str, Tensor]
Forward = Callable[[Tensor], Tensor]


def pair(state: State, layer: str) -> tuple[Tensor, Tensor | None]:
    """A layer's weight, and its bias if it has one."""
    return state[f"{layer}.weight"], state.get(f"{layer}.bias")


def batch_norm(state: State, layer: str, x: Tensor) -> Tensor:
    mean, variance = state[f"{layer}.running_mean"], state[f"{layer}.running_var"]
    return torch.nn.functional.batch_norm(x, mean, variance, *pair(state, layer))


def norm_over_channels(state: State, layer: str, x: Tensor) -> Tensor:
    normed = torch.nn.functional.layer_norm(x.movedim(1, -1), (x.shape[1],), *pair(state, layer))
    return normed.movedim(-1, 1)


def channels_last(tensor: Tensor) -> Tensor:
    # `contiguous` would leave the strides of a tensor with one channel as they are.
    return torch.empty_like(tensor, memory_format=torch.channels_last).copy_(tensor)


def peak_bytes(forward: Forward, x: Tensor) -> int:
    """Of device memory in a warm call, with its result, over what was allocated before it."""
    forward(x)  # compiling and autotuning take more
    gc.collect()  # or their garbage, freed during the call, would count against it
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    forward(x)
    return torch.cuda.max_memory_allocated() - before


def in_cuda_graph(forward: Forward, x: Tensor) -> Callable[[], Tensor]:
    """A call copies its input to where the graph reads it, as a user's would have to."""
    static = channels_last(x) if x.ndim == 4 else x.clone()  # one copy lays an image out too
    graph = torch.cuda.CUDAGraph()
    for _ in range(3):
        forward(static)
    with torch.cuda.graph(graph):
        result = forward(static)

    def call(keep_alive: Forward = forward) -> Tensor:
        static.copy_(x)
        graph.replay()
        return result

    return call
