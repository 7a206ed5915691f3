"""Features' statistics over an item's own frames, and their use on those frames."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from dnnwrap.base import dtypes
from dnnwrap.ir.graph import Node, Variable
from dnnwrap.ir.op import Array, Op
from dnnwrap.ir.types import Shape, TensorSpec, TensorType
from dnnwrap.ops.reductions import Reduction

_VALUES_AT_ONCE = 1 << 16
_ONES = np.ones(4096)  # BLAS would wake its threads for a much longer dot product
_MOST_THREADS, _ROWS_A_THREAD = 512, 16


def walkers(width: int) -> int:
    """The threads of a block that share one bin: a power of two."""
    return 1 << (_MOST_THREADS // width).bit_length() - 1


def tile_rows(width: int) -> int:
    """Whose moments one block finds."""
    return walkers(width) * _ROWS_A_THREAD


@dataclass(frozen=True)
class ApplyStats(Op):
    """(x - center) * scale with each item's own, or else the larger of x and the center."""

    name = "apply_stats"
    inputs = ("x", "stats")
    reads_lengths = True
    takes_epilogue = False
    halo_value = 0.0

    is_floor: bool

    @property
    def label(self) -> str:
        return "dynamic range" if self.is_floor else "cmvn"

    def parameters(self, x: TensorSpec, items: int) -> dict[str, TensorSpec]:
        return {"stats": TensorSpec(Shape(items, 1, 2, _width(x)), dtypes.FLOAT32)}

    def write(self, x: Array, stats: Array, y: Array) -> None:
        """One item's (frames, bins). y may be x."""
        if self.is_floor:
            np.maximum(x, stats[0], out=y)
        else:
            np.subtract(x, stats[0], out=y)
            y *= stats[1]


@dataclass(frozen=True)
class FeatureStats(Reduction):
    """A center and a scale for each bin of an item.

    The center is the bin's mean, or the whole item's maximum less `dynamic_range`. With the
    variance, the scale is 1 / (sqrt(variance + variance_eps) + std_eps).
    """

    name = "feature_stats"
    scratch = ("moments",)
    takes_epilogue = False

    kind: Literal["mean", "variance", "maximum"]
    dynamic_range: float = 0.0
    correction: int = 0
    variance_eps: float = 0.0
    std_eps: float = 0.0
    # It adds the valid rows of one window to `totals`, and gives the result so far.
    is_partial: bool = False

    @property
    def label(self) -> str:
        return self.kind

    @property
    def inputs(self) -> Sequence[str]:
        return ["x", *["totals"] * self.is_partial]

    @property
    def application(self) -> ApplyStats:
        return ApplyStats(self.kind == "maximum")

    def infer(self, x: TensorType, *others: TensorType) -> TensorType:
        assert isinstance(x.columns, int) and x.channels
        return TensorType(dtypes.FLOAT32, None, 1, 2, x.columns * x.channels)

    def tensors(self, x: TensorSpec, items: int) -> dict[str, TensorSpec]:
        width = _width(x)
        tiles = x.shape.rows // tile_rows(width) + items
        specs = {
            "x": x,
            "totals": TensorSpec(Shape(1, 1, 2, width), dtypes.FLOAT64),
            "moments": TensorSpec(Shape(1, tiles, 2, width), dtypes.FLOAT64),
            "y": TensorSpec(Shape(items, 1, 2, width), dtypes.FLOAT32),
        }
        return {role: specs[role] for role in (*self.inputs, "moments", "y")}

    def in_two_passes(self, node: Node) -> tuple[Node, Node | None]:
        shape = 1, 1, 2, node.y.type.channels or 0
        totals, result = Variable(np.zeros(shape)), Variable(np.zeros(shape, np.float32))
        result.type = node.y.type
        operands, partial = {**node.operands, "totals": totals}, replace(self, is_partial=True)
        return replace(node, op=partial, operands=operands, results={"y": result}), None

    def totals(self, x: Array, earlier: Array | None = None) -> Array:
        """Of (frames, bins): each bin's sum and sum of squares, or else its maximum twice.

        In float64, or the mean of silence would leave a remainder for the scale to magnify.
        """
        if self.kind == "maximum":
            top = np.full((2, x.shape[1]), x.max(initial=-np.inf), np.float64)
            return top if earlier is None else np.maximum(top, earlier)
        totals = np.zeros((2, x.shape[1])) if earlier is None else earlier.copy()
        for runs in _runs(x):
            totals[0] += np.vecdot(runs, _ONES[: runs.shape[2]]).sum(axis=0)
            if self.kind == "variance":
                totals[1] += np.vecdot(runs, runs).sum(axis=0)
        return totals

    def result(self, totals: Array, frames: int) -> Array:
        center, scale = totals[0] / max(frames, 1), np.ones_like(totals[0])
        if self.kind == "maximum":
            center = totals[0] - self.dynamic_range
        elif self.kind == "variance":
            squares = np.maximum(totals[1] - center * totals[0], 0)
            variance = squares / max(frames - self.correction, 1)
            scale /= np.sqrt(variance + self.variance_eps) + self.std_eps
        return np.array([center, scale], np.float32)


def _runs(x: Array) -> Iterator[Array]:
    """(frames, bins) as blocks of (runs, bins, frames) in float64."""
    bins = x.shape[1]
    run = min(len(_ONES), _VALUES_AT_ONCE // bins)
    step, whole = _VALUES_AT_ONCE // (run * bins), len(x) // run
    runs = x[: whole * run].reshape(whole, run, bins)
    for block in (*(runs[at : at + step] for at in range(0, whole, step)), x[None, whole * run :]):
        yield block.transpose(0, 2, 1).astype(np.float64, order="C")


def _width(x: TensorSpec) -> int:
    return x.shape.columns * x.shape.channels
