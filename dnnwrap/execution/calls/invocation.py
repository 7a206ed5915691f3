"""What an executor runs: one way of calling a program."""

from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from dnnwrap.base.arrays import ArrayView, Dims
from dnnwrap.execution.plan import Plan
from dnnwrap.execution.plan_source import P
from dnnwrap.lowering.program import Call, Program

# A plan, the call whose strides it takes unless it is packed, and the caller's addresses.
DispatchOf = tuple[P, Call | None, list[int]]
Dispatch = DispatchOf[Plan]


class Checked(Protocol):
    @property
    def results(self) -> Sequence[tuple[Dims, Dims]]:
        """The shape and the strides of each array to be filled."""


class Invocation(Protocol):
    program: Program

    def check(self, inputs: list[ArrayView], out: ArrayView | None) -> Checked:
        """Refuse bad input. It changes nothing, and is called again if the inputs are copied."""

    def dispatches(
        self, plans: Any, checked: Any, inputs: list[ArrayView], targets: list[int]
    ) -> Iterator[DispatchOf[Any]]:
        """The plans to run in order, from a PlanCache or a Capture.

        A turn's addresses hold until the next one is asked for.
        """
