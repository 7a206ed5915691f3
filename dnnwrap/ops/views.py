"""Ops that only rename memory. passes/views.py removes them, and copies where it must."""

from collections.abc import Sequence
from dataclasses import dataclass

from dnnwrap.ir.op import Op, check_aligned, numbered
from dnnwrap.ir.types import TensorType
from dnnwrap.ir.window import LengthRule, Window


@dataclass(frozen=True)
class _View(Op):
    takes_epilogue = False


@dataclass(frozen=True)
class Slice(_View):
    """Some of the channels."""

    name = "split"
    takes_views = True

    start: int
    stop: int

    def infer(self, x: TensorType, *others: TensorType) -> TensorType:
        return x._replace(channels=self.stop - self.start)


@dataclass(frozen=True)
class Concat(_View):
    """Along the channels."""

    name = "concat"
    takes_views = True

    count: int

    @property
    def inputs(self) -> Sequence[str]:
        return numbered("x", self.count)

    def infer(self, x: TensorType, *others: TensorType) -> TensorType:
        for other in others:
            check_aligned(x, other)
        return x._replace(channels=sum(each.channels or 0 for each in (x, *others)))


@dataclass(frozen=True)
class DepthToTime(_View):
    """One column's channels as `factor` rows each, less some at both ends. Only it may read x."""

    name = "depth_to_time"
    halo = 0

    factor: int
    before: int = 0
    after: int = 0

    def windows(self) -> tuple[Window, Window]:
        return Window(before=-self.before, after=-self.after), Window()

    def rules(self) -> tuple[LengthRule, LengthRule]:
        return LengthRule(-self.before - self.after, 1, self.factor), LengthRule()

    def infer(self, x: TensorType, *others: TensorType) -> TensorType:
        assert x.channels is not None
        return x.resized(*self.rules())._replace(channels=x.channels // self.factor)
