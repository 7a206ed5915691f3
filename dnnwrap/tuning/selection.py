"""Selecting a plan's candidates from its size class's record, which is tuned the first time.

An audit shares `usable_partitions`. A stored model's plan reserves the arena of the largest of
them, so its size follows from the record alone: not from what has been compiled, or what fails.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from dnnwrap.base.caches import LRU
from dnnwrap.base.errors import DeviceError
from dnnwrap.base.settings import Settings, format_size
from dnnwrap.lowering.fusion_options import Selection
from dnnwrap.lowering.memory_plan import MemoryPlan
from dnnwrap.lowering.program import Program
from dnnwrap.lowering.protocols import Backend, Candidate, Executable, Rejected
from dnnwrap.lowering.schedule import ScheduleItem
from dnnwrap.tuning import records
from dnnwrap.tuning.partition import ChosenGroup, FusionOptions, GroupChoice, Partition
from dnnwrap.tuning.records import TuningRecord
from dnnwrap.tuning.search_log import SearchLog
from dnnwrap.tuning.store import Store
from dnnwrap.tuning.tuner import Tuner

_CLASSES_REMEMBERED = 1024
_MOST_PARTITIONS = 8  # more than two only where a size or a limit rules the first ones out

# The candidates of a partition's groups at one size, or none if any of them refuses that size.
Lookup = Callable[[Partition, list[ChosenGroup]], list[Candidate]]


class Usable(NamedTuple):
    partition: Partition
    groups: list[ChosenGroup]
    selections: list[Selection]
    memory: MemoryPlan


class Selected(NamedTuple):
    usable: Usable
    arena_bytes: int  # at least its memory plan's
    is_best: bool = True  # or else a faster one was passed over, which would have had to compile


def usable_partitions(
    partitions: Iterable[Partition], options: FusionOptions, lookup: Lookup
) -> list[Usable]:
    """Those that suit this size, in order, up to the first that compiles nothing for it."""
    found = []
    for partition in partitions:
        if usable := _usable(partition, options, lookup):
            found.append(usable)
            if not partition.compiles_each_shape:
                break
    return found


def _usable(partition: Partition, options: FusionOptions, lookup: Lookup) -> Usable | None:
    groups = options.groups(partition)
    if not (candidates := groups and lookup(partition, groups)):
        return None
    selections = list(map(Selection, (each.group for each in groups), candidates))
    return Usable(partition, groups, selections, MemoryPlan.of(selections))


class Selector:
    def __init__(self, backend: Backend, settings: Settings, store: Store, log: SearchLog) -> None:
        self.tuner = Tuner(backend, settings, store, log)
        self._backend, self._settings, self._store = backend, settings, store
        self._classes: LRU[object, TuningRecord] = LRU(_CLASSES_REMEMBERED)

    def select(
        self,
        owner: ExitStack,
        program: Program,
        items: Sequence[ScheduleItem],
        size: tuple[int, ...],
        workspace_limit: int,
        may_compile: bool,
    ) -> Selected:
        """The candidates for a schedule whose class is `size`. They are built within `owner`."""
        key = records.class_key(items, size, workspace_limit)
        record = self._classes.get(key) or self._classes.add(key, self._stored(program.title, key))
        plan = _Selecting(
            self._backend, self._store, self.tuner, owner, record, items, workspace_limit
        )
        is_audited = program.is_model and record.is_stored
        for is_new in (False, True):
            if is_new:
                self._tune(record, plan.options, workspace_limit)
            # A packed class has few plans, and the next one to be tuned trims the store.
            if is_audited and (found := plan.as_audited(may_compile, trim=not program.packer)):
                return found
            if not is_audited and (found := plan.first_working(may_compile)):
                return found
            may_compile = True  # the call has waited for tuning, which has compiled the winners
        raise DeviceError(
            f"{program.title}: an engine that ran while it was tuned now refuses the work."
        )

    def _tune(self, record: TuningRecord, options: FusionOptions, workspace_limit: int) -> None:
        # Where a class's winners do not serve, nor would the group records that they came from.
        found, groups = self.tuner.tune(options, workspace_limit, reuses=not record.partitions)
        record.partitions[_MOST_PARTITIONS - len(found) :] = found
        if self._settings.tune != "heuristic":
            record.groups = groups
            records.save(self._store, record)

    def _stored(self, name: str, key: object) -> TuningRecord:
        settings, identity = self._settings, self._backend.identity
        digest = records.class_digest(identity, settings, key)
        stored = records.read(self._store, digest)
        about = f"{name} on {identity[0]}"
        if stored and stored.satisfies(settings):
            return replace(stored, digest=digest, about=about, identity=identity)
        return TuningRecord(digest, about, identity, settings.tune, records.trials_of(settings))


class _Selecting:
    """One plan's selection, from its class's record."""

    def __init__(
        self,
        backend: Backend,
        store: Store,
        tuner: Tuner,
        owner: ExitStack,
        record: TuningRecord,
        items: Sequence[ScheduleItem],
        workspace_limit: int,
    ) -> None:
        self.options = FusionOptions(items)
        self._providers = {provider.name: provider for provider in backend.providers}
        self._store, self._tuner, self._owner = store, tuner, owner
        self._record, self._limit = record, workspace_limit
        self._shapes = [item.task.shape for item in items]

    def first_working(self, may_compile: bool) -> Selected | None:
        """A layer's new shape cannot wait for the disk, or for a lookup that it will not use."""

        def lookup(partition: Partition, groups: list[ChosenGroup]) -> list[Candidate]:
            return [] if self._failed(groups) else self._lookup(partition, groups)

        partitions = self._record.partitions
        waiting = [] if may_compile else list(filter(self._would_compile, partitions))
        for partition in sorted(partitions, key=waiting.__contains__):
            if usable := _usable(partition, self.options, lookup):
                is_best = partition in waiting or not self._follows_any(partition, waiting)
                return Selected(usable, usable.memory.nbytes, is_best)
        return None

    def as_audited(self, may_compile: bool, trim: bool) -> Selected | None:
        """It saves each partition's workspaces, so that an audit need not ask the libraries."""

        def lookup(partition: Partition, groups: list[ChosenGroup]) -> list[Candidate]:
            found = self._lookup(partition, groups)
            plan = records.plan_digest(self._record, self._shapes, self._limit, partition)
            sizes = [each.workspace for each in found]
            records.save_workspaces(self._store, self._record, plan, sizes, trim)
            return found

        usable = usable_partitions(self._record.partitions, self.options, lookup)
        if not usable:
            return None
        nbytes = max(each.memory.nbytes for each in usable)
        working = [each for each in usable if not self._failed(each.groups)]
        if not working:
            return Selected(self._substitute(usable[-1], nbytes), nbytes)
        ready = (each for each in working if may_compile or not self._would_compile(each.partition))
        chosen = next(ready, working[0])
        return Selected(chosen, nbytes, is_best=chosen is working[0])

    def _substitute(self, failed: Usable, nbytes: int) -> Usable:
        """The same partition but for what has failed, within the arena that an audit has given."""
        lost = self._failed(failed.groups)
        kept = [choice for choice in failed.partition.choices if choice not in lost]
        pairs = zip(failed.groups, failed.selections, strict=True)
        own = min(each.candidate.workspace for chosen, each in pairs if chosen.choice in lost)
        for limit in dict.fromkeys((self._limit, own, 0)):
            partition = self._tuner.substitute(self.options, kept, limit)
            usable = partition and _usable(partition, self.options, self._lookup)
            if usable and usable.memory.nbytes <= nbytes:
                return usable
        group, why = next(iter(lost.values()))
        raise DeviceError(
            f"layer {group.group.layer!r}: {group.tactic.engine} failed: {why.rstrip('.')}. No "
            f"other engine fits the arena of {format_size(nbytes)} that this size was tuned for. "
            "Run dnnwrap store --clear, and tune again."
        )

    def _failed(self, groups: list[ChosenGroup]) -> dict[GroupChoice, tuple[ChosenGroup, str]]:
        failures = self._tuner.failures
        return {
            each.choice: (each, why)
            for each in (groups if failures else ())
            if (why := failures.get((each.group.problem, *each.tactic[:2]))) is not None
        }

    def _follows_any(self, partition: Partition, others: list[Partition]) -> bool:
        earlier = self._record.partitions[: self._record.partitions.index(partition)]
        return any(each in others for each in earlier)

    def _would_compile(self, partition: Partition) -> bool:
        slow = (choice for choice in partition.choices if choice.compiles_each_shape)
        return not all(self._store.has("plan", self._compiled_key(choice)) for choice in slow)

    def _compiled_key(self, choice: GroupChoice) -> object:
        """A call finds a compiled plan by this, whatever its limit and its other choices."""
        return (self._record.digest, self._shapes, choice)

    def _lookup(self, partition: Partition, groups: list[ChosenGroup]) -> list[Candidate]:
        found = []
        for choice, group, tactic in groups:
            provider = self._providers.get(tactic.provider)
            candidate = provider and provider.lookup(
                self._owner, group.problem, tactic.engine, self._limit
            )
            if not candidate:
                return []
            if tactic.compiles_each_shape:  # which only a choice's one convolution can
                build = partial(self._build, candidate, self._compiled_key(choice))
                candidate = replace(candidate, build=build)
            found.append(candidate)
        return found

    def _build(self, candidate: Candidate, key: object, owner: ExitStack) -> Executable:
        """From the store if it is there, and else into it."""
        if candidate.restore and (saved := self._store.read("plan", key)):
            with suppress(Rejected):
                return candidate.restore(owner, saved)
        executable = candidate.build(owner)
        if executable.serialize:
            with suppress(Rejected):
                self._store.write("plan", key, self._record.about, executable.serialize())
        return executable
