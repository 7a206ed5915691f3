"""The checkpoint inside a .nemo file, which is a tar, plain or gzipped."""

import gzip
import io
import posixpath
import shutil
import tarfile
import tempfile
from contextlib import ExitStack
from typing import IO, cast

from dnnwrap.base import checks
from dnnwrap.io.checkpoints import configs
from dnnwrap.io.checkpoints.regions import region
from dnnwrap.io.faults import FileFault

WEIGHTS = "model_weights.ckpt"
MAX_MEMBERS = 10_000
_LARGEST_HEADER = 1 << 20


class _Headers(io.BufferedReader):
    """What tarfile reads from. It takes some short reads for the archive's end, and reads a
    header of any declared length whole."""

    def read(self, size: int | None = -1) -> bytes:
        if size is None or not 0 <= size <= _LARGEST_HEADER:
            raise ValueError(f"it declares a tar header of {size} bytes")
        content = super().read(size)
        if len(content) < size:
            raise EOFError
        return content


def open_archive(owner: ExitStack, file: IO[bytes], is_gzip: bool) -> dict[str, IO[bytes]]:
    """Its WEIGHTS and its configuration files, by name."""
    if is_gzip:
        file = _unzipped(owner, file)
    headers = _Headers(cast(io.RawIOBase, region(file, 0, file.seek(0, io.SEEK_END))))
    members = {}
    with tarfile.open(fileobj=headers, mode="r:") as archive:
        for count, member in enumerate(archive, 1):
            if count > MAX_MEMBERS:
                raise FileFault(f"has over {MAX_MEMBERS} members. Pass its {WEIGHTS} alone.")
            if member.isfile() and not member.issparse():
                members[posixpath.normpath(member.name)] = member
    if WEIGHTS not in members:
        raise FileFault(
            f"is a tar archive with no {WEIGHTS}. It holds "
            f"{checks.listing([repr(name) for name in members]) or 'no files'}. "
            "Unpack it, and pass the checkpoint."
        )
    return {
        name: region(file, each.offset_data, each.size)
        for name, each in members.items()
        if name == WEIGHTS or name.endswith(configs.ENDINGS)
    }


def _unzipped(owner: ExitStack, file: IO[bytes]) -> IO[bytes]:
    """In a nameless temporary file, because each seek back in gzip starts again from the top."""
    with gzip.GzipFile(fileobj=file) as stream:
        head = stream.read(tarfile.BLOCKSIZE)
        if not is_tar(head):
            raise FileFault("is gzipped, but is not a .nemo archive. Unpack it with gunzip.")
        copy = owner.enter_context(tempfile.TemporaryFile())  # noqa: SIM115 (the owner closes it)
        folder = tempfile.gettempdir()
        room = shutil.disk_usage(folder).free // 2
        chunk = head
        while chunk:
            if copy.tell() + len(chunk) > room:
                raise FileFault(
                    f"unpacks to more than {room} bytes, half of the free space in {folder}. "
                    "Set TMPDIR to a larger disk, or unpack it with gunzip."
                )
            copy.write(chunk)
            chunk = stream.read(1 << 20)
    return copy


def is_tar(head: bytes) -> bool:
    return head[257:262] == b"ustar"
