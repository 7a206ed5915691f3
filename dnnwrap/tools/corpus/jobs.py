"""One utterance's work, and what became of it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Literal, NamedTuple

from dnnwrap.io.audio.channels import Channel
from dnnwrap.io.audio.reader import Source
from dnnwrap.io.audio.recording import Segment

Stamp = tuple[int, int]  # a result's size, and the time of its last change
Shapes = tuple[int, ...] | dict[str, tuple[int, ...]]  # by name where there are several outputs


class Job(NamedTuple):
    label: str
    name: str  # of its result, below OUT
    source: Source  # with an absolute path
    segment: Segment
    channel: Channel | None  # None for the model's own
    size: int | None  # None for a pipe, which only this process can read
    digest: str  # changes when the file or the segment does
    rank: int = 0  # over 0 for a video or an unusual format that was found in a folder


def passes(jobs: Iterable[Job]) -> Iterator[list[Job]]:
    """Each job alone, but for neighbouring segments that one pass over a recording must give."""
    for source, run in groupby(jobs, lambda job: job.segment.offset is not None and job.source):
        if source and source.is_read_in_order():
            yield list(run)
        else:
            yield from ([job] for job in run)


class Done(NamedTuple):
    job: Job
    error: str | None
    shape: Shapes = ()
    stamp: Stamp = (0, 0)
    warnings: Sequence[str] = ()


@dataclass(frozen=True)
class Outcome:
    """What became of one input."""

    input: str
    status: Literal["written", "kept", "failed"]
    path: Path | None = None  # of its result
    shape: Shapes | None = None  # where it was written
    error: str | None = None
