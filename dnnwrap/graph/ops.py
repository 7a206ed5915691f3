"""The ops. Every tensor is (batch, rows, columns, channels); in a model, rows are time."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from dnnwrap.graph.window import Window

ACTIVATIONS = ("relu", "gelu", "gelu_tanh", "silu", "tanh", "sigmoid")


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

    name: str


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
