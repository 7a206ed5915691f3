"""A plan that is described and not built."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from dnnwrap.base.settings import Settings
from dnnwrap.execution.plan_source import MemoryRequirement, class_of
from dnnwrap.ir.graph import Stored
from dnnwrap.lowering.fusion_options import FusionGroup, FusionOption, fusion_options
from dnnwrap.lowering.memory_plan import MemoryPlan
from dnnwrap.lowering.program import Program, Signature
from dnnwrap.lowering.schedule import schedule
from dnnwrap.tools.audit.workspaces import WorkspaceBound


class AbstractPlan:
    """A plan before its candidates are chosen."""

    def __init__(self, program: Program, signature: Signature, settings: Settings) -> None:
        self.program = program
        self.signature = signature
        self.needs = MemoryRequirement(schedule(program, signature))
        self.entries = self.needs.entries
        self.size_class = class_of(program, signature)
        self.workspace_limit = self.needs.workspace_limit(settings)

    @cached_property
    def weights(self) -> set[Stored]:
        buffers = (buffer for entry in self.entries for buffer in entry.buffers.values())
        return {buffer.stored for buffer in buffers if buffer.stored}

    @cached_property
    def ways(self) -> Mapping[tuple[int, str], FusionOption]:
        return {(route.start, route.kind): route for route in fusion_options(self.entries)}

    @cached_property
    def runs(self) -> Mapping[tuple[int, str], tuple[FusionGroup, ...]]:
        return {name: route.runs() for name, route in self.ways.items()}


class Part(NamedTuple):
    run: FusionGroup
    entries: range  # of the draft, that its route covers
    quote: WorkspaceBound
    is_exact: bool = False


def layout_of(parts: Sequence[Part]) -> MemoryPlan:
    return MemoryPlan([part.run for part in parts], [part.quote.workspace for part in parts])


@dataclass(frozen=True, eq=False)
class Estimate:
    draft: AbstractPlan
    parts: Sequence[Part]  # those that were chosen, or else those that would take the most
    arena_bytes: int
    workspace_bytes: int
    tuning_bytes: Sequence[int]  # for each of the draft's entries
    is_exact: bool
