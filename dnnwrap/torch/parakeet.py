"""The subsampling of transformers' Parakeet."""

from typing import Any

import torch
from torch import nn

from dnnwrap.base.errors import InputError
from dnnwrap.runtime import Runtime
from dnnwrap.torch import stages
from dnnwrap.torch.replacement import Replacement
from dnnwrap.torch.runners import FrontEnd
from dnnwrap.torch.stages import Module, Stage, Tensor, Unsupported


class _Masked(FrontEnd):
    """The module masks each convolution's result, but neither its input nor its Linear's."""

    def __init__(self, module: Module, run: list[Stage], runtime: Runtime | None) -> None:
        super().__init__(type(module).__name__, run, runtime, "NHW")
        self._module = module

    def compute(self, x: Tensor, mask: Tensor | None, dtype: Any, is_channels_last: bool) -> Tensor:
        model, linear = self._model(x, dtype), self.stages[-1].module
        if mask is None:
            return model(x)
        if mask.is_cuda and torch.cuda.is_current_stream_capturing():  # it cannot be read
            with torch.no_grad(), torch.autocast("cuda", dtype, dtype != linear.weight.dtype):
                return type(self._module).forward(self._module, x, mask)
        if mask.ndim != 2:
            raise InputError(
                f"{self.name}: the mask has shape {tuple(mask.shape)}, not (batch, time)."
            )
        lengths = [min(self._frames_read(int(n)), x.shape[1]) for n in mask.sum(-1).tolist()]
        y, valid = model(x, lengths * len(x) if len(lengths) == 1 else lengths)
        if linear.bias is None or min(valid, default=0) == y.shape[1]:
            return y
        frames = torch.arange(y.shape[1], device=y.device)
        is_valid = frames < torch.tensor(valid, device=y.device)[:, None]
        return torch.where(is_valid[..., None], y, linear.bias.detach().to(dtype))

    def _frames_read(self, length: int) -> int:
        """By the first layer's valid outputs, which may reach into the padding."""
        conv = self.stages[0].module
        outputs = stages.size_after(self.stages[:1], [1, 1, length])[2]
        return length and (outputs - 1) * conv.stride[0] + conv.kernel_size[0] - conv.padding[0]


class Parakeet(Replacement):
    description = "Parakeet's subsampling"

    def parts(self) -> list[Module]:
        return [*self.module.layers, self.module.linear]

    def forward(self, input_features: Tensor, attention_mask: Tensor | None = None) -> Any:
        [front_end] = self.runners
        dtype = front_end.dtype_for(input_features)
        if dtype is None:
            return self.original(input_features, attention_mask)
        return front_end(input_features, dtype, attention_mask)


def recognize(module: Module, runtime: Runtime | None) -> Replacement | None:
    if not stages.is_of_transformers(module, "ParakeetEncoderSubsamplingConv2D"):
        return None
    run: list[Stage] = []
    for layer in module.layers:
        if not run or run[-1].activation or isinstance(layer, nn.Conv2d):
            run.append(Stage(stages.check(layer, nn.Conv2d)))
        elif (activation := stages.checked_activation(layer)) == "sigmoid":
            raise Unsupported("a sigmoid would undo its masks")
        else:
            run[-1] = run[-1]._replace(activation=activation)
    if run[0].module.padding[0] >= run[0].module.stride[0]:
        raise Unsupported("its first layer reads further into the padding than dnnwrap can follow")
    run.append(Stage(stages.check(module.linear, nn.Linear)))
    return Parakeet(module, [_Masked(module, run, runtime)], [*module.layers, module.linear])
