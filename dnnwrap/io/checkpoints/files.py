"""One checkpoint file, its format told by its content."""

import io
import json
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import IO, Any
from zipfile import ZipFile, ZipInfo

from dnnwrap.io import npy
from dnnwrap.io.checkpoints import configs, nemo, torch_files
from dnnwrap.io.checkpoints.lazy import Checkpoint, Readers
from dnnwrap.io.faults import FileFault, reading, refuse_stand_in

_HEAD_SIZE = 512
_ZIP, _GZIP, _PICKLE = b"PK\3\4", b"\x1f\x8b", b"\x80"
_LARGEST_SAFETENSORS_HEADER = 100_000_000  # the format's own limit


def open_file(owner: ExitStack, path: Path) -> Checkpoint:
    with reading(path):
        if path.is_fifo():
            raise FileFault("is a pipe, but a checkpoint is not read in order. Save it to a file.")
        file = owner.enter_context(path.open("rb"))
        head = _head(file)
        # First, because safetensors starts with a length, which can look like any other magic.
        if head[4:9] == b"\0\0\0\0{":
            return Checkpoint(path, _open_safetensors(owner, path, file))
        if head.startswith(_GZIP) or (nemo.is_tar(head) and not head.startswith(_ZIP)):
            members = nemo.open_archive(owner, file, head.startswith(_GZIP))
            name = f"{nemo.WEIGHTS} in {path}"
            with reading(name):
                readers = _open_zip_or_pickle(owner, members[nemo.WEIGHTS])
            return Checkpoint(name, readers, partial(configs.read_member, path, members))
        return Checkpoint(path, _open_zip_or_pickle(owner, file))


def _head(file: IO[bytes]) -> bytes:
    head = file.read(_HEAD_SIZE)
    file.seek(0)
    return head


def _open_zip_or_pickle(owner: ExitStack, file: IO[bytes]) -> Readers:
    head = _head(file)
    if head.startswith(_ZIP):
        archive = owner.enter_context(torch_files.open_directory(file))
        if all(name.endswith(".npy") for name in archive.namelist()):
            return {
                member.filename.removesuffix(".npy"): partial(_read_npy, archive, member)
                for member in archive.infolist()
            }
        return torch_files.open_zip(file, archive)
    if head.startswith(_PICKLE):
        return torch_files.open_legacy(file)
    refuse_stand_in(head)
    is_short = len(head) < _HEAD_SIZE
    raise FileFault(
        f"is {f'truncated to {len(head)} bytes, or ' if is_short else ''}not a checkpoint: it "
        f"starts with {head[:16]!r}. Pass a whole safetensors, PyTorch, .nemo or npz file."
    )


def _read_npy(archive: ZipFile, member: ZipInfo) -> Any:
    with archive.open(member) as file:
        return npy.read(file, member.file_size)


def _open_safetensors(owner: ExitStack, path: Path, file: IO[bytes]) -> Readers:
    from safetensors import SafetensorError, safe_open

    try:
        tensors = owner.enter_context(safe_open(path, framework="np"))
    except SafetensorError:
        if _declared_size(file) > file.seek(0, io.SEEK_END):
            raise EOFError from None
        raise
    return {key: partial(_read_safetensor, tensors, key) for key in tensors.keys()}  # noqa: SIM118


def _read_safetensor(tensors: Any, key: str) -> Any:
    try:
        return tensors.get_tensor(key)
    except (AttributeError, TypeError):  # NumPy lacks the dtype
        raise FileFault(
            f"is {tensors.get_slice(key).get_dtype()}, and cannot be read. "
            "Save it as float32, float16 or bfloat16."
        ) from None


def _declared_size(file: IO[bytes]) -> int:
    """Of a safetensors file, as far as what is left of its header tells."""
    length = int.from_bytes(file.read(8), "little")
    try:
        header = json.loads(file.read(min(length, _LARGEST_SAFETENSORS_HEADER)))
        header.pop("__metadata__", None)
        return 8 + length + max(entry["data_offsets"][1] for entry in header.values())
    except (ValueError, LookupError, TypeError):
        return 8 + length
