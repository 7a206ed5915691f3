"""The convolutions and positions of transformers' Whisper encoder."""

from typing import Any

import torch
from torch import nn

from dnnwrap.runtime import Runtime
from dnnwrap.torch import deferred, stages
from dnnwrap.torch.deferred import Inlined
from dnnwrap.torch.replacement import Replacement
from dnnwrap.torch.runners import FrontEnd
from dnnwrap.torch.stages import Module, Stage, Tensor

_PARTS = {"conv1": nn.Conv1d, "conv2": nn.Conv1d, "embed_positions": nn.Embedding}


class Whisper(Inlined):
    description = "Whisper's convolutions and positions"

    def parts(self) -> list[Module]:
        return [self.module._modules.get(name) for name in _PARTS]

    def result(self, x: Tensor, dtype: Any) -> Tensor:
        # Under autocast, the sum with the positions is as wide as they are.
        positions = self.module.embed_positions.weight
        return self.front_end(x, dtype).to(torch.promote_types(dtype, positions.dtype))


def recognize(module: Module, runtime: Runtime | None) -> Replacement | None:
    if not all(name in module._modules for name in _PARTS):
        return None
    parts = [stages.check(module._modules[name], kind) for name, kind in _PARTS.items()]
    first, second, table = parts
    run = [Stage(first, "gelu"), Stage(second, "gelu"), Stage(table)]
    whisper = Whisper(module, FrontEnd(type(module).__name__, run, runtime, "NCH"), parts)

    frames = table.num_embeddings * first.stride[0] * second.stride[0]
    *ops, (name, added) = whisper.trace((1, first.in_channels, frames))
    gelu, weight = ("gelu", "none"), table.weight
    convolving = [("conv1d", first.weight), gelu, ("conv1d", second.weight), gelu]
    deferred.check_ops([*ops, (name,)], [*convolving, ("transpose", 1, 2), ("add",)])
    is_table = isinstance(added, torch.Tensor) and added.shape == weight.shape
    if not is_table or not (weight.is_meta or torch.allclose(added, weight, 0, 0, equal_nan=True)):
        raise deferred.unknown_forward()
    return whisper
