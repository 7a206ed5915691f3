"""The short way to `Executor.run`, for arrays just like some that have passed every check."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from dnnwrap.base.arrays import HOST, ArrayAdapter, ArrayView, Recognizer
from dnnwrap.base.caches import Memo
from dnnwrap.execution.calls.invocation import Checked, Invocation
from dnnwrap.execution.executor import Executor

_REMEMBERED = 1024


class _Known(NamedTuple):
    adapter: ArrayAdapter
    addresses_of: Recognizer
    executor: Executor
    invocation: Invocation
    checked: Checked


class DispatchCache:
    """`tag` stands for all else that a call's checks depend on."""

    def __init__(self) -> None:
        self._known: Memo[object, _Known] = Memo(_REMEMBERED)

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
            known = _Known(adapter, adapter.recognizer(views), executor, invocation, checked)
            self._known.remember((tag, inputs[0].shape, inputs[0].dtype), known)

    def run(self, tag: object, inputs: Sequence[Any], words: Sequence[int] = ()) -> list[Any]:
        """The results. Empty where the call must go the long way, which also names any fault."""
        like, results = inputs[0], []
        try:
            known = self._known[tag, like.shape, like.dtype]
            adapter, addresses_of, executor, invocation, checked = known
            addresses, device = addresses_of(inputs), executor.device
            if addresses is None or executor.is_closed:
                return []
            for dims, strides, dtype in checked.results:
                result, address = adapter.empty(like, device, dims, strides, dtype)
                results.append(result)
                addresses.append(address)
        except Exception:  # each library has its own
            return []
        addresses += words
        stream = adapter.stream(device) if device != HOST else 0
        executor.run(invocation, checked, addresses, stream)
        return results
