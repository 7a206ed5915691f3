"""How large a model file may make its tensors. docs/model-file.md states these limits.

They are checked as the layers are sized, before anything is allocated or planned.
"""

import math

from dnnwrap.base.errors import InputError
from dnnwrap.ir.types import TensorType
from dnnwrap.ir.window import LengthRule, Window
from dnnwrap.nn.layer import Layer

MAX_WEIGHTS = 1 << 29
MAX_FRAME = 1 << 22
MAX_TAPS = 1 << 16
MAX_SPAN = 1 << 20

_LOWER_WINDOW = "Lower kernel_size, dilation, stride or padding."


def weights_with(layer: Layer, earlier: int) -> int:
    total = earlier + sum(math.prod(weight.shape) for weight in layer.weights().values())
    cure = "Use fewer or smaller layers."
    _check(total, MAX_WEIGHTS, "the model has {} weights by here", cure)
    return total


def check_frame(channels: int, frequencies: int | None) -> None:
    cure = "Use fewer channels or frequencies."
    _check(channels * (frequencies or 1), MAX_FRAME, "a frame has {} values", cure)


def check_windows(windows: tuple[Window, Window], x: TensorType) -> None:
    """Of a layer that reads x."""
    taps = math.prod(window.size for window in windows)
    _check(taps, MAX_TAPS, "its kernel has {} taps", "Lower kernel_size.")
    spans = [max(each.extent, each.stride, each.before + each.after) for each in windows]
    _check(math.prod(spans), MAX_SPAN, "its window or padding covers {} positions", _LOWER_WINDOW)
    for span, window, size in zip(spans, windows, (x.rows, x.columns), strict=True):
        before = size if isinstance(size, LengthRule) else LengthRule()
        reach = max(span * before.stride, abs(before.then(window).offset))
        words = "with the layers before it, it spans {} steps of the input"
        _check(reach, MAX_SPAN, words, _LOWER_WINDOW)


def _check(value: int, limit: int, words: str, cure: str) -> None:
    if value > limit:
        raise InputError(f"{words.format(value)}, over the limit of {limit}. {cure}")
