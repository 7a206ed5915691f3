"""What an executor runs: one way of calling a program."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

from dnnwrap.base.arrays import ArrayView
from dnnwrap.execution.plan_source import P
from dnnwrap.lowering.program import Call, Program, Result

# A plan, the call whose strides it takes unless it is packed, and the caller's addresses.
Dispatch = tuple[P, Call | None, list[int]]
Outs = Sequence[ArrayView | None]  # for each result, or else empty


class Checked(Protocol):
    @property
    def results(self) -> Sequence[Result]: ...


class Invocation(ABC):
    def __init__(self, program: Program) -> None:
        self.program, self.name = program, program.name
        self.takes_audio = program.io[0].sample_rate is not None

    def input_name(self, index: int) -> str:
        """In an error."""
        return f"the {self.program.io[index].name}"

    def check_samples(self, inputs: list[ArrayView]) -> None:  # noqa: B027 (most take no audio)
        """Where it takes audio: refuse values that are not samples."""

    @abstractmethod
    def check(self, inputs: list[ArrayView], outs: Outs) -> Checked:
        """Refuse bad input. It changes nothing, and is called again if the arrays are copied."""

    @abstractmethod
    def dispatches(self, plans: Any, checked: Any, addresses: list[int]) -> Iterable[Dispatch[Any]]:
        """The plans to run in order, from a PlanSource, for the inputs' and the results' addresses.

        A dispatch's addresses hold until the next one is asked for.
        """
