"""Offsets in the arena, reused by lifetime."""

from collections.abc import Sequence
from typing import NamedTuple

from dnnwrap.lowering.fusion_options import FusionGroup
from dnnwrap.lowering.schedule import Buffer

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
    offsets: dict[int, int] = {}
    # Workspaces go last, so that they add at most the largest of them to the total.
    order = sorted(range(len(blocks)), key=lambda i: (blocks[i].is_workspace, -blocks[i].nbytes))
    for index in order:
        block = blocks[index]
        taken = sorted(
            (start, start + aligned(blocks[other].nbytes))
            for other, start in offsets.items()
            if blocks[other].first <= block.last and block.first <= blocks[other].last
        )
        offset = 0
        for start, end in taken:
            if offset + block.nbytes <= start:
                break
            offset = max(offset, end)
        offsets[index] = offset
    total = max((offsets[i] + aligned(block.nbytes) for i, block in enumerate(blocks)), default=0)
    return [offsets[index] for index in range(len(blocks))], total


class MemoryPlan:
    """Where the tensors and the workspaces of some runs lie in the arena."""

    def __init__(self, runs: Sequence[FusionGroup], workspaces: Sequence[int] = ()) -> None:
        tensors: dict[Buffer, Lifetime] = {}
        for index, run in enumerate(runs):
            for buffer in run.buffers:
                if buffer.in_arena:
                    first = tensors[buffer].first if buffer in tensors else index
                    tensors[buffer] = Lifetime(buffer.spec.nbytes, first, index)
        scratch = [Lifetime(size, i, i, is_workspace=True) for i, size in enumerate(workspaces)]
        offsets, self.nbytes = lay_out([*tensors.values(), *scratch])
        self.lifetimes = tensors
        self.tensor_offsets = dict(zip(tensors, offsets, strict=False))
        self.workspace_offsets = offsets[len(tensors) :]
