"""Small text and JSON files, in any encoding that JSON allows."""

import gzip
import io
import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dnnwrap.base import files
from dnnwrap.io.faults import FileFault, refuse_stand_in


def read(path: Path, most_bytes: int) -> bytes:
    content = files.read_start(path, most_bytes + 1)
    refuse_stand_in(content[:512])
    if len(content) > most_bytes:
        raise FileFault(
            f"is over the limit of {most_bytes} bytes. Check that it is the right file."
        )
    return content


def decode(content: bytes) -> str:
    return content.decode(json.detect_encoding(content), "replace")


def lines(path: Path, longest: int) -> Iterator[str]:
    """As `decode` would give them, from a file of any size, which may be gzipped."""
    with path.open("rb") as stored:
        file = gzip.GzipFile(fileobj=stored) if stored.peek(2).startswith(b"\x1f\x8b") else stored
        head = file.peek(512)[:512]
        refuse_stand_in(head)
        text = io.TextIOWrapper(file, json.detect_encoding(head), "replace")
        while line := text.readline(longest + 1):
            if len(line) > longest:
                raise FileFault(
                    f"has a line of over {longest} characters, the limit. Check that it is the "
                    "right file."
                )
            yield line


def parse_json(text: str) -> Any:
    try:
        # As floats, integers of any length have a value, if only infinity.
        return json.loads(text, object_pairs_hook=_without_repeats, parse_int=float)
    except json.JSONDecodeError as error:
        if text.count("{") > text.count("}"):
            raise EOFError from None
        raise FileFault(
            f"is not valid JSON at line {error.lineno}, column {error.colno}: {error.msg}. "
            "Correct it, or download it again."
        ) from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise FileFault(f"has the key {key!r} {count} times. Keep one.")
    return dict(pairs)
