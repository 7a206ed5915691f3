"""Finding what can be replaced in a model."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeVar

from torch import nn

from dnnwrap import runtime as runtimes
from dnnwrap.base.errors import InputError
from dnnwrap.runtime import Runtime
from dnnwrap.torch import chains, parakeet, stages, wav2vec2, wenet, whisper
from dnnwrap.torch.replacement import CHANGED, Replacement
from dnnwrap.torch.stages import Module, Unsupported

M = TypeVar("M")

_RECOGNIZERS = (whisper, wav2vec2, parakeet, wenet, chains)


@dataclass(frozen=True)
class Report:
    """By each module's name in the model, which is "" for the model itself."""

    replaced: dict[str, str]  # what dnnwrap runs of it
    left: dict[str, str]  # why PyTorch runs it

    def __str__(self) -> str:
        groups = (("replaced", self.replaced), ("left", self.left))
        lines = [
            f"{verb} {name or 'the model'}: {text}"
            for verb, group in groups
            for name, text in group.items()
        ]
        return "\n".join(lines) or "The model has no convolutions."


def accelerate(module: M, runtime: Runtime | None = None) -> M:
    """Have dnnwrap run a model's front-ends and chains of convolutions. See docs/pytorch.md."""
    runtimes.choose(runtime)
    restore(module)
    for _, found in _survey(module, runtime):
        if isinstance(found, Replacement):
            found.install()
    return module


def restore(module: M) -> M:
    """Undo `accelerate`."""
    for _, each in _named_modules(module):
        if replacement := _installed(each):
            replacement.uninstall()
    return module


def report(module: Module) -> Report:
    """What dnnwrap runs of a model, and why it runs none of its other convolutions."""
    replaced, left, covered = {}, {}, set()
    for name, found in _survey(module, None):
        if isinstance(found, Unsupported):
            left[name] = str(found)
            continue
        covered.update(found.covered)
        if _installed(found.module) is not found:
            left[name] = "accelerate has not been called on it"
        elif found.has_changed():
            left[name] = CHANGED
        else:
            replaced[name] = found.description
    for name, each in _named_modules(module):
        if isinstance(each, nn.modules.conv._ConvNd) and each not in covered:
            left[name] = _why_left(each)
    return Report(replaced, left)


def _why_left(conv: Module) -> str:
    try:
        stages.check(conv, *stages.CONVS)
    except Unsupported as reason:
        return str(reason)
    return "it is in no plain nn.Sequential, and in no known front-end"


def _survey(
    model: Module, runtime: Runtime | None
) -> Iterator[tuple[str, Replacement | Unsupported]]:
    covered: set[Module] = set()
    for name, module in _named_modules(model):
        if module not in covered and (found := _installed(module) or _recognized(module, runtime)):
            covered.update(found.covered if isinstance(found, Replacement) else ())
            yield name, found


def _recognized(module: Module, runtime: Runtime | None) -> Replacement | Unsupported | None:
    for each in _RECOGNIZERS:
        try:
            found = each.recognize(module, runtime)
        except Unsupported as reason:
            return reason
        if found:
            is_taken = "forward" in vars(module)
            return Unsupported("something else has replaced its forward") if is_taken else found
    return None


def _installed(module: Module) -> Replacement | None:
    forward = vars(module).get("forward")
    return forward if isinstance(forward, Replacement) else None


def _named_modules(model: Module) -> list[tuple[str, Module]]:
    if not isinstance(model, nn.Module):
        raise InputError(f"expected a torch.nn.Module, not {type(model).__name__}.")
    return list(model.named_modules())
