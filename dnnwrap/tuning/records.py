"""What tuning a size class leaves in the store, and the keys that it is found by."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass, field, replace
from typing import Any, NamedTuple, Self

from dnnwrap.base.caches import Memo
from dnnwrap.base.settings import TUNE_MODES, Settings
from dnnwrap.ir.types import Shape
from dnnwrap.lowering.program import size_class
from dnnwrap.lowering.schedule import ScheduleItem
from dnnwrap.lowering.tasks import Problem, Task
from dnnwrap.tuning.autotune import TacticId, Timed
from dnnwrap.tuning.partition import GroupChoice, Partition
from dnnwrap.tuning.reports import RunnerUp
from dnnwrap.tuning.store import Store, key_digest

MALFORMED = (ValueError, KeyError, TypeError, AttributeError, RecursionError)
_GROUPS_REMEMBERED = 1 << 14
_OPTIONAL: dict[str, Any] = {
    **{"digest": "", "about": "", "identity": (), "trials": 0},
    **{"workspaces": {}, "groups": {}},
}


class GroupRecord(NamedTuple):
    """The finalists of one fusion group, whatever program it is part of."""

    shape: Shape  # of its input, when they were timed
    ranked: list[Timed]


@dataclass
class TuningRecord:
    """Of one schedule, for one size class."""

    digest: str  # of all that its partitions depend on
    about: str
    identity: tuple[str, ...]  # of the backend that tuned it
    tune: str  # the most thorough mode that found any of its partitions
    trials: int  # of that search
    partitions: list[Partition] = field(default_factory=list)
    # Each group's, by `plan_digest`; none where the partition refuses that size.
    workspaces: dict[str, list[int]] = field(default_factory=dict)
    groups: dict[str, GroupRecord] = field(default_factory=dict)  # by `group_digest`

    @property
    def is_stored(self) -> bool:
        return self.tune != "heuristic"

    def satisfies(self, settings: Settings) -> bool:
        wanted = (TUNE_MODES.index(settings.tune), trials_of(settings))
        return (TUNE_MODES.index(self.tune), self.trials) >= wanted

    def serialized(self) -> str:
        entry = {
            **{"digest": self.digest, "about": self.about, "identity": self.identity},
            **{"tune": self.tune, "trials": self.trials},
            "solutions": [each.choices for each in self.partitions],
            "runners_up": [each.runners_up for each in self.partitions],
            "workspaces": self.workspaces,
            **({"groups": self.groups} if self.groups else {}),
        }
        return json.dumps(entry, default=astuple, separators=(",", ":"))

    @classmethod
    def parse(cls, text: str | bytes) -> Self:
        """Raises one of MALFORMED."""
        entry = _OPTIONAL | json.loads(text)
        runners_up = entry.get("runners_up") or [()] * len(entry["solutions"])
        partitions = [
            Partition(
                tuple(_choice(*choice) for choice in choices),
                tuple(tuple(RunnerUp(*each) for each in group) for group in others),
            )
            for choices, others in zip(entry["solutions"], runners_up, strict=True)
        ]
        return cls(
            str(entry["digest"]),
            str(entry["about"]),
            tuple(map(str, entry["identity"])),
            TUNE_MODES[TUNE_MODES.index(entry["tune"])],
            _count(entry["trials"]),
            partitions,
            {plan: list(map(_count, sizes)) for plan, sizes in entry["workspaces"].items()},
            {digest: _group(*each) for digest, each in entry["groups"].items()},
        )


class GroupRecords:
    """Those in all of a store's tuning records, which are read when the first is wanted."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._known: Memo[str, GroupRecord] | None = None

    def get(self, digest: str) -> GroupRecord | None:
        return self._all().get(digest)

    def add(self, digest: str, record: GroupRecord) -> GroupRecord:
        return self._all().remember(digest, record)

    def _all(self) -> Memo[str, GroupRecord]:
        if self._known is None:
            known: Memo[str, GroupRecord] = Memo(_GROUPS_REMEMBERED)
            entries = list(self._store.every("choices")) if self._store.is_private() else []
            for _, content in reversed(entries):  # so that the last used are kept
                with suppress(*MALFORMED):
                    for digest, each in json.loads(content)["groups"].items():
                        known.remember(digest, _group(*each))
            self._known = known
        return self._known


def trials_of(settings: Settings) -> int:
    return settings.search_trials if settings.tune == "search" else 0


def class_key(items: Sequence[ScheduleItem], size: tuple[int, ...], workspace_limit: int) -> object:
    # A winner under a tight arena_limit must not stand in for one with room to spare.
    return (size, size_class(workspace_limit or 1), *map(_item_key, items))


def class_digest(identity: tuple[str, ...], settings: Settings, key: object) -> str:
    return key_digest(
        (identity, settings.allow_tf32, settings.providers, settings.workspace_limit, key)
    )


def group_digest(
    identity: tuple[str, ...],
    settings: Settings,
    problem: Problem,
    workspace_limit: int,
    is_replayed: bool,
    may_compile: bool,
) -> str:
    """Sizes count to a power of two, so that layers a stride apart are each tuned in full."""
    batch, rows, columns, _ = problem[0].shape
    size = [(each - 1).bit_length() for each in (batch * rows * columns, columns)]
    tasks = [(replace(_sizeless(t), alignment=0, rule=None), t.alignment > 0) for t in problem]
    mode = (settings.tune, trials_of(settings), is_replayed, may_compile)
    return class_digest(identity, settings, (size, size_class(workspace_limit or 1), mode, tasks))


def plan_digest(
    record: TuningRecord, shapes: Sequence[Shape], workspace_limit: int, partition: Partition
) -> str:
    return key_digest((record.digest, shapes, workspace_limit, partition.choices))


def save(store: Store, record: TuningRecord) -> None:
    store.write("choices", record.digest, record.about, record.serialized().encode())


def save_workspaces(
    store: Store, record: TuningRecord, plan: str, workspaces: list[int], trim: bool
) -> None:
    """In an entry of their own, so that no process writes over another's newer choices."""
    entry = json.dumps({"choices": record.digest, "plan": plan, "bytes": workspaces}).encode()
    if store.read("workspaces", plan) != entry:
        store.write("workspaces", plan, record.about, entry, trim)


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
                record = TuningRecord.parse(content)
                found[record.digest] = record
            else:
                entry = json.loads(content)
                found[entry["choices"]].workspaces[entry["plan"]] = [*map(_count, entry["bytes"])]
    return found


def _choice(start: Any, kind: Any, tactics: Any) -> GroupChoice:
    return GroupChoice(_count(start), str(kind), tuple(_tactic(*each) for each in tactics))


def _tactic(provider: Any, engine: Any, compiles: Any) -> TacticId:
    return TacticId(str(provider), str(engine), bool(compiles))


def _group(shape: Any, ranked: Any) -> GroupRecord:
    timed = [Timed(_tactic(*tactic), float(seconds)) for tactic, seconds in ranked]
    if not timed or not all(0 < each.seconds < 1e9 for each in timed):
        raise ValueError("a group has no times")
    return GroupRecord(Shape(*map(_count, shape)), timed)


def _count(value: object) -> int:
    if not isinstance(value, int) or value < 0:
        raise ValueError(f"{value!r} is not a count")
    return value


def _sizeless(task: Task[Any]) -> Task[Any]:
    shape = Shape(0, 0, 0, task.shape.channels)
    return replace(task, op=task.op.without_size(), shape=shape, items=0)


def _item_key(item: ScheduleItem) -> object:
    callers = sorted(role for role, each in item.buffers.items() if each.caller_slot is not None)
    return _sizeless(item.task), tuple(callers), item.buffers["y"].overlaps_input
