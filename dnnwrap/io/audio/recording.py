"""An open recording, whose segments cost one pass if they are read in the order of their starts."""

import sys
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dnnwrap.base.errors import InputError
from dnnwrap.io.audio.blocks import Block, Decoder, check_size
from dnnwrap.io.audio.channels import AVERAGE, Channel, Downmix
from dnnwrap.io.audio.resampling import resampled

DEFAULT_READING: tuple[Channel, str] = AVERAGE, "soxr"  # a channel and a resampler

_ROUNDING = 0.1  # seconds, by which a manifest's duration may fall short of the whole file's
_OVERSHOOT = 0.5  # seconds that a segment may pass the end by, as in Kaldi
_MOST_KEPT = 64 << 20  # bytes, for a next segment that overlaps this one


class Segment(NamedTuple):
    """In seconds, as a toolkit gives it: with a duration, an end or neither."""

    offset: float | None = None
    duration: float | None = None
    end: float | None = None
    is_rounded: bool = False  # to the nearest sample, and not down

    def frames(self, rate: int) -> tuple[int, int]:
        def frame(seconds: float) -> int:
            return int(seconds * rate + self.is_rounded / 2)

        start = frame(self.offset or 0)
        if self.duration is not None:
            return start, start + frame(self.duration)
        return start, sys.maxsize if self.end is None else frame(self.end)


class Recording:
    def __init__(self, decoder: Decoder, rate: int | None = None) -> None:
        """`rate` is one that a Kaldi pipe would convert it to, before anything else is done."""
        self._decoder, self._rate = decoder, rate or decoder.rate
        self._is_converted = self._rate != decoder.rate
        self._can_seek = decoder.can_seek and not self._is_converted
        self._kept: deque[Block] = deque()  # the last that `_rest` gave
        self._kept_bytes = 0
        self._rest: Generator[Block, None, None] | None = None
        self._failure: InputError | None = None  # with which `_rest` ended

    def close(self) -> None:
        if self._rest:
            self._rest.close()

    def is_changed_by(self, channel: Channel, resampler: str, target: int) -> bool:
        """Whether these give other samples than the average and soxr do, at the rate `target`."""
        is_average = channel == AVERAGE or (channel, self._decoder.channels) == (0, 1)
        return not is_average or (resampler != "soxr" and self._rate != target)

    def read(
        self, segment: Segment, channel: Channel, resampler: str, target: int, is_last: bool
    ) -> tuple[NDArray[Any], list[str]]:
        """Samples at the rate `target`, and warnings. They are int16 where nothing changed them."""
        downmix, warnings = Downmix(channel), list[str]()
        most_kept = 0 if is_last else _MOST_KEPT
        blocks = _cut(self._blocks(segment, target, most_kept), segment, warnings)
        content = bytearray()  # which grows in place, where joining blocks would hold them twice
        for rate, run in groupby(blocks, attrgetter("rate")):
            for piece in resampled((downmix(b.sound()) for b in run), rate, target, resampler):
                content += np.ascontiguousarray(piece).data
                dtype = piece.dtype  # a decoder that gives int16 has one rate
        warnings += [*self._decoder.warnings, *downmix.warnings()]
        if content:
            return np.frombuffer(content, dtype), warnings
        if segment.offset:
            raise InputError("it holds no samples at that offset. Check the offset and the length.")
        raise InputError("it holds no samples that can be decoded. Encode it again.")

    def _blocks(self, segment: Segment, target: int, most_kept: int) -> Iterator[Block]:
        """From the segment's start, or before."""
        kept = self._kept
        if self._can_seek or not kept or segment.frames(kept[0].rate)[0] < kept[0].start:
            self.close()
            kept.clear()
            start = segment.frames(self._rate)[0] if self._can_seek else 0
            self._rest = self._decoded(start, target)
            self._kept_bytes, self._failure = 0, None
        assert self._rest
        self._forget(segment, _MOST_KEPT)
        yield from tuple(kept)
        try:
            for block in self._rest:
                kept.append(block)
                self._kept_bytes += block.samples.nbytes
                self._forget(segment, 0 if self._can_seek else most_kept)
                yield block
        except InputError as error:
            self._failure = error
        if self._failure:
            raise self._failure.with_traceback(None)

    def _forget(self, segment: Segment, most_kept: int) -> None:
        kept = self._kept
        while len(kept) > 1 and (
            self._kept_bytes > most_kept or kept[0].stop <= segment.frames(kept[0].rate)[0]
        ):
            self._kept_bytes -= kept.popleft().samples.nbytes

    def _decoded(self, start: int, target: int) -> Generator[Block, None, None]:
        blocks = self._decoder.blocks(start, target)
        if not self._is_converted:
            yield from blocks
            return
        for (rate, _), run in groupby(blocks, lambda each: (each.rate, each.samples.shape[1])):
            for samples in resampled((each.sound() for each in run), rate, self._rate, "soxr"):
                check_size(self._rate, start + len(samples), target)
                # A pipe gives 16 bits, whose noise is all that log mel bins see in an empty band.
                rounded = np.round(samples * 32768).clip(-32768, 32767) / 32768
                yield Block(rounded.astype(np.float32, copy=False), self._rate, start)
                start += len(samples)


def _cut(blocks: Iterable[Block], segment: Segment, warnings: list[str]) -> Iterator[Block]:
    # A duration with no offset is mostly the whole file's, rounded: a short remainder stays.
    slack = _ROUNDING if segment.offset is None else 0
    remainder, seconds = [], None
    for block in blocks:
        start, stop = (max(each - block.start, 0) for each in segment.frames(block.rate))
        if len(samples := block.samples[start:stop]):
            yield block._replace(samples=samples)
        if block.stop >= segment.frames(block.rate)[1] + slack * block.rate:
            return
        if len(samples := block.samples[stop:]):
            remainder.append(block._replace(samples=samples))
        seconds = block.stop / block.rate
    yield from remainder
    if seconds is None:
        return
    if segment.offset and segment.offset >= seconds:
        raise InputError(
            f"the offset is {segment.offset:g} s, but it lasts only {seconds:g} s. Give offsets "
            "in seconds."
        )
    end = segment.end or (segment.duration and (segment.offset or 0) + segment.duration)
    if end and end > seconds + _OVERSHOOT:
        warnings.append(
            f"the segment ends at {end:g} s, but the recording at {seconds:g} s, where it is cut "
            "off. Check that the recording is whole."
        )
