"""Our CUDA kernels on the CPU, so that their indexing and their waits are tested without a GPU.

The host's C++ compiler builds each kernel, with ptx/ here in place of the kernels' own. That is a
reading of NVIDIA's manuals, so it proves nothing about the instructions themselves, or about speed.
"""

import ctypes
import hashlib
import mmap
import platform
import subprocess
import tempfile
import threading
from contextlib import contextmanager, nullcontext
from pathlib import Path

import numpy as np
import pytest

from dnnwrap.backends import devices
from dnnwrap.backends.cuda import compiler, driver, graphs
from dnnwrap.backends.cuda.backend import CudaBackend
from dnnwrap.backends.cuda.kernels import provider
from dnnwrap.backends.user_code import text
from dnnwrap.base import arrays

# Few multiprocessors, so that small tensors already give each block several tiles.
GPU = driver.DeviceFacts("emulated H100", (9, 0), 1 << 32, 4, 227 << 10)

_HERE, _KERNELS = Path(__file__).parent, Path(provider.__file__).parent
_FLAGS = ["-std=c++17", "-O1", "-w", "-shared", "-fPIC", "-fno-strict-aliasing", "-fno-gnu-unique"]
_FLAGS += ["-U_FORTIFY_SOURCE", f"-I{_HERE}"] + ["-mf16c"] * (platform.machine() == "x86_64")
_TRAPS = ["-fsanitize=alignment,bounds", "-fsanitize-undefined-trap-on-error"]
_ENTRY = """
extern "C" void launch(void** arguments, int blocks, int threads, int shared) {{
  const auto thread = [](void** given) {{ emulator::call({function}, given); }};
  emulator::run(thread, arguments, blocks, threads, shared, {cluster});
}}
"""


class DeviceArray(np.ndarray):
    """`array.view(DeviceArray)` is on the emulated GPU."""


class _DeviceAdapter(arrays.ArrayAdapter):
    def view(self, array):
        return self._strided(array, 0, array.ctypes.data)

    def stream(self, device):
        return 0

    def is_writable(self, array):
        return True


class _Emulator:
    def __init__(self, folder):
        self._folder, self._lock = folder, threading.Lock()
        self._header = (_HERE / "cuda.h").read_text()
        source = "".join(path.read_text() for path in sorted(_HERE.glob("*.cpp")))
        source = self._header + source.replace('#include "cuda.h"', "")
        self.library = ctypes.CDLL(self._built(source, "-O2"), ctypes.RTLD_GLOBAL)
        self.library.last_fault.restype = ctypes.c_char_p

    def _built(self, source, *flags):
        path = self._folder / f"{hashlib.sha256(source.encode()).hexdigest()}.so"
        if not path.exists():
            with tempfile.TemporaryDirectory(dir=self._folder) as scratch:
                command = ["g++", *_FLAGS, *flags, "-xc++", "-", "-o", f"{scratch}/new.so"]
                done = subprocess.run(command, input=source, capture_output=True, text=True)
                assert not done.returncode, done.stderr
                Path(scratch, "new.so").replace(path)
        return str(path)

    def load(self, kernel):
        source = kernel.source()
        for ours in (_HERE / "ptx").iterdir():
            theirs = _KERNELS / "include" / "ptx" / f"{ours.stem}.cuh"
            source = source.replace(theirs.read_text(), ours.read_text())
        cluster = dict(kernel.macros).get("CLUSTER", 1)
        scope = "dnnwrap" if kernel.user_code else ""
        entry = _ENTRY.format(function=f"{scope}::{kernel.function}", cluster=cluster)
        return ctypes.CDLL(
            self._built(text.header("host.h") + self._header + source + entry, *_TRAPS)
        ).launch

    def launcher(self, function, blocks, threads, arguments, shared_bytes=0, starts_early=True):
        assert shared_bytes <= GPU.shared_bytes

        def launch(stream):
            with self._lock:
                function(arguments, blocks, threads, shared_bytes)
                fault = self.library.last_fault()
            assert not fault, fault

        return launch


def _allocate(owner, nbytes, filling=0xFF):
    """Full of NaN, and between two pages that cannot be touched."""
    page, size = mmap.PAGESIZE, -(-max(nbytes, 1) // 16) * 16
    inner = -(-size // page) * page
    pages = owner.enter_context(mmap.mmap(-1, inner + 2 * page, mmap.MAP_PRIVATE))
    start = ctypes.addressof(ctypes.c_char.from_buffer(pages))
    for guard in (start, start + page + inner):
        ctypes.CDLL(None).mprotect(ctypes.c_void_p(guard), page, 0)
    if filling:
        ctypes.memset(start + page, filling, inner)
    return start + page + inner - size


def _copy(target, source, nbytes, stream):
    ctypes.memmove(target, source, nbytes)


@contextmanager
def installed(folder):
    """Within this, a runtime on "cuda" without cuDNN runs here. `folder` keeps the builds."""
    emulator = _Emulator(folder)
    idle = ("primary_context", "set_context", "create_stream", "create_event")
    idle += ("wait_for_stream", "is_capturing", "record_event", "order_after_event")
    idle += ("wait_for_event",)
    calls = dict.fromkeys(idle, lambda *_, **__: 0) | {
        "context_reader": lambda: lambda: 0,
        "device_count": lambda: 1,
        "device_facts": lambda _: GPU,
        "seconds_between": lambda *_: 0.01,  # so the fewest launches win
        "allocate": _allocate,
        "allocate_on_host": _allocate,
        "copy_to_device": _copy,
        "copy_to_host": _copy,
        "has_virtual_memory": lambda _: True,
        "page_size": lambda _: 1 << 16,
        "reserve_addresses": lambda owner, nbytes: _allocate(owner, nbytes, filling=0),
        "map_memory": lambda owner, _, address, nbytes: ctypes.memset(address, 0xFF, nbytes),
        "launcher": emulator.launcher,
        "capture_graph": lambda owner, stream, work: lambda *_: work(),
        "library": lambda: emulator.library,
    }
    loaded = {}

    def load(_, kernel):
        return loaded.get(kernel) or loaded.setdefault(kernel, emulator.load(kernel))

    with pytest.MonkeyPatch.context() as patch:
        for name, call in calls.items():
            patch.setattr(driver, name, call)
        patch.setattr(graphs, "relaxed", nullcontext)
        patch.setattr(devices, "driver_version", lambda: 13000)
        patch.setattr(CudaBackend, "trial_limit", 1 << 18)  # or `explain`'s ceilings take hours
        patch.setattr(compiler.Loader, "load", load)
        patch.setitem(arrays._adapters, DeviceArray, _DeviceAdapter())
        yield
