"""What tuning a size class leaves in the store, and the keys that it is found by."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass, field, replace
from typing import Any, Self

from dnnwrap.base.settings import TUNE_MODES, Settings
from dnnwrap.ir.function import COPY
from dnnwrap.ir.ops import Shape
from dnnwrap.lowering.program import size_class
from dnnwrap.lowering.schedule import ScheduleItem
from dnnwrap.lowering.tasks import MapTask
from dnnwrap.tuning.autotune import TacticId
from dnnwrap.tuning.reports import RunnerUp
from dnnwrap.tuning.store import Store, key_digest
from dnnwrap.tuning.tuner import GroupChoice, Partition

MALFORMED = (ValueError, KeyError, TypeError, AttributeError, RecursionError)
_OPTIONAL: dict[str, Any] = {
    "digest": "",
    "about": "",
    "identity": (),
    "trials": 0,
    "workspaces": {},
}


@dataclass
class TuningRecord:
    digest: str  # of all that its solutions depend on
    about: str
    identity: tuple[str, ...]  # of the backend that learned it
    tune: str  # the most thorough mode that found any of its solutions
    trials: int  # of that search
    solutions: list[Partition] = field(default_factory=list)
    # Each run's, by `plan_digest`. With them, an audit need not ask the libraries that chose.
    # A plan that failed has none: the arena may have grown for it, and then for another.
    workspaces: dict[str, list[int]] = field(default_factory=dict)

    @property
    def is_stored(self) -> bool:
        return self.tune != "heuristic"

    def satisfies(self, settings: Settings) -> bool:
        wanted = (TUNE_MODES.index(settings.tune), trials_of(settings))
        return (TUNE_MODES.index(self.tune), self.trials) >= wanted

    def serialized(self) -> str:
        entry = vars(self) | {
            "solutions": [solution.legs for solution in self.solutions],
            "runners_up": [solution.runners_up for solution in self.solutions],
        }
        return json.dumps(entry, default=astuple, separators=(",", ":"))

    @classmethod
    def parse(cls, text: str | bytes) -> Self:
        """Raises one of MALFORMED."""
        entry = _OPTIONAL | json.loads(text)
        runners_up = entry.get("runners_up") or [()] * len(entry["solutions"])
        solutions = [
            Partition(
                tuple(_leg(*leg) for leg in legs),
                tuple(tuple(RunnerUp(*each) for each in run) for run in others),
            )
            for legs, others in zip(entry["solutions"], runners_up, strict=True)
        ]
        return cls(
            str(entry["digest"]),
            str(entry["about"]),
            tuple(map(str, entry["identity"])),
            TUNE_MODES[TUNE_MODES.index(entry["tune"])],
            _count(entry["trials"]),
            solutions,
            {plan: list(map(_count, sizes)) for plan, sizes in entry["workspaces"].items()},
        )


def trials_of(settings: Settings) -> int:
    return settings.search_trials if settings.tune == "search" else 0


def class_key(
    entries: Sequence[ScheduleItem], size: tuple[int, ...], workspace_limit: int
) -> object:
    # A winner under a tight arena_limit must not stand in for one with room to spare.
    return (size, size_class(workspace_limit or 1), *map(_without_size, entries))


def class_digest(identity: tuple[str, ...], settings: Settings, key: object) -> str:
    return key_digest(
        (identity, settings.allow_tf32, settings.providers, settings.workspace_limit, key)
    )


def plan_digest(
    lesson: TuningRecord, shapes: Sequence[Shape], workspace_limit: int, solution: Partition
) -> str:
    return key_digest((lesson.digest, shapes, workspace_limit, solution.legs))


def compiled_key(lesson: TuningRecord, shapes: Sequence[Shape], leg: GroupChoice) -> object:
    """A call finds a leg's compiled plan by this, whatever its limit and its other legs."""
    return (lesson.digest, shapes, leg)


def compiled_digests(
    lesson: TuningRecord, shapes: Sequence[Shape], solution: Partition
) -> list[str]:
    """Recorded before the legs compile, so that an audit knows that a call may find them."""
    return [key_digest(compiled_key(lesson, shapes, leg)) for leg in solution.compiled_legs]


def save(store: Store, lesson: TuningRecord) -> None:
    store.write("choices", lesson.digest, lesson.about, lesson.serialized().encode())


def save_workspaces(
    store: Store, lesson: TuningRecord, plan: str, workspaces: list[int], trim: bool
) -> None:
    """In an entry of their own, so that no process writes over another's newer choices."""
    entry = json.dumps({"choices": lesson.digest, "plan": plan, "bytes": workspaces}).encode()
    if store.read("workspaces", plan) != entry:
        store.write("workspaces", plan, lesson.about, entry, trim)


def read(store: Store, digest: str) -> TuningRecord | None:
    """Without its workspaces."""
    with suppress(*MALFORMED):
        return TuningRecord.parse(store.read("choices", digest) or b"")
    return None


def read_all(store: Store) -> dict[str, TuningRecord]:
    """By digest, the last used first."""
    found: dict[str, TuningRecord] = {}
    entries = sorted(store.every("choices", "workspaces"), key=lambda each: each[0] != "choices")
    for kind, content in entries:
        with suppress(*MALFORMED):
            if kind == "choices":
                lesson = TuningRecord.parse(content)
                found[lesson.digest] = lesson
            else:
                entry = json.loads(content)
                found[entry["choices"]].workspaces[entry["plan"]] = [*map(_count, entry["bytes"])]
    return found


def _leg(start: Any, kind: Any, picks: Any) -> GroupChoice:
    named = (TacticId(str(provider), str(engine), bool(slow)) for provider, engine, slow in picks)
    return GroupChoice(_count(start), str(kind), tuple(named))


def _count(value: object) -> int:
    if not isinstance(value, int) or value < 0:
        raise ValueError(f"{value!r} is not a count")
    return value


def _without_size(entry: ScheduleItem) -> object:
    shape = Shape(0, 0, 0, entry.task.shape.channels)
    callers = tuple([role for role, each in entry.buffers.items() if each.caller_slot is not None])
    task = entry.task
    task = MapTask(task.dtype, COPY) if isinstance(task, MapTask) else replace(task, shape=shape)
    return task, callers, entry.buffers["y"].overlaps_input
