"""A stretch of a file, as a file of its own."""

import io
from typing import IO, Any


def region(file: IO[bytes], start: int, size: int) -> IO[bytes]:
    """Several may share one file, and closing one leaves that file open."""
    return io.BufferedReader(_Region(file, start, size))


class _Region(io.RawIOBase):
    def __init__(self, file: IO[bytes], start: int, size: int) -> None:
        self._file = file
        self._start = start
        self._size = size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}
        self._position = min(max(origins[whence] + offset, 0), self._size)
        return self._position

    def readinto(self, buffer: Any) -> int:
        self._file.seek(self._start + self._position)
        content = self._file.read(min(len(buffer), self._size - self._position))
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)
