"""What a module's tree says about tracing it."""

from collections import Counter
from collections.abc import Iterator

import torch._dynamo
from torch import nn
from torch.nn.modules import module as hooks

from dnnwrap.base.errors import InputError
from dnnwrap.torch.aten.nodes import Module
from dnnwrap.torch.aten.snapshot import weight_made_by

COMPILED = (torch.jit.ScriptModule, torch._dynamo.OptimizedModule)
_LISTS = (nn.ModuleList, nn.ModuleDict)
_NOT_CALLED = (nn.ParameterList, nn.ParameterDict, nn.utils.parametrize.ParametrizationList)
_LEAST_SHARE = 0.25  # of the parameters
_MANY_TRACES = 4  # each costs its own checks in every call, which one around them all would share
_MOST_KINDS = 6


class Equivalent:
    """A forward that gives what its module's own would."""


def check(module: object) -> None:
    if not isinstance(module, nn.Module):
        raise InputError(f"expected a torch.nn.Module, not {type(module).__name__}.")


def convolves(module: Module) -> bool:
    """Whether it is a convolution, or has a weight that looks like a convolution's."""
    if isinstance(module, nn.modules.conv._ConvNd):
        return True
    own = (each for each in module._parameters.values() if not nn.parameter.is_lazy(each))
    is_callable = has_forward(module) and not isinstance(module, _LISTS)
    return is_callable and any(w is not None and w.ndim in (3, 4) and len(w) > 1 for w in own)


def has_forward(module: Module) -> bool:
    if isinstance(module, COMPILED):
        return True
    return type(module).forward is not nn.Module.forward and not isinstance(module, _NOT_CALLED)


def is_worth_tracing(module: Module) -> bool:
    """Its forward calls a convolution, or convolutions are much of it, or lie all through it.

    So a Conformer is, and a transformer is not.
    """
    return has_forward(module) and _traces(module)[0]


def _traces(module: Module) -> tuple[bool, int]:
    """Whether it is worth one, and how many a call of it would run."""
    if convolves(module) or any(map(convolves, _called(module))):
        return True, 1
    own = {id(w): w for each in filter(convolves, module.modules()) for w in each.parameters()}
    if not own:
        return False, 0
    if sum(map(_count, own.values())) >= _LEAST_SHARE * sum(map(_count, module.parameters())):
        return True, 1
    count = sum(_traces(each)[1] for each in _called(module))
    return (True, 1) if count >= _MANY_TRACES else (False, count)


def own_forward(module: Module) -> object:
    """What has replaced its class's, or the object whose method has."""
    forward = vars(module).get("forward")
    return getattr(forward, "__self__", forward)


def has_global_hooks() -> bool:
    return bool(hooks._global_forward_hooks or hooks._global_forward_pre_hooks)


def why_watched(module: Module) -> str | None:
    """What a trace would skip, or get wrong."""
    for name, each in module.named_modules():
        who = name or "it"
        # One without weights, as an Identity put in after `eval()`, is traced in its own mode.
        if each.training and (each._parameters or each._buffers or not name):
            return f"{who} is in training mode"
        if each._forward_hooks or not all(map(weight_made_by, each._forward_pre_hooks.values())):
            return f"{who} has a hook"
        if isinstance(each, nn.MultiheadAttention) and each.batch_first:
            return f"{who} has a fast path that PyTorch leaves under a trace"
        own = own_forward(each)
        is_wrapped = own is not None and not isinstance(own, Equivalent)
        if name and (is_wrapped or each._compiled_call_impl or isinstance(each, COMPILED)):
            return f"something else has replaced the forward of {who}"
    return None


def description(module: Module) -> str:
    """Its commonest layers."""
    layers = (each for each in module.modules() if convolves(each) or not each._modules)
    counts = Counter(type(each).__name__ for each in layers).most_common()
    named = [f"{count} {kind}" if count > 1 else kind for kind, count in counts[:_MOST_KINDS]]
    return " + ".join(named) + " and others" * (len(counts) > _MOST_KINDS)


def _called(module: Module) -> Iterator[Module]:
    for child in module.children():
        yield from _called(child) if isinstance(child, _LISTS) else [child]


def _count(weight: Module) -> int:
    return 0 if nn.parameter.is_lazy(weight) else weight.numel()
