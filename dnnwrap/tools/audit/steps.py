"""An estimate as the steps and the arena's blocks that a report shows."""

from dnnwrap.lowering.memory_plan import aligned
from dnnwrap.lowering.schedule import Buffer
from dnnwrap.tools.audit.abstract_plan import Estimate, memory_of
from dnnwrap.tools.audit.estimator import MemoryEstimator
from dnnwrap.tools.audit.report import Block, Step


def blocks_of(estimate: Estimate) -> list[Block]:
    memory = memory_of(estimate.parts)
    names: dict[Buffer, str] = {}
    workspaces = []
    for index, (group, _, bound) in enumerate(estimate.parts):
        for item in group.items:
            for role, buffer in item.buffers.items():
                names.setdefault(buffer.root, item.layer if role == "y" else role)
        if bound.workspace:
            place = (memory.workspace_offsets[index], bound.workspace, index + 1, index + 1)
            workspaces.append(Block(group.layer, True, *place))
    tensors = [
        Block(names[buffer], False, memory.tensor_offsets[buffer], nbytes, first + 1, last + 1)
        for buffer, (nbytes, first, last, _) in memory.lifetimes.items()
    ]
    return tensors + workspaces


def steps_of(estimate: Estimate, plans: MemoryEstimator | None = None) -> list[Step]:
    """Without `plans`, nobody is asked what the engines would take with no cap."""
    blocks, steps = blocks_of(estimate), []
    for number, part in enumerate(estimate.parts, start=1):
        live = (block for block in blocks if block.first_step <= number <= block.last_step)
        steps.append(
            Step(
                part.group.layer,
                part.group.labels,
                *part.bound,
                plans.uncapped(estimate.plan, part) if plans else None,
                sum(aligned(block.bytes) for block in live),
                max(estimate.tuning_bytes[index] for index in part.items),
            )
        )
    return steps
