"""A micro-batch is one run of a packed plan. Its table says where its items come from and go to.

The table is a `Header` and then its `PlacedSegment`s, as 64-bit integers; segment_table.cuh has the
same fields. The launches that pack and unpack are given its address in place of the caller's
tensors. Strides are in bytes.

Where a lone segment repeats for streams whose states do not follow each other, the number of each
one's slot follows that segment.
"""

import ctypes
from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dnnwrap.base import dtypes
from dnnwrap.ir.receptive_field import ReceptiveField, joint_span, longest_span
from dnnwrap.lowering.packing import Packer

MOST_SEGMENTS = 1024
# A segment's `type` is an index into these. The last is audio, and is scaled to ±1 as it is read.
SOURCE_TYPES = (*dtypes.FLOATS, dtypes.INT16)


class Strides(NamedTuple):
    """What all the segments of a call share."""

    source_item: int
    target_item: int
    target_row: int
    target_column: int
    target_channel: int
    is_dense: bool  # each target is channels-last and aligned
    saved_item: int = 0
    has_slots: bool = False


class Segment(NamedTuple):
    """An item or a window of one: rows that run as an input by themselves."""

    source: int  # the address of its row 0, even where that row is saved state
    type: int
    row_stride: int
    inner_stride: int  # along its frequencies or its channels
    length: int
    target: int
    skip: int  # outputs that are dropped before the first that goes to the target
    valid: int  # outputs that go there
    written: int  # rows of the target; those past the valid ones become zero
    position: int = 0  # of the first valid output in the whole item
    saved: int = 0  # the address of its stream's state
    saved_rows: int = (
        0  # its first, as dense float32 there. With no such address, they read as zero.
    )
    silent_rows: int = 0  # its last, which the source lacks and which read as zero
    received: int = 0  # the frames that its stream had before it, less any whole units


class Header(NamedTuple):
    segments: int
    items: int  # more than the segments where a lone one repeats, for a dense batch
    units: int
    written: int
    strides: Strides
    slots: Sequence[int] = ()  # which lie after the segment


class PlacedSegment(NamedTuple):
    segment: Segment
    start: int  # in units
    padded_length: int
    written_before: int


_COUNTS = Header._fields.index("strides")
HEADER_WORDS = _COUNTS + len(Strides._fields)
SEGMENT_WORDS = len(PlacedSegment._fields) - 1 + len(Segment._fields)
LONE_WORDS = HEADER_WORDS + SEGMENT_WORDS  # which a launch's own argument holds
# Placed segments as a structured array, in which many are filled in at once.
RECORD = np.dtype([(name, np.int64) for name in (*Segment._fields, *PlacedSegment._fields[1:])])
_WHOLE = np.dtype((np.void, RECORD.itemsize))  # NumPy would copy a record field by field
ITEMS, UNITS = map(Header._fields.index, ("items", "units"))
_SAVED_ITEM, _HAS_SLOTS = (_COUNTS + Strides._fields.index(n) for n in ("saved_item", "has_slots"))
_HeaderWords = ctypes.c_int64 * HEADER_WORDS
# Where the first segment's fields lie in a table.
SOURCE, LENGTH, TARGET, VALID, POSITION, SAVED = (
    HEADER_WORDS + Segment._fields.index(name)
    for name in ("source", "length", "target", "valid", "position", "saved")
)
START, PADDED_LENGTH, WRITTEN_BEFORE = range(HEADER_WORDS + len(Segment._fields), LONE_WORDS)


def table_words(segments: int) -> int:
    return HEADER_WORDS + min(segments, MOST_SEGMENTS) * SEGMENT_WORDS


def words_past_first(address: int) -> int:
    """Of a table in host memory, those that a launch's own argument does not hold."""
    header = _HeaderWords.from_address(address)
    words: int = header[ITEMS] if header[_HAS_SLOTS] else (header[0] - 1) * SEGMENT_WORDS
    return words


def repeated(segment: Segment, padded_length: int, count: int, strides: Strides) -> "array[int]":
    """The table of `count` items like `segment`."""
    return array(
        "q",
        (
            1,
            count,
            count * padded_length,
            count * segment.written,
            *strides,
            *segment,
            0,
            padded_length,
            0,
        ),
    )


def in_slots(table: "array[int]", state: int, slots: slice | NDArray[np.int64]) -> "array[int]":
    """A copy of a repeated segment's table, for streams in these slots of a pool's state."""
    table = table[:]
    if isinstance(slots, slice):
        table[SAVED] = state + slots.start * table[_SAVED_ITEM]
    else:
        table[SAVED], table[_HAS_SLOTS] = state, True
        table.frombytes(slots.tobytes())
    return table


def ragged(
    first: Segment,
    lengths: list[int],
    valid: list[int],
    padded_lengths: list[int],
    strides: Strides,
) -> "array[int]":
    """The table of a padded batch. Filling it by columns is far quicker than by segments."""
    count, starts = len(lengths), [0, *accumulate(padded_lengths)]
    table = array("q", (count, count, starts.pop(), count * first.written, *strides))
    table += array("q", (*first, 0, 0, 0)) * count
    for at, column in (
        (LENGTH, lengths),
        (VALID, valid),
        (START, starts),
        (PADDED_LENGTH, padded_lengths),
    ):
        table[at::SEGMENT_WORDS] = array("q", column)
    for at, start, step in (
        (SOURCE, first.source, strides.source_item),
        (TARGET, first.target, strides.target_item),
        (WRITTEN_BEFORE, 0, first.written),
    ):
        if step:
            table[at::SEGMENT_WORDS] = array("q", range(start, start + count * step, step))
    return table


def copied(records: NDArray[Any]) -> NDArray[Any]:
    return records.view(_WHOLE).copy().view(RECORD)


def of_records(records: NDArray[Any], strides: Strides) -> NDArray[np.int64]:
    """The table of these segments, end to end."""
    count = len(records)
    table = np.empty(table_words(count), np.int64)
    own = table[HEADER_WORDS:].view(RECORD)
    own.view(_WHOLE)[...] = records.view(_WHOLE)
    units, written = records["padded_length"].cumsum(), records["written"].cumsum()
    own["start"], own["written_before"] = (
        units - records["padded_length"],
        written - records["written"],
    )
    table[:HEADER_WORDS] = count, count, units[-1], written[-1], *strides
    return table


def tables(
    items: Iterable[Sequence[Segment]],
    packer: Packer,
    capacity: int,
    most_items: int,
    strides: Sequence[Strides],
) -> Iterator[list["array[int]"]]:
    """Fill micro-batches of at most `capacity` units in order. No item is larger than that.

    An item has a segment for each output, and a micro-batch a table for each.
    """
    batch: list[tuple[Sequence[Segment], int, int]] = []
    units, most_items = 0, min(most_items, MOST_SEGMENTS)

    def table(output: int) -> "array[int]":
        words, written = list[int](), 0
        for segments, start, padded_length in batch:
            words += segments[output]
            words += (start, padded_length, written)
            written += segments[output].written
        return array("q", (len(batch), len(batch), units, written, *strides[output], *words))

    for segments in items:
        padded_length = packer.units(segments[0].length)
        if units + padded_length > capacity or len(batch) == most_items:
            yield list(map(table, range(len(strides))))
            batch, units = [], 0
        batch.append((segments, units, padded_length))
        units += padded_length
    if batch:
        yield list(map(table, range(len(strides))))


def windows(
    segments: Sequence[Segment],
    fields: Sequence[ReceptiveField],
    longest: int,
    strides: Sequence[Strides],
    row_size: int,
) -> Iterator[tuple[int, list[Segment]]]:
    """Items of at most `longest` rows that write what this one would, each with where it starts."""
    if not any(segment.valid for segment in segments):
        yield 0, list(segments)  # which only clears its targets
    step = (longest - longest_span(fields)) // fields[0].unit + 1
    wanted = [(s, field.alignment) for s, field in zip(segments, fields, strict=True) if s.valid]
    end = max((-(-(s.skip + s.valid) // alignment) for s, alignment in wanted), default=0)
    for unit in range(min((s.skip // alignment for s, alignment in wanted), default=0), end, step):
        rows = [
            range(
                max(s.skip, unit * f.alignment), min(s.skip + s.valid, (unit + step) * f.alignment)
            )
            for s, f in zip(segments, fields, strict=True)
        ]
        if not (needed := [(field, own) for field, own in zip(fields, rows, strict=True) if own]):
            continue
        start, stop = joint_span(needed, segments[0].length)
        window = []
        for segment, field, own, steps in zip(segments, fields, rows, strides, strict=True):
            done = min(own.start - segment.skip, segment.valid)
            window.append(
                cut(segment, start, stop, row_size)._replace(
                    target=segment.target + done * steps.target_row,
                    skip=own.start - field.first_output(start) if own else 0,
                    valid=len(own),
                    written=len(own) if unit + step < end else segment.written - done,
                    position=segment.position + done,
                )
            )
        yield start, window


def cut(segment: Segment, start: int, stop: int, row_size: int) -> Segment:
    """The segment with only these rows of its source, each of `row_size` values."""
    source, type, row_stride, inner_stride, length, *outputs, saved, saved_rows, silent, _ = segment
    return Segment._make(
        (
            *(source + start * row_stride, type, row_stride, inner_stride, stop - start, *outputs),
            saved and saved + start * row_size * dtypes.FLOAT32.itemsize,
            max(0, min(saved_rows, stop) - start),
            max(0, stop - max(length - silent, start)),
            segment.received,
        )
    )


def read(address: int) -> tuple[Header, list[PlacedSegment]]:
    """A table in host memory."""
    words = ctypes.cast(address, ctypes.POINTER(ctypes.c_int64))
    strides, end = Strides._make(words[_COUNTS:HEADER_WORDS]), LONE_WORDS
    slots = words[end : end + words[ITEMS] * strides.has_slots]
    header = Header._make((*words[:_COUNTS], strides, slots))
    segments = []
    for at in range(HEADER_WORDS, table_words(header.segments), SEGMENT_WORDS):
        *fields, start, padded_length, written_before = words[at : at + SEGMENT_WORDS]
        segments.append(PlacedSegment(Segment._make(fields), start, padded_length, written_before))
    return header, segments


def items(header: Header, segments: list[PlacedSegment]) -> list[tuple[Segment, int, int]]:
    """Each item's segment, its first unit, and its number among the repeats of its segment."""
    repeats, step = range(header.items // header.segments), header.strides.saved_item
    slots = header.slots or repeats
    return [
        (
            segment._replace(saved=segment.saved + slots[i] * step) if step else segment,
            start + i * padded_length,
            i,
        )
        for segment, start, padded_length, _ in segments
        for i in repeats
    ]
