"""Offsets in the arena, reused by lifetime."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple, Self

from dnnwrap.lowering.fusion_options import FusionGroup, Selection, with_side_outputs_joined
from dnnwrap.lowering.schedule import Buffer, ScheduleItem

ALIGNMENT = 256


class Lifetime(NamedTuple):
    nbytes: int
    first: int  # the first and the last launch that touch the block
    last: int
    is_workspace: bool = False


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def lay_out(blocks: Sequence[Lifetime]) -> tuple[list[int], int]:
    """Each block's offset, and the total. Largest first, each goes in the lowest hole that fits."""
    offsets = [0] * len(blocks)
    taken: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)  # by launch
    # Workspaces go last, so that they add at most the largest of them to the total.
    order = sorted(range(len(blocks)), key=lambda i: (blocks[i].is_workspace, -blocks[i].nbytes))
    total = 0
    for index in order:
        nbytes, first, last, _ = blocks[index]
        offset, launches = 0, [taken[launch] for launch in range(first, last + 1)]
        for start, end in sorted(set().union(*launches)):
            if offset + nbytes <= start:
                break
            offset = max(offset, end)
        offsets[index], end = offset, offset + aligned(nbytes)
        total = max(total, end)
        for launch in launches:
            launch.append((offset, end))
    return offsets, total


class MemoryPlan:
    """Where the tensors and the workspaces of some groups lie in the arena."""

    def __init__(self, groups: Sequence[FusionGroup], workspaces: Sequence[int] = ()) -> None:
        tensors: dict[Buffer, Lifetime] = {}
        for index, group in enumerate(groups):
            for buffer in group.buffers:
                if known := tensors.get(buffer):
                    tensors[buffer] = Lifetime(known.nbytes, known.first, index)
                elif buffer.in_arena:
                    tensors[buffer] = Lifetime(buffer.spec.nbytes, index, index)
        scratch = [Lifetime(size, i, i, is_workspace=True) for i, size in enumerate(workspaces)]
        offsets, self.nbytes = lay_out([*tensors.values(), *scratch])
        self.lifetimes = tensors
        self.tensor_offsets = dict(zip(tensors, offsets, strict=False))
        self.workspace_offsets = offsets[len(tensors) :]

    @classmethod
    def of(cls, selections: Sequence[Selection]) -> Self:
        groups, candidates = zip(*selections, strict=True)
        return cls(groups, [each.workspace for each in candidates])


def most_tensor_bytes(items: Sequence[ScheduleItem]) -> int:
    """What a schedule's tensors may take. Work is split by this, so no partition may take more."""
    nbytes = MemoryPlan([FusionGroup((item,)) for item in items]).nbytes
    if any(item.task.op.is_side_output for item in items):
        return max(nbytes, MemoryPlan(with_side_outputs_joined(items)).nbytes)
    return nbytes
