"""The caller's arrays in a call that has any number of inputs and results."""

from collections.abc import Sequence
from typing import Any

from dnnwrap.base import arrays
from dnnwrap.base.arrays import HOST, ArrayView, Dims
from dnnwrap.base.dtypes import DType
from dnnwrap.base.errors import InputError
from dnnwrap.execution.executor import Executor, no_room_error


def leading(views: Sequence[ArrayView]) -> ArrayView:
    """The one whose device, stream and kind a call takes: the first on a GPU, if any is."""
    return next((view for view in views if view.device != HOST), views[0])


def gradient_error(layer: str, what: str) -> InputError:
    return InputError(
        f"{layer}: {what} requires a gradient, which dnnwrap does not compute. Call under "
        "torch.no_grad(), or detach it."
    )


def check_readable(name: str, what: str, view: ArrayView, executor: Executor) -> None:
    if not view.is_plain and view.adapter.needs_gradient(view.array):
        raise gradient_error(name, what)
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


def new_result(name: str, like: ArrayView, dims: Dims, strides: Dims, dtype: DType) -> ArrayView:
    try:
        array, address = like.adapter.empty(like.array, like.device, dims, strides, dtype)
    except Exception as error:  # each library has its own for running out of memory
        raise no_room_error(name, dims, error) from error
    meta = (dims, strides, dtype, address % arrays.ALIGNMENT == 0)
    return tuple.__new__(ArrayView, (like.adapter, array, like.device, address, meta, True))
