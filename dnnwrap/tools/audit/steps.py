"""A forecast plan as the steps and the arena's blocks that a report shows."""

from dnnwrap.lowering.memory_plan import aligned
from dnnwrap.lowering.schedule import Buffer
from dnnwrap.tools.audit.abstract_plan import Estimate, layout_of
from dnnwrap.tools.audit.estimator import MemoryEstimator
from dnnwrap.tools.audit.report import Block, Step


def blocks_of(forecast: Estimate) -> list[Block]:
    layout = layout_of(forecast.parts)
    names: dict[Buffer, str] = {}
    workspaces = []
    for index, (run, _, quote, _) in enumerate(forecast.parts):
        for entry in run.entries:
            for role, buffer in entry.buffers.items():
                names.setdefault(buffer, entry.layer if role == "y" else role)
        if quote.workspace:
            place = (layout.workspace_offsets[index], quote.workspace, index + 1, index + 1)
            workspaces.append(Block(run.layer, True, *place))
    tensors = [
        Block(names[buffer], False, layout.tensor_offsets[buffer], nbytes, first + 1, last + 1)
        for buffer, (nbytes, first, last, _) in layout.lifetimes.items()
    ]
    return tensors + workspaces


def steps_of(forecast: Estimate, plans: MemoryEstimator | None = None) -> list[Step]:
    """Without `plans`, nobody is asked what the engines would take with no cap."""
    blocks, steps = blocks_of(forecast), []
    for number, part in enumerate(forecast.parts, start=1):
        live = (block for block in blocks if block.first_step <= number <= block.last_step)
        steps.append(
            Step(
                part.run.layer,
                part.run.labels,
                *part.quote,
                plans.uncapped(forecast.draft, part) if plans else None,
                sum(aligned(block.bytes) for block in live),
                max(forecast.tuning_bytes[index] for index in part.entries),
            )
        )
    return steps
