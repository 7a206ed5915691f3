"""The runtime: settings, and for each device that it uses, a backend, an arena and a plan cache."""

import dataclasses
import os
import threading
import warnings
import weakref
from collections.abc import Sequence
from itertools import combinations
from typing import Any, Self

from dnnwrap.backends import devices, libraries
from dnnwrap.base import arrays, settings
from dnnwrap.base.arrays import HOST, ArrayView
from dnnwrap.base.errors import DeviceError, InputError, closed_error
from dnnwrap.base.settings import Settings
from dnnwrap.execution.calls.invocation import Invocation
from dnnwrap.execution.executor import Executor
from dnnwrap.execution.invoke import invoke, out_view
from dnnwrap.lowering.protocols import OutOfMemory
from dnnwrap.tuning.reports import Stats
from dnnwrap.tuning.search_log import SearchLog
from dnnwrap.tuning.store import Store

Size = int | str

arrays.finders.append(libraries.find_adapter)


class Runtime:
    """Where layers and models run, and within what limits. It is safe to share between threads.

    docs/settings.md describes each setting. None stands for a setting's default.
    """

    def __init__(
        self,
        device: object = None,
        *,
        workspace_limit: Size | None = None,
        arena_size: Size | None = None,
        arena_limit: Size | None = None,
        tune: str | None = None,
        search_trials: int | None = None,
        search_log: str | os.PathLike[str] | None = None,
        providers: Sequence[str] | None = None,
        allow_tf32: bool | None = None,
        max_plans: int | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        given = locals()
        self._set_up(Settings.parse({name: given[name] for name in settings.NAMES}))
        if self.settings.device != "auto" or self.settings.arena_size:
            self.executor()

    def _set_up(self, chosen: Settings) -> None:
        self.settings = chosen
        self.store = Store(self.settings.cache_folder())
        self._log = SearchLog(self.settings, self.store)
        self._executors: dict[int, Executor] = {}  # by the device of the input
        self._lock = threading.Lock()
        self._finalizer = weakref.finalize(self, _close_all, self._executors)
        self._finalizer.atexit = False  # the driver may be gone by then
        _runtimes.add(self)

    def __deepcopy__(self, memo: object) -> Self:
        return self  # a copy of a layer runs where the layer does, and needs no second arena

    @classmethod
    def from_yaml(cls, path: str | os.PathLike[str], **overrides: Any) -> Self:
        """Settings from a file, or from one in config/ by name. Keywords take precedence."""
        values = settings.merged(path, overrides)
        Settings.parse(values)  # names a misspelt keyword
        return cls(**values)

    @property
    def device(self) -> str:
        """Where a call on host arrays runs: "cpu" or "cuda:N"."""
        return self.executor().backend.name

    @property
    def device_description(self) -> str:
        return self.executor().backend.description

    def stats(self) -> Stats:
        """The counters, summed over the devices that have been used."""
        each = [dataclasses.astuple(executor.stats()) for executor in {*self._executors.values()}]
        return Stats(*map(sum, zip(*each, strict=True)))

    def close(self) -> None:
        """Wait for the work in flight, and release all plans, weights and memory."""
        with self._lock:
            self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        default = Settings()
        changed = (
            f"{name}={getattr(self.settings, name)!r}"
            for name in settings.NAMES
            if getattr(self.settings, name) != getattr(default, name)
        )
        return f"Runtime({', '.join(changed)})"

    def build(self, graph: Any, outputs: Any) -> Any:
        """A plan that computes these tensors of a `Graph`. It is tuned here. See docs/graphs.md."""
        if not hasattr(type(graph), "planned"):
            raise InputError(f"build: expected a dnnwrap.Graph, not {graph!r:.80}.")
        return graph.planned(self, outputs)

    def execute(
        self, call: Invocation, inputs: list[ArrayView], outs: Sequence[Any] = ()
    ) -> list[Any]:
        """Run a layer or a model, maybe into an array for each result. Not public."""
        x = inputs[0]
        executor = self._executors.get(x.device) or self.executor(x.device)
        if call.takes_audio:
            call.check_samples(inputs)
        if not outs:
            return invoke(executor, call, inputs)
        outs = [out_view(call.name, each, x, executor) for each in outs]
        if any(one.overlaps(other) for one, other in combinations(outs, 2)):
            raise InputError(f"{call.name}: two arrays of out overlap. Give each its own.")
        return invoke(executor, call, inputs, outs)

    def executor_for(self, input_device: int) -> Executor:
        """As `executor`, without its lock where that has been asked before. Not public."""
        return self._executors.get(input_device) or self.executor(input_device)

    def executor(self, input_device: int = HOST) -> Executor:
        """The one that runs calls on inputs from this device. Not public."""
        with self._lock:
            if not self._finalizer.alive:
                raise closed_error()
            if input_device not in self._executors:
                self._executors[input_device] = self._choose(input_device)
            return self._executors[input_device]

    def _choose(self, input_device: int) -> Executor:
        setting = self.settings.device
        if setting == "auto":
            return self._for_host_input() if input_device == HOST else self._open(input_device)
        device = HOST if setting == "cpu" else int(setting.partition(":")[2] or 0)
        if input_device not in (HOST, device):
            raise InputError(
                f"the input is on cuda:{input_device}, but the runtime has device={setting!r}. "
                "Move the input, or use a runtime on its device."
            )
        try:
            return self._open(device)
        except devices.NoGpuError as error:
            raise DeviceError(
                f"device={setting!r} needs a GPU, but {error} Use device='cpu' to run without one."
            ) from None

    def _for_host_input(self) -> Executor:
        if self.settings.providers != ("numpy",):
            try:
                return self._open(0)
            except (OutOfMemory, devices.ForkedError):
                raise  # the GPU is sound, and the CPU would stay the choice for good
            except DeviceError as error:
                if "numpy" not in self.settings.providers:
                    raise DeviceError(
                        f"providers={list(self.settings.providers)} need a GPU, but {error}"
                    ) from error
                if not isinstance(error, devices.NoGpuError):
                    message = f"dnnwrap runs on the CPU, because the GPU is unusable: {error}"
                    warnings.warn(message, RuntimeWarning, stacklevel=2)
        return self._open(HOST)

    def _open(self, device: int) -> Executor:
        for executor in self._executors.values():
            if executor.device == device:
                return executor
        usable = ["numpy"] if device == HOST else ["cudnn", "kernels"]
        if not set(usable) & set(self.settings.providers):
            raise InputError(
                f"providers={list(self.settings.providers)} cannot run on "
                f"{'the CPU' if device == HOST else 'a GPU'}. Allow {' or '.join(usable)}."
            )
        backend = devices.open_backend(device, self.settings, self.store)
        return Executor(backend, self.settings, self.store, self._log)


def _close_all(executors: dict[int, Executor]) -> None:
    for executor in {*executors.values()}:
        executor.close()


_shared: dict[str, Runtime] = {}
_shared_lock = threading.Lock()
_runtimes: weakref.WeakSet[Runtime] = weakref.WeakSet()


def _enter_child_process() -> None:
    """A GPU's executors are dropped unclosed. Opening one again says what is wrong."""
    global _shared_lock
    _shared_lock = threading.Lock()
    for runtime in _runtimes:
        runtime._lock = threading.Lock()
        for device, executor in list(runtime._executors.items()):
            executor.enter_child_process()
            if executor.device != HOST:
                del runtime._executors[device]


os.register_at_fork(after_in_child=_enter_child_process)


def choose(runtime: Runtime | None, device: object = None) -> Runtime:
    """The given runtime, or else the one with default settings that all such callers share."""
    if runtime is not None:
        if not isinstance(runtime, Runtime):
            raise InputError(f"runtime must be a dnnwrap.Runtime, not {runtime!r}.")
        if device is not None:
            raise InputError("give device or runtime, not both: a runtime has its own device.")
        return runtime
    name = "auto" if device is None else settings.parse_device("device", device)
    if (shared := _shared.get(name)) and shared._finalizer.alive:
        return shared
    with _shared_lock:
        if name not in _shared or not _shared[name]._finalizer.alive:
            _shared[name] = Runtime(name)
        return _shared[name]


_by_settings: weakref.WeakValueDictionary[Settings, Runtime] = weakref.WeakValueDictionary()


def unopened(chosen: Settings) -> Runtime:
    """A new runtime that opens no device until it is used."""
    runtime = Runtime.__new__(Runtime)
    runtime._set_up(chosen)
    return runtime


def shared_with(chosen: Settings) -> Runtime:
    """The process's one runtime for these settings."""
    is_default = chosen == Settings.parse({"device": chosen.device})
    known: Any = _shared if is_default else _by_settings
    key = chosen.device if is_default else chosen
    with _shared_lock:
        found = known.get(key)
        if found is None or not found._finalizer.alive:
            found = known[key] = unopened(chosen)
        return found
