"""A user's function as machine code for this host, through its C++ compiler."""

import _ctypes
import ctypes
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
import threading
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from dnnwrap.backends.user_code import text
from dnnwrap.base.caches import LRU
from dnnwrap.base.dtypes import DType
from dnnwrap.base.errors import DeviceError
from dnnwrap.ir.function import Function
from dnnwrap.tuning.store import Store

_LOOP = Path(__file__).with_name("loop.cpp")
_USUAL = ("c++", "g++", "clang++")
_FLAGS = (
    *("-std=c++17", "-O2", "-shared", "-fPIC", "-fvisibility=hidden", "-nostdinc"),
    "-Werror=return-type",
    *("-fwrapv", "-fno-math-errno", "-fno-strict-aliasing", "-fdiagnostics-color=never"),
)
_LOOPS_KEPT = 256
_LONGEST_SECONDS = 300


class Loop:
    """One compiled function, which is unloaded once nothing holds it."""

    def __init__(self, library: bytes) -> None:
        try:
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, "loop.so").write_bytes(library)
                loaded = ctypes.CDLL(f"{folder}/loop.so")
        except OSError as error:
            raise DeviceError(
                f"cannot load a compiled function: {error}. Set TMPDIR to a folder that programs "
                "can be run from."
            ) from None
        weakref.finalize(self, _ctypes.dlclose, loaded._handle).atexit = False
        self._run = loaded.dnnwrap_loop
        self._run.restype = None

    def __call__(self, rows: Sequence[NDArray[Any]], scalars: Sequence[int]) -> None:
        """The inputs and then the outputs, contiguous and of one size; and the scalars' words."""
        pointers = (ctypes.c_void_p * len(rows))(*[row.ctypes.data for row in rows])
        self._run(ctypes.c_int64(rows[0].size), pointers, (ctypes.c_int64 * len(scalars))(*scalars))


class Compiler:
    def __init__(self, store: Store | None) -> None:
        self._store = store
        self._loops: LRU[tuple[str, DType], Loop] = LRU(_LOOPS_KEPT)
        self._lock = threading.Lock()

    def loop(self, function: Function, dtype: DType) -> Loop:
        code = text.as_call(function)
        with self._lock:
            key = code.text, dtype
            return self._loops.get(key) or self._loops.add(key, Loop(self._library(code, dtype)))

    def _library(self, code: text.Code, dtype: DType) -> bytes:
        function, command = code.function, _command(code.function)
        macros = (
            f"#define VALUE {text.value_type(dtype)}\n"
            f"#define INPUTS {function.inputs}\n#define OUTPUTS {function.outputs}\n"
        )
        source = text.header("host.h") + code.before(macros + _LOOP.read_text(encoding="utf-8"))
        status = Path(command[0]).stat()
        host = (platform.machine(), platform.libc_ver(), status.st_size, status.st_mtime_ns)
        key = (source, command, _FLAGS, host)
        if self._store and (library := self._store.read("kernel", key)):
            return library
        library = _compiled(command, source, code)
        if self._store:
            self._store.write("kernel", key, f"{function.name} for the CPU", library)
        return library


def _command(function: Function) -> list[str]:
    try:
        named = shlex.split(os.environ.get("CXX", ""))
    except ValueError as error:
        raise DeviceError(f"cannot read the variable CXX: {error}.") from None
    for name in named[:1] or _USUAL:
        if path := shutil.which(name):
            return [str(Path(path).absolute()), *named[1:]]
    tried = f"{named[0]!r}, which CXX names," if named else f"none ({', '.join(_USUAL)})"
    raise DeviceError(
        f"{function.name} needs a C++ compiler to run on the CPU, but {tried} is "
        f"{'not ' * bool(named)}installed. Install g++ or clang, or set CXX to a compiler."
    )


def _compiled(command: list[str], source: str, code: text.Code) -> bytes:
    try:
        with tempfile.TemporaryDirectory() as folder:
            done = subprocess.run(
                [*command, *_FLAGS, "-xc++", "-", "-Wl,--no-undefined", "-o", "loop.so"],
                input=source.encode(),
                capture_output=True,
                cwd=folder,
                timeout=_LONGEST_SECONDS,
            )
            if done.returncode:
                log = done.stderr.decode(errors="replace")
                raise code.error(Path(command[0]).name, log)
            return Path(folder, "loop.so").read_bytes()
    except (OSError, subprocess.TimeoutExpired) as error:
        raise DeviceError(f"cannot run the C++ compiler {command[0]}: {error}") from None
