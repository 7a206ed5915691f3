"""A plan that is described and not built."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from dnnwrap.base.settings import Settings
from dnnwrap.execution.plan_source import MemoryRequirement
from dnnwrap.ir.graph import Stored
from dnnwrap.lowering.fusion_options import FusionGroup
from dnnwrap.lowering.memory_plan import MemoryPlan
from dnnwrap.lowering.program import Program, Signature
from dnnwrap.tools.audit.workspaces import WorkspaceBound
from dnnwrap.tuning.partition import ChosenGroup, FusionOptions, OptionName


class AbstractPlan:
    """A plan before its candidates are selected."""

    def __init__(self, program: Program, signature: Signature, settings: Settings) -> None:
        self.program = program
        self.signature = signature
        self.needs = MemoryRequirement(program, signature)
        self.items = self.needs.items
        self.size_class = program.size_class(signature)
        self.workspace_limit = self.needs.workspace_limit(settings)

    @cached_property
    def weights(self) -> set[Stored]:
        buffers = (buffer.root for item in self.items for buffer in item.buffers.values())
        return {buffer.stored for buffer in buffers if buffer.stored}

    @cached_property
    def options(self) -> FusionOptions:
        return FusionOptions(self.items)

    @cached_property
    def groups(self) -> Mapping[OptionName, tuple[FusionGroup, ...]]:
        return {name: option.groups() for name, option in self.options.by_name.items()}

    def part(self, chosen: ChosenGroup, workspace: int) -> "Part":
        option = self.options.by_name[chosen.choice[:2]]
        bound = WorkspaceBound(*chosen.tactic[:2], workspace)
        return Part(chosen.group, range(option.start, option.end), bound)


class Part(NamedTuple):
    group: FusionGroup
    items: range  # of the schedule, that its fusion option covers
    bound: WorkspaceBound


def memory_of(parts: Sequence[Part]) -> MemoryPlan:
    return MemoryPlan([part.group for part in parts], [part.bound.workspace for part in parts])


@dataclass(frozen=True, eq=False)
class Estimate:
    plan: AbstractPlan
    parts: Sequence[Part]  # the winners, or else those that would take the most
    arena_bytes: int
    workspace_bytes: int
    tuning_bytes: Sequence[int]  # for each item of the schedule
    is_exact: bool = False
    is_tuned: bool = False  # its parts are the winners, even if their workspaces are bounds
