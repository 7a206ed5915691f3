"""The short way to `Executor.run`, for arrays just like some that have passed every check."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dnnwrap.base.arrays import HOST, ArrayAdapter, ArrayView, Recognizer
from dnnwrap.base.caches import Memo
from dnnwrap.execution.calls.invocation import Checked, Invocation
from dnnwrap.execution.executor import Executor

_REMEMBERED = 1024


@dataclass(frozen=True, slots=True)
class _Known:
    tag: object
    adapter: ArrayAdapter
    addresses_of: Recognizer
    executor: Executor
    invocation: Invocation
    checked: Checked


class DispatchCache:
    """`tag` stands for all else that a call's checks depend on."""

    def __init__(self) -> None:
        self._known: Memo[object, _Known] = Memo(_REMEMBERED)
        self._last: _Known | None = None  # asking an array for its key takes longer than a check

    def remember(
        self,
        tag: object,
        inputs: Sequence[Any],
        views: list[ArrayView],
        executor: Executor,
        invocation: Invocation,
    ) -> None:
        """For a call on these inputs that has just made new results."""
        usual = adapter, *_ = views[0].adapter, executor.device, True
        is_direct = all(view.array is array for view, array in zip(views, inputs, strict=True))
        if is_direct and all((view.adapter, view.device, view.is_plain) == usual for view in views):
            checked = invocation.check(views, ())
            known = _Known(tag, adapter, adapter.recognizer(views), executor, invocation, checked)
            self._known.remember((tag, inputs[0].shape, inputs[0].dtype), known)
            self._last = known

    def run(self, tag: object, inputs: Sequence[Any], words: Sequence[int] = ()) -> list[Any]:
        """The results. Empty where the call must go the long way, which also names any fault."""
        like, known, results = inputs[0], self._last, []
        try:
            if not (known and known.tag == tag and (addresses := known.addresses_of(inputs))):
                known = self._last = self._known[tag, like.shape, like.dtype]
                addresses = known.addresses_of(inputs)
            adapter, executor = known.adapter, known.executor
            if addresses is None or executor.is_closed:
                return []
            device = executor.device
            for dims, strides, dtype in known.checked.results:
                result, address = adapter.empty(like, device, dims, strides, dtype)
                results.append(result)
                addresses.append(address)
        except Exception:  # each library has its own
            self._last = None
            return []
        addresses += words
        stream = adapter.stream(device) if device != HOST else 0
        executor.run(known.invocation, known.checked, addresses, stream)
        return results
