"""The short way from `model(x)` to its launches, for a dense batch just like an earlier one."""

from array import array
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from dnnwrap.base.arrays import HOST, ArrayView, Preparer
from dnnwrap.base.caches import Memo
from dnnwrap.execution.calls.ragged import DenseCall
from dnnwrap.execution.executor import Executor
from dnnwrap.lowering.program import Signature
from dnnwrap.lowering.segment_table import SOURCE, TARGET

_REMEMBERED = 256
_key = attrgetter("shape", "dtype")


@dataclass(frozen=True, slots=True)
class _FastPath:
    prepare: Preparer
    executor: Executor
    signature: Signature
    table: "array[int]"  # but for its addresses


class FastPaths:
    """Only a batch that is one micro-batch and has one result gets one. None holds a plan."""

    def __init__(self, call: DenseCall) -> None:
        self._call, self._program = call, call.program
        self._known: Memo[object, _FastPath] = Memo(_REMEMBERED)
        self._seen_once: Memo[object, bool] = Memo(_REMEMBERED)
        self._last: _FastPath | None = None  # asking an array for its key takes longer than a check

    def run(self, x: Any) -> Any:
        """The result. None where the call must go the long way, which also names any fault."""
        known = self._last
        try:
            if not (known and (prepared := known.prepare(x))):
                known = self._last = self._known.get(_key(x))
                if not (known and (prepared := known.prepare(x))):
                    return None
        except Exception:  # each library has its own
            return None
        table = known.table[:]
        y, source, table[TARGET], stream = prepared
        table[SOURCE] += source
        address = table.buffer_info()[0]
        has_run = known.executor.rerun(self._program, known.signature, [address, address], stream)
        return y if has_run else None

    def remember(self, x: Any, view: ArrayView, executor: Executor) -> None:
        """After a call on `x` that went the long way."""
        if view.array is not x or not view.is_plain or view.device != executor.device:
            return
        if self._call.takes_audio and view.device == HOST:
            return  # its values are checked in every call
        # Making one takes microseconds, which a length that never comes again would not repay.
        if not self._seen_once.pop(view.meta, False):
            self._seen_once.remember(view.meta, True)
            return
        dense = self._call.check([view], ())
        capacity = executor.plans.known_capacity(self._program)
        if len(dense.results) == 1 and self._call.is_whole(dense, capacity):
            prepare = view.adapter.preparer(view, *dense.results[0])
            known = _FastPath(prepare, executor, dense.signature, dense.tables[0])
            self._last = self._known.remember(_key(x), known)
