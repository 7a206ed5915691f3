"""Items that run as their chunks arrive: many in a pool, or one by itself."""

import heapq
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dnnwrap.base import arrays, checks
from dnnwrap.base.arrays import ArrayView
from dnnwrap.base.errors import InputError, LimitError
from dnnwrap.base.tracers import untraced
from dnnwrap.execution.streams.keeping import Streams
from dnnwrap.execution.streams.lockstep import Chosen, FastPush
from dnnwrap.execution.streams.push import BatchPush, ListPush, PushCall, Slots
from dnnwrap.nn.lengths import Lengths
from dnnwrap.runtime import Runtime

_MOST_STREAMS = 1 << 20
_FREE = -1


def checked_capacity(name: str, given: object) -> int:
    if (capacity := checks.integer(name, given)) > _MOST_STREAMS:
        raise InputError(f"{name} is {capacity}, over the limit of {_MOST_STREAMS}.")
    return capacity


@dataclass(eq=False, slots=True)
class _Claim:
    """On some streams. It serves again until any others are claimed."""

    ids: list[int]
    slots: Chosen
    last_push: object = None
    fast_push: FastPush | None = None  # for one just like that


class StreamPool:
    """Made by `Model.stream_pool`. Each stream's results, joined, are those of its whole input."""

    def __init__(
        self, runtime: Runtime, streams: Streams, named: Callable[[list[Any]], Any], capacity: int
    ) -> None:
        packed = streams.packed
        self.capacity, self._name = capacity, packed.program.name
        self._runtime, self._named, self._outputs = runtime, named, len(packed.outputs)
        self._slots = Slots(streams, capacity)
        # An id is its slot, plus the capacity for each stream that had that slot before.
        self._ids, self._next_ids = np.full(capacity, _FREE), list(range(capacity))
        self._free = list(range(capacity))  # a heap, so that the open ones lie together
        self._lock, self._claims, self._waiting = threading.Lock(), list[_Claim](), 0
        self._released = threading.Condition(self._lock)
        self._last: _Claim | None = None  # a server's ticks mostly push the same streams
        dims = packed.program.io[0].dims_of(packed.frame._replace(rows=0))[1:]
        self._no_frames = arrays.view(np.empty(dims, np.float32))  # of the last chunk's kind
        self._has_begun = False

    def open(self) -> int:
        """Begin a stream. Returns its id, which no later stream of this pool gets."""
        with self._lock:
            if not self._free:
                raise LimitError(
                    f"{self._name}: all {self.capacity} streams of the pool are open. Flush or "
                    "close one, or make a larger pool."
                )
            slot = heapq.heappop(self._free)
            self._ids[slot], self._slots.received[slot] = self._next_ids[slot], 0
            self._next_ids[slot] += self.capacity
            return self._ids.item(slot)

    @untraced
    def push(self, ids: Any, x: Any, lengths: Any = None) -> Any:
        """Give each of these streams more frames. Returns the outputs that are now final.

        For a padded batch they are (outputs, counts), and for a list of chunks a list.
        """
        if lengths is None and type(ids) is list and (pushed := self._push_again(ids, x)):
            return pushed
        given = Lengths(self._name, ids, "ids")
        if isinstance(x, list | tuple):
            if lengths is not None:
                raise InputError(f"{self._name}: a list of chunks takes no lengths.")
            if len(x) != len(given.values):
                raise InputError(
                    f"{self._name}: a list needs a chunk for each of the {len(given.values)} ids, "
                    f"but this has {len(x)}."
                )
            return self._push_each(given.values, [*map(arrays.view, x)]) if x else []
        counted = None if lengths is None else Lengths(self._name, lengths)
        view, claim = arrays.view(x), self._claim(given.values)
        call = BatchPush(self._slots, claim.slots, counted.values if counted else None)
        results = self._run(claim, call, [view], x)
        counts = [(counted or given).like(each[:]) for each in call.counts]
        return self._named(results), self._named(counts)

    @untraced
    def flush(self, id: int) -> Any:
        """End a stream, and free its place. Returns the rest of its outputs."""
        claim = self._claim(Lengths(self._name, [id], "ids").values)
        call = ListPush(self._slots, claim.slots, has_ended=True)
        return self._named(self._run(claim, call, [self._no_frames], is_last=True))

    def close(self, id: int) -> None:
        """End a stream and free its place, without the rest of its outputs."""
        self._release(self._claim(Lengths(self._name, [id], "ids").values), has_ended=True)

    def __repr__(self) -> str:
        count = self.capacity - len(self._free)
        return f"<dnnwrap.StreamPool of {self._name!r}: {count} of {self.capacity} open>"

    def _push_again(self, ids: list[int], x: Any) -> tuple[Any, list[int]] | None:
        """None unless it is just like the last push."""
        last = self._last
        try:
            if not (last and last.fast_push and ids == last.ids):
                return None
        except Exception:  # from arrays that are no ids, which the long way says
            return None
        claim = self._claim(last.ids)
        try:
            y = (fast := claim.fast_push) and fast.run(x)
        except BaseException:
            self._release(claim, has_ended=True)
            raise
        self._release(claim, has_ended=False)
        return (y, fast.counts[:]) if fast and y is not None else None

    def _push_each(self, ids: list[int], chunks: list[ArrayView], x: Any = None) -> list[Any]:
        claim, count = self._claim(ids), self._outputs
        results = self._run(claim, ListPush(self._slots, claim.slots, has_ended=False), chunks, x)
        return [self._named(results[at : at + count]) for at in range(0, len(results), count)]

    def _run(
        self,
        claim: _Claim,
        call: PushCall,
        inputs: list[ArrayView],
        x: Any = None,
        is_last: bool = False,
    ) -> list[Any]:
        """`x` is the caller's one array, where `_push_again` may get the next."""
        view, last = inputs[-1], self._no_frames
        try:
            results = self._runtime.execute(call, inputs)
            # Making a fast push takes microseconds, which only a push that comes again repays.
            if (push := (call.lockstep, view.meta, view.adapter)) != claim.last_push:
                claim.last_push, claim.fast_push = push, None
            elif not claim.fast_push:
                claim.fast_push = call.fast_push(x, view, self._runtime.executor_for(view.device))
        except BaseException:
            # A stream that has moved on without giving its outputs could only go on wrongly.
            self._release(claim, has_ended=call.has_changed_state)
            raise
        self._release(claim, has_ended=is_last)
        is_other = view.adapter is not last.adapter or view.device != last.device
        if is_other and (0 not in view.meta[0] or not self._has_begun):
            array, address = view.adapter.empty(view.array, view.device, *last.meta[:3])
            self._no_frames = view._replace(array=array, address=address, meta=last.meta)
        self._has_begun = True
        return results

    def _claim(self, ids: list[int]) -> _Claim:
        """It waits only for calls on the same streams."""
        with self._lock:
            while self._claims and not all(set(ids).isdisjoint(c.ids) for c in self._claims):
                self._waiting += 1
                self._released.wait()
            last = self._last
            if not (last and (last.ids is ids or last.ids == ids)):
                last = self._last = _Claim(ids, self._slots_of(ids))
            self._claims.append(last)
            return last

    def _release(self, claim: _Claim, has_ended: bool) -> None:
        with self._lock:
            self._claims.remove(claim)
            if has_ended:
                self._ids[claim.slots], self._last = _FREE, None
                for each in claim.ids:
                    heapq.heappush(self._free, each % self.capacity)
            if self._waiting:
                self._waiting = 0
                self._released.notify_all()

    def _slots_of(self, ids: list[int]) -> Chosen:
        is_valid = not ids or (min(ids) >= 0 and max(ids) < 2**63 and len(set(ids)) == len(ids))
        given = np.array(ids if is_valid else [], np.int64)
        slots = given % self.capacity
        if not is_valid or (self._ids[slots] != given).any():
            raise InputError(f"{self._name}: {self._fault(ids)}")
        is_run = len(ids) == 1 or (ids and (slots[1:] - slots[:-1] == 1).all())
        return slice(slots.item(0), slots.item(-1) + 1) if is_run else slots

    def _fault(self, ids: Sequence[int]) -> str:
        seen = set[int]()
        for each in ids:
            if each in seen:
                return f"stream {each} is given twice. Join its chunks, or push them in turn."
            slot = each % self.capacity
            if not 0 <= each < self._next_ids[slot]:
                return f"no stream of this pool has had the id {checks.shown(each)}. Use open()."
            if self._ids[slot] != each:
                return f"stream {each} was flushed or closed. Open another."
            seen.add(each)
        raise AssertionError("they have no fault")


class Stream:
    """Made by `Model.stream`. Its results, joined along time, are those of the whole input."""

    def __init__(self, pool: StreamPool) -> None:
        self._name, self._ids = pool._name, [pool.open()]
        self._pool: StreamPool | None = pool

    @untraced
    def push(self, chunk: Any) -> Any:
        """Take more frames, without a batch axis. Returns the outputs that are now final."""
        pool, ids = self._pool or self._open_pool(), self._ids
        return (pool._push_again(ids, chunk) or pool._push_each(ids, [arrays.view(chunk)], chunk))[
            0
        ]

    @untraced
    def flush(self) -> Any:
        """End the stream. Returns the rest of the outputs."""
        rest, self._pool = self._open_pool().flush(*self._ids), None
        return rest

    def _open_pool(self) -> StreamPool:
        if self._pool is None:
            raise InputError(f"{self._name}: the stream was flushed. Open another with stream().")
        return self._pool
