"""What a runtime tells its user about itself."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Stats:
    plans: int = 0  # in the cache now
    plan_hits: int = 0
    plan_misses: int = 0
    tunings: int = 0  # size classes whose candidates were timed
    arena_bytes: int = 0
    arena_allocations: int = 0  # times that the arena grew


@dataclass(frozen=True)
class StepReport:
    layer: str
    fused: tuple[str, ...]
    provider: str
    engine: str
    workspace_bytes: int
    seconds: float


@dataclass(frozen=True)
class Explanation:
    device: str
    steps: list[StepReport]
    rounds: int  # more than one where the work is split; the steps are those of one
    arena_bytes: int
    seconds: float  # of the whole call, with its input already on the device
    planning_seconds: float  # compiling and tuning, unless the plan was already made
