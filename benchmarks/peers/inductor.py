"""The peers through torch.compile."""

from collections.abc import Callable
from functools import partial

import torch

from benchmarks.peers import graph
from benchmarks.peers.tensors import Forward, State, Tensor

MAX_AUTOTUNE = "max-autotune-no-cudagraphs"


def compiled(model: str, state: State) -> Forward:
    """A front-end's channels-last form: given upstream's, it transposes between the layers."""
    torch.compiler.reset()
    return frozen(partial(graph.run, model), graph.laid_out(model, state), MAX_AUTOTUNE)


def frozen(run: Callable[[State, Tensor], Tensor], state: State, mode: str = "default") -> Forward:
    """With the state as constants."""
    from torch._inductor import config

    def forward(x: Tensor) -> Tensor:
        return run(dict(zip(state, module.tensors, strict=True)), x)

    # Freezing folds only the parameters of a module.
    module = torch.nn.Module()
    module.tensors = torch.nn.ParameterList(state.values())
    module.forward = forward
    config.freezing = True
    return torch.compile(module.eval(), mode=mode, dynamic=False)
