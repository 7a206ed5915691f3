"""One call that steps any number of a pool's streams."""

import sys
from abc import abstractmethod
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from dnnwrap.base.arrays import ArrayView
from dnnwrap.base.errors import InputError
from dnnwrap.execution.calls.ends import Source
from dnnwrap.execution.calls.invocation import Dispatch, Invocation, Outs
from dnnwrap.execution.captures import Capture
from dnnwrap.execution.executor import Executor
from dnnwrap.execution.fast_paths import is_ready
from dnnwrap.execution.plan_cache import PlanCache
from dnnwrap.execution.streams.keeping import Counts, Keeping, Segments, Streams
from dnnwrap.execution.streams.lockstep import Chosen, FastPush, Lockstep
from dnnwrap.execution.streams.state import StreamState
from dnnwrap.lowering import segment_table
from dnnwrap.lowering.program import Result, Signature
from dnnwrap.lowering.segment_table import (
    MOST_SEGMENTS,
    POSITION,
    SOURCE,
    TARGET,
    UNITS,
    Segment,
    Strides,
)

Plans = PlanCache | Capture


class Slots:
    """A pool's streams. They have no memory, and so no device, before `allocate`."""

    def __init__(self, streams: Streams, capacity: int) -> None:
        self.streams, self.received = streams, np.zeros(capacity, np.int64)
        self.keeping: Keeping | None = None
        self.state: StreamState | None = None
        self.table_room = 0  # the address that `Keeping.state_bytes` leaves after the slots

    def allocate(self, plans: Plans) -> None:
        keeping = self.streams.keeping(plans)
        self.state = plans.states.take(keeping.state_bytes(len(self.received)))
        self.table_room = self.state.address + len(self.received) * keeping.slot_bytes
        self.keeping = keeping


@dataclass(eq=False, slots=True)
class _Push:
    results: Sequence[Result]
    segments: Segments  # by output and stream. An address counts from that of its array.
    strides: Sequence[Strides]
    counts: list[list[int]]
    is_alike: bool = False  # one segment repeats, so it serves again after each whole unit
    tables: dict[object, Lockstep | None] = field(default_factory=dict)  # by way and arena limit


class PushCall(Invocation):
    """The caller keeps other pushes off these slots until it has run."""

    def __init__(self, slots: Slots, chosen: Chosen, has_ended: bool) -> None:
        self._packed = packed = slots.streams.packed
        super().__init__(packed.program)
        self._slots, self._chosen, self._has_ended = slots, chosen, has_ended
        self._received: Counts = slots.received[chosen]
        self.counts: list[list[int]] = []  # of each output's rows, for each stream
        self.has_changed_state = False
        self.lockstep: Lockstep | None = None  # if it has run so
        self._results: Sequence[Result] = ()

    @abstractmethod
    def _work_out(self, inputs: list[ArrayView]) -> _Push: ...

    @abstractmethod
    def _locate(self, segments: Segments, addresses: list[int]) -> None: ...

    def _may_repeat(self) -> bool:
        return True

    def check(self, inputs: list[ArrayView], outs: Outs) -> _Push:
        if (phase := self._common_phase()) is None:
            push = self._work_out(inputs)
        else:
            known = self._slots.streams.known
            key = inputs[0].meta, phase, type(self), self._has_ended, self._slots.keeping
            found = known.get(key)
            if not found or len(found.counts[0]) != len(self._received):  # which is an error
                found = known.remember(key, replace(self._work_out(inputs), is_alike=True))
            push = found
        if self._packed.longest < sys.maxsize:
            lengths = self._received + push.segments["length"][0]
            self._packed.check_length(int(lengths.max(initial=self._packed.shortest)))
        self.counts, self._results = push.counts, push.results
        return push

    def _common_phase(self) -> int | None:
        keeping, received = self._slots.keeping, self._received
        if not (0 < len(received) <= MOST_SEGMENTS and self._may_repeat()):
            return None
        if keeping is None:  # none has had a push
            return 0
        first = received.item(0)
        if len(received) == 1 or not (received - first).any():
            return keeping.phase(first)
        if self._packed.longest < sys.maxsize:  # each has its own positions
            return None
        phases = keeping.phase(received)
        return None if (phases - phases[0]).any() else phases.item(0)

    def _segments(self, sources: Any, added: Any) -> Segments:
        """With the chunks, which are a `Source`'s fields, and with the rows that they give."""
        streams, received = self._slots.streams, self._received
        segments = np.zeros((len(self._packed.outputs), len(received)), segment_table.RECORD)
        segments["type"], segments["row_stride"], segments["inner_stride"] = sources
        segments["length"], segments["position"] = added, streams.outputs(received)
        segments["valid"] = (
            streams.outputs(received + added, self._has_ended) - segments["position"]
        )
        return segments

    def dispatches(
        self, plans: Plans, push: _Push, addresses: list[int]
    ) -> Iterator[Dispatch[Any]]:
        slots = self._slots
        if slots.state is None:
            slots.allocate(plans)
        keeping, state = slots.keeping, slots.state
        assert keeping and state
        added = push.segments["length"][0]
        if state.pool is not plans.states:
            self._borrow(plans, keeping, state, added)
        if (key := (keeping, plans.arena_limit)) not in push.tables:
            push.tables[key] = self._tables(plans, keeping, push) if push.is_alike else None
        if lockstep := push.tables[key]:
            yield from self._in_lockstep(plans, keeping, state, lockstep, addresses)
            self.lockstep = lockstep
        elif len(added):
            segments = segment_table.copied(push.segments)
            self._locate(segments, addresses)
            if push.is_alike:  # it may be from whole units earlier
                segments["position"] = slots.streams.outputs(self._received)
            segments["saved"] = np.arange(len(slots.received))[self._chosen] * keeping.slot_bytes
            segments["saved"] += state.address
            yield from self._in_rounds(plans, keeping, segments, push.strides)
        slots.received[self._chosen] += added
        self.has_changed_state = True

    def _tables(self, plans: Plans, keeping: Keeping, push: _Push) -> Lockstep | None:
        """None unless it is one micro-batch."""
        first, received = push.segments[:, :1].copy(), self._received[:1]
        added, count = first["length"][0].copy(), len(self._received)
        if count > keeping.most_items or added.item() > keeping.longest_chunk(plans):
            return None
        first["position"] = self._slots.streams.outputs(received)
        is_run = first["written"].any() or (keeping.is_in_plan and added.any())
        kept = keeping.place(first, received, self._has_ended)
        units = first["padded_length"].item(0)
        if units * count > plans.capacity(keeping.runner.program):
            return None
        strides = [each._replace(saved_item=keeping.slot_bytes) for each in push.strides]
        return Lockstep(
            [_repeated(*each, count) for each in zip(first, strides, strict=True) if is_run],
            keeping.runner.signature(units * count),
            _repeated(kept, strides[0], count) if kept is not None and added.any() else None,
            self._is_steady(keeping, added),
        )

    def _is_steady(self, keeping: Keeping, added: Counts) -> bool:
        """Whether it leaves each stream as it found it, but for the values that it keeps."""
        moves = keeping.phase(self._received + added) != keeping.phase(self._received)
        return not (moves.any() or self._has_ended or self._packed.longest < sys.maxsize)

    def _in_lockstep(
        self,
        plans: Plans,
        keeping: Keeping,
        state: StreamState,
        lockstep: Lockstep,
        addresses: list[int],
    ) -> Iterator[Dispatch[Any]]:
        tables, signature, kept, _ = lockstep.in_slots(state.address, self._chosen)
        keep = kept and plans.states.keeping_plan(self._packed.frame)
        if tables:
            for table, target in zip(tables, addresses[1:], strict=True):
                table[SOURCE] += addresses[0]
                table[TARGET] = target
            if self._packed.longest < sys.maxsize:
                tables[0][POSITION] = self._packed.fields[0].final_outputs(self._received.item(0))
            dispatch = _dispatch(plans, keeping, signature, [t.buffer_info()[0] for t in tables])
            self.has_changed_state = keeping.is_in_plan and not self._has_ended
            yield dispatch
        if kept:
            kept[SOURCE] += addresses[0]
            self.has_changed_state = True
            yield keep, None, [kept.buffer_info()[0], self._slots.table_room]

    def fast_push(self, x: Any, view: ArrayView, executor: Executor) -> FastPush | None:
        """After it has run, for the next push of an array like `x` to the same streams."""
        lockstep, state, states = self.lockstep, self._slots.state, executor.plans.states
        if not (lockstep and lockstep.is_steady and len(lockstep.tables) == 1):
            return None
        if not (state and state.pool is states and is_ready(self, x, view, executor)):
            return None
        [table], signature, kept, _ = lockstep.in_slots(state.address, self._chosen)
        then = None
        if kept:
            addresses = [kept.buffer_info()[0], self._slots.table_room]
            then = states.keeping_plan(self._packed.frame), addresses
        prepare = view.adapter.preparer(view, *self._results[0])
        launches = signature, table, kept, then
        return FastPush(self.name, prepare, executor, *launches, table[SOURCE], self.counts[0])

    def _in_rounds(
        self, plans: Plans, keeping: Keeping, left: Segments, strides: Sequence[Strides]
    ) -> Iterator[Dispatch[Any]]:
        """In each, the streams whose chunks are still too long take a part of them."""
        streams, received = self._slots.streams, self._received
        longest = keeping.longest_chunk(plans)
        while (is_cut := left["length"][0] > longest).any():
            part = left.copy()
            part["length"] = added = is_cut * longest
            part["written"] = part["valid"] = streams.outputs(received + added) - part["position"]
            left["source"] += added * left["row_stride"]
            left["target"] += part["valid"] * [[each.target_row] for each in strides]
            for name in ("length", "valid", "written"):
                left[name] -= part[name]
            left["position"] += part["valid"]
            yield from self._round(plans, keeping, part, received, strides)
            received = received + added
        yield from self._round(plans, keeping, left, received, strides)

    def _round(
        self,
        plans: Plans,
        keeping: Keeping,
        segments: Segments,
        received: Counts,
        strides: Sequence[Strides],
    ) -> Iterator[Dispatch[Any]]:
        is_pushed = segments["length"][0] > 0
        is_run = segments["written"].any(0) | (is_pushed & keeping.is_in_plan)
        kept = keeping.place(segments, received, self._has_ended)
        keep = kept is not None and plans.states.keeping_plan(self._packed.frame)
        segments = segments if is_run.all() else segments[:, is_run]
        for dispatch in self._micro_batches(plans, keeping, segments, strides):
            self.has_changed_state |= keeping.is_in_plan and not self._has_ended
            yield dispatch
        if kept is not None:
            kept = kept if is_pushed.all() else kept[is_pushed]
            for start in range(0, len(kept), keeping.most_items):
                table = segment_table.of_records(
                    kept[start : start + keeping.most_items], strides[0]
                )
                self.has_changed_state = True
                yield keep, None, [table.ctypes.data, self._slots.table_room]

    def _micro_batches(
        self, plans: Plans, keeping: Keeping, segments: Segments, strides: Sequence[Strides]
    ) -> Iterator[Dispatch[Any]]:
        units, capacity = segments["padded_length"][0], plans.capacity(keeping.runner.program)
        if units.max(initial=0) > capacity:  # a window of the input, which is cut as any item is
            items = [
                [Segment(*each[: len(Segment._fields)]) for each in own]
                for own in segments.T.tolist()
            ]
            yield from self._packed.dispatches(plans, items, strides)
            return
        ends, start = units.cumsum(), 0
        while start < len(ends):
            stop = int(ends.searchsorted(ends[start] - units[start] + capacity, "right"))
            some = slice(start, start := min(stop, start + keeping.most_items))
            tables = [*map(segment_table.of_records, segments[:, some], strides)]
            signature = keeping.runner.signature(tables[0].item(UNITS))
            yield _dispatch(plans, keeping, signature, [each.ctypes.data for each in tables])

    def _borrow(self, plans: Plans, keeping: Keeping, state: StreamState, added: Counts) -> None:
        """In a capture, for a push that each replay can make once more."""
        if not plans.borrow(state):
            raise InputError(
                f"{self.name}: a stream's chunks must all be on one device, and one that began in "
                "a captured graph must end in it."
            )
        if not self._is_steady(keeping, added):
            raise InputError(
                f"{self.name}: a captured push must leave the stream as it found it, but for the "
                "values that it keeps. Push some chunks first, and capture one whose length is a "
                f"multiple of {keeping.unit}. A model with positions has no such push."
            )


class BatchPush(PushCall):
    """The chunks are one padded array, and so is each result."""

    def __init__(self, slots: Slots, chosen: Chosen, lengths: list[int] | None) -> None:
        super().__init__(slots, chosen, has_ended=False)
        self._lengths = lengths

    def check_samples(self, inputs: list[ArrayView]) -> None:
        self._packed.read_batch.check_samples(inputs[0], lengths=self._lengths or ())

    def _may_repeat(self) -> bool:
        return self._lengths is None

    def _work_out(self, inputs: list[ArrayView]) -> _Push:
        x, count = inputs[0], len(self._received)
        source = self._packed.read_batch(x.meta)
        if x.meta[0][0] != count:
            raise InputError(f"{self.name}: there are {count} ids for a batch of {x.meta[0][0]}.")
        added: Any = source.length
        if self._lengths is not None:
            self._packed.check_lengths(self._lengths, count, source.length)
            added = np.array(self._lengths, np.int64)
        segments, places = self._segments(source[1:4], added), np.arange(count)
        segments["source"] = places * source.item_stride
        results, strides = [], []
        for output, own in zip(self._packed.outputs, segments, strict=True):
            rows = int(own["valid"].max(initial=0))
            result, steps = output.batch_result(x, source, rows, None)
            own["written"], own["target"] = rows, places * steps.target_item
            results.append(result)
            strides.append(steps)
        return _Push(results, segments, strides, segments["valid"].tolist())

    def _locate(self, segments: Segments, addresses: list[int]) -> None:
        segments["source"] += addresses[0]
        segments["target"] += np.array(addresses[1:])[:, None]


class ListPush(PushCall):
    """Each chunk and each result is an array of its own."""

    def input_name(self, index: int) -> str:
        return f"the chunk at index {index}" if index else "the input"

    def check_samples(self, inputs: list[ArrayView]) -> None:
        for index, view in enumerate(inputs):
            self._packed.read_item.check_samples(view, self._chunk_name(index))

    def _chunk_name(self, index: int) -> str:
        return f"chunk at index {index}" if len(self._received) > 1 else "chunk"

    def _may_repeat(self) -> bool:
        return len(self._received) == 1

    def _work_out(self, inputs: list[ArrayView]) -> _Push:
        packed, sources = self._packed, list[Source]()
        for index, view in enumerate(inputs):
            if view.device != inputs[0].device:
                raise InputError(f"{self.name}: chunks 0 and {index} are on different devices.")
            sources.append(packed.read_item(view.meta, self._chunk_name(index)))
        _, *fields, added = np.array(sources).T
        segments = self._segments(fields, added)
        segments["written"], counts = segments["valid"], segments["valid"].tolist()
        results = [
            output.item_result(rows)
            for own in zip(*counts, strict=True)
            for output, rows in zip(packed.outputs, own, strict=True)
        ]
        return _Push(results, segments, packed.item_strides, counts)

    def _locate(self, segments: Segments, addresses: list[int]) -> None:
        count = len(self._received)
        segments["source"] = addresses[:count]
        segments["target"] = np.array(addresses[count:]).reshape(count, -1).T


def _repeated(segments: Segments, strides: Strides, count: int) -> "array[int]":
    *fields, _, units, _ = segments.item(0)
    return segment_table.repeated(Segment(*fields), units, count, strides)


def _dispatch(
    plans: Plans, keeping: Keeping, signature: Signature, tables: list[int]
) -> Dispatch[Any]:
    plan = plans.get(keeping.runner.program, signature)
    assert plan is not None  # no micro-batch is larger than the capacity
    return plan, None, [tables[0], *tables]
