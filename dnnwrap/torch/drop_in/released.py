"""The classes that the first release's `accelerate` left in a pickled module."""

import sys
import types
from typing import Any

from dnnwrap.torch.drop_in.forward import Accelerated, Group
from dnnwrap.torch.partitioned import Options


class _Forward(Accelerated):
    """It becomes its base."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        runtime = next(iter(state["runners"])).runtime
        self.__class__ = Accelerated  # type: ignore[assignment]
        Accelerated.__init__(self, state["module"], Group(Options(runtime)))


class _Runner:
    """It stays in the hooks of `load_state_dict`."""

    runtime = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.runtime = state.get("_runtime")

    def forget(self, *_: object) -> None:
        pass


class _Fields(tuple[Any, ...]):
    def __new__(cls, *fields: Any) -> "_Fields":
        return super().__new__(cls, fields)


_CLASSES: dict[str, dict[str, type]] = {
    "runners": {"Chain": _Runner, "FrontEnd": _Runner},
    "stages": {"Stage": _Fields},
    "chains": {"Chains": _Forward, "_Step": _Fields},
    "whisper": {"Whisper": _Forward},
    "wenet": {"WeNet": _Forward},
    "wav2vec2": {"Wav2Vec2": _Forward},
    "parakeet": {"Parakeet": _Forward, "_Masked": _Runner},
}


def register() -> None:
    for name, classes in _CLASSES.items():
        module = sys.modules[f"dnnwrap.torch.{name}"] = types.ModuleType(f"dnnwrap.torch.{name}")
        vars(module).update(classes)
