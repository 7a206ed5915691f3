"""The feature encoder of transformers' wav2vec 2.0, which HuBERT, WavLM and others share."""

from typing import Any

import torch
from torch import nn

from dnnwrap.runtime import Runtime
from dnnwrap.torch import stages
from dnnwrap.torch.replacement import Replacement
from dnnwrap.torch.runners import FrontEnd
from dnnwrap.torch.stages import Module, Stage, Tensor, Unsupported

_LAYERS = ("LayerNormConvLayer", "GroupNormConvLayer")


class Wav2Vec2(Replacement):
    description = "wav2vec 2.0's feature encoder"

    def parts(self) -> list[Module]:
        return _parts(self.module)

    def forward(self, input_values: Tensor) -> Any:
        [front_end] = self.runners
        dtype = front_end.dtype_for(input_values)
        if dtype is None:
            return self.original(input_values)
        y = front_end(input_values, dtype).transpose(1, 2)
        ends_in_a_norm = type(front_end.stages[-1].module) is not nn.Conv1d
        is_widened = ends_in_a_norm and y.is_cuda and torch.is_autocast_enabled("cuda")
        return y.float() if is_widened else y


def _parts(module: Module) -> list[Module]:
    layers = module._modules["conv_layers"]._modules.values()
    return [part for layer in layers for part in (layer, *layer._modules.values())]


def recognize(module: Module, runtime: Runtime | None) -> Replacement | None:
    if (
        not stages.is_of_transformers(module, "FeatureEncoder")
        or "conv_layers" not in module._modules
    ):
        return None
    run = []
    for layer in module.conv_layers:
        if not stages.is_of_transformers(stages.check(layer), _LAYERS):
            raise Unsupported(f"dnnwrap does not know {type(layer).__name__}")
        run.append(Stage(stages.check(layer.conv, nn.Conv1d)))
        if hasattr(layer, "layer_norm"):
            is_grouped = stages.is_of_transformers(layer, "GroupNormConvLayer")
            norm = nn.GroupNorm if is_grouped else nn.LayerNorm
            run.append(Stage(stages.check(layer.layer_norm, norm)))
        run[-1] = run[-1]._replace(activation=stages.checked_activation(layer.activation))
    front_end = FrontEnd(type(module).__name__, run, runtime, "NH")
    return Wav2Vec2(module, [front_end], _parts(module))
