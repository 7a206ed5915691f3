"""The two ends of a ragged call: reading the caller's input, and laying out each result."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import repeat
from typing import NamedTuple

from dnnwrap.base import checks, dtypes, samples
from dnnwrap.base.arrays import HOST, ArrayMeta, ArrayView
from dnnwrap.base.errors import InputError
from dnnwrap.ir.receptive_field import ReceptiveField
from dnnwrap.ir.types import MemoryFormat, Shape, TensorType
from dnnwrap.lowering import segment_table
from dnnwrap.lowering.io_spec import IOSpec
from dnnwrap.lowering.program import Program, Result
from dnnwrap.lowering.segment_table import Strides

_TYPES = {dtype: (index, dtype.itemsize) for index, dtype in enumerate(segment_table.SOURCE_TYPES)}
_FLOAT_TYPES = {dtype: _TYPES[dtype] for dtype in dtypes.FLOATS}


class Source(NamedTuple):
    """A checked input. The fields after the first are a `Segment`'s."""

    item_stride: int
    type: int
    row_stride: int
    inner_stride: int
    length: int


class Reader:
    """Checks an input's arrays. It runs on every call, so it works little out."""

    def __init__(self, layer: str, spec: IOSpec) -> None:
        self._layer, self._spec = layer, spec
        self._rank, self._time = len(spec.axes), spec.axes.index("H")
        self._inner = spec.axes.find("W" if "W" in spec.axes else "C")
        self._size = spec.columns or spec.channels
        self._single = spec.axes.find("C") if "W" in spec.axes else -1  # an axis of one channel
        self._types = _TYPES if spec.sample_rate else _FLOAT_TYPES

    def __call__(self, meta: ArrayMeta, name: str = "") -> Source:
        dims, strides, dtype, _ = meta
        inner, found = self._inner, self._types.get(dtype)
        if (
            found is None
            or len(dims) != self._rank
            or (inner >= 0 and dims[inner] != self._size)
            or (self._single >= 0 and dims[self._single] != 1)
        ):
            spec = self._spec
            named = replace(spec, name=name or spec.name, channels=spec.channels or 1)
            named.check(self._layer, meta)
        assert found is not None
        type, size = found
        time = self._time
        return Source(
            strides[0] * size, type, strides[time] * size, strides[inner] * size, dims[time]
        )

    def check_samples(self, x: ArrayView, name: str = "", lengths: Sequence[int] = ()) -> None:
        """Of audio on the host. On a GPU, looking at them would make the call wait."""
        dims, _, dtype, _ = x.meta
        if x.device != HOST or dtype not in _FLOAT_TYPES or len(dims) != self._rank:
            return
        given = x.host_array()
        try:
            samples.check_floats(given)
        except InputError as error:
            if self._spec.axes[0] != "N":
                raise InputError(f"{self._layer}: the {name or self._spec.name}: {error}") from None
            # Which item it is. It may also be in the padding, which is never read.
            for index, (row, length) in enumerate(
                zip(given, lengths or repeat(None), strict=False)
            ):
                with checks.blamed(f"{self._layer}: the item at index {index}"):
                    samples.check_floats(row[:length])


class Chunking(NamedTuple):
    """How a model takes its input in chunks, in rows of that input."""

    size: int
    margin: int = 0  # on each side, which a resampler reads of the neighbouring chunks
    slack: int = 0  # the most that are resampled to nothing, and so begin no chunk

    @property
    def span(self) -> int:
        return self.size + 2 * self.margin

    def count(self, length: int) -> int:
        return length and max(-((length - self.slack) // -self.size), 1)

    def longest(self, count: int) -> int:
        return count * self.size + self.slack


class Output:
    """One of a packed program's: rows that follow the input's, or one vector for each item."""

    def __init__(
        self, program: Program, spec: IOSpec, type: TensorType, field: ReceptiveField
    ) -> None:
        self.field, self.is_per_item = field, type.is_per_item
        self.chunking: Chunking | None = None
        self._program, self._spec, self._dtype = program, spec, type.dtype
        *_, self._columns, self._channels = type.at(Shape(1, 1, 1, 1))
        size, self._axes = type.dtype.itemsize, ["HWC".index(axis) for axis in spec.axes[1:]]
        steps = self._columns * self._channels, self._channels, 1
        self._strides = tuple([steps[axis] for axis in self._axes])
        self._row = (self._columns * self._channels * size, self._channels * size, size, True)
        self.item_strides = Strides(0, 0, *self._row)

    def rows(self, length: int) -> int:
        """Of an item."""
        if chunking := self.chunking:
            return chunking.count(length) * (self.is_per_item or self.field.outputs(chunking.span))
        return (
            int(length >= self.field.shortest) if self.is_per_item else self.field.outputs(length)
        )

    def rows_of_each(self, lengths: list[int]) -> list[int]:
        if self.is_per_item or self.chunking:
            return list(map(self.rows, lengths))
        return self.field.outputs_of_each(lengths)

    def batch_rows(self, length: int) -> int:
        """Of a padded batch. A vector keeps its place even where every item is too short."""
        return 1 if self.is_per_item else self.rows(length)

    def item_result(self, rows: int) -> Result:
        if not rows and 0 not in self._axes:  # the vector of an item that is too short
            return (0,), (1,), self._dtype
        sizes = rows, self._columns, self._channels
        return tuple([sizes[axis] for axis in self._axes]), self._strides, self._dtype

    def batch_result(
        self, x: ArrayView, source: Source, rows: int, out: ArrayView | None
    ) -> tuple[Result, Strides]:
        dims, strides, dtype = self.item_result(rows)
        dims, step = (x.meta[0][0], *dims), max(rows, 1) * self._columns * self._channels
        program, size = self._program, dtype.itemsize
        if out is not None:
            program.check_out(out.meta, dims)
            if out.overlaps(x):
                raise InputError(f"{program.name}: out overlaps the input. Pass another array.")
            _, strides, _, is_aligned = out.meta
        elif self._spec.memory_format == "NHWC":
            result = (dims, (step, *strides), dtype)
            return result, Strides(source.item_stride, step * size, *self._row)
        else:
            strides, is_aligned = self._spec.result_strides(dims), True
        given = self._spec.strides_from(strides)
        layout = MemoryFormat.of(self._spec.shape_from(dims), given, is_aligned)
        item, row, column, channel = (stride * size for stride in given)
        steps = Strides(
            source.item_stride, item, row, column, channel, layout is MemoryFormat.DENSE
        )
        return (dims, strides, dtype), steps
