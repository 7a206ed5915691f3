"""Reading a file that may have no end, and writing one that no one may see a part of."""

import errno
import os
import shutil
import uuid
from collections.abc import Iterable, Mapping
from pathlib import Path

PARTIAL_SUFFIX = ".partial"


def read_start(path: Path, count: int) -> bytes:
    """At most `count` bytes. A pipe is read if it has a writer, but none is waited for."""
    with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
        os.set_blocking(file.fileno(), True)
        content = file.read(count)
    if not content and path.is_fifo():
        raise OSError(errno.ENXIO, "it is a pipe, and nothing was written to it")
    return content


def write_whole(path: Path, *parts: bytes | memoryview) -> None:
    """No reader, crash or other writer ever sees a part of it."""
    write_together({path: parts})


def write_together(contents: Mapping[Path, Iterable[bytes | memoryview]]) -> None:
    """Each whole, and none is replaced until all are written."""
    partials = {path: path.with_name(f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}") for path in contents}
    try:
        for path, partial in partials.items():
            with partial.open("xb") as file:
                if path.exists():
                    shutil.copymode(path, partial)
                file.writelines(contents[path])
        for path, partial in partials.items():
            partial.replace(path)
    except BaseException:
        for partial in partials.values():
            partial.unlink(missing_ok=True)
        raise
