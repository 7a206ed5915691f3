"""Installing and removing `accelerate`, and saying what it does."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeVar

from dnnwrap.runtime import Runtime
from dnnwrap.torch import modules
from dnnwrap.torch.aten.nodes import Module
from dnnwrap.torch.drop_in import forward
from dnnwrap.torch.drop_in.traces import Convolution
from dnnwrap.torch.partitioned import checked_options

M = TypeVar("M")


@dataclass(frozen=True)
class Report:
    """By each module's name in the model, which is "" for the model itself."""

    replaced: dict[str, str]  # what dnnwrap runs of it, or will try to
    left: dict[str, str]  # why PyTorch runs it
    share: float | None = None  # of the convolutions' multiply-adds, once there has been a call

    def __str__(self) -> str:
        groups = (("replaced", self.replaced), ("left", self.left))
        lines = [
            f"{verb} {name or 'the model'}: {text}"
            for verb, group in groups
            for name, text in group.items()
        ]
        if self.share is not None:
            lines.append(f"dnnwrap ran {self.share:.1%} of the convolutions' arithmetic.")
        return "\n".join(lines) or "The model has no convolutions."


def accelerate(module: M, runtime: Runtime | None = None, frozen: bool = False) -> M:
    """Have dnnwrap run a model's convolutions, and what lies around them. See docs/pytorch.md."""
    group = forward.Group(checked_options(runtime, frozen))
    root: Module = restore(module)
    for each in root.modules():
        is_tried = modules.is_worth_tracing(each)
        if _is_replaceable(each) and (is_tried or each is root):  # which warns if nothing is taken
            forward.install(each, group, is_tried)
    return module


def restore(module: M) -> M:
    """Undo `accelerate`."""
    modules.check(module)
    root: Module = module
    for each in root.modules():
        forward.uninstall(each)
    return module


def report(module: Module) -> Report:
    """What dnnwrap runs of a model, and why it runs none of its other convolutions."""
    modules.check(module)
    found, counted = Report({}, {}), list[Convolution]()
    for name, each, own in _visited("", module, set()):
        counted += own
        for conv in own:
            if conv.why_left:
                found.left[_joined(name, conv.layer)] = conv.why_left
        accelerated = forward.installed(each)
        if not accelerated:
            found.left[name] = _why_not_installed(each)
        elif not accelerated.last[0]:
            found.replaced[name] = f"{modules.description(each)}, to be traced at its first call"
        elif why := accelerated.last[1]:
            found.left[name] = why
        elif taken := sum(conv.why_left is None for conv in own):
            count = f"{taken} of {len(own)} convolution" + "s" * (len(own) > 1)
            found.replaced[name] = f"{count}, in a module of {modules.description(each)}"
    whole = sum(conv.multiply_adds for conv in counted)
    ours = sum(conv.multiply_adds for conv in counted if conv.why_left is None)
    has_run = any(a.last[0] for a in map(forward.installed, module.modules()) if a)
    return Report(found.replaced, found.left, ours / max(whole, 1) if has_run else None)


def _visited(
    name: str, module: Module, seen: set[Module]
) -> Iterator[tuple[str, Module, list[Convolution]]]:
    """The modules that decide, each with the convolutions of its last call that were its own."""
    if module in seen:
        return
    seen.add(module)
    accelerated, is_whole = forward.installed(module), False
    if accelerated and accelerated.is_tried:
        when, why, convolutions = accelerated.last
        inner = (forward.installed(each) for each in module.modules())
        is_whole = why is None and all(each.last[0] <= when for each in inner if each)
        if is_whole or why:
            yield name, module, convolutions()
    elif modules.is_worth_tracing(module) and (
        modules.convolves(module) or not _is_replaceable(module)
    ):
        yield name, module, []
    for key, child in () if is_whole else module.named_children():
        yield from _visited(_joined(name, key), child, seen)


def _is_replaceable(module: Module) -> bool:
    is_plain = not isinstance(module, modules.COMPILED) and "forward" not in vars(module)
    return modules.has_forward(module) and is_plain


def _why_not_installed(module: Module) -> str:
    if _is_replaceable(module):
        return "accelerate has not been called on it"
    return "something else has replaced its forward"


def _joined(*names: str) -> str:
    return ".".join(filter(None, names))
