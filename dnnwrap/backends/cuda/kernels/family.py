"""How a kernel is declared. An engine's name is its family's, and then a label for its knobs."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from dnnwrap.backends.cuda.compiler import Kernel
from dnnwrap.backends.cuda.driver import DeviceFacts
from dnnwrap.backends.cuda.kernels.args import Loaded
from dnnwrap.lowering.protocols import Launch, Priority, Space, TensorArgs
from dnnwrap.lowering.tasks import Problem


class Pass(NamedTuple):
    kernel: Kernel
    # (the loaded function, tensors). The last task's tensors include a "workspace".
    bind: Callable[[Loaded, TensorArgs], Launch]
    has_counter: bool = False  # they also include a "counter": a zero, which each launch leaves so
    is_upload: bool = False


class Offer(NamedTuple):
    engine: str
    passes: Sequence[Pass]  # launched in order
    priority: Priority
    workspace: int


Built = tuple[Sequence[Pass], int]  # and the workspace that they need
NoKnobs = tuple[()]


class Presets(NamedTuple):
    """A fixed list of settings, which are all offered and never searched."""

    by_label: Mapping[str, Any]

    def labels(self, problem: Problem, gpu: DeviceFacts) -> Iterable[str]:
        return self.by_label

    def parse(self, label: str) -> Any:
        return self.by_label.get(label)


class Knob(NamedTuple):
    field: str
    values: Sequence[int]


@dataclass(frozen=True, eq=False)
class Tunable:
    """Knobs that a search may set to any of their values."""

    fields: Any  # a NamedTuple of integers
    table: Mapping[str, Knob]  # by the spelling in a label, which stores and search logs keep
    # The few settings that are worth timing without a search.
    usual: Callable[[Problem, DeviceFacts], Iterable[Any]]

    @property
    def values(self) -> Mapping[str, Sequence[int]]:
        return {name: knob.values for name, knob in self.table.items()}

    def labels(self, problem: Problem, gpu: DeviceFacts) -> Iterable[str]:
        return dict.fromkeys(self.label(self.setting(each)) for each in self.usual(problem, gpu))

    def parse(self, label: str) -> Any:
        return _parse(self, label)

    def setting(self, knobs: Any) -> Mapping[str, int]:
        return {name: getattr(knobs, knob.field) for name, knob in self.table.items()}

    def label(self, setting: Mapping[str, int]) -> str:
        return f"({', '.join(f'{name}={setting[name]}' for name in self.table)})"


@functools.lru_cache(1024)
def _parse(tunable: Tunable, label: str) -> Any:
    """None unless this is one of its labels. Nothing else may reach a kernel's source."""
    terms = label[1:-1].split(", ")
    given = {
        knob.field: value
        for name, knob in tunable.table.items()
        for value in knob.values
        if f"{name}={value}" in terms
    }
    if len(given) < len(tunable.table):
        return None
    knobs = tunable.fields(**given)
    return knobs if tunable.label(tunable.setting(knobs)) == label else None


_NO_KNOBS = Presets({"": ()})


@dataclass(frozen=True, eq=False)
class Family:
    name: str
    build: Callable[[Problem, DeviceFacts, Any], Built | None]  # None refuses the problem or knobs
    knobs: Presets | Tunable = _NO_KNOBS
    priority: Priority = Priority.NORMAL

    @property
    def is_tunable(self) -> bool:
        return isinstance(self.knobs, Tunable)

    def offers(self, problem: Problem, gpu: DeviceFacts) -> list[Offer]:
        labels = self.knobs.labels(problem, gpu)
        return [offer for label in labels if (offer := self.offer(problem, gpu, label))]

    def offer(self, problem: Problem, gpu: DeviceFacts, label: str) -> Offer | None:
        knobs = self.knobs.parse(label)
        built = None if knobs is None else self.build(problem, gpu, knobs)
        return Offer(self.name + label, built[0], self.priority, built[1]) if built else None

    def space(self, label: str) -> Space | None:
        tunable = self.knobs
        if not isinstance(tunable, Tunable) or (knobs := tunable.parse(label)) is None:
            return None
        return Space(
            tunable.values, tunable.setting(knobs), lambda each: self.name + tunable.label(each)
        )
