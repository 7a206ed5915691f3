"""What stands in for a module's forward. The module keeps its class, its children and its keys."""

import inspect
import warnings
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch

from dnnwrap.base.errors import InputError
from dnnwrap.torch.runners import Runner
from dnnwrap.torch.stages import Equivalent, Module, is_hooked, settings_of

CHANGED = "a layer in it has been replaced, changed or given a hook"


class Replacement(Equivalent, ABC):
    description: str

    def __init__(
        self, module: Module, runners: Sequence[Runner], covered: Sequence[Module]
    ) -> None:
        """`covered` are the modules within it that will no longer be run."""
        self.module, self.runners, self.covered = module, list(runners), list(covered)
        self._settings, self._parts = [*map(settings_of, covered)], self.parts()
        self._hooks: list[Any] = []

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(type(self.module).forward.__get__(self.module))

    @property
    def __code__(self) -> Any:  # which torch.export reads
        return type(self.module).forward.__code__

    @abstractmethod
    def parts(self) -> list[Module]:
        """The modules that it was made from, looked up anew."""

    @abstractmethod
    def forward(self, *args: Any, **kwargs: Any) -> Any: ...

    def original(self, *args: Any, **kwargs: Any) -> Any:
        return type(self.module).forward(self.module, *args, **kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.module.training or any(each.training for each in self.covered):
            raise InputError(
                f"{type(self.module).__name__} is in training mode, but dnnwrap only infers. Call "
                "eval() on the model, or dnnwrap.torch.restore to train it."
            )
        # A traced or exported program must run without dnnwrap.
        if torch.jit.is_tracing() or _is_exporting():
            return self.original(*args, **kwargs)
        if self.has_changed():
            self.warn(f"{CHANGED}. Call accelerate again")
            return self.original(*args, **kwargs)
        return self.forward(*args, **kwargs)

    def warn(self, why: str) -> None:
        if not torch.compiler.is_compiling():
            message = f"PyTorch runs {type(self.module).__name__}, since {why}."
            warnings.warn(message, RuntimeWarning, stacklevel=1)

    def has_changed(self) -> bool:
        parts, covered = self.parts(), self.covered
        if len(parts) != len(self._parts) or any(map(is_hooked, covered)):
            return True
        if not all(now is before for now, before in zip(parts, self._parts, strict=True)):
            return True
        return [settings_of(each) for each in covered] != self._settings

    def install(self) -> None:
        self.module.forward = self
        # A tensor that was made in inference mode keeps no count of its changes.
        self._hooks = [
            module.register_load_state_dict_post_hook(runner.forget)
            for runner in self.runners
            for module, _ in runner.stages
        ]

    def uninstall(self) -> None:
        del self.module.forward
        for hook in self._hooks:
            hook.remove()


def _is_exporting() -> bool:
    return torch.compiler.is_exporting()


# Where it traces that call itself, PyTorch 2.11 takes any compile for an export.
torch.compiler.assume_constant_result(_is_exporting)
