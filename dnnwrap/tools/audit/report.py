"""What an audit finds. The fields are public, as attributes and in JSON."""

import os
from dataclasses import dataclass


@dataclass(frozen=True)
class Row:
    """A dense batch at each length from `shortest` to `length`. The figures are the most."""

    batch: int
    shortest: int
    length: int
    weight_bytes: int
    input_bytes: int
    output_bytes: int
    arena_bytes: int
    workspace_bytes: int  # the largest, which lies within the arena
    tuning_bytes: int  # temporary, and beside the arena
    total_bytes: int
    split: str | None  # "batch" or "windows"
    rounds: int  # at `length`
    exact: bool  # or else the arena, the workspace and the tuning are upper bounds
    expected_arena_bytes: int  # with the likely winners; no bound
    spill_bytes: int = 0  # on the host, between the passes over a long item


@dataclass(frozen=True)
class Step:
    layer: str
    fused: tuple[str, ...]
    provider: str | None  # in a bound, those of the candidate that would take the most;
    engine: str | None  # None where workspace_limit stands in
    workspace_bytes: int
    uncapped_bytes: int | None  # the most that an engine asks for; None where it cannot be asked
    live_bytes: int  # of the arena, in the tensors that it must hold and its workspace
    tuning_bytes: int


@dataclass(frozen=True)
class Block:
    """A tensor or a workspace in the arena, from one step to another. Steps count from 1."""

    name: str
    is_workspace: bool
    offset: int
    bytes: int
    first_step: int
    last_step: int


@dataclass(frozen=True)
class Excess:
    """The first size that is over a budget, or else the pool's capacity and its chunk."""

    batch: int
    length: int
    total_bytes: int
    step: int
    layer: str
    while_tuning: bool  # it is within the budget once the store holds its choices
    exact: bool


@dataclass(frozen=True)
class Fit:
    length: int
    batch: int  # 0 where not even one item fits
    total_bytes: int  # of that batch, or of one item
    limited_by: str  # "budget"; or "split", where one more item would split the batch
    exact: bool


@dataclass(frozen=True)
class Pool:
    """A pool of streams, in a process that has warmed up for its pushes. These are upper bounds."""

    capacity: int
    length: int  # of a chunk
    state_bytes: int
    arena_bytes: int
    total_bytes: int  # with the weights, a push's arrays and tuning


@dataclass(frozen=True)
class Audit:
    model: str
    dtype: str
    device: str
    versions: list[str]
    rows: list[Row]
    worst: Row
    steps: list[Step]  # of the worst row's largest plan
    blocks: list[Block]  # likewise
    # At most, in one process, with the pool and any calls up to these sizes: its arena, and all.
    warm_arena_bytes: int
    peak_bytes: int
    budget_bytes: int | None
    over: Excess | None
    fits: list[Fit]
    notes: list[str]
    expected_steps: list[Step]  # of the worst row's plan with the likely winners
    expected_blocks: list[Block]  # likewise
    streams: Pool | None = None

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draw memory against length, and the arena's map. The suffix gives the file's format."""
        from dnnwrap.tools.audit import plot

        plot.save(self, path)
