"""The short way from `model(x)` to its launches, for a dense batch just like an earlier one."""

from array import array
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from dnnwrap.base.arrays import HOST, ArrayView, Preparer
from dnnwrap.base.caches import Memo
from dnnwrap.execution.calls.invocation import Invocation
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


def is_ready(call: Invocation, x: Any, view: ArrayView, executor: Executor) -> bool:
    """Whether a launch takes `x` as it is. Samples on the host are checked in every call."""
    is_checked = call.takes_audio and view.device == HOST
    return view.array is x and view.is_plain and view.device == executor.device and not is_checked


class FastPaths:
    """Only a batch that is one micro-batch and has one result gets one. None holds a plan."""

    def __init__(self, call: DenseCall) -> None:
        self._call = call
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
        return y if known.executor.rerun(self._call.name, known.signature, table, stream) else None

    def remember(self, x: Any, view: ArrayView, executor: Executor) -> None:
        """After a call on `x` that went the long way."""
        if not is_ready(self._call, x, view, executor):
            return
        # Making one takes microseconds, which a length that never comes again would not repay.
        if not self._seen_once.pop(view.meta, False):
            self._seen_once.remember(view.meta, True)
            return
        dense = self._call.check([view], ())
        capacity = executor.plans.known_capacity(self._call.program)
        if len(dense.results) == 1 and self._call.is_whole(dense, capacity):
            prepare = view.adapter.preparer(view, *dense.results[0])
            known = _FastPath(prepare, executor, dense.signature, dense.tables[0])
            self._last = self._known.remember(_key(x), known)
