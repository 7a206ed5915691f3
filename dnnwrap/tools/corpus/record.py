"""The record of what made each result in a folder. It is a stored format: see docs/formats.md."""

import fcntl
import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from dnnwrap.base.errors import InputError

NAME = ".dnnwrap.jsonl"
FORMAT = 1


class Line(NamedTuple):
    result: str
    model: str
    input: str
    size: int
    mtime_ns: int


def digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:32]


class Record:
    """Lines are only appended, each after its result, so a kill can lose work but never lie."""

    def __init__(self, out: Path) -> None:
        self._path = out / NAME
        with self._blamed():
            flags = os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW
            self._file = os.open(self._path, flags, 0o666)
        self._lock(fcntl.LOCK_SH)

    def close(self) -> None:
        os.close(self._file)

    def lines(self) -> Iterator[Line]:
        text = b"\n"
        with self._blamed(), open(self._file, "rb", closefd=False) as file:
            for text in file:
                if line := self._parsed(text):
                    yield line
            if not text.endswith(b"\n"):  # or the next line would be lost with it
                os.write(self._file, b"\n")

    def add(self, line: Line) -> None:
        with self._blamed():
            # In one write, so that the lines of several runs do not mix.
            os.write(self._file, f"{json.dumps({'format': FORMAT, **line._asdict()})}\n".encode())

    @contextmanager
    def alone(self) -> Iterator[bool]:
        """Whether no other run uses the folder. If so, none starts within the block."""
        try:
            yield self._lock(fcntl.LOCK_EX | fcntl.LOCK_NB)
        finally:
            self._lock(fcntl.LOCK_SH)

    def _lock(self, kind: int) -> bool:
        with suppress(OSError):  # some file systems have no locks
            try:
                fcntl.flock(self._file, kind)
            except BlockingIOError:
                return False
        return True

    def _parsed(self, text: bytes) -> Line | None:
        """A damaged line costs only the making of its result again."""
        try:
            fields = json.loads(text)
            version = fields["format"]
            if version <= FORMAT:
                line = Line(*(fields[name] for name in Line._fields))
                return line if [*map(type, line)] == [str, str, str, int, int] else None
        except (ValueError, TypeError, KeyError, RecursionError):
            return None
        raise InputError(
            f"{self._path} has format {version}, but this dnnwrap reads format {FORMAT}. Upgrade "
            "dnnwrap, or delete the file to make every result again."
        )

    @contextmanager
    def _blamed(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(f"cannot write {self._path}: {error.strerror}.") from None
