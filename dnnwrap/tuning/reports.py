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
class RunnerUp:
    provider: str
    engine: str
    times_slower: float  # than the winner, when they were timed together


@dataclass(frozen=True)
class Ceilings:
    """The best that the device was measured to do. None where no candidate could show it."""

    bytes_per_second: float | None
    multiply_adds_per_second: float | None


@dataclass(frozen=True)
class StepReport:
    layer: str
    fused: tuple[str, ...]
    provider: str
    engine: str
    workspace_bytes: int
    seconds: float
    floor_seconds: float  # what its arithmetic or its traffic takes at the ceilings, if longer
    runners_up: tuple[RunnerUp, ...]


@dataclass(frozen=True)
class Explanation:
    device: str
    steps: list[StepReport]
    rounds: int  # more than one where the work is split; the steps are those of one
    arena_bytes: int
    seconds: float  # of the whole call, with its input already on the device
    planning_seconds: float  # compiling and tuning, unless the plan was already made
    ceilings: Ceilings | None  # that the steps' floors rest on, where there are steps
    lookahead: int | None = None  # frames after its own that an output waits for, if it can stream
