"""Convolutions with their batch norms and activations, in an nn.Sequential."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from torch import nn

from dnnwrap.runtime import Runtime
from dnnwrap.torch import stages
from dnnwrap.torch.replacement import Replacement
from dnnwrap.torch.runners import Chain
from dnnwrap.torch.stages import Module, Stage, Unsupported

_NORMS = {nn.Conv1d: nn.BatchNorm1d, nn.Conv2d: nn.BatchNorm2d}
_IDLE = (nn.Identity, nn.Dropout, nn.Dropout1d, nn.Dropout2d)  # outside training


class _Step(NamedTuple):
    modules: list[Module]
    chain: Chain | None = None


class Chains(Replacement):
    def __init__(self, module: Module, steps: list[_Step]) -> None:
        self._steps = steps
        chains = [chain for _, chain in steps if chain]
        super().__init__(module, chains, [m for modules, chain in steps if chain for m in modules])
        runs = (" + ".join(type(m).__name__ for m in modules) for modules, chain in steps if chain)
        self.description = "; ".join(runs)

    def parts(self) -> list[Module]:
        return list(self.module._modules.values())

    def forward(self, input: Any) -> Any:
        for modules, chain in self._steps:
            dtype = None if chain is None else chain.dtype_for(input)
            if chain is not None and dtype is not None:
                input = chain(input, dtype)
            else:
                for module in modules:
                    input = module(input)
        return input


def recognize(module: Module, runtime: Runtime | None) -> Replacement | None:
    if not isinstance(module, nn.Sequential):
        return None
    steps = list(_steps(list(module), type(module).__name__, runtime))
    if not any(chain for _, chain in steps):
        return None
    if type(module).forward is not nn.Sequential.forward:
        raise Unsupported(f"{type(module).__name__} has a forward of its own")
    return Chains(module, steps)


def _steps(modules: list[Module], name: str, runtime: Runtime | None) -> Iterator[_Step]:
    while modules:
        run: list[Stage] = []
        count = 0
        with suppress(Unsupported):
            for module in modules:
                _extend(run, module)
                count += 1
        yield _Step(modules[:count], Chain(name, run, runtime)) if run else _Step(modules[:1])
        modules = modules[max(count, 1) :]


def _extend(run: list[Stage], module: Module) -> None:
    if not run:
        run.append(Stage(stages.check(module, *_NORMS)))
    elif stages.activation_of(module) and not run[-1].activation:
        run[-1] = run[-1]._replace(activation=stages.checked_activation(module))
    elif type(stages.check(module)) not in _IDLE:
        conv = type(run[0].module)
        run.append(Stage(stages.check(module, conv, _NORMS[conv])))
