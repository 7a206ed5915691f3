"""Padding, cropping and the insertion of zeros, which are one gather along each axis."""

from dataclasses import dataclass

import numpy as np

from dnnwrap.base.errors import InputError
from dnnwrap.ir.op import Array, Op
from dnnwrap.ir.types import TensorType
from dnnwrap.ir.window import LengthRule, Window

MODES = ("zeros", "reflect", "replicate")


@dataclass(frozen=True)
class Padding:
    """Along one axis. A negative amount crops."""

    before: int = 0
    after: int = 0
    dilation: int = 1  # the input's rows lie so far apart, with zeros between them
    multiple: int = 1  # more is added after, up to a multiple of this

    @property
    def rule(self) -> LengthRule:
        grown = self.before + self.after + 1 - self.dilation
        blocks = LengthRule(grown + self.multiple - 1, self.multiple, self.dilation)
        return LengthRule().then(blocks).then(LengthRule(scale=self.multiple))

    @property
    def is_plain(self) -> bool:
        """Whether a window's own padding could stand for it."""
        return min(self.before, self.after) >= 0 and self.dilation == self.multiple == 1

    @property
    def widest(self) -> int:
        return max(self.before, self.after + self.multiple - 1, 0)

    @property
    def least_reflected(self) -> int:
        """The length from which on there is always enough to reflect."""
        amounts = self.after + np.arange(self.multiple)
        # For each amount, the longest that is padded by it and is no longer than it.
        lengths = amounts - (self.before + 2 * amounts) % self.multiple
        return max(self.before, int(lengths.max())) + 1

    def sources(self, length: int, mode: str) -> Array:
        """The input's index for each output, or -1 for a zero."""
        at, between = np.divmod(np.arange(self.rule(length)) - self.before, self.dilation)
        if mode == "reflect":
            at = length - 1 - abs(length - 1 - abs(at))
        elif mode == "replicate":
            at = at.clip(0, length - 1)
        return np.where((between == 0) & (at >= 0) & (at < length), at, -1)


@dataclass(frozen=True)
class Pad(Op):
    name = "pad"
    reads_lengths = takes_views = True
    halo, halo_value = 0, 0.0

    rows: Padding = Padding()
    columns: Padding = Padding()
    mode: str = "zeros"

    @property
    def label(self) -> str:
        is_crop = not (self.rows.widest or self.columns.widest) and self != Pad()
        named = {"reflect": "reflection", "replicate": "replication"}.get(self.mode)
        return named or ("crop" if is_crop else "pad")

    @property
    def least_size(self) -> tuple[int, int]:
        rows, columns = (
            each.least_reflected if self.mode == "reflect" else int(self.mode == "replicate")
            for each in (self.rows, self.columns)
        )
        return self.rows.widest and rows, self.columns.widest and columns

    @property
    def copied_rows(self) -> int:
        widest = self.rows.widest
        return widest + 1 if widest and self.mode == "reflect" else self.least_size[0]

    def windows(self) -> tuple[Window, Window]:
        rows, columns = (Window(1, 1, 1, p.before, p.after) for p in (self.rows, self.columns))
        return rows, columns

    def rules(self) -> tuple[LengthRule, LengthRule]:
        return self.rows.rule, self.columns.rule

    def infer(self, x: TensorType, *others: TensorType) -> TensorType:
        if isinstance(x.columns, int) and x.columns < self.least_size[1]:
            raise InputError(
                f"it receives {x.columns} frequencies, but its {self.label} needs "
                f"{self.least_size[1]}. Pad by less."
            )
        return x.resized(*self.rules())
