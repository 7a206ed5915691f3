"""One GPU behind the backend interface."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from numpy.typing import NDArray

from dnnwrap.backends.cuda import driver, graphs
from dnnwrap.backends.cuda.compiler import Loader, nvrtc_version
from dnnwrap.backends.cuda.cudnn import library
from dnnwrap.backends.cuda.cudnn.handle import Handle
from dnnwrap.backends.cuda.cudnn.provider import CudnnProvider
from dnnwrap.backends.cuda.kernels.probe import Probe
from dnnwrap.backends.cuda.kernels.provider import KernelProvider
from dnnwrap.backends.cuda.kernels.reduce.checksum import Checksum
from dnnwrap.backends.cuda.memory import FixedArena, MappedArena
from dnnwrap.backends.cuda.traits import TRIAL_LIMIT, Versions
from dnnwrap.base.dtypes import DType
from dnnwrap.base.settings import Settings
from dnnwrap.lowering.protocols import Arena, Capturing, Launch, Provider
from dnnwrap.tuning.store import Store

_LEGACY_STREAM = 0


class CudaBackend:
    trial_limit = TRIAL_LIMIT
    early_rounding_handicap = 2.0
    launch_seconds = 2e-6

    def __init__(self, device: int, settings: Settings, store: Store) -> None:
        facts = driver.checked_facts(device)
        self.device = device
        self.name = f"cuda:{device}"
        self.description = f"{self.name} ({facts.name})"
        self._current_context = driver.context_reader()
        with ExitStack() as retained:
            self._context = driver.primary_context(retained, device)
            with driver.using_context(self._context), ExitStack() as owner:
                self.stream = driver.create_stream(owner)
                self._uploads = driver.create_stream(owner)  # which is never being captured
                self._last_stream = self.stream
                self._done = driver.create_event(owner, timed=False)
                self._start = driver.create_event(owner, timed=True)
                self._end = driver.create_event(owner, timed=True)
                self._loader = loader = Loader(owner, "sm_{}{}".format(*facts.capability), store)
                self._probe = Probe(owner, loader, self.stream)
                providers: list[Provider] = [KernelProvider(loader, facts)]
                cudnn = None
                if "cudnn" in settings.providers:
                    providers.append(
                        CudnnProvider(Handle(owner, self.stream), settings, self._probe)
                    )
                    cudnn = library.load().version
                self.identity = Versions(cudnn, nvrtc_version()).identity(facts.name)
                self.providers: Sequence[Provider] = providers
                self._owner = owner.pop_all()
            self._retained = retained.pop_all()

    def enter(self, stream: int) -> int:
        previous = self._current_context()
        if previous != self._context:
            driver.set_context(self._context)
        # The legacy stream orders itself and is never destroyed, so its event can wait until
        # another stream comes. Any other handle may name a new stream by the next call.
        if stream != _LEGACY_STREAM or self._last_stream != _LEGACY_STREAM:
            try:
                self._order_after_last_call(stream)
            except BaseException:
                driver.set_context(previous)
                raise
        return previous

    def _order_after_last_call(self, stream: int) -> None:
        if stream != _LEGACY_STREAM and driver.is_capturing(stream):
            raise Capturing(
                "an array on the host cannot be copied while a CUDA graph is captured. Move every "
                "array of the call to the GPU first."
            )
        if self._last_stream == _LEGACY_STREAM:
            driver.record_event(self._done, _LEGACY_STREAM)
        driver.order_after_event(stream, self._done)
        self._last_stream = stream

    def leave(self, stream: int, entered: int) -> None:
        try:
            if stream != _LEGACY_STREAM:
                driver.record_event(self._done, stream)
        finally:
            if entered != self._context:
                driver.set_context(entered)

    def order(self, later: int, earlier: int) -> None:
        with driver.using_context(self._context):
            # A graph cannot wait for what lies outside it.
            if not any(map(driver.is_capturing, {later, earlier} - {_LEGACY_STREAM})):
                driver.order_after_stream(later, earlier)

    @contextmanager
    def apart_from_streams(self) -> Iterator[None]:
        with driver.using_context(self._context), graphs.relaxed():
            yield

    def capture_of(self, stream: int) -> int:
        return graphs.capture_of(stream)

    def watch_graph(self, stream: int) -> Callable[[], bool]:
        return graphs.watch(stream)

    def checksum(self, owner: ExitStack, spans: Sequence[tuple[int, int]], stream: int) -> Checksum:
        return Checksum(owner, self._loader, spans, stream)

    def adopt_thread(self) -> None:
        driver.set_context(self._context)

    def reserve_arena(self, owner: ExitStack, limit: int) -> Arena:
        if driver.has_virtual_memory(self.device):
            return MappedArena(owner, self.device, limit)
        return FixedArena(owner, limit)

    def allocate(self, owner: ExitStack, nbytes: int) -> int:
        return driver.allocate(owner, nbytes)

    def allocate_on_host(self, owner: ExitStack, nbytes: int) -> int:
        return driver.allocate_on_host(owner, nbytes)

    def place(self, owner: ExitStack, data: NDArray[Any]) -> int:
        address = driver.allocate(owner, data.nbytes)
        self.write(address, data, self._uploads)
        return address

    def create_stream(self) -> int:
        return driver.create_stream(self._owner)

    def wait(self, stream: int) -> None:
        driver.wait_for_stream(stream)

    def write(self, address: int, data: NDArray[Any], stream: int | None = None) -> None:
        stream = self.stream if stream is None else stream
        driver.copy_to_device(address, data.ctypes.data, data.nbytes, stream)

    def read(self, address: int, into: NDArray[Any], stream: int) -> None:
        driver.copy_to_host(into.ctypes.data, address, into.nbytes, stream)

    def fill_random(self, address: int, count: int, dtype: DType, deviation: float) -> None:
        self._probe.fill(address, count, dtype, deviation)

    def record(
        self, owner: ExitStack, launches: Sequence[Launch], addresses: Sequence[int]
    ) -> Launch:
        def launch_all() -> None:
            for launch in launches:
                launch(addresses, self.stream)

        return driver.capture_graph(owner, self.stream, launch_all)

    def time(self, launch: Launch, addresses: Sequence[int]) -> float:
        driver.wait_for_stream(self.stream)
        driver.record_event(self._start, self.stream)
        launch(addresses, self.stream)
        driver.record_event(self._end, self.stream)
        return driver.seconds_between(self._start, self._end)

    def synchronize(self) -> None:
        # Not the whole device: that would spoil a graph that another thread is capturing.
        if self._last_stream == _LEGACY_STREAM:
            driver.wait_for_stream(_LEGACY_STREAM)
        driver.wait_for_event(self._done)
        driver.wait_for_stream(self.stream)

    def close(self) -> None:
        with self._retained, self.apart_from_streams():
            self._owner.close()
