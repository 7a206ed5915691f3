"""Where the pickle and the storages lie in the two kinds of file that torch.save writes."""

import io
import struct
import zipfile
from typing import IO

from dnnwrap.io.checkpoints import pickles
from dnnwrap.io.checkpoints.lazy import Readers
from dnnwrap.io.checkpoints.regions import region
from dnnwrap.io.checkpoints.storages import Storage
from dnnwrap.io.checkpoints.torch_objects import find_tensors, storage_id
from dnnwrap.io.faults import FileFault

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_ELEMENT_COUNT = struct.Struct("<Q")
_LOCAL_HEADER = struct.Struct("<4s22xHH")  # signature, then the sizes of the name and the extras


def open_directory(file: IO[bytes]) -> zipfile.ZipFile:
    if not zipfile.is_zipfile(file):  # a zip's directory is at its very end
        raise EOFError
    return zipfile.ZipFile(file)


def open_zip(file: IO[bytes], archive: zipfile.ZipFile) -> Readers:
    """One folder holds data.pkl, data/KEY for each storage, and byteorder."""
    members = {member.filename: member for member in archive.infolist()}
    found = [name for name in members if name.rpartition("/")[2] == "data.pkl"]
    if not found:
        raise FileFault(
            "is a zip archive, but not PyTorch's or NumPy's. Unpack it, and pass the checkpoint."
        )
    folder = min(found, key=len).removesuffix("data.pkl")

    def open_member(name: str) -> IO[bytes]:
        if folder + name not in members:
            raise ValueError(f"the archive lacks {folder + name!r}")
        return _open_member(file, archive, members[folder + name])

    order = open_member("byteorder").read(16) if f"{folder}byteorder" in members else b"little"
    if order not in (b"little", b"big"):
        raise ValueError(f"its byte order is {order!r}")

    def open_storage(key: str) -> Storage:
        content = open_member(f"data/{key}")
        return Storage(content, members[f"{folder}data/{key}"].file_size, order == b"big")

    return find_tensors(pickles.parse(open_member("data.pkl")).root, open_storage)


def _open_member(file: IO[bytes], archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> IO[bytes]:
    is_encrypted = member.flag_bits & 1
    if is_encrypted or member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise FileFault("is encrypted, or compressed other than by deflate. Use the original file.")
    if member.compress_type == zipfile.ZIP_DEFLATED:
        return region(archive.open(member), 0, member.file_size)
    # zipfile would seek in a stored member by reading all that comes before.
    file.seek(member.header_offset)
    signature, *sizes = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
    start = file.tell() + sum(sizes)
    fits = member.file_size == member.compress_size <= file.seek(0, io.SEEK_END) - start
    if signature != b"PK\3\4" or not fits:
        raise ValueError(f"{member.filename!r} is not where the archive's directory says")
    return region(file, start, member.file_size)


def open_legacy(file: IO[bytes]) -> Readers:
    """Five pickles, then the storages, each after its length and always little-endian."""
    size = file.seek(0, io.SEEK_END)
    stream = region(file, 0, size)
    if pickles.parse(stream).root != _LEGACY_MAGIC:
        raise FileFault("is a pickle, but not one of torch.save's. Save the state dict with that.")
    _version, _platform = pickles.parse(stream).root, pickles.parse(stream).root
    root, references = pickles.parse(stream)
    known = filter(None, map(storage_id, references))
    element_sizes = {stored.key: stored.element_size for stored in known}
    places = {}
    for key in pickles.parse(stream).root:
        if not isinstance(key, str) or key not in element_sizes:
            raise ValueError("it lists a storage of no known type")
        header = stream.read(_ELEMENT_COUNT.size)
        if len(header) < _ELEMENT_COUNT.size:
            raise EOFError
        start, length = stream.tell(), _ELEMENT_COUNT.unpack(header)[0] * element_sizes[key]
        if start + length > size:
            raise EOFError
        places[key] = start, length
        stream.seek(start + length)

    def open_storage(key: str) -> Storage:
        if key not in places:
            raise ValueError(f"the file lacks its storage {key!r}")
        start, length = places[key]
        return Storage(region(file, start, length), length)

    return find_tensors(root, open_storage)
