"""Writing a file so that no reader, crash or other writer ever sees a part of it."""

import shutil
import uuid
from pathlib import Path

PARTIAL_SUFFIX = ".partial"


def write_whole(path: Path, content: bytes | memoryview) -> None:
    partial = path.parent / f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}"
    try:
        with partial.open("xb") as file:
            if path.exists():
                shutil.copymode(path, partial)
            file.write(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
