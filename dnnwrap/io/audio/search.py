"""Finding a header within a file of any size."""

import re
from collections.abc import Iterator
from typing import BinaryIO

_BYTES_A_BLOCK = 1 << 20


def occurrences(
    file: BinaryIO, pattern: re.Pattern[bytes], length: int, start: int, stop: int
) -> Iterator[int]:
    """The bytes between `start` and `stop` at which a match begins. Each is `length` long."""
    for at in range(start, stop, _BYTES_A_BLOCK):
        file.seek(at)
        block = file.read(min(stop - at, _BYTES_A_BLOCK) + length - 1)
        yield from (at + match.start() for match in pattern.finditer(block))
