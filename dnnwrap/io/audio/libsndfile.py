"""Uncompressed containers, through libsndfile."""

import io
import re
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, BinaryIO

from dnnwrap.base.errors import InputError
from dnnwrap.io.audio.blocks import BLOCK_FRAMES, Block, check_size

# libsndfile reads what there is of a file, and only its log tells of the rest.
_SHORTFALL = re.compile(
    r"^ *(?:data|SSND|Data Size|riff|Riff size) +: (\d+) \(should be (\d+)\)", re.MULTILINE
)
_SPHERE_COUNT = re.compile(rb"NIST_1A\n.*\nsample_count -i (\d{1,18})", re.DOTALL)
_CHUNK = re.compile(rb"\0?([ -~]{4})(....)", re.DOTALL)  # after a byte that pads the last
_TAG = re.compile(rb"\0?(ID3|APET)")
_MOST_CHUNKS = 1000
_PLACEHOLDER = 0x7F00_0000  # a program that writes to a pipe claims at least this many bytes
_SLACK = 1024  # some count their header among the samples


class Libsndfile:
    def __init__(self, owner: ExitStack, file: BinaryIO, head: bytes) -> None:
        self._file, self._owner = _Nameless(file), owner
        self.warnings = _surplus(file, head)
        self._sound = sound = self._open()
        self.rate, self.channels = sound.samplerate, sound.channels
        self.can_seek = sound.seekable()  # not in GSM, for one
        self._is_at_start = True
        check_size(self.rate, sound.frames)
        _check_whole(sound, head)

    def blocks(self, start: int, target: int) -> Generator[Block, None, None]:
        check_size(self.rate, self._sound.frames, target)
        start = min(start, self._sound.frames) if self.can_seek else 0
        if not self.can_seek and not self._is_at_start:
            self._sound.close()
            self._sound = self._open()
        self._is_at_start = False
        with _blamed():
            if self.can_seek and start != self._sound.tell():
                self._sound.seek(start)
            dtype = "int16" if self._sound.subtype == "PCM_16" else "float32"
            while len(samples := self._sound.read(BLOCK_FRAMES, dtype, always_2d=True)):
                yield Block(samples, self.rate, start)
                start += len(samples)
            yield Block(samples, self.rate, start)  # it tells the length to a read past the end

    def _open(self) -> Any:
        import soundfile

        self._file.seek(0)
        with _blamed():
            return self._owner.enter_context(soundfile.SoundFile(self._file))


@contextmanager
def _blamed() -> Iterator[None]:
    import soundfile

    try:
        yield
    except soundfile.LibsndfileError as error:
        raise InputError(
            f"libsndfile cannot read it: {error.error_string} Copy it again, or convert it to FLAC."
        ) from None


def _check_whole(sound: Any, head: bytes) -> None:
    if match := _SHORTFALL.search(sound.extra_info):
        claimed, held, unit = int(match[1]), int(match[2]), "bytes of samples"
    elif count := _SPHERE_COUNT.match(head):
        claimed, held, unit = int(count[1]), sound.frames, "samples"
        if claimed == held * sound.channels:  # some corpora count all channels together
            return
    else:
        return
    if held + _SLACK < claimed < _PLACEHOLDER:
        raise InputError(
            f"it is cut short: its header gives {claimed} {unit}, but it holds {held}. Copy it "
            "again, or encode it again to keep what is there."
        )


def _surplus(file: BinaryIO, head: bytes) -> list[str]:
    """Decoders ignore what follows the length that a WAV header gives."""
    if not head.startswith(b"RIFF"):
        return []
    size, at = file.seek(0, io.SEEK_END), 12
    for _ in range(_MOST_CHUNKS):
        file.seek(at)
        following = file.read(9)
        if not (chunk := _CHUNK.match(following)):
            break
        if chunk[1] == b"RIFF":
            raise InputError(
                f"another WAV file starts at byte {at}, as if by cat. Join them with sox instead."
            )
        end = at + chunk.end() + int.from_bytes(chunk[2], "little")
        if end > size and chunk[1] != b"data":  # samples that only look like a chunk
            break
        at = min(end, size)
    if (count := size - at) <= _SLACK or _TAG.match(following):
        return []
    return [
        f"{count} bytes follow the end that its header gives, and may be audio that is not read. "
        "If so, convert it with `sox --ignore-length`."
    ]


class _Nameless:
    """soundfile would take its format from a name like "a.raw"."""

    def __init__(self, file: Any) -> None:
        self.seek, self.tell, self.readinto = file.seek, file.tell, file.readinto
