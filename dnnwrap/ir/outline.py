"""What is known of a tensor before the input has a size. It tells whether layers fit together."""

from dataclasses import dataclass, replace

from dnnwrap.base.errors import InputError
from dnnwrap.ir.ops import Glu, Op, Shape
from dnnwrap.ir.window import LengthRule


@dataclass(frozen=True)
class Outline:
    channels: int | None = None
    rows: LengthRule = LengthRule()
    columns: LengthRule = LengthRule()

    def through(self, op: Op) -> "Outline":
        channels = self.channels or op.channels_taken
        if op.channels_taken not in (None, channels):
            raise InputError(f"it receives {channels} channels, but takes {op.channels_taken}.")
        if isinstance(op, Glu) and channels and channels % 2:
            raise InputError(f"it receives {channels} channels, but a GLU needs an even number.")
        rows, columns = op.windows()
        return Outline(
            channels and op.output_shape(Shape(1, 1, 1, channels)).channels,
            self.rows.then(rows),
            self.columns.then(columns),
        )

    def plus(self, shortcut: "Outline") -> "Outline":
        """The sum of two branches, which have to agree whatever the input's size."""
        if self.channels and shortcut.channels and self.channels != shortcut.channels:
            raise InputError(
                f"its layers give {self.channels} channels, but its shortcut gives "
                f"{shortcut.channels}. Project the shortcut with a convolution."
            )
        for own, other in ((self.rows, shortcut.rows), (self.columns, shortcut.columns)):
            if own != other:
                raise InputError(
                    f"for an input of size n, its layers give {own}, but its shortcut gives "
                    f"{other}. Make their strides and padding agree."
                )
        return replace(self, channels=self.channels or shortcut.channels)
