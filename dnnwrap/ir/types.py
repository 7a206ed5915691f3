"""The types of tensors. Every tensor is (batch, rows, columns, channels); rows are time."""

import enum
from typing import NamedTuple, Self

from dnnwrap.base.arrays import Dims, dense_strides
from dnnwrap.base.dtypes import DType
from dnnwrap.ir.window import LengthRule

Size = int | LengthRule  # static, or following from the input's size along the same axis


class Shape(NamedTuple):
    batch: int
    rows: int
    columns: int
    channels: int


class TensorType(NamedTuple):
    """Time is ragged where `rows` is a rule, and static where it and `batch` are numbers.

    One row with the input's batch is a value for each item.
    """

    dtype: DType
    batch: int | None = None  # None for the input's
    rows: Size = LengthRule()
    columns: Size = LengthRule()
    channels: int | None = None  # None only while layers are checked before their first call

    @classmethod
    def static(cls, shape: Dims, dtype: DType) -> Self:
        return cls(dtype, *shape)

    @property
    def is_static(self) -> bool:
        return self.batch is not None

    @property
    def is_ragged(self) -> bool:
        return isinstance(self.rows, LengthRule)

    @property
    def is_per_item(self) -> bool:
        return not (self.is_static or self.is_ragged)

    @property
    def rule(self) -> LengthRule:
        """Of a ragged tensor."""
        assert isinstance(self.rows, LengthRule)
        return self.rows

    @property
    def shape(self) -> Shape:
        """Of a static tensor."""
        return Shape._make(self[1:])

    def at(self, x: Shape) -> Shape:
        """Its shape where the graph's first input has this one."""
        _, batch, rows, columns, channels = self
        assert channels is not None
        return Shape(
            x.batch if batch is None else batch,
            rows(x.rows) if isinstance(rows, LengthRule) else rows,
            columns(x.columns) if isinstance(columns, LengthRule) else columns,
            channels,
        )

    def resized(self, rows: LengthRule, columns: LengthRule) -> "TensorType":
        sizes = _after(self.rows, rows), _after(self.columns, columns)
        return TensorType(self.dtype, self.batch, *sizes, self.channels)


def _after(size: Size, rule: LengthRule) -> Size:
    return size.then(rule) if isinstance(size, LengthRule) else rule(size)


class MemoryFormat(enum.IntEnum):
    """What is known of a tensor's strides before a call gives them."""

    DENSE = 0  # channels-last and aligned, with no holes but those of a pitch
    PLANAR = 1  # channels are far apart and pixels are close, as in NCHW
    STRIDED = 2  # anything
    COLUMNS_LAST = 3  # dense, with the channels before the columns
    SEGMENTED = 4  # its address is that of a segment table, which says where its items lie

    @classmethod
    def of(cls, shape: Shape, strides: Dims, aligned: bool) -> "MemoryFormat":
        dense = dense_strides(shape)
        if aligned and strides == dense:
            return cls.DENSE
        axes = list(zip(shape, strides, dense, strict=True))
        if aligned and all(size == 1 or stride == dense for size, stride, dense in axes):
            return cls.DENSE
        nearest_pixel = min((abs(stride) for size, stride, _ in axes[1:3] if size > 1), default=0)
        return cls.PLANAR if 0 < nearest_pixel < abs(strides[3]) else cls.STRIDED

    @property
    def is_planar(self) -> bool:
        return self in _AXIS_ORDERS


_AXIS_ORDERS = {MemoryFormat.PLANAR: (0, 3, 1, 2), MemoryFormat.COLUMNS_LAST: (0, 1, 3, 2)}


class TensorSpec(NamedTuple):
    """A tensor of one size, in memory."""

    shape: Shape
    dtype: DType
    format: MemoryFormat = MemoryFormat.DENSE
    pitch: int = 0  # from one pixel to the next, where it is some channels of a wider tensor

    @property
    def size(self) -> int:
        """The elements that it spans."""
        batch, rows, columns, channels = self.shape
        return batch * rows * columns * (self.pitch or channels)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def strides(self) -> Dims:
        """In memory of our own."""
        if self.pitch:
            return dense_strides(self.shape._replace(channels=self.pitch))
        return dense_strides(self.shape, _AXIS_ORDERS.get(self.format))
