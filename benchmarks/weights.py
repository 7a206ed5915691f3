"""Seeded weights as PyTorch's layers start with. At unit gain, deep residual networks saturate."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from safetensors.torch import save_file

import dnnwrap as dw
from benchmarks.peers.tensors import State, Tensor

_ONES = ("weight", "running_var", "alpha", "scale")  # outside convolutions and Linears


def load(name: str, dtype: str, runtime: dw.Runtime) -> tuple[dw.Model, State]:
    """Our model, and the same weights on its device for the peers."""
    model = dw.load(name, "random", dtype, runtime)
    rounded = _rounded(model, dtype)
    model.load_state_dict(rounded)
    return model, {key: each.to(runtime.device) for key, each in rounded.items()}


def save(name: str, dtype: str, path: Path) -> None:
    """The same weights as a safetensors file. It is in float32, as most checkpoints are."""
    rounded = _rounded(dw.load(name, "random", device="cpu"), dtype)
    save_file({key: each.float() for key, each in rounded.items()}, path)


def _rounded(model: dw.Model, dtype: str) -> State:
    drawn = initial({key: each.shape for key, each in model.state_dict().items()})
    return {key: each.to(getattr(torch, dtype)) for key, each in drawn.items()}


def initial(shapes: Mapping[str, Sequence[int]]) -> State:
    generator = torch.Generator().manual_seed(0)

    def drawn(key: str) -> Tensor:
        layer, _, name = key.rpartition(".")
        if fan_in_axes := shapes.get(f"{layer}.weight", ())[1:]:
            bound = math.prod(fan_in_axes) ** -0.5
            return torch.empty(shapes[key]).uniform_(-bound, bound, generator=generator)
        return torch.full(shapes[key], float(name in _ONES))

    return {key: drawn(key) for key in sorted(shapes)}
