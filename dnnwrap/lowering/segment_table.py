"""A micro-batch is one run of a packed plan. Its table says where its items come from and go to.

The table is a `Header` and then its `PlacedSegment`s, as 64-bit integers; segment_table.cuh has the
same fields. The launches that pack and unpack are given its address in place of the caller's
tensors. Strides are in bytes.
"""

import ctypes
from array import array
from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import NamedTuple

from dnnwrap.base import dtypes
from dnnwrap.ir.window import ReceptiveField
from dnnwrap.lowering.packing import Packer

MOST_SEGMENTS = 1024
SOURCE_TYPES = dtypes.FLOATS  # a segment's `type` is an index into these


class Strides(NamedTuple):
    """What all the segments of a call share."""

    source_item: int
    target_item: int
    target_row: int
    target_column: int
    target_channel: int
    is_dense: bool  # each target is channels-last and aligned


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
    saved: int = 0  # the address of its first rows as dense float32, which a stream has kept
    saved_rows: int = 0


class Header(NamedTuple):
    segments: int
    items: int  # more than the segments where a lone one repeats, for a dense batch
    units: int
    written: int
    strides: Strides


class PlacedSegment(NamedTuple):
    segment: Segment
    start: int  # in units
    padded_length: int
    written_before: int


HEADER_WORDS = len(Header._fields) - 1 + len(Strides._fields)
SEGMENT_WORDS = len(PlacedSegment._fields) - 1 + len(Segment._fields)
ITEMS, UNITS = map(Header._fields.index, ("items", "units"))
# Where the first segment's fields lie in a table.
SOURCE, LENGTH, TARGET, VALID, POSITION, SAVED = (
    HEADER_WORDS + Segment._fields.index(name)
    for name in ("source", "length", "target", "valid", "position", "saved")
)
START, PADDED_LENGTH, WRITTEN_BEFORE = range(
    HEADER_WORDS + len(Segment._fields), HEADER_WORDS + SEGMENT_WORDS
)


def table_words(segments: int) -> int:
    return HEADER_WORDS + min(segments, MOST_SEGMENTS) * SEGMENT_WORDS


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


def tables(
    segments: Iterable[Segment], packer: Packer, capacity: int, strides: Strides
) -> Iterator["array[int]"]:
    """Fill micro-batches of at most `capacity` units in order. No segment is larger than that."""
    words: list[int] = []
    count = units = written = 0
    for segment in segments:
        padded_length = packer.units(segment.length)
        if units + padded_length > capacity or count == MOST_SEGMENTS:
            yield array("q", (count, count, units, written, *strides, *words))
            words, count, units, written = [], 0, 0, 0
        words += segment
        words += (units, padded_length, written)
        count, units, written = count + 1, units + padded_length, written + segment.written
    if count:
        yield array("q", (count, count, units, written, *strides, *words))


def windows(
    segment: Segment, field: ReceptiveField, longest: int, strides: Strides, row_size: int
) -> Iterator[Segment]:
    """Segments of at most `longest` rows that write what this one would."""
    step = (longest - field.longest_span(1)) // field.rule.stride + 1
    for done in range(0, segment.valid, step):
        valid = min(step, segment.valid - done)
        first = segment.skip + done
        start, stop = field.span(first, first + valid, segment.length)
        yield cut(segment, start, stop, row_size)._replace(
            target=segment.target + done * strides.target_row,
            skip=first - start // field.rule.stride,
            valid=valid,
            written=valid if done + valid < segment.valid else segment.written - done,
            position=segment.position + done,
        )


def cut(segment: Segment, start: int, stop: int, row_size: int) -> Segment:
    """The segment with only these rows of its source, each of `row_size` values."""
    source, type, row_stride, inner_stride, _, *outputs, saved, saved_rows = segment
    return Segment._make(
        (
            *(source + start * row_stride, type, row_stride, inner_stride, stop - start, *outputs),
            saved + start * row_size * dtypes.FLOAT32.itemsize,
            max(0, min(saved_rows, stop) - start),
        )
    )


def read(address: int) -> tuple[Header, list[PlacedSegment]]:
    """A table in host memory."""
    words = ctypes.cast(address, ctypes.POINTER(ctypes.c_int64))
    counts = len(Header._fields) - 1
    header = Header._make((*words[:counts], Strides._make(words[counts:HEADER_WORDS])))
    segments = []
    for at in range(HEADER_WORDS, table_words(header.segments), SEGMENT_WORDS):
        *fields, start, padded_length, written_before = words[at : at + SEGMENT_WORDS]
        segments.append(PlacedSegment(Segment._make(fields), start, padded_length, written_before))
    return header, segments


def items(header: Header, segments: list[PlacedSegment]) -> list[tuple[Segment, int, int]]:
    """Each item's segment, its first unit, and its number among the repeats of its segment."""
    repeats = range(header.items // header.segments)
    return [
        (segment, start + i * padded_length, i)
        for segment, start, padded_length, _ in segments
        for i in repeats
    ]
