"""The tuning store: what was slow to learn, one file an entry. Any fault in it is only a miss.

A file is named by the hash of its key. It holds one line of JSON, and then the entry's bytes.
"""

import dataclasses
import hashlib
import json
import os
import stat
import time
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dnnwrap.base import files
from dnnwrap.base.errors import InputError
from dnnwrap.ir.op import Op

FORMAT = 1
MOST_BYTES, MOST_ENTRIES = 256 << 20, 4096

_SUFFIX = ".entry"
_ABANDONED_SECONDS = 3600  # after which a partial file's writer must have died


@dataclass(frozen=True)
class Group:
    kind: str  # one of the kinds of entry, "log", or "unreadable" if it is of no use
    about: str
    entries: int
    bytes: int


class Store:
    def __init__(self, cache_folder: Path) -> None:
        self.folder = cache_folder.absolute() / "store"
        # The default log of searches, in two parts so that the older can be dropped.
        self.logs = (self.folder / "search.older.jsonl", self.folder / "search.jsonl")
        self.failure: str | None = None  # why the last entry that was not saved could not be

    def contents(self) -> list[Group]:
        """What the store holds, grouped by what it is for."""
        sizes: defaultdict[tuple[str, str], list[int]] = defaultdict(list)
        for path, status in self._files(_SUFFIX):
            header, _ = _parsed(path) or ({"kind": "unreadable"}, b"")
            sizes[str(header.get("kind")), str(header.get("about", ""))].append(status.st_size)
        for _, status in self._logs():
            sizes["log", "resuming a search"].append(status.st_size)
        return [Group(*name, len(each), sum(each)) for name, each in sorted(sizes.items())]

    def clear(self) -> int:
        """Delete every entry and the default search log, and return how many there were."""
        found = self._files(_SUFFIX) + self._logs()
        try:
            for path, _ in found + self._files(files.PARTIAL_SUFFIX):
                path.unlink(missing_ok=True)
        except OSError as error:
            raise InputError(f"cannot clear {self.folder}: {error.strerror}.") from None
        return len(found)

    def has(self, kind: str, key: object) -> bool:
        """Whether `read` is likely to find it. Not public."""
        path = f"{self.folder}/{key_digest((kind, key))}{_SUFFIX}"
        return os.access(path, os.R_OK) and self._is_trusted()

    def read(self, kind: str, key: object) -> bytes | None:
        """Not public."""
        path = self._path(kind, key)
        entry = _parsed(path)
        if entry is None or entry[0].get("name") != path.stem or not self._is_trusted():
            return None
        with suppress(OSError):
            os.utime(path)  # the least recently used leave first
        return entry[1]

    def every(self, *kinds: str) -> Iterator[tuple[str, bytes]]:
        """Each entry of these kinds, the last used first. Not public.

        For kinds that hold no code, since it reads a store that is not private too.
        """
        for path, _ in self._newest_first():
            entry = _parsed(path, kinds)
            if entry and entry[0].get("name") == path.stem:
                yield str(entry[0]["kind"]), entry[1]

    def write(self, kind: str, key: object, about: str, content: bytes, trim: bool = True) -> None:
        """Trimming lists the whole folder, which takes milliseconds. Not public."""
        path, digest = self._path(kind, key), hashlib.sha256(content).hexdigest()
        header = {
            "format": FORMAT,
            "kind": kind,
            "about": about,
            "name": path.stem,
            "sha256": digest,
        }
        try:
            if self.prepare():
                files.write_whole(path, json.dumps(header).encode() + b"\n" + content)
                if trim:
                    self._trim()
            else:
                self.failure = "it is not private"
        except OSError as error:
            self.failure = error.strerror or str(error)

    def prepare(self) -> bool:
        """Make the folder, and say whether it may be used. Raises OSError. Not public."""
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        return self._is_trusted()

    def is_private(self) -> bool:
        """Entries hold machine code, so they must be as safe as installed code. Not public."""
        with suppress(OSError):
            status = self.folder.stat()
            is_shared = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
            return status.st_uid in (os.geteuid(), 0) and not is_shared
        return False

    def _logs(self) -> list[tuple[Path, os.stat_result]]:
        return [file for file in self._files(".jsonl") if file[0] in self.logs]

    def _path(self, kind: str, key: object) -> Path:
        return self.folder / (key_digest((kind, key)) + _SUFFIX)

    def _is_trusted(self) -> bool:
        if self.is_private():
            return True
        if os.path.exists(self.folder):  # noqa: PTH110 (Path.exists raises without permission)
            message = f"{self.folder} is not used, since other users can write to it."
            warnings.warn(f"{message} Own it with mode 700, or set cache_dir.", RuntimeWarning, 1)
        return False

    def _trim(self) -> None:
        for path, status in self._files(files.PARTIAL_SUFFIX):
            if time.time() - status.st_mtime > _ABANDONED_SECONDS:
                path.unlink(missing_ok=True)
        total = 0
        for count, (path, status) in enumerate(self._newest_first(), start=1):
            total += status.st_size
            if total > MOST_BYTES or count > MOST_ENTRIES:
                path.unlink(missing_ok=True)

    def _newest_first(self) -> list[tuple[Path, os.stat_result]]:
        return sorted(self._files(_SUFFIX), key=lambda file: -file[1].st_mtime_ns)

    def _files(self, suffix: str) -> list[tuple[Path, os.stat_result]]:
        found = []
        with suppress(OSError):
            for path in self.folder.iterdir():
                if path.name.endswith(suffix):
                    with suppress(OSError):  # another process may have just removed it
                        found.append((path, path.stat()))
        return found


def key_digest(key: object) -> str:
    return hashlib.sha256(_KEY_ENCODER.encode(key).encode()).hexdigest()


def _parsed(path: Path, kinds: Collection[str] = ()) -> tuple[dict[str, object], bytes] | None:
    with (
        suppress(OSError, ValueError, KeyError, TypeError, RecursionError),
        path.open("rb") as file,
    ):
        header = json.loads(file.readline())
        if kinds and header["kind"] not in kinds:
            return None
        content = file.read()
        if header["format"] == FORMAT and header["sha256"] == hashlib.sha256(content).hexdigest():
            return header, content
    return None


def _plain(value: object) -> object:
    """No class's name is in a key, nor a field at its default, so adding one stales no entry."""
    if isinstance(value, np.dtype):
        return value.name
    assert dataclasses.is_dataclass(value)
    given = ((field, getattr(value, field.name)) for field in dataclasses.fields(value))
    fields = {field.name: each for field, each in given if each != field.default}
    return [value.name, fields] if isinstance(value, Op) else fields


_KEY_ENCODER = json.JSONEncoder(sort_keys=True, default=_plain)
