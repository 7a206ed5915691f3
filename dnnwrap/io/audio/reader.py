"""One file of audio or of saved features, open to give a model's inputs."""

import io
import os
import re
import shutil
import stat
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import lru_cache
from pathlib import Path
from typing import IO, Any, BinaryIO, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from dnnwrap.base.errors import Error, InputError
from dnnwrap.io import faults, npy
from dnnwrap.io.audio import decoders
from dnnwrap.io.audio.blocks import DEFAULT_RATE
from dnnwrap.io.audio.channels import Channel
from dnnwrap.io.audio.recording import Recording, Segment
from dnnwrap.io.audio.samples import Samples
from dnnwrap.io.audio.search import occurrences
from dnnwrap.io.checkpoints.regions import region
from dnnwrap.nn.interface import Interface

_NEXT_WAV, _NEXT_WAV_BYTES = re.compile(rb" RIFF....WAVE", re.DOTALL), 13  # after its id
_PLAIN_FILES = (io.BufferedReader, io.BufferedRandom, io.BytesIO)
_MOST_OF_A_PIPE = 64 << 20  # bytes in memory. More go to a temporary file.


class Item(NamedTuple):
    """An input without a batch axis."""

    array: NDArray[Any]
    is_audio: bool = False  # samples at `Interface.sample_rate`, or else the model's own input
    warnings: Sequence[str] = ()  # as text, since it may be read in another process


class Source(NamedTuple):
    """Where a recording or a .npy file is."""

    path: str
    start: int | None = None  # the byte at which a WAV file begins within an archive
    rate: int | None = None  # to which a Kaldi pipe would convert it
    most_channels: int | None = None  # that a Kaldi pipe's mix is the average of

    def is_read_in_order(self) -> bool:
        """Whether a segment can be reached only by decoding all that is before it."""
        try:
            with Path(self.path).open("rb") as file:
                return bool(self.rate) or (self.start is None and decoders.is_compressed(file))
        except OSError:  # reading it will say why
            return False


class Reader(ExitStack):
    """It opens its source when that is first needed."""

    def __init__(self, source: Source | IO[bytes] | Samples) -> None:
        super().__init__()
        self._source = source
        self._content: Recording | BinaryIO | InputError | None = None  # a .npy file stays a file

    def read(
        self, interface: Interface, segment: Segment, channel: Channel | None, is_last: bool = True
    ) -> Item:
        """Without a channel, the model's own is taken."""
        with _blaming_the_file():
            content, features = self._opened(), interface.features
            if not isinstance(content, Recording):
                return Item(_saved(content, interface, segment, channel))
            if features is None:
                raise InputError(
                    "it is not a .npy file, and the model's file names no audio features. Save "
                    "the features as .npy, or add a `features` key."
                )
            channel = features.channel if channel is None else channel
            samples, warnings = content.read(
                segment, channel, features.resampler, interface.sample_rate, is_last
            )
        return Item(samples, True, warnings)

    def _opened(self) -> Recording | BinaryIO:
        if self._content is None:
            try:
                with _blaming_the_file():
                    self._content = self._open()
            except InputError as error:  # or each of its segments would open it again
                self._content = error
        if isinstance(self._content, InputError):
            raise self._content.with_traceback(None)
        return self._content

    def _open(self) -> Recording | BinaryIO:
        source = self._source
        if isinstance(source, Samples):
            return Recording(source)
        if isinstance(source, Source):
            file = self._rest_of(self.enter_context(Path(source.path).open("rb")))  # noqa: SIM115
            file = file if source.start is None else _archived(file, source.start)
        else:
            file, source = self._rest_of(source), Source("")
        if file.read(len(np.lib.format.MAGIC_PREFIX)) == np.lib.format.MAGIC_PREFIX:
            return file
        decoder = decoders.open_decoder(self, file)
        if decoder.channels > (source.most_channels or decoder.channels):
            raise InputError(
                f"its command mixes {decoder.channels} channels by weights that dnnwrap does not "
                "follow. Pick one channel, or save the command's output."
            )
        return self.enter_context(closing(Recording(decoder, source.rate)))

    def _rest_of(self, file: Any) -> BinaryIO:
        """From where it stands. Any but a plain file is copied: its seeks may fail or crawl."""
        with faults.reading("it"):
            if getattr(file, "closed", False) or not isinstance(file.read(0), bytes):
                raise InputError("the file gives no bytes. Pass one that is open, with 'rb'.")
            if type(file) not in _PLAIN_FILES or not file.seekable():
                copy = self.enter_context(tempfile.SpooledTemporaryFile(_MOST_OF_A_PIPE))  # noqa: SIM115
                shutil.copyfileobj(file, copy)
                copy.seek(0)
                return cast(BinaryIO, copy)
        if not (start := file.tell()):
            return file
        if not (size := file.seek(0, io.SEEK_END) - start):
            raise InputError("the file stands at its end. Call seek(0) on it first.")
        return cast(BinaryIO, region(file, start, size))


def is_changed_by(
    source: Source, channel: Channel, resampler: str, rate: int = DEFAULT_RATE
) -> bool:
    """Whether these give other samples than the average and soxr do. Only a header is read."""
    try:
        status = os.stat(source.path)  # noqa: PTH116 (Path is slow, and this runs for each line)
    except OSError:
        return True
    version = status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns
    if not stat.S_ISREG(status.st_mode):
        return True
    return _is_changed_by(source, version, channel, resampler, rate)


@lru_cache(1 << 14)  # each of a recording's segments asks
def _is_changed_by(
    source: Source, version: object, channel: Channel, resampler: str, rate: int
) -> bool:
    try:
        with Reader(source) as reader:
            content = reader._opened()
            if not isinstance(content, Recording):
                return False
            return content.is_changed_by(channel, resampler, rate)
    except InputError:  # reading it will say why
        return True


@contextmanager
def _blaming_the_file() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot read it: {error.strerror or error}.") from None
    except ImportError as error:  # as when there is no memory to map it into
        raise Error(f"cannot load an audio library: {error}. Run dnnwrap doctor.") from None


def archived_size(file: BinaryIO, start: int) -> int:
    """Of the WAV file that begins at that byte of an archive."""
    end = file.seek(0, io.SEEK_END)
    if start >= end:
        raise InputError(
            f"the archive has only {end} bytes, so nothing starts at byte {start}. Copy it again, "
            "or write its wav.scp again."
        )
    file.seek(start)
    head = file.read(8)
    if not head.startswith(b"RIFF"):
        raise InputError(
            f"no WAV file starts at byte {start}, and nothing else is read from an archive. Give "
            "the audio's wav.scp, or save each item as a file."
        )
    return min(len(head) + int.from_bytes(head[4:], "little"), end - start)


def _archived(file: BinaryIO, start: int) -> BinaryIO:
    size = archived_size(file, start)
    # One that was cut short, or written to a pipe, would pass the next ones off as its samples.
    for found in occurrences(file, _NEXT_WAV, _NEXT_WAV_BYTES, start, start + size):
        raise InputError(
            f"its header gives a length that runs past byte {found + 1}, where the next WAV file "
            "starts. Write the archive again, from whole files and not pipes."
        )
    return cast(BinaryIO, region(file, start, size))


def _saved(
    file: BinaryIO, interface: Interface, segment: Segment, channel: Channel | None
) -> NDArray[Any]:
    if segment.offset or segment.end:
        raise InputError("a segment is in seconds, but it is a .npy file. Cut the array.")
    if isinstance(channel, int):
        raise InputError("a channel is chosen, but it is a .npy file. Choose one only for audio.")
    size = file.seek(0, io.SEEK_END)
    file.seek(0)
    with faults.reading("it"):
        item = npy.read(file, size)
    names = interface.source.axis_names[1:]
    if item.ndim != len(names):
        raise InputError(
            f"its array has shape {item.shape}, but must be one item without a batch axis: "
            f"({', '.join(names)})."
        )
    return item
