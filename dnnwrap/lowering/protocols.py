"""What lowering and tuning ask of a backend and of its providers."""

import enum
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from dnnwrap.base.arrays import Dims
from dnnwrap.base.dtypes import DType
from dnnwrap.base.errors import DeviceError, InputError
from dnnwrap.ir.types import Shape
from dnnwrap.lowering.tasks import Problem


class TensorArg(NamedTuple):
    """How a launch finds a tensor: `addresses[slot]`, with these strides in elements."""

    slot: int
    shape: Shape
    strides: Dims
    address: int | None = None  # where that is known to be the same in every launch


NO_SLOT = -1  # of a tensor between the tasks of a problem, which is never stored

TensorArgs = Sequence[Mapping[str, TensorArg]]  # for each task of a problem, by role
Launch = Callable[[Sequence[int], int], None]  # (addresses, stream)


class Rejected(DeviceError):
    """A candidate cannot be built or launched, or breaks a promise. The tuner drops it."""


class OutOfMemory(DeviceError):
    """It says nothing of a candidate and may pass, so it ends a tuning and is never remembered."""


class Capturing(InputError):
    """A stream is being captured into a caller's graph, so its calls must go another way."""


class Unknown(DeviceError):
    """A catalog of a device that is not here cannot say what would be offered on it."""


@dataclass(frozen=True)
class Executable:
    """A built candidate."""

    # (tensors, the workspace's slot). All that does not depend on an address is worked out here.
    bind: Callable[[TensorArgs, int], Launch]
    # (tensors, the workspace's slot, addresses of scratch tensors). Raises Rejected. For code that
    # is not ours, and that our tests therefore cannot vouch for.
    verify: Callable[[TensorArgs, int, Sequence[int]], None] | None = None
    serialize: Callable[[], bytes] | None = None  # for its candidate's `restore`
    # Only where its launches share some state, and so must not overlap: build one that shares none.
    duplicate: Callable[[ExitStack], "Executable"] | None = None
    # (a stream). Raises Rejected if even one launch would do lasting harm. Not for worker threads.
    validate: Callable[[int], None] = lambda stream: None
    is_one_launch: bool = False  # which alone starts sooner than a recording of it does
    # As `bind`, but the next launch may start before this ends. Only one that has this too is sure
    # to wait for its input then.
    bind_overlapped: Callable[[TensorArgs, int], Launch] | None = None
    # Only where it may upload a segment table: the same, for a table that needs no upload.
    without_upload: "Executable | None" = None


class Priority(enum.IntEnum):
    """A candidate's chance of winning. Where nothing is timed, the first of the best is taken."""

    NORMAL = 0
    LOW = 1
    LAST_RESORT = 2  # tried only when nothing else works


@dataclass(frozen=True, eq=False)
class Candidate:
    """One way to solve a problem, described without being built."""

    provider: str
    engine: str  # with its knobs; the provider can look up the candidate from it
    workspace: int
    build: Callable[[ExitStack], Executable]  # the stack releases what the executable holds
    compiles: bool = False  # slow to build, so worth a thread
    priority: Priority = Priority.NORMAL
    # Only where each shape needs a compile of its own: build from what was serialized.
    restore: Callable[[ExitStack, bytes], Executable] | None = None
    workspace_is_a_bound: bool = False  # where only a device that is not here knows the figure
    series: str | None = None  # shared by the knob settings that a heuristic offers, best first


class Space(NamedTuple):
    """An engine's knobs, for a search."""

    values: Mapping[str, Sequence[int]]  # that each can take, in order
    setting: Mapping[str, int]
    name: Callable[[Mapping[str, int]], str]  # of the engine with another setting


class Catalog(Protocol):
    """The part of a provider that describes candidates."""

    name: str

    def candidates(self, problem: Problem, workspace_limit: int) -> list[Candidate]:
        """The candidates that keep the numeric promises, the most promising first."""

    def lookup(
        self, owner: ExitStack, problem: Problem, engine: str, workspace_limit: int
    ) -> Candidate | None:
        """A candidate by name, which may have been offered for a problem of another size.

        It can be built once, before `owner` closes.
        """


class Provider(Catalog, Protocol):
    def precompile(self, problems: Iterable[Problem], workspace_limit: int) -> None:
        """The candidates of all these are about to be built, which may be quicker together."""

    def space(self, problem: Problem, engine: str) -> Space | None:
        """None for an engine without knobs, and for any text that names no engine.

        Not every setting need be valid: `lookup` gives None for one that is not.
        """


class Arena(Protocol):
    """Memory that grows in place."""

    address: int  # it may be 0 while the size is
    size: int

    def grow(self, size: int) -> None:
        """To at least this size, which is within the limit that it was reserved with."""


class Backend(Protocol):
    """A device. It is used between `enter` and `leave`, or within `apart_from_streams`.

    One thread may plan, on the backend's own stream, while another is in a call.
    """

    device: int
    name: str  # "cpu" or "cuda:N"
    description: str
    identity: tuple[str, ...]  # the hardware, then the code; a change makes stored choices stale
    providers: Sequence[Provider]
    # How many times faster it must be to round a sum to a half before adding its bias.
    early_rounding_handicap: float
    launch_seconds: float  # that each launch of a plan costs beyond its time in a trial
    trial_limit: int  # bytes of activations past which a trial learns nothing more
    stream: int  # its own, for planning and trials

    def enter(self, stream: int) -> Any:
        """Make the device current, and order `stream` after the runtime's earlier work.

        Only a GpuBackend raises Capturing.
        """

    def leave(self, stream: int, entered: Any) -> None: ...

    def order(self, later: int, earlier: int) -> None:
        """Make one stream wait for the work that another has now. It needs no `enter`."""

    def apart_from_streams(self) -> AbstractContextManager[None]:
        """In place of `enter`, or around it. Memory may then be managed during a capture."""

    def adopt_thread(self) -> None:
        """Let a worker thread build candidates."""

    def reserve_arena(self, owner: ExitStack, limit: int) -> Arena: ...

    def allocate(self, owner: ExitStack, nbytes: int) -> int: ...

    def allocate_on_host(self, owner: ExitStack, nbytes: int) -> int:
        """Host memory, at an address that the device's launches can use."""

    def place(self, owner: ExitStack, data: NDArray[Any]) -> int:
        """Put a contiguous array on the device, and return its address there."""

    def create_stream(self) -> int:
        """Another of its own, until it closes."""

    def wait(self, stream: int) -> None:
        """For the work on one stream. This and the two copies need only `apart_from_streams`."""

    def write(self, address: int, data: NDArray[Any], stream: int | None = None) -> None:
        """Copy a contiguous array to the device, by default on its own stream, and wait."""

    def read(self, address: int, into: NDArray[Any], stream: int) -> None:
        """Fill a contiguous array from the device once `stream` has finished, and wait."""

    def fill_random(self, address: int, count: int, dtype: DType, deviation: float) -> None:
        """The same values for the same arguments. Integers ignore `deviation`."""

    def record(
        self, owner: ExitStack, launches: Sequence[Launch], addresses: Sequence[int]
    ) -> Launch:
        """One launch that replays these, always on the same addresses."""

    def time(self, launch: Launch, addresses: Sequence[int]) -> float:
        """Seconds from starting a launch on an idle device until its work is done."""

    def synchronize(self) -> None:
        """Wait for the work on its own stream, and for that of each call that has left."""

    def close(self) -> None: ...


class Checksum(Protocol):
    def start(self, stream: int) -> Callable[[], bool]:
        """Launch a comparison. The test for a change waits for it, and needs no `enter`."""


class GpuBackend(Backend, Protocol):
    def checksum(self, owner: ExitStack, spans: Sequence[tuple[int, int]], stream: int) -> Checksum:
        """Of the device's memory between each pair of addresses, as it is now."""

    def capture_of(self, stream: int) -> int:
        """Names the graph that a stream is captured into."""

    def watch_graph(self, stream: int) -> Callable[[], bool]:
        """A test, for any thread, of whether that graph is gone and its launches have ended."""
