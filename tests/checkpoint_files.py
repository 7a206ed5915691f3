"""Checkpoints written opcode by opcode, so that tests need no PyTorch and can get them wrong."""

import io
import pickle
import struct
import tarfile
import zipfile
from contextlib import ExitStack

import numpy as np

from dnnwrap.io.checkpoints import open_checkpoint


def read_all(source):
    with ExitStack() as owner:
        return dict(open_checkpoint(owner, source))


def opcodes(value):
    """Bytes are opcodes already."""
    if isinstance(value, bytes):
        return value
    if isinstance(value, dict):
        items = b"".join(opcodes(key) + opcodes(each) for key, each in value.items())
        return pickle.EMPTY_DICT + pickle.MARK + items + pickle.SETITEMS
    if isinstance(value, tuple):
        return pickle.MARK + b"".join(map(opcodes, value)) + pickle.TUPLE
    if isinstance(value, list):
        return pickle.EMPTY_LIST + pickle.MARK + b"".join(map(opcodes, value)) + pickle.APPENDS
    return pickle.dumps(value, 2)[2:-1]


def pickled(value):
    return b"\x80\2" + opcodes(value) + pickle.STOP


def named(module, name):
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()


def call(module, name, *arguments):
    return named(module, name) + opcodes(arguments) + pickle.REDUCE


def tensor(shape, strides, offset=0, kind="Float", key="0", view=None, module="torch._utils"):
    storage = opcodes(("storage", named("torch", f"{kind}Storage"), key, "cuda:3", 6, view))
    arguments = (storage + pickle.BINPERSID, offset, shape, strides, False, {})
    return call(module, "_rebuild_tensor_v2", *arguments)


def zipped(root, members, compression=zipfile.ZIP_STORED):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", compression) as archive:
        for name, data in ({"data.pkl": pickled(root)} | members).items():
            with archive.open(f"any name/{name}", "w", force_zip64=True) as member:
                member.write(data)
    return content.getvalue()


def legacy(root, floats):
    """With one float32 storage, whose key is "0"."""
    pickles = (0x1950A86A20F9469CFC6C, 1001, {"little_endian": True}, root, ["0"])
    return b"".join(map(pickled, pickles)) + struct.pack("<Q", len(floats) // 4) + floats


def tarred(members, mode="w"):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode=mode) as archive:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return content.getvalue()


def npy_claiming(shape):
    """A .npy file with this shape in its header, and 64 bytes of float32."""
    file = io.BytesIO()
    header = {"descr": "<f4", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, header)
    return file.getvalue() + bytes(64)
