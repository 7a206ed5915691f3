"""The front-ends through torch.compile."""

import torch

from benchmarks.peers import graph
from benchmarks.peers.tensors import Forward, State, Tensor


def compiled(model: str, state: State) -> Forward:
    """From the channels-last form: given upstream's, it transposes between the layers."""
    from torch._inductor import config

    def forward(x: Tensor) -> Tensor:
        return graph.run(model, dict(zip(state, module.tensors, strict=True)), x)

    # Freezing folds only the parameters of a module.
    module = torch.nn.Module()
    module.tensors = torch.nn.ParameterList(graph.laid_out(model, state).values())
    module.forward = forward
    config.freezing = True
    torch.compiler.reset()
    return torch.compile(module.eval(), mode="max-autotune-no-cudagraphs", dynamic=False)
