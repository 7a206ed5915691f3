"""Calls of a model with a time axis, whose items run packed, in as many micro-batches as needed."""

import sys
from array import array
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from dnnwrap.base.arrays import ArrayMeta, ArrayView
from dnnwrap.base.caches import Memo
from dnnwrap.base.errors import InputError
from dnnwrap.execution.calls.ends import Chunking, Reader, Source
from dnnwrap.execution.calls.invocation import Dispatch, Invocation, Outs
from dnnwrap.execution.calls.packed import PackedProgram
from dnnwrap.execution.calls.passes import Passes
from dnnwrap.execution.plan_source import P, PlanSource
from dnnwrap.lowering import segment_table
from dnnwrap.lowering.program import Program, Result, Signature
from dnnwrap.lowering.segment_table import (
    MOST_SEGMENTS,
    PADDED_LENGTH,
    SOURCE,
    TARGET,
    UNITS,
    Segment,
    Strides,
)
from dnnwrap.passes.reductions import global_reduction

Item = Sequence[Segment]  # one for each output
Tables = Sequence["array[int]"]  # of a micro-batch, likewise

_MOST_CHANNELS, _FEWEST_FRAMES = 8, 256  # of an array that can only be (frames, channels)


class RaggedProgram(PackedProgram):
    """What all the ways of calling one model share."""

    chunking: Chunking | None = None  # see ChunkedProgram

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.reduction = global_reduction(program.source)
        # A norm over time has scratch for only so many, and an audio op has blocks. Otherwise one
        # segment can repeat freely.
        is_bounded = self.reduction or program.io[0].sample_rate
        self.most_items = program.most_items or (MOST_SEGMENTS if is_bounded else sys.maxsize)
        self.read_batch = Reader(program.name, program.io[0])
        self.read_item = Reader(program.name, program.io[0].without_batch("item"))
        self.item_strides = [output.item_strides for output in self.outputs]

    @property
    def why_not_streamed(self) -> str | None:
        if self.reduction:
            return (
                f"{self.reduction}, so no output is final before the input ends. Call the model on "
                "the whole input."
            )
        if self.chunking:
            return (
                f"it takes audio in chunks of {self.chunking.size} samples. Call the model on each."
            )
        return None

    def check_length(self, length: int) -> None:
        if not self.shortest <= length <= self.longest:
            unit = "samples" if self.program.io[0].axes == "NH" else "frames"
            self.program.check_size(self.frame._replace(rows=length), (unit, "frequencies"))

    def check_lengths(self, lengths: list[int], count: int, padded_length: int) -> int:
        """Those of a padded batch. Returns the longest."""
        name, longest = self.program.name, max(lengths, default=0)
        if len(lengths) != count:
            raise InputError(f"{name}: there are {len(lengths)} lengths for a batch of {count}.")
        if longest > padded_length or min(lengths, default=0) < 0:
            index = next(i for i, length in enumerate(lengths) if not 0 <= length <= padded_length)
            raise InputError(
                f"{name}: lengths[{index}] is {lengths[index]}, but must be from 0 to "
                f"{padded_length}, the input's length."
            )
        return longest

    def in_chunks(self, length: int) -> tuple[int, int]:
        """How many items of what length one item runs as."""
        return 1, length

    def chunks(self, item: Item, strides: Sequence[Strides]) -> list[Item]:
        return [item]

    def batch(self, x: ArrayView, source: Source, outs: Outs) -> "_Batch":
        batch = _Batch([], source, [], [])
        for index, output in enumerate(self.outputs):
            rows = output.batch_rows(source.length)
            result, strides = output.batch_result(x, source, rows, outs[index] if outs else None)
            batch.results.append(result)
            batch.rows.append(rows)
            batch.strides.append(strides)
        return batch

    def dispatch(
        self, plans: PlanSource[P], tables: Tables, signature: Signature | None = None
    ) -> Dispatch[P]:
        plan = plans.get(self.program, signature or self.signature(tables[0][UNITS]))
        assert plan is not None  # no micro-batch is larger than the capacity
        addresses = [tables[0].buffer_info()[0]]
        for table in tables:
            addresses.append(table.buffer_info()[0])
        return plan, None, addresses

    def dispatches(
        self, plans: PlanSource[P], items: Sequence[Item], strides: Sequence[Strides]
    ) -> Iterator[Dispatch[P]]:
        longest = self.longest_item(plans)
        most = max([item[0].length for item in items], default=0)
        fitting: Iterable[Item] = items
        if most > longest:
            self.check_window_fits(plans, most)
            if self.passes:
                for item in items:
                    if item[0].length > longest:
                        yield from self.passes.dispatches(plans, item, strides)
                fitting = [item for item in items if item[0].length <= longest]
            else:
                fitting = (each for item in items for each in self._windows(item, longest, strides))
        capacity = plans.capacity(self.program)
        for tables in segment_table.tables(
            fitting, self.packer, capacity, self.most_items, strides
        ):
            yield self.dispatch(plans, tables)

    @cached_property
    def passes(self) -> Passes | None:
        """With a reduction over time, what runs in turn on the windows of a long item."""
        return Passes(self.program) if self.reduction else None

    @property
    def window_programs(self) -> Sequence[PackedProgram]:
        return self.passes.programs if self.passes else [self]

    def check_window_fits(self, plans: PlanSource[P], length: int) -> None:
        def smallest(each: PackedProgram) -> tuple[Program, Signature]:
            return each.program, each.signature(each.packer.units(min(length, each.least_window)))

        with plans.released():
            plans.check_fits([*map(smallest, self.window_programs)])

    def _windows(self, item: Item, longest: int, strides: Sequence[Strides]) -> Iterable[Item]:
        if item[0].length <= longest:
            return [item]
        windows = segment_table.windows(item, self.fields, longest, strides, self.row_size)
        return (window for _, window in windows)


class _Batch(NamedTuple):
    results: list[Result]
    source: Source
    rows: list[int]  # of each result
    strides: list[Strides]

    def item(self, addresses: list[int], index: int, length: int, valid: Sequence[int]) -> Item:
        source = addresses[0] + index * self.source.item_stride, *self.source[1:4], length
        outputs = zip(addresses[1:], self.strides, valid, self.rows, strict=True)
        return [
            Segment(*source, target + index * steps.target_item, 0, own, rows)
            for target, steps, own, rows in outputs
        ]


class _DenseBatch(NamedTuple):
    results: Sequence[Result]
    batch: _Batch
    items: int
    # For the whole batch in one micro-batch, but for their addresses. None if its items are cut.
    tables: Tables
    signature: Signature


class DenseCall(Invocation):
    """A batch whose items all have its length."""

    def __init__(self, packed: RaggedProgram) -> None:
        super().__init__(packed.program)
        self.packed = packed
        self._batches: Memo[ArrayMeta, _DenseBatch] = Memo()

    def check_samples(self, inputs: list[ArrayView]) -> None:
        self.packed.read_batch.check_samples(inputs[0])

    def check(self, inputs: list[ArrayView], outs: Outs) -> _DenseBatch:
        x, known = inputs[0], self._batches
        if outs:
            return self._checked(x, outs)
        return known.get(x.meta) or known.remember(x.meta, self._checked(x, ()))

    def _checked(self, x: ArrayView, outs: Outs) -> _DenseBatch:
        packed = self.packed
        source, count = packed.read_batch(x.meta), x.meta[0][0]
        if self.takes_audio and source.length <= _MOST_CHANNELS and count >= _FEWEST_FRAMES:
            raise InputError(
                f"{self.name}: the input has shape {tuple(x.meta[0])}, as (frames, channels) "
                "would, but its axes are (batch, time). Pick one channel or average them, and put "
                "a batch axis first."
            )
        packed.check_length(source.length)
        batch = packed.batch(x, source, outs)
        item = [Segment(0, *source[1:], 0, 0, rows, rows) for rows in batch.rows]
        first, *later = packed.chunks(item, batch.strides)
        units = packed.packer.units(first[0].length)
        tables = [
            segment_table.repeated(segment, units, count, strides)
            for segment, strides in zip(first, batch.strides, strict=True)
            if not later
        ]
        return _DenseBatch(batch.results, batch, count, tables, packed.signature(units * count))

    def is_whole(self, dense: _DenseBatch, capacity: int) -> bool:
        """Whether it is one micro-batch."""
        units = dense.tables[0][UNITS] if dense.tables else 0
        return 0 < units <= capacity and dense.items <= self.packed.most_items

    def dispatches(
        self, plans: PlanSource[P], dense: _DenseBatch, addresses: list[int]
    ) -> Iterator[Dispatch[P]]:
        packed, capacity = self.packed, plans.capacity(self.program)
        _, batch, count, blanks, signature = dense
        if self.is_whole(dense, capacity):
            tables = []
            for blank in blanks:
                tables.append(table := blank[:])
                table[SOURCE] += addresses[0]
                table[TARGET] = addresses[len(tables)]
            yield packed.dispatch(plans, tables, signature)
            return
        if packed.chunking:
            items = [
                batch.item(addresses, n, batch.source.length, batch.rows) for n in range(count)
            ]
            yield from packed.dispatches(plans, items, batch.strides)
            return
        padded_length = blanks[0][PADDED_LENGTH]
        step = min(capacity // padded_length, packed.most_items)
        for index in range(0, count, step or 1):
            item = batch.item(addresses, index, batch.source.length, batch.rows)
            if step:
                tables = [
                    segment_table.repeated(segment, padded_length, min(step, count - index), steps)
                    for segment, steps in zip(item, batch.strides, strict=True)
                ]
                yield packed.dispatch(plans, tables)
            else:
                yield from packed.dispatches(plans, [item], batch.strides)


class PaddedCall(Invocation):
    """A batch with a length for each item. One that is too short has no output."""

    def __init__(self, packed: RaggedProgram, lengths: list[int]) -> None:
        super().__init__(packed.program)
        self._packed, self._lengths = packed, lengths
        self.out_lengths = [output.rows_of_each(lengths) for output in packed.outputs]

    def check_samples(self, inputs: list[ArrayView]) -> None:
        self._packed.read_batch.check_samples(inputs[0], lengths=self._lengths)

    def check(self, inputs: list[ArrayView], outs: Outs) -> _Batch:
        packed, x, lengths = self._packed, inputs[0], self._lengths
        source, count = packed.read_batch(x.meta), x.meta[0][0]
        packed.check_length(
            max(packed.shortest, packed.check_lengths(lengths, count, source.length))
        )
        return packed.batch(x, source, outs)

    def dispatches(
        self, plans: PlanSource[P], batch: _Batch, addresses: list[int]
    ) -> Iterator[Dispatch[P]]:
        packed, lengths, valid = self._packed, self._lengths, self.out_lengths
        if not any(batch.rows) or not lengths:
            return
        if not all(valid[0]):
            lengths = [
                length if rows else 0 for length, rows in zip(lengths, valid[0], strict=True)
            ]
        padded_lengths = packed.packer.units_of_each(lengths)
        is_one = len(lengths) <= min(packed.most_items, MOST_SEGMENTS) and not packed.chunking
        if is_one and sum(padded_lengths) <= plans.capacity(self.program):
            firsts = batch.item(addresses, 0, 0, batch.rows)
            tables = [
                segment_table.ragged(first, lengths, own, padded_lengths, strides)
                for first, own, strides in zip(firsts, valid, batch.strides, strict=True)
            ]
            yield packed.dispatch(plans, tables)
            return
        items = [
            batch.item(addresses, index, length, own)
            for index, (length, *own) in enumerate(zip(lengths, *valid, strict=True))
        ]
        yield from packed.dispatches(plans, items, batch.strides)


class _Items(NamedTuple):
    results: Sequence[Result]  # item by item
    sources: list[Source]
    rows: list[int]  # of each result


class ListCall(Invocation):
    """Items in arrays of their own. One that is too short has empty outputs."""

    def __init__(self, packed: RaggedProgram) -> None:
        super().__init__(packed.program)
        self._packed = packed

    def input_name(self, index: int) -> str:
        return f"the item at index {index}" if index else "the input"

    def check_samples(self, inputs: list[ArrayView]) -> None:
        for index, view in enumerate(inputs):
            self._packed.read_item.check_samples(view, f"item at index {index}")

    def check(self, inputs: list[ArrayView], outs: Outs) -> _Items:
        packed, sources = self._packed, []
        for index, view in enumerate(inputs):
            if view.device != inputs[0].device:
                raise InputError(
                    f"{self.program.name}: items 0 and {index} are on different devices."
                )
            sources.append(packed.read_item(view.meta, f"item at index {index}"))
        packed.check_length(max(packed.shortest, *(source.length for source in sources)))
        rows = [output.rows(source.length) for source in sources for output in packed.outputs]
        outputs = zip(packed.outputs * len(sources), rows, strict=True)
        return _Items([output.item_result(own) for output, own in outputs], sources, rows)

    def dispatches(
        self, plans: PlanSource[P], checked: _Items, addresses: list[int]
    ) -> Iterator[Dispatch[P]]:
        (_, sources, rows), count = checked, len(self._packed.outputs)
        targets = addresses[len(sources) :]
        items = [
            [
                Segment(addresses[index], *source[1:], targets[n], 0, rows[n], rows[n])
                for n in range(index * count, (index + 1) * count)
            ]
            for index, source in enumerate(sources)
            if rows[index * count]
        ]
        return self._packed.dispatches(plans, items, self._packed.item_strides)
