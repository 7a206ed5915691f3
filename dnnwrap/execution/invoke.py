"""The one way from a caller's arrays to a launch: check them, allocate the results, and run."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from dnnwrap.base import arrays
from dnnwrap.base.arrays import HOST, ArrayView, Dims
from dnnwrap.base.dtypes import DType
from dnnwrap.base.errors import InputError, LimitError, MemoryLimitError
from dnnwrap.execution import staging
from dnnwrap.execution.calls.invocation import Invocation, Outs
from dnnwrap.execution.executor import Executor
from dnnwrap.lowering.program import Result


def invoke(
    executor: Executor,
    invocation: Invocation,
    inputs: list[ArrayView],
    outs: Outs = (),
    like: ArrayView | None = None,
    stream: int | None = None,
    words: Sequence[int] = (),
) -> list[Any]:
    """The results. Each that has no place in `outs` is a new array, of `like`'s kind and device.

    Without `like`, each input has its share of them. `words` follow the tensors' addresses.
    """
    lead, device = like or inputs[0], executor.device
    if stream is None:
        is_on_host = lead.device == HOST
        stream = executor.stream if is_on_host else lead.adapter.stream(lead.device)
    try:
        adapter, addresses = lead.adapter, []
        for view in inputs:
            if outs or view.adapter is not adapter or not view.is_plain or view.device != device:
                return _invoke_with_care(executor, invocation, inputs, outs, like, stream, words)
            addresses.append(view.address)
        checked, results = invocation.check(inputs, ()), list[Any]()
        for result in checked.results:
            model = like or inputs[len(results) * len(inputs) // len(checked.results)]
            array, address = _allocate(invocation.name, model, result)
            results.append(array)
            addresses.append(address)
        addresses += words
        executor.run(invocation, checked, addresses, stream)
        return results
    except MemoryError as error:
        raise MemoryLimitError.of(f"{invocation.name}: the call", error) from None


def _invoke_with_care(
    executor: Executor,
    invocation: Invocation,
    inputs: list[ArrayView],
    outs: Outs,
    like: ArrayView | None,
    stream: int,
    words: Sequence[int],
) -> list[Any]:
    """For arrays of several libraries or devices, and for results that the caller has placed."""
    name = invocation.name
    for index, view in enumerate(inputs):
        check_readable(name, invocation.input_name(index), view, executor)
    checked = invocation.check(inputs, outs)
    given = outs or [None] * len(checked.results)
    targets = [
        out or _new_view(name, like or inputs[index * len(inputs) // len(given)], result)
        for index, (out, result) in enumerate(zip(given, checked.results, strict=True))
    ]
    tensors = inputs + targets
    with executor.in_order(tensors, stream):
        if all(view.device == executor.device for view in tensors):
            executor.run(invocation, checked, [*(view.address for view in tensors), *words], stream)
        else:
            _run_staged(executor, invocation, inputs, targets, outs, stream, words)
    fresh = [
        (view.adapter, view.array) for out, view in zip(given, targets, strict=True) if not out
    ]
    made = iter(arrays.concluded([*inputs, *filter(None, [like])], fresh))
    for out in filter(None, outs):
        out.adapter.mark_written(out.array)
    return [out.array if out else next(made) for out in given]


def _run_staged(
    executor: Executor,
    invocation: Invocation,
    inputs: list[ArrayView],
    targets: list[ArrayView],
    outs: Outs,
    stream: int,
    words: Sequence[int],
) -> None:
    """The tensors on the host pass through device memory. Only the launches hold the lock."""
    backend, tensors, count = executor.backend, inputs + targets, len(inputs)
    copied = [index for index, view in enumerate(tensors) if view.device != executor.device]
    with executor.staging.buffer() as buffer, ExitStack() as owner:
        with executor.entered(stream):
            blocks = buffer.blocks(owner, [staging.nbytes(tensors[i]) for i in copied])
        if len(copied) == len(tensors):
            stream = buffer.stream  # so that it waits for no call that comes after it
        owner.callback(backend.wait, stream)
        moved = list(tensors)
        for index, address in zip(copied, blocks, strict=True):
            moved[index] = staging.on_device(tensors[index], executor.device, address)
            if index < count:
                staging.copy_in(backend, tensors[index], address, buffer.stream)
        moved_outs = [out and view for out, view in zip(outs, moved[count:], strict=False)]
        checked = invocation.check(moved[:count], moved_outs)
        executor.run(invocation, checked, [*(view.address for view in moved), *words], stream)
        for index, address in zip(copied, blocks, strict=True):
            if index >= count:
                staging.copy_out(backend, address, tensors[index], stream)


def leading(views: Sequence[ArrayView]) -> ArrayView:
    """The one whose device, stream and kind a call takes: the first on a GPU, if any is."""
    return next((view for view in views if view.device != HOST), views[0])


def check_readable(name: str, what: str, view: ArrayView, executor: Executor) -> None:
    if not view.is_plain and view.adapter.needs_gradient(view.array):
        raise InputError(
            f"{name}: {what} requires a gradient, which dnnwrap does not compute. Call under "
            "torch.no_grad(), or detach it."
        )
    if view.device not in (HOST, executor.device):
        raise InputError(
            f"{name}: {what} is on cuda:{view.device}, but the call runs on "
            f"{executor.backend.name}. Move it there."
        )


def check_writable(name: str, what: str, array: Any, view: ArrayView) -> None:
    if not view.adapter.is_writable(array):
        raise InputError(
            f"{name}: {what} is read-only, or cannot be written in place. Pass a plain, writable "
            "NumPy, PyTorch or CuPy array."
        )
    if arrays.may_repeat_elements(*view.meta[:2]):
        raise InputError(
            f"{name}: {what} has strides {tuple(view.meta[1])}, under which its elements share "
            "memory. Pass an array that is not broadcast."
        )


def check_matches(name: str, what: str, view: ArrayView, dims: Dims, dtype: DType) -> None:
    if (tuple(view.meta[0]), view.meta[2]) != (dims, dtype):
        raise InputError(
            f"{name}: {what} is {view.meta[2]} of shape {tuple(view.meta[0])}, but it must be "
            f"{dtype} of shape {dims}."
        )


def out_view(name: str, array: Any, lead: ArrayView, executor: Executor) -> ArrayView:
    """An `out` argument."""
    view = arrays.view(array)
    if view.device != lead.device:
        raise InputError(f"{name}: out must be on the same device as the input.")
    check_writable(name, "out", array, view)
    check_readable(name, "out", view, executor)
    return view._replace(array=array)


def _allocate(name: str, like: ArrayView, result: Result) -> tuple[Any, int]:
    try:
        return like.adapter.empty(like.array, like.device, *result)
    except Exception as error:  # each library has its own for running out of memory
        raise LimitError(
            f"{name}: cannot allocate a result of shape {result[0]}: {error}"
        ) from error


def _new_view(name: str, like: ArrayView, result: Result) -> ArrayView:
    array, address = _allocate(name, like, result)
    return ArrayView(like.adapter, array, like.device, address, (*result, True))
