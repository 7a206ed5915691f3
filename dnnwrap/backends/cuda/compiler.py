"""CUDA C++ to machine code, through NVRTC. It needs no GPU."""

import importlib
import os
import threading
from collections.abc import Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

from dnnwrap.backends import extras
from dnnwrap.backends.cuda import driver
from dnnwrap.backends.user_code.text import Code
from dnnwrap.base.errors import DeviceError
from dnnwrap.tuning.store import Store

_MISSING_RETURN = (117, 940)  # NVRTC only warns of these, and the result is then arbitrary

_importing = threading.Lock()


@dataclass(frozen=True)
class Kernel:
    """A function of a .cu file, with the macros that specialize it."""

    path: Path
    function: str
    macros: tuple[tuple[str, str | int | Code], ...]
    is_specific: bool = False  # it has instructions that later generations lack
    checks: str = ""  # static_asserts that follow the file

    @classmethod
    def of(
        cls,
        path: Path,
        function: str,
        macros: Mapping[str, str | int | Code],
        is_specific: bool = False,
        checks: str = "",
    ) -> "Kernel":
        return cls(path, function, tuple(macros.items()), is_specific, checks)

    @property
    def user_code(self) -> Code | None:
        """A kernel holds at most one user's function, since the names in two could clash."""
        return next((value for _, value in self.macros if isinstance(value, Code)), None)

    def source(self) -> str:
        macros = (f"#define {name} {_spelled(value)}\n" for name, value in self.macros)
        own = "".join(macros) + _text(self.path) + self.checks
        code = self.user_code
        return code.before(own) if code else own


def _spelled(value: str | int | Code) -> str:
    return (
        value.name if isinstance(value, Code) else value if isinstance(value, str) else f"{value:d}"
    )


@cache
def _text(path: Path) -> str:
    return _with_includes(path, set())


def _with_includes(path: Path, pasted: set[Path]) -> str:
    """With each header pasted in once, the source alone is the key of the compiled code."""
    path = Path(os.path.normpath(path))
    if path in pasted:
        return ""
    pasted.add(path)
    return "".join(
        _with_includes(path.parent / line.split('"')[1], pasted)
        if line.startswith("#include")
        else line
        for line in path.read_text(encoding="utf-8").splitlines(keepends=True)
    )


def nvrtc_version() -> str:
    from cuda.bindings import nvrtc

    try:
        return "{}.{}".format(*nvrtc.nvrtcVersion()[1:])
    except RuntimeError as error:
        raise _unloadable("NVRTC", error) from error


def cuda_core() -> Any:
    # It is slow to import, and a warm store never needs it. It swaps its own entry in sys.modules
    # as it loads, so a second thread would get it half made.
    with _importing:
        try:
            importlib.import_module("cuda.core.utils")
        except ImportError as error:  # from 1.3, it refuses an older cuda.bindings
            raise _unloadable("cuda.core", error) from error
        return importlib.import_module("cuda.core")


def _unloadable(name: str, cause: Exception) -> DeviceError:
    return DeviceError(f"cannot load {name} ({cause}). {extras.cure()}")


def compile_kernel(kernel: Kernel, architecture: str) -> bytes:
    core = cuda_core()
    architecture += "a" * kernel.is_specific
    code = kernel.user_code
    options = core.ProgramOptions(
        name=kernel.path.name,
        arch=architecture,
        std="c++17",
        device_as_default_execution_space=bool(code),  # a user writes no __device__
        diag_error=_MISSING_RETURN if code else None,
    )
    try:
        return bytes(core.Program(kernel.source(), "c++", options).compile("cubin").code)
    except Exception as error:  # cuda.core does not export its error classes
        if code and "NVRTC_ERROR_COMPILATION" in str(error):
            raise code.error("NVRTC", str(error).partition("compilation log:")[2]) from None
        raise DeviceError(
            f"NVRTC cannot compile {kernel.path.name} for {architecture}: {error}"
        ) from error


class Loader:
    """Compiles and loads each kernel once, for any number of threads."""

    def __init__(self, owner: ExitStack, architecture: str, store: Store) -> None:
        self._modules = owner.enter_context(ExitStack())
        self._architecture = architecture
        self._store = store
        self._functions: dict[Kernel, Future[Any]] = {}
        self._lock = threading.Lock()

    def load(self, kernel: Kernel) -> Any:
        if known := self._functions.get(kernel):
            return known.result()
        mine: Future[Any] = Future()
        with self._lock:
            future = self._functions.setdefault(kernel, mine)
        if future is mine:
            try:
                mine.set_result(
                    driver.load_function(self._modules, self._cubin(kernel), kernel.function)
                )
            except BaseException as error:
                del self._functions[kernel]  # a later call may try again
                mine.set_exception(error)
        return future.result()

    def compile_together(self, kernels: Iterable[Kernel]) -> None:
        """In threads, for `load` to find. A failure is left for `load` to meet again."""
        wanted = [each for each in dict.fromkeys(kernels) if each not in self._functions]
        adopt = partial(driver.set_context, driver.current_context())
        pool = ThreadPoolExecutor(os.cpu_count(), initializer=adopt)
        try:
            wait([pool.submit(self.load, each) for each in wanted])
        finally:
            pool.shutdown(cancel_futures=True)

    def _cubin(self, kernel: Kernel) -> bytes:
        key = (kernel.source(), self._architecture, nvrtc_version())
        cubin = self._store.read("kernel", key)
        if cubin is None:
            cubin = compile_kernel(kernel, self._architecture)
            self._store.write("kernel", key, f"{kernel.path.stem} for {self._architecture}", cubin)
        return cubin
