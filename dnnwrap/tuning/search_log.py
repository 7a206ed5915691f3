"""The log of a search's trials, as JSON Lines. docs/formats.md gives its format."""

import fcntl
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from dnnwrap.base.errors import InputError
from dnnwrap.base.settings import Settings
from dnnwrap.tuning.store import Store

FORMAT = 1
PART_BYTES = 8 << 20  # of the default log, which keeps two parts
OK, WRONG, FAILED = "ok", "wrong", "failed"

_OPENING = f'{{"format": {FORMAT}, "digest": "'  # of each line that is written
_INSPECTED = 1 << 20  # characters, within which a log must show that it is one
_LONGEST_REASON = 500  # a compiler's can run to pages


class Result(NamedTuple):
    provider: str
    engine: str
    status: str
    seconds: float | None = None  # where it is OK
    reason: str | None = None  # where it is not


class SearchLog:
    """A fault in a log that the user named is an error. The default one is only a cache."""

    def __init__(self, settings: Settings, store: Store) -> None:
        self._store = store
        self._named = settings.search_log and settings.search_log.absolute()
        self._parts = (self._named,) if self._named else store.logs
        if self._named and settings.tune == "search":
            with self._faults():
                _claim(self._named)

    def results(self, digest: str) -> list[Result]:
        """The last word on each candidate for one problem."""
        found: dict[tuple[str, str], Result] = {}
        for part in self._parts:
            with self._faults(), suppress(FileNotFoundError):
                if self._named or self._store.prepare():
                    with _text(part) as lines:
                        records = (_record(line) for line in lines if digest in line)
                        results = filter(None, (_result(each, digest) for each in records))
                        found |= {(each.provider, each.engine): each for each in results}
        return list(found.values())

    def append(self, digest: str, about: Mapping[str, str], result: Result) -> None:
        result = result._replace(reason=result.reason and result.reason[:_LONGEST_REASON])
        facts = {name: value for name, value in result._asdict().items() if value is not None}
        line = json.dumps({"format": FORMAT, "digest": digest, **about, **facts}) + "\n"
        with self._faults():
            if self._named or self._store.prepare():
                self._write(line.encode())

    def _write(self, line: bytes) -> None:
        path = self._parts[-1]
        with path.open("a+b") as file:
            with suppress(OSError):  # some file systems have no locks, and still append whole
                fcntl.flock(file, fcntl.LOCK_EX)
            status = os.fstat(file.fileno())
            is_torn = status.st_size and os.pread(file.fileno(), 1, status.st_size - 1) != b"\n"
            file.write(b"\n" + line if is_torn else line)
            file.flush()
            # Another writer may have set this file aside while this one waited for the lock.
            is_full = not self._named and status.st_size >= PART_BYTES
            if is_full and os.path.samestat(status, path.stat()):
                path.replace(self._parts[0])

    @contextmanager
    def _faults(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if self._named:
                raise InputError(
                    f"cannot use {self._named} as search_log: {error.strerror or error}. Name a "
                    "file that can be written, in a folder that exists."
                ) from None


def _claim(path: Path) -> None:
    """Make sure that the file can be appended to, and that this would spoil nothing."""
    if path.exists():
        lines = None
        if path.is_file():
            with _text(path) as file:
                lines = [line for line in map(_trimmed, file.read(_INSPECTED).split("\n")) if line]
        if lines is None or not (any(map(_record, lines)) or all(map(_is_torn, lines))):
            raise InputError(
                f"search_log {path} is not a log of trials (JSON Lines in UTF-8), so nothing is "
                "added to it. Name a new file, or the log of an earlier search."
            )
    path.open("a+b").close()


def _text(path: Path) -> TextIO:
    return path.open(encoding="utf-8", errors="replace")


def _trimmed(line: str) -> str:
    return line.strip().lstrip("\ufeff")  # joining files leaves a byte order mark in any line


def _is_torn(line: str) -> bool:
    return line.startswith(_OPENING) or _OPENING.startswith(line)


def _record(line: str) -> dict[str, Any]:
    """A trial in any format's version, or else nothing."""
    with suppress(ValueError, RecursionError):
        record = json.loads(_trimmed(line))
        if isinstance(record, dict) and record.keys() >= {"format", "digest"}:
            return record
    return {}


def _result(record: Mapping[str, Any], digest: str) -> Result | None:
    provider, engine, status, seconds, reason = map(record.get, Result._fields)
    if (record.get("format"), record.get("digest")) != (FORMAT, digest):
        return None
    if not (isinstance(provider, str) and isinstance(engine, str)):
        return None
    if status in (WRONG, FAILED):
        return Result(provider, engine, status, reason=str(reason or status))
    if status == OK and isinstance(seconds, float | int) and 0 < seconds < 1e9:
        return Result(provider, engine, OK, float(seconds))
    return None
