"""How much work one plan can take. It needs no device, so an audit shares it with a real run."""

from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Generic, TypeVar

from dnnwrap.base import checks
from dnnwrap.base.errors import LimitError
from dnnwrap.base.settings import Settings, format_size
from dnnwrap.ir.receptive_field import longest_span
from dnnwrap.lowering import memory_plan
from dnnwrap.lowering.program import Program, Signature
from dnnwrap.lowering.schedule import schedule
from dnnwrap.passes.extents import receptive_fields

P = TypeVar("P")
T = TypeVar("T")
Aside = Callable[[], AbstractContextManager[None]]

_WORKSPACE_SHARE = 16  # of arena_limit, a sixteenth is kept for workspaces when work is split


class MemoryRequirement:
    """Of a schedule, however it is fused."""

    def __init__(self, program: Program, signature: Signature) -> None:
        self.program, self.signature = program, signature
        self.items = schedule(program, signature)
        # Of the arena, before any workspace.
        self.nbytes = memory_plan.most_tensor_bytes(self.items)
        buffers = (buffer for item in self.items for buffer in item.buffers.values())
        self.values = max(buffer.spec.size for buffer in buffers)  # in the largest

    def are_within(self, nbytes: int) -> bool:
        # cuDNN has next to no engines for a tensor that 32 bits cannot index.
        return self.nbytes <= nbytes and self.values <= checks.LARGEST_INTEGER

    def workspace_limit(self, settings: Settings) -> int:
        spare = settings.arena_limit - self.nbytes
        return min(settings.workspace_limit, spare - spare % memory_plan.ALIGNMENT)


class PlanSource(ABC, Generic[P]):
    """Where a call gets its plans, or in an audit what stands for them."""

    def __init__(self, settings: Settings) -> None:
        self.arena_limit = settings.arena_limit
        self._settings = settings

    @abstractmethod
    def get(self, program: Program, signature: Signature) -> P | None:
        """None where the work is too large for one plan."""

    @abstractmethod
    def capacity(self, program: Program) -> int:
        """The most units that one micro-batch of a packed program can take; 0 if nothing fits."""

    @abstractmethod
    def spill(self, nbytes: int) -> int:
        """Host memory that the device can use, for what a pass over an item leaves the next."""

    def in_passes(self, nbytes: int, dispatches: Callable[[int], Iterator[T]]) -> Iterator[T]:
        """The dispatches of one long item, given where it may spill so many bytes."""
        return dispatches(self.spill(nbytes) if nbytes else 0)

    def aside(self) -> AbstractContextManager[None]:
        """For a call's slow work, such as compiling. Other calls may run meanwhile."""
        return nullcontext()

    def released(self) -> AbstractContextManager[None]:
        """Likewise for work on graphs alone, which need not wait for another call's tuning."""
        return nullcontext()

    def fits(self, program: Program, signature: Signature) -> bool:
        return MemoryRequirement(program, signature).are_within(self.arena_limit)

    def check_fits(
        self, parts: Sequence[tuple[Program, Signature]], what: str = "the smallest window"
    ) -> None:
        """Refuse work whose smallest parts, which these are, are still too large."""
        program, needs = parts[0][0], [MemoryRequirement(*part) for part in parts]
        self.check_arena(program, max(each.nbytes for each in needs), what)
        if (values := max(each.values for each in needs)) > checks.LARGEST_INTEGER:
            raise LimitError(
                f"{program.name}: {what} needs a tensor of {values} values, over the limit of "
                f"{checks.LARGEST_INTEGER}. Split the input."
            )

    def _find_capacity(self, program: Program) -> int:
        packer, limit = program.packer, self.arena_limit
        assert packer is not None
        buckets = packer.buckets

        @cache
        def needs(bucket: int) -> MemoryRequirement:
            return MemoryRequirement(program, program.packed_signature(bucket))

        def largest(nbytes: int) -> int:
            def is_over(bucket: int) -> bool:
                return not needs(bucket).are_within(nbytes)

            # A network's schedule takes milliseconds, so first try where proportion puts the edge.
            most = needs(buckets[-1])
            share = min(nbytes / max(most.nbytes, 1), checks.LARGEST_INTEGER / most.values)
            guess = bisect_right(buckets, share * buckets[-1])
            low, high = 0, len(buckets)
            for at in (guess - 1, guess):
                if low <= at < high:
                    low, high = (low, at) if is_over(buckets[at]) else (at + 1, high)
            return [0, *buckets][bisect_left(buckets, True, low, high, key=is_over)]

        roomy = largest(limit - min(self._settings.workspace_limit, limit // _WORKSPACE_SHARE))
        least_window = packer.bucket(packer.units(longest_span(receptive_fields(program.source))))
        return roomy if roomy >= least_window else min(largest(limit), least_window)

    def check_arena(self, program: Program, nbytes: int, what: str) -> None:
        if nbytes > self.arena_limit:
            raise LimitError(
                f"{program.name}: {what} needs an arena of {format_size(nbytes)}, but arena_limit "
                f"is {format_size(self.arena_limit)}. Raise the limit."
            )
