"""How large a model file may make its tensors. docs/model-file.md states these limits.

They are checked as the layers are sized, before anything is allocated or planned.
"""

import math
from collections.abc import Sequence
from functools import reduce

from dnnwrap.base.errors import InputError
from dnnwrap.ir.graph import Node
from dnnwrap.ir.types import TensorType
from dnnwrap.ir.window import LengthRule
from dnnwrap.nn.layer import Layer

MAX_WEIGHTS = 1 << 29
MAX_IMPORTED_LAYERS = 4096
MAX_FRAME = 1 << 22
MAX_TAPS = 1 << 16
MAX_SPAN = 1 << 20
MAX_UPSAMPLING = 1 << 14
MAX_RATE_CHANGES = 16

_LOWER_WINDOW = "Lower kernel_size, dilation, stride or padding."


def weights_with(layer: Layer, earlier: int) -> int:
    total = earlier + sum(math.prod(weight.shape) for weight in layer.weights().values())
    cure = "Use fewer or smaller layers."
    _check(total, MAX_WEIGHTS, "the model has {} weights by here", cure)
    return total


def check_layers(layers: Sequence[Layer]) -> None:
    """Of a model that is imported whole."""
    _check(len(layers), MAX_IMPORTED_LAYERS, "it has {} layers", "Load a part of it.")
    reduce(lambda earlier, layer: weights_with(layer, earlier), layers, 0)


def check_frame(channels: int, frequencies: int | None) -> None:
    cure = "Use fewer channels or frequencies."
    _check(channels * (frequencies or 1), MAX_FRAME, "a frame has {} values", cure)


def check_node(node: Node) -> None:
    windows, x = node.op.windows(), node.x.type
    taps = math.prod(window.size for window in windows)
    _check(taps, MAX_TAPS, "its kernel has {} taps", "Lower kernel_size.")
    spans = [max(each.extent, each.stride, abs(each.before) + abs(each.after)) for each in windows]
    _check(math.prod(spans), MAX_SPAN, "its window or padding covers {} positions", _LOWER_WINDOW)
    for span, size, rule in zip(spans, x[2:4], node.op.rules(), strict=True):
        before = size if isinstance(size, LengthRule) else LengthRule()
        after = before.then(rule)
        reach = max(math.ceil(span * before.step), abs(after.shortest_input(0)), after.period)
        words = "with the layers before it, it spans {} steps of the input"
        _check(reach, MAX_SPAN, words, _LOWER_WINDOW)
        words = "with the layers before it, it upsamples by {}"
        _check(math.ceil(1 / after.step), MAX_UPSAMPLING, words, "Lower a stride.")
        words = "with the layers before it, it goes down and up in rate {} times"
        _check(len(after.stages) - 1, MAX_RATE_CHANGES, words, "Make the strides agree.")


def unit_with(y: TensorType, earlier: int) -> int:
    unit = math.lcm(earlier, y.rule.period if y.is_ragged else 1)
    _check(unit, MAX_SPAN, "the branches' strides meet only every {} steps", "Make them agree.")
    return unit


def _check(value: int, limit: int, words: str, cure: str) -> None:
    if value > limit:
        raise InputError(f"{words.format(value)}, over the limit of {limit}. {cure}")
