"""Convolutions and pools, with ONNX's ways to give their padding."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from dnnwrap.importers.building import convolution, statistics
from dnnwrap.importers.building.builder import Builder
from dnnwrap.importers.building.tensors import Size, Tensor, Unsupported, fixed, is_fixed, same
from dnnwrap.importers.onnx.values import Value, constant, optional
from dnnwrap.ir.window import Window

_SAME = ("SAME_UPPER", "SAME_LOWER")
_DISPUTED = "on which ONNX's text and its runtimes disagree"
Ints = Sequence[int]


def conv(
    b: Builder, x: Tensor, weight: Value, bias: Value = None, group: int = 1, **geometry: Any
) -> Tensor:
    windows = _padded(x, **_with_kernel(weight, geometry))
    return convolution.conv(b, x, constant(weight), optional(bias), windows, group)


def conv_transpose(
    b: Builder,
    x: Tensor,
    weight: Value,
    bias: Value = None,
    group: int = 1,
    auto_pad: str = "NOTSET",
    output_padding: Ints = (),
    output_shape: Ints = (),
    **geometry: Any,
) -> Tensor:
    windows = _windows(x, auto_pad, **_with_kernel(weight, geometry))
    extras = list(output_padding or [0] * len(windows))
    if output_shape or auto_pad in _SAME:
        for n, (window, length) in enumerate(zip(windows, x.shape[2:], strict=True)):
            wanted = output_shape[n - len(windows)] if output_shape else length * window.stride
            whole = window.stride * (length - 1) + extras[n] + window.extent
            total = fixed(whole - wanted, "padding")
            before = _before(total, auto_pad)
            if before < 0 or (total < 0 and not output_shape):
                raise Unsupported(f"its padding is negative, {_DISPUTED}")
            windows[n] = replace(window, before=before, after=max(total - before, 0))
            extras[n] += max(before - total, 0)
    return convolution.conv(b, x, constant(weight), optional(bias), windows, group, extras)


def max_pool(
    b: Builder, x: Tensor, ceil_mode: int = 0, storage_order: int = 0, **geometry: Any
) -> Tensor:
    """`storage_order` is only that of the indices, which we do not give."""
    windows = _padded(x, ceil_mode, **geometry)
    if geometry.get("auto_pad") in _SAME and any(each.dilation != 1 for each in windows):
        raise Unsupported(f"it has both dilations and auto_pad, {_DISPUTED}")
    return convolution.pool(b, x, "max", windows, ceil_mode=bool(ceil_mode))


def average_pool(
    b: Builder, x: Tensor, ceil_mode: int = 0, count_include_pad: int = 0, **geometry: Any
) -> Tensor:
    windows = _padded(x, ceil_mode, **geometry)
    if any(each.dilation != 1 for each in windows):
        raise Unsupported("it is dilated")
    sizes = zip(windows, x.shape[2:], strict=True)
    if all(same(each.size, size) and not each.is_padded for each, size in sizes):
        return global_average_pool(b, x)  # as an adaptive pool is written for one size of image
    options = {"ceil_mode": bool(ceil_mode), "count_include_pad": bool(count_include_pad)}
    return convolution.pool(b, x, "avg", windows, **options)


def global_average_pool(b: Builder, x: Tensor) -> Tensor:
    return statistics.mean(b, x, range(2, len(x.axes)), True)


def _with_kernel(weight: Value, geometry: dict[str, Any]) -> dict[str, Any]:
    kernel = list(constant(weight).shape[2:])
    if geometry.get("kernel_shape", kernel) != kernel:
        raise Unsupported("its kernel_shape is not that of its weight")
    return geometry | {"kernel_shape": kernel}


def _windows(
    x: Tensor,
    auto_pad: str,
    kernel_shape: Ints,
    strides: Ints = (),
    dilations: Ints = (),
    pads: Ints = (),
) -> list[Window]:
    rank = len(kernel_shape)
    if rank not in (1, 2) or len(x.axes) != 2 + rank:
        raise Unsupported("it is not on a batch in one or two dimensions")
    if auto_pad not in ("", "NOTSET") and (auto_pad not in (*_SAME, "VALID") or any(pads)):
        raise Unsupported("its auto_pad is unknown, or it has pads too")
    ones, pads = [1] * rank, pads or [0] * 2 * rank
    parts = kernel_shape, strides or ones, dilations or ones, pads[:rank], pads[rank:]
    if min(min(each) for each in parts[:3]) < 1:
        raise Unsupported("its kernel, stride or dilation is under one")
    return [Window(*each) for each in zip(*parts, strict=True)]


def _padded(
    x: Tensor, ceil_mode: int = 0, auto_pad: str = "NOTSET", **geometry: Any
) -> list[Window]:
    windows = _windows(x, auto_pad, **geometry)
    if ceil_mode and auto_pad in (*_SAME, "VALID") and any(each.stride > 1 for each in windows):
        raise Unsupported(f"it has both ceil_mode and auto_pad, {_DISPUTED}")
    if auto_pad not in _SAME:
        return windows
    return [_same(*each, auto_pad) for each in zip(windows, x.shape[2:], strict=True)]


def _same(window: Window, length: Size, auto_pad: str) -> Window:
    count = -(-length // window.stride)
    total = (count - 1) * window.stride + window.extent - length
    if np.min(total) < -1:
        raise Unsupported(f"its padding is negative, {_DISPUTED}")
    total = np.maximum(total, 0)
    before = _before(total, auto_pad)
    if not is_fixed(before):
        raise Unsupported(
            f"with {auto_pad} and a stride of {window.stride}, the padding at the start of its "
            "input depends on the length. Give it pads instead"
        )
    # No window fits into what a length does not need of the most padding.
    return replace(window, before=fixed(before, "padding"), after=int(np.max(total - before)))


def _before(total: Any, auto_pad: str) -> Any:
    return total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
