"""The short way for a call whose arrays are just like some that have passed every check."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from dnnwrap.base.arrays import ALIGNMENT, HOST, ArrayAdapter, ArrayView, Dims, Recognizer
from dnnwrap.base.caches import Memo
from dnnwrap.base.dtypes import DType
from dnnwrap.execution.executor import Executor
from dnnwrap.lowering.protocols import Launch

_REMEMBERED = 1024


class _Known(NamedTuple):
    adapter: ArrayAdapter
    addresses_of: Recognizer
    executor: Executor
    launch: Launch
    results: list[tuple[Dims, Dims, DType]]


class DispatchCache:
    """`tag` stands for all else that a call's checks depend on."""

    def __init__(self) -> None:
        self._known: Memo[object, _Known] = Memo(_REMEMBERED)

    def remember(
        self,
        tag: object,
        inputs: Sequence[Any],
        tensors: Sequence[ArrayView],
        executor: Executor,
        launch: Launch,
    ) -> None:
        """`tensors` are those of a call that has just run: its inputs, and then new results."""
        adapter, views, results = tensors[0].adapter, tensors[: len(inputs)], tensors[len(inputs) :]
        is_direct = all(view.array is array for view, array in zip(views, inputs, strict=True))
        is_usual = all(view.adapter is adapter and view.is_plain for view in tensors)
        is_direct &= all(view.device == executor.device for view in tensors)
        if is_direct and is_usual and all(view.meta[3] for view in results):
            layouts = [view.meta[:3] for view in results]
            known = _Known(adapter, adapter.recognizer(views), executor, launch, layouts)
            self._known.remember((tag, inputs[0].shape, inputs[0].dtype), known)

    def run(self, tag: object, inputs: Sequence[Any], words: Sequence[int] = ()) -> list[Any]:
        """The results. Empty where the call must go the long way, which also names any fault."""
        like, results = inputs[0], []
        try:
            adapter, addresses_of, executor, launch, layouts = self._known[
                tag, like.shape, like.dtype
            ]
            addresses, device = addresses_of(inputs), executor.device
            if addresses is None or executor.is_closed:
                return []
            for dims, strides, dtype in layouts:
                result, address = adapter.empty(like, device, dims, strides, dtype)
                if address % ALIGNMENT:
                    return []
                results.append(result)
                addresses.append(address)
        except Exception:  # each library has its own
            return []
        addresses += words
        executor.launch(launch, addresses, adapter.stream(device) if device != HOST else 0)
        return results
