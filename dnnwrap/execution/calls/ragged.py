"""Calls of a model with a time axis, whose items run packed, in as many micro-batches as needed."""

import sys
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from dnnwrap.base.arrays import ArrayMeta, ArrayView
from dnnwrap.base.caches import Memo
from dnnwrap.base.errors import InputError
from dnnwrap.execution.calls.invocation import Dispatch, Invocation, Outs
from dnnwrap.execution.plan_source import P, PlanSource
from dnnwrap.ir.types import MemoryFormat
from dnnwrap.lowering import segment_table
from dnnwrap.lowering.io_spec import IOSpec
from dnnwrap.lowering.program import Program, Result, Signature
from dnnwrap.lowering.segment_table import Segment, Strides
from dnnwrap.passes import extents
from dnnwrap.passes.reductions import global_reduction, in_passes

_TYPES = {dtype: (index, dtype.itemsize) for index, dtype in enumerate(segment_table.SOURCE_TYPES)}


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
        self._inner = max(spec.axes.find("W"), spec.axes.find("C"))
        self._size = spec.columns or spec.channels

    def __call__(self, meta: ArrayMeta, name: str = "") -> Source:
        dims, strides, dtype, _ = meta
        inner, found = self._inner, _TYPES.get(dtype)
        if found is None or len(dims) != self._rank or (inner >= 0 and dims[inner] != self._size):
            replace(self._spec, name=name or self._spec.name).check(self._layer, meta)
        assert found is not None
        type, size = found
        time = self._time
        return Source(
            strides[0] * size, type, strides[time] * size, strides[inner] * size, dims[time]
        )


class RaggedProgram:
    """What all the ways of calling one packed program share."""

    def __init__(self, program: Program) -> None:
        assert program.packer is not None
        self.program, self.packer = program, program.packer
        self.field = extents.receptive_field(program.source)
        self.reduction = global_reduction(program.source)
        self.longest = program.longest
        # A norm over time has scratch for only so many. Otherwise one segment can repeat freely.
        self.most_items = segment_table.MOST_SEGMENTS if self.reduction else sys.maxsize
        source, output = program.io
        self.read_batch = Reader(program.name, source)
        self.read_item = Reader(program.name, source.without_batch("item"))
        self.frame = program.packed_signature(1).tensors[0].shape
        self.row_size = self.frame.columns * self.frame.channels
        self.state_shape = self.frame._replace(rows=self.field.longest_span(1))  # of a stream
        *_, self._columns, self._channels = program.source.outputs[0].type.at(self.frame)
        self._is_flat = len(output.axes) == 3
        size = program.dtype.itemsize
        self._row = (self._columns * self._channels * size, self._channels * size, size, True)
        self.item_strides = Strides(0, 0, *self._row)
        self._signatures: dict[int, Signature] = {}

    def check_length(self, length: int) -> None:
        if not self.field.shortest <= length <= self.longest:
            unit = "samples" if self.program.io[0].axes == "NH" else "frames"
            self.program.check_size(self.frame._replace(rows=length), (unit, "frequencies"))

    def item_result(self, rows: int) -> Result:
        columns, channels, dtype = self._columns, self._channels, self.program.dtype
        if self._is_flat:
            return (rows, channels), (channels, 1), dtype
        return (channels, rows, columns), (1, columns * channels, channels), dtype

    def batch_result(
        self, x: ArrayView, source: Source, rows: int, outs: Outs
    ) -> tuple[Result, Strides]:
        dims, strides, dtype = self.item_result(rows)
        dims, step = (x.meta[0][0], *dims), max(rows, 1) * self._columns * self._channels
        program, size, out = self.program, dtype.itemsize, outs[0] if outs else None
        if out is None:
            result = (dims, (step, *strides), dtype)
            return result, Strides(source.item_stride, step * size, *self._row)
        program.check_out(out.meta, dims)
        if out.overlaps(x):
            raise InputError(f"{program.name}: out overlaps the input. Pass another array.")
        given = program.io[1].strides_from(out.meta[1])
        is_dense = (
            MemoryFormat.of(program.io[1].shape_from(dims), given, out.meta[3])
            is MemoryFormat.DENSE
        )
        in_bytes = (source.item_stride, *(stride * size for stride in given), is_dense)
        return (dims, out.meta[1], dtype), Strides._make(in_bytes)

    def signature(self, units: int) -> Signature:
        bucket = self.packer.bucket(units)
        found = self._signatures.get(bucket)
        return found or self._signatures.setdefault(bucket, self.program.packed_signature(bucket))

    def dispatch(
        self, plans: PlanSource[P], table: "array[int]", signature: Signature | None = None
    ) -> Dispatch[P]:
        plan = plans.get(self.program, signature or self.signature(table[segment_table.UNITS]))
        assert plan is not None  # no micro-batch is larger than the capacity
        address = table.buffer_info()[0]
        return plan, None, [address, address]

    def dispatches(
        self, plans: PlanSource[P], segments: Sequence[Segment], strides: Strides
    ) -> Iterator[Dispatch[P]]:
        capacity = plans.capacity(self.program)
        longest = self.packer.longest_item(capacity) if capacity else -1
        most = max([segment.length for segment in segments], default=0)
        fitting: Iterable[Segment] = segments
        if most > longest:
            self.check_window_fits(plans, most)
            if self.passes:
                for segment in segments:
                    if segment.length > longest:
                        yield from self._in_passes(plans, segment, strides)
                fitting = [segment for segment in segments if segment.length <= longest]
            else:
                fitting = (
                    window
                    for segment in segments
                    for window in self._windows(segment, longest, strides)
                )
        for table in segment_table.tables(fitting, self.packer, capacity, strides):
            yield self.dispatch(plans, table)

    @cached_property
    def passes(self) -> list["RaggedProgram"]:
        """With a norm over all of time, what runs in turn on the windows of a long item."""
        program = self.program
        graphs = in_passes(program.source) if self.reduction else []
        return [RaggedProgram(Program(program.name, g, program.io, packed=True)) for g in graphs]

    def check_window_fits(self, plans: PlanSource[P], length: int) -> None:
        passes = self.passes or [self]
        plans.check_fits([(each.program, each._least_window(length)) for each in passes])

    def _least_window(self, length: int) -> Signature:
        return self.signature(self.packer.units(min(length, self.field.longest_span(1))))

    def _windows(self, segment: Segment, longest: int, strides: Strides) -> Iterable[Segment]:
        if segment.length <= longest:
            return [segment]
        return segment_table.windows(segment, self.field, longest, strides, self.row_size)

    def _in_passes(
        self, plans: PlanSource[P], segment: Segment, strides: Strides
    ) -> Iterator[Dispatch[P]]:
        *gathering, last = self.passes
        for gather in gathering if segment.valid else ():
            packer, rows = gather.packer, gather.field.rule(segment.length)
            longest = packer.longest_item(plans.capacity(gather.program))
            for window in gather._windows(segment._replace(valid=rows), longest, strides):
                table = segment_table.repeated(window, packer.units(window.length), 1, strides)
                yield gather.dispatch(plans, table)
        yield from last.dispatches(plans, [segment], strides)


class _DenseBatch(NamedTuple):
    results: Sequence[Result]
    segment: Segment  # the first item, but for its addresses
    strides: Strides
    table: "array[int]"  # likewise, for the whole batch in one micro-batch
    signature: Signature


class DenseCall(Invocation):
    """A batch whose items all have its length."""

    def __init__(self, packed: RaggedProgram) -> None:
        super().__init__(packed.program)
        self.packed = packed
        self._batches: Memo[ArrayMeta, _DenseBatch] = Memo()

    def check(self, inputs: list[ArrayView], outs: Outs) -> _DenseBatch:
        x, known = inputs[0], self._batches
        if outs:
            return self._checked(x, outs)
        return known.get(x.meta) or known.remember(x.meta, self._checked(x, ()))

    def _checked(self, x: ArrayView, outs: Outs) -> _DenseBatch:
        packed = self.packed
        source = packed.read_batch(x.meta)
        packed.check_length(source.length)
        rows, padded_length = packed.field.rule(source.length), packed.packer.units(source.length)
        result, strides = packed.batch_result(x, source, rows, outs)
        segment = Segment(0, *source[1:], 0, 0, rows, rows)
        table = segment_table.repeated(segment, padded_length, x.meta[0][0], strides)
        return _DenseBatch(
            (result,), segment, strides, table, packed.signature(table[segment_table.UNITS])
        )

    def dispatches(
        self, plans: PlanSource[P], batch: _DenseBatch, addresses: list[int]
    ) -> Iterator[Dispatch[P]]:
        packed, capacity = self.packed, plans.capacity(self.program)
        _, first, strides, table, signature = batch
        if (
            0 < table[segment_table.UNITS] <= capacity
            and table[segment_table.ITEMS] <= packed.most_items
        ):
            table = table[:]
            table[segment_table.SOURCE], table[segment_table.TARGET] = addresses
            yield packed.dispatch(plans, table, signature)
            return
        count, padded_length = table[segment_table.ITEMS], table[segment_table.PADDED_LENGTH]
        step = min(capacity // padded_length, packed.most_items)
        for item in range(0, count, step or 1):
            segment = first._replace(
                source=addresses[0] + item * strides.source_item,
                target=addresses[1] + item * strides.target_item,
            )
            if step:
                table = segment_table.repeated(
                    segment, padded_length, min(step, count - item), strides
                )
                yield packed.dispatch(plans, table)
            else:
                yield from packed.dispatches(plans, [segment], strides)


class _PaddedBatch(NamedTuple):
    results: Sequence[Result]
    source: Source
    rows: int  # of the result
    strides: Strides


class PaddedCall(Invocation):
    """A batch with a length for each item. One that is too short has no output."""

    def __init__(self, packed: RaggedProgram, lengths: list[int]) -> None:
        super().__init__(packed.program)
        self._packed, self._lengths = packed, lengths
        self.out_lengths = packed.field.outputs_of_each(lengths)

    def check(self, inputs: list[ArrayView], outs: Outs) -> _PaddedBatch:
        packed, x, lengths = self._packed, inputs[0], self._lengths
        source, count = packed.read_batch(x.meta), x.meta[0][0]
        if len(lengths) != count:
            raise InputError(
                f"{self.program.name}: there are {len(lengths)} lengths for a batch of {count}."
            )
        longest = max(lengths, default=0)
        if longest > source.length or min(lengths, default=0) < 0:
            index = next(i for i, length in enumerate(lengths) if not 0 <= length <= source.length)
            raise InputError(
                f"{self.program.name}: lengths[{index}] is {lengths[index]}, but must be from 0 to "
                f"{source.length}, the input's length."
            )
        packed.check_length(max(packed.field.shortest, longest))
        rows = packed.field.outputs(source.length)
        result, strides = packed.batch_result(x, source, rows, outs)
        return _PaddedBatch((result,), source, rows, strides)

    def dispatches(
        self, plans: PlanSource[P], batch: _PaddedBatch, addresses: list[int]
    ) -> Iterator[Dispatch[P]]:
        packed, (_, source, rows, strides), valid = self._packed, batch, self.out_lengths
        if not rows or not valid:
            return
        first = Segment(addresses[0], *source[1:], addresses[1], 0, 0, rows)
        lengths = self._lengths
        if not all(valid):
            lengths = [length if some else 0 for length, some in zip(lengths, valid, strict=True)]
        padded_lengths = packed.packer.units_of_each(lengths)
        if (
            sum(padded_lengths) <= plans.capacity(self.program)
            and len(valid) <= segment_table.MOST_SEGMENTS
        ):
            table = segment_table.ragged(first, lengths, valid, padded_lengths, strides)
            yield packed.dispatch(plans, table)
            return
        segments = [
            first._replace(
                source=first.source + item * strides.source_item,
                target=first.target + item * strides.target_item,
                length=lengths[item],
                valid=valid[item],
            )
            for item in range(len(valid))
        ]
        yield from packed.dispatches(plans, segments, strides)


class _Items(NamedTuple):
    results: Sequence[Result]
    sources: list[Source]
    rows: list[int]


class ListCall(Invocation):
    """Items in arrays of their own. One that is too short has an empty output."""

    def __init__(self, packed: RaggedProgram) -> None:
        super().__init__(packed.program)
        self._packed = packed

    def input_name(self, index: int) -> str:
        return f"the item at index {index}" if index else "the input"

    def check(self, inputs: list[ArrayView], outs: Outs) -> _Items:
        packed, sources = self._packed, []
        for index, view in enumerate(inputs):
            if view.device != inputs[0].device:
                raise InputError(
                    f"{self.program.name}: items 0 and {index} are on different devices."
                )
            sources.append(packed.read_item(view.meta, f"item at index {index}"))
        packed.check_length(max(packed.field.shortest, *(source.length for source in sources)))
        rows = [packed.field.outputs(source.length) for source in sources]
        return _Items(list(map(packed.item_result, rows)), sources, rows)

    def dispatches(
        self, plans: PlanSource[P], items: _Items, addresses: list[int]
    ) -> Iterator[Dispatch[P]]:
        targets = addresses[len(items.rows) :]
        segments = [
            Segment(address, *source[1:], target, 0, rows, rows)
            for address, source, target, rows in zip(
                addresses, items.sources, targets, items.rows, strict=False
            )
            if rows
        ]
        return self._packed.dispatches(plans, segments, self._packed.item_strides)
