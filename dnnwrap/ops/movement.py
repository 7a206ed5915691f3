"""Ops that move values: between layouts and dtypes, and into and out of the packed layout."""

from dataclasses import dataclass

from dnnwrap.base import dtypes
from dnnwrap.base.dtypes import DType
from dnnwrap.ir.op import Op
from dnnwrap.ir.types import MemoryFormat, TensorSpec, TensorType


def _normalization(x: TensorSpec, is_wanted: bool) -> dict[str, TensorSpec]:
    table = TensorSpec(x.shape._replace(batch=1, rows=1), dtypes.FLOAT32)
    return {"mean": table, "scale": table} if is_wanted else {}


@dataclass(frozen=True)
class Copy(Op):
    """y = x, or with `normalize` (x - mean) * scale, between any strides."""

    name = "copy"

    dtype: DType  # of y
    source: MemoryFormat = MemoryFormat.DENSE
    target: MemoryFormat = MemoryFormat.DENSE
    normalize: bool = False

    @property
    def adopts_epilogue(self) -> bool:
        return not self.normalize  # which it does before its epilogue

    @property
    def takes_views(self) -> bool:
        return not (self.source.is_planar or self.target.is_planar)

    def infer(self, x: TensorType, *others: TensorType) -> TensorType:
        return x._replace(dtype=self.dtype)

    def tensors(self, x: TensorSpec, items: int) -> dict[str, TensorSpec]:
        return {
            "x": TensorSpec(x.shape, x.dtype, self.source),
            **_normalization(x, self.normalize),
            "y": TensorSpec(x.shape, self.dtype, self.target),
        }


@dataclass(frozen=True)
class Flatten(Op):
    """Move the columns into the channels, channel-major: c * columns + f."""

    name = "flatten"
    takes_epilogue = False

    columns: int

    def infer(self, x: TensorType, *others: TensorType) -> TensorType:
        return x._replace(columns=1, channels=x.channels and x.channels * self.columns)

    def lowered(self, x: TensorType) -> Op:
        return Copy(x.dtype, target=MemoryFormat.COLUMNS_LAST)


@dataclass(frozen=True)
class Pack(Op):
    """The segments' sources end to end, normalized as by Copy, with zeros between them."""

    name = "pack"
    reads_lengths = True
    takes_epilogue = False
    halo_value = 0.0

    normalize: bool = False
    has_own_table: bool = False  # for an input after the first, whose rows its table counts

    def tensors(self, x: TensorSpec, items: int) -> dict[str, TensorSpec]:
        sources = x._replace(format=MemoryFormat.SEGMENTED)
        return {"x": sources, **_normalization(x, self.normalize), "y": x}


@dataclass(frozen=True)
class Unpack(Op):
    """The packed x to the segments' targets. Any positions are added after its epilogue."""

    name = "unpack"
    reads_table = adopts_epilogue = True

    positions: bool = False
    has_own_table: bool = False  # for an output after the first, whose targets no other op knows
    is_per_item: bool = False  # x has one pixel for each item
    is_planar: bool = False  # the targets are usually channels-first, though any strides work

    def tensors(self, x: TensorSpec, items: int) -> dict[str, TensorSpec]:
        positions = {"positions": x} if self.positions else {}
        return {"x": x, **positions, "y": x._replace(format=MemoryFormat.SEGMENTED)}


@dataclass(frozen=True)
class FillHalo(Op):
    """Fill the rows between the packed items of y with the padding that its reader wants."""

    name = "fill_halo"
    inputs = ()
    reads_lengths = is_in_place = takes_views = True

    value: float = 0.0

    @property
    def halo_value(self) -> float:
        return self.value

    def tensors(self, x: TensorSpec, items: int) -> dict[str, TensorSpec]:
        return {"y": x}
