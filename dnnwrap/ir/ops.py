"""The ops. Every tensor is (batch, rows, columns, channels); in a model, rows are time."""

import math
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from dnnwrap.ir.function import Function
from dnnwrap.ir.window import Window

ACTIVATIONS = ("relu", "gelu", "gelu_tanh", "silu", "tanh", "sigmoid")
ActivationFn = str | Function  # one of those names, or a user's function of one value


class Shape(NamedTuple):
    batch: int
    rows: int
    columns: int
    channels: int


@dataclass(frozen=True)
class Op:
    """An op on a tensor `x`. Its other operands are named by `roles`."""

    label: ClassVar[str]
    roles: ClassVar[tuple[str, ...]] = ()
    spans_time: ClassVar[bool] = False  # every output row depends on every input row
    padding_value: ClassVar[float] = 0.0

    @property
    def channels_taken(self) -> int | None:
        """None where any number will do."""
        return None

    def output_shape(self, x: Shape) -> Shape:
        return x

    def windows(self) -> tuple[Window, Window]:
        """What one output reads along the rows and along the columns."""
        return Window(), Window()


@dataclass(frozen=True)
class Conv(Op):
    """Cross-correlation with a weight of (out_channels, rows, columns, in_channels / groups)."""

    label = "conv"
    roles = ("weight",)

    in_channels: int
    out_channels: int
    rows: Window = Window()
    columns: Window = Window()
    groups: int = 1
    may_sum_in_float16: bool = False

    @property
    def channels_taken(self) -> int:
        return self.in_channels

    @property
    def weight_shape(self) -> Shape:
        depth = self.in_channels // self.groups
        return Shape(self.out_channels, self.rows.size, self.columns.size, depth)

    @property
    def fan_in(self) -> int:
        return self.rows.size * self.columns.size * self.in_channels // self.groups

    def output_shape(self, x: Shape) -> Shape:
        rows, columns = self.rows.output_length(x.rows), self.columns.output_length(x.columns)
        return Shape(x.batch, rows, columns, self.out_channels)

    def windows(self) -> tuple[Window, Window]:
        return self.rows, self.columns


@dataclass(frozen=True)
class Bias(Op):
    """Add one value for each channel."""

    label = "bias"
    roles = ("bias",)


@dataclass(frozen=True)
class Add(Op):
    """Add a tensor of the same shape."""

    label = "residual"
    roles = ("residual",)


@dataclass(frozen=True)
class Activation(Op):
    label = "activation"

    name: ActivationFn


@dataclass(frozen=True)
class Map(Op):
    """A function of each element. Its operands and its results are named by `numbered`."""

    label = "elementwise"

    function: Function
    by_channel: bool = False  # the last operand has a value for each channel, and is not broadcast


def numbered(role: str, count: int) -> list[str]:
    return [role, *(f"{role}{number}" for number in range(1, count))]


@dataclass(frozen=True)
class Statistics(Op):
    """Each channel's sum in float32, and as the result "squares" its sum of squares."""

    label = "genstats"


@dataclass(frozen=True)
class Normalize(Op):
    """(x - mean) * scale, with float32 tables of (1, 1, columns, channels)."""

    label = "normalize"
    roles = ("mean", "scale")


@dataclass(frozen=True)
class AddPositions(Op):
    """Add row t of a (1, count, columns, channels) table to frame t of each item."""

    label = "positions"
    roles = ("positions",)

    count: int


@dataclass(frozen=True)
class Flatten(Op):
    """Move the columns into the channels, channel-major: c * columns + f."""

    label = "flatten"

    columns: int

    def output_shape(self, x: Shape) -> Shape:
        return Shape(x.batch, x.rows, 1, x.columns * x.channels)


@dataclass(frozen=True)
class Glu(Op):
    """The first half of the channels, times the sigmoid of the second half."""

    label = "glu"

    def output_shape(self, x: Shape) -> Shape:
        return x._replace(channels=x.channels // 2)


@dataclass(frozen=True)
class Pool(Op):
    """The largest value in each window, channel by channel."""

    rows: Window = Window()
    columns: Window = Window()

    def output_shape(self, x: Shape) -> Shape:
        rows, columns = self.rows.output_length(x.rows), self.columns.output_length(x.columns)
        return x._replace(rows=rows, columns=columns)

    def windows(self) -> tuple[Window, Window]:
        return self.rows, self.columns


@dataclass(frozen=True)
class MaxPool(Pool):
    label = "max pool"
    padding_value = -math.inf


@dataclass(frozen=True)
class Pad(Pool):
    """Zeros around the input. Its windows have size one, so nothing is pooled."""

    label = "pad"


@dataclass(frozen=True)
class Norm(Op):
    """Its tables are float32. A `scale` or a `shift` is (1, 1, 1, channels)."""

    channels: int

    @property
    def channels_taken(self) -> int:
        return self.channels


@dataclass(frozen=True)
class BatchNorm(Norm):
    """(x - mean) * scale + shift, where `statistics` is (1, 1, 2, channels): mean, then scale."""

    label = "batch norm"
    roles = ("statistics", "shift")


@dataclass(frozen=True)
class LayerNorm(Norm):
    """Standardize each pixel's channels, then scale and shift them."""

    label = "layer norm"
    roles = ("scale", "shift")

    eps: float


@dataclass(frozen=True)
class GroupNorm(Norm):
    """Standardize each group of channels over a whole item, then scale and shift them."""

    label = "group norm"
    roles = ("scale", "shift")
    spans_time = True

    groups: int
    eps: float


@dataclass(frozen=True)
class PartialStats(Norm):
    """A group norm's first half, for an item that comes in windows.

    It adds a window to `totals`, which is (1, 1, 2, groups) in float64: sums, then sums of squares.
    Its result is the `statistics` of the batch norm that does the second half.
    """

    label = "group statistics"
    roles = ("scale", "totals")

    groups: int
    eps: float
