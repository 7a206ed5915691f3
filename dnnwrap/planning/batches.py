"""Calls of a model with a time axis, whose items run packed, in as many rounds as they need."""

import sys
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from dnnwrap.arrays import Dims, Form, View
from dnnwrap.errors import InputError
from dnnwrap.graph.passes import in_passes
from dnnwrap.planning import rounds
from dnnwrap.planning.lru import Memo
from dnnwrap.planning.program import Port, Program, Signature
from dnnwrap.planning.rounds import Piece, Strides
from dnnwrap.planning.sizing import P, Plans
from dnnwrap.planning.tasks import Access
from dnnwrap.planning.work import TurnOf

_TYPES = {dtype: (index, dtype.itemsize) for index, dtype in enumerate(rounds.SOURCE_TYPES)}


class Source(NamedTuple):
    """A checked input. The fields after the first are a `Piece`'s."""

    item_stride: int
    type: int
    row_stride: int
    inner_stride: int
    length: int


class Reader:
    """Checks the forms of a port's arrays. It runs on every call, so it works little out."""

    def __init__(self, layer: str, port: Port) -> None:
        self._layer, self._port = layer, port
        self._rank, self._time = len(port.axes), port.axes.index("H")
        self._inner = max(port.axes.find("W"), port.axes.find("C"))
        self._size = port.columns or port.channels

    def __call__(self, form: Form, name: str = "") -> Source:
        dims, strides, dtype, _ = form
        inner, found = self._inner, _TYPES.get(dtype)
        if found is None or len(dims) != self._rank or (inner >= 0 and dims[inner] != self._size):
            replace(self._port, name=name or self._port.name).check(self._layer, form)
        assert found is not None
        type, size = found
        time = self._time
        return Source(
            strides[0] * size, type, strides[time] * size, strides[inner] * size, dims[time]
        )


class Packed:
    """What all the ways of calling one packed program share."""

    def __init__(self, program: Program) -> None:
        assert program.packer is not None
        self.program, self.packer, self.reach = program, program.packer, program.graph.reach()
        self.longest = program.longest
        # A norm over time has scratch for only so many. Otherwise one segment can repeat freely.
        self.most_items = rounds.MOST_SEGMENTS if program.graph.why_not_in_parts() else sys.maxsize
        source = program.ports[0]
        self.read_batch = Reader(program.name, source)
        self.read_item = Reader(program.name, source.without_batch("item"))
        self.frame = program.packed_signature(1).inputs[0].shape
        self.row_size = self.frame.columns * self.frame.channels
        *_, self._columns, self._channels = program.graph.shapes(self.frame)[program.graph.y]
        self._is_flat = len(program.output.axes) == 3
        size = program.dtype.itemsize
        self._row = (self._columns * self._channels * size, self._channels * size, size, True)
        self.item_strides = Strides(0, 0, *self._row)
        self._signatures: dict[int, Signature] = {}

    def check_length(self, length: int) -> None:
        if not self.reach.shortest <= length <= self.longest:
            unit = "samples" if self.program.ports[0].axes == "NH" else "frames"
            self.program.graph.check_size(self.frame._replace(rows=length), (unit, "frequencies"))

    def item_result(self, rows: int) -> tuple[Dims, Dims]:
        columns, channels = self._columns, self._channels
        if self._is_flat:
            return (rows, channels), (channels, 1)
        return (channels, rows, columns), (1, columns * channels, channels)

    def batch_result(
        self, x: View, source: Source, rows: int, out: View | None
    ) -> tuple[tuple[Dims, Dims], Strides]:
        dims, strides = self.item_result(rows)
        dims, step = (x.form[0][0], *dims), max(rows, 1) * self._columns * self._channels
        program, size = self.program, self.program.dtype.itemsize
        if out is None:
            return (dims, (step, *strides)), Strides(source.item_stride, step * size, *self._row)
        program.check_out(out.form, dims)
        if out.overlaps(x):
            raise InputError(f"{program.name}: out overlaps the input. Pass another array.")
        given = program.output.strides_from(out.form[1])
        is_dense = Access.of(program.output.shape_from(dims), given, out.form[3]) is Access.DENSE
        in_bytes = (source.item_stride, *(stride * size for stride in given), is_dense)
        return (dims, out.form[1]), Strides._make(in_bytes)

    def signature(self, units: int) -> Signature:
        bucket = self.packer.bucket(units)
        found = self._signatures.get(bucket)
        return found or self._signatures.setdefault(bucket, self.program.packed_signature(bucket))

    def turn(
        self, plans: Plans[P], table: "array[int]", signature: Signature | None = None
    ) -> TurnOf[P]:
        plan = plans.get(self.program, signature or self.signature(table[rounds.UNITS]))
        assert plan is not None  # no round is larger than the capacity
        address = table.buffer_info()[0]
        return plan, None, [address, address]

    def turns(
        self, plans: Plans[P], pieces: Sequence[Piece], strides: Strides
    ) -> Iterator[TurnOf[P]]:
        capacity = plans.capacity(self.program)
        longest = self.packer.longest_item(capacity) if capacity else -1
        most = max([piece.length for piece in pieces], default=0)
        fitting: Iterable[Piece] = pieces
        if most > longest:
            self.check_window_fits(plans, most)
            if self.passes:
                for piece in pieces:
                    if piece.length > longest:
                        yield from self._in_passes(plans, piece, strides)
                fitting = [piece for piece in pieces if piece.length <= longest]
            else:
                fitting = (
                    window for piece in pieces for window in self._windows(piece, longest, strides)
                )
        for table in rounds.tables(fitting, self.packer, capacity, strides):
            yield self.turn(plans, table)

    @cached_property
    def passes(self) -> list["Packed"]:
        """With a norm over all of time, what runs in turn on the windows of a long item."""
        program = self.program
        if not program.graph.why_not_in_parts():
            return []
        rest = (program.inputs, program.output, program.dtype)
        return [
            Packed(Program(program.name, graph, *rest, packed=True))
            for graph in in_passes(program.graph)
        ]

    def check_window_fits(self, plans: Plans[P], length: int) -> None:
        passes = self.passes or [self]
        plans.check_fits([(each.program, each._least_window(length)) for each in passes])

    def _least_window(self, length: int) -> Signature:
        return self.signature(self.packer.units(min(length, self.reach.longest_span(1))))

    def _windows(self, piece: Piece, longest: int, strides: Strides) -> Iterable[Piece]:
        if piece.length <= longest:
            return [piece]
        return rounds.windows(piece, self.reach, longest, strides, self.row_size)

    def _in_passes(self, plans: Plans[P], piece: Piece, strides: Strides) -> Iterator[TurnOf[P]]:
        *tallies, last = self.passes
        for tally in tallies if piece.valid else ():
            packer, rows = tally.packer, tally.reach.rule(piece.length)
            longest = packer.longest_item(plans.capacity(tally.program))
            for window in tally._windows(piece._replace(valid=rows), longest, strides):
                table = rounds.repeated(window, packer.units(window.length), 1, strides)
                yield tally.turn(plans, table)
        yield from last.turns(plans, [piece], strides)


class _DenseBatch(NamedTuple):
    results: Sequence[tuple[Dims, Dims]]
    piece: Piece  # the first item, but for its addresses
    strides: Strides
    table: "array[int]"  # likewise, for the whole batch in one round
    signature: Signature


class Dense:
    """A batch whose items all have its length."""

    def __init__(self, packed: Packed) -> None:
        self.program, self.packed = packed.program, packed
        self._batches: Memo[Form, _DenseBatch] = Memo()

    def check(self, inputs: list[View], out: View | None) -> _DenseBatch:
        x, known = inputs[0], self._batches
        if out:
            return self._checked(x, out)
        return known.get(x.form) or known.remember(x.form, self._checked(x, None))

    def _checked(self, x: View, out: View | None) -> _DenseBatch:
        packed = self.packed
        source = packed.read_batch(x.form)
        packed.check_length(source.length)
        rows, pitch = packed.reach.rule(source.length), packed.packer.units(source.length)
        result, strides = packed.batch_result(x, source, rows, out)
        piece = Piece(0, *source[1:], 0, 0, rows, rows)
        table = rounds.repeated(piece, pitch, x.form[0][0], strides)
        return _DenseBatch((result,), piece, strides, table, packed.signature(table[rounds.UNITS]))

    def turns(
        self, plans: Plans[P], batch: _DenseBatch, inputs: list[View], targets: list[int]
    ) -> Iterator[TurnOf[P]]:
        packed, capacity = self.packed, plans.capacity(self.program)
        _, first, strides, table, signature = batch
        if 0 < table[rounds.UNITS] <= capacity and table[rounds.ITEMS] <= packed.most_items:
            table = table[:]
            table[rounds.SOURCE], table[rounds.TARGET] = inputs[0].address, targets[0]
            yield packed.turn(plans, table, signature)
            return
        count, pitch = inputs[0].form[0][0], table[rounds.PITCH]
        step = min(capacity // pitch, packed.most_items)
        for item in range(0, count, step or 1):
            piece = first._replace(
                source=inputs[0].address + item * strides.source_item,
                target=targets[0] + item * strides.target_item,
            )
            if step:
                table = rounds.repeated(piece, pitch, min(step, count - item), strides)
                yield packed.turn(plans, table)
            else:
                yield from packed.turns(plans, [piece], strides)


class _PaddedBatch(NamedTuple):
    results: Sequence[tuple[Dims, Dims]]
    source: Source
    rows: int  # of the result
    strides: Strides


class Padded:
    """A batch with a length for each item. One that is too short has no output."""

    def __init__(self, packed: Packed, lengths: list[int]) -> None:
        self.program, self._packed, self._lengths = packed.program, packed, lengths
        self.out_lengths = packed.reach.outputs_of_each(lengths)

    def check(self, inputs: list[View], out: View | None) -> _PaddedBatch:
        packed, x, lengths = self._packed, inputs[0], self._lengths
        source, count = packed.read_batch(x.form), x.form[0][0]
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
        packed.check_length(max(packed.reach.shortest, longest))
        rows = packed.reach.outputs(source.length)
        result, strides = packed.batch_result(x, source, rows, out)
        return _PaddedBatch((result,), source, rows, strides)

    def turns(
        self, plans: Plans[P], batch: _PaddedBatch, inputs: list[View], targets: list[int]
    ) -> Iterator[TurnOf[P]]:
        packed, (_, source, rows, strides), valid = self._packed, batch, self.out_lengths
        if not rows or not valid:
            return
        first = Piece(inputs[0].address, *source[1:], targets[0], 0, 0, rows)
        lengths = self._lengths
        if not all(valid):
            lengths = [length if some else 0 for length, some in zip(lengths, valid, strict=True)]
        pitches = packed.packer.units_of_each(lengths)
        if sum(pitches) <= plans.capacity(self.program) and len(valid) <= rounds.MOST_SEGMENTS:
            table = rounds.ragged(first, lengths, valid, pitches, strides)
            yield packed.turn(plans, table)
            return
        pieces = [
            first._replace(
                source=first.source + item * strides.source_item,
                target=first.target + item * strides.target_item,
                length=lengths[item],
                valid=valid[item],
            )
            for item in range(len(valid))
        ]
        yield from packed.turns(plans, pieces, strides)


class _Items(NamedTuple):
    results: Sequence[tuple[Dims, Dims]]
    sources: list[Source]
    rows: list[int]


class Listed:
    """Items in arrays of their own. One that is too short has an empty output."""

    def __init__(self, packed: Packed) -> None:
        self.program, self._packed = packed.program, packed

    def check(self, inputs: list[View], out: View | None) -> _Items:
        packed, sources = self._packed, []
        for index, view in enumerate(inputs):
            if view.device != inputs[0].device:
                raise InputError(
                    f"{self.program.name}: items 0 and {index} are on different devices."
                )
            sources.append(packed.read_item(view.form, f"item at index {index}"))
        packed.check_length(max(packed.reach.shortest, *(source.length for source in sources)))
        rows = [packed.reach.outputs(source.length) for source in sources]
        return _Items(list(map(packed.item_result, rows)), sources, rows)

    def turns(
        self, plans: Plans[P], items: _Items, inputs: list[View], targets: list[int]
    ) -> Iterator[TurnOf[P]]:
        pieces = [
            Piece(view.address, *source[1:], target, 0, rows, rows)
            for view, source, target, rows in zip(
                inputs, items.sources, targets, items.rows, strict=True
            )
            if rows
        ]
        return self._packed.turns(plans, pieces, self._packed.item_strides)
