"""The CUDA driver's calls that dnnwrap makes, checked, on plain integers.

Those of a warm call go through ctypes, which takes a third of cuda.bindings' microseconds.
"""

import ctypes
import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from ctypes import byref, c_uint, c_void_p
from typing import Any, NamedTuple

from dnnwrap.base.errors import DeviceError, LimitError
from dnnwrap.lowering.protocols import OutOfMemory, Rejected

with suppress(ImportError):  # an audit lists our kernels without the CUDA extra, and calls nothing
    from cuda.bindings import driver as cu

OLDEST_CAPABILITY = (8, 0)
MAKE_ROOM = "Free some GPU memory, such as a framework's cache, or lower arena_limit."
# Each thread that the GPU can hold has this much. A kernel that needs more makes the driver enlarge
# them all, for as long as the context lives.
USUAL_STACK_BYTES = 1024
_NEARLY_FULL_BYTES = 64 << 20
_USUAL_SHARED_BYTES = 48 << 10  # a kernel must ask for more
# A launch that fails so would fail again, as of a cluster on a slice of a GPU. No harm is done.
_REFUSALS = (
    "CUDA_ERROR_INVALID_VALUE",
    "CUDA_ERROR_INVALID_CLUSTER_SIZE",
    "CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES",
)


class DeviceFacts(NamedTuple):
    name: str
    capability: tuple[int, int]
    memory: int
    multiprocessors: int
    shared_bytes: int  # the most that a block can have


class _LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", c_void_p),
        ("attribute_count", c_uint),
    )


# A CUlaunchAttribute: PROGRAMMATIC_STREAM_SERIALIZATION, and from its third word the value.
_EARLY_LAUNCH = (c_uint * 18)(6, 0, 1)


@functools.cache
def library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def call(function: Callable[..., tuple[Any, ...]], *arguments: object) -> Any:
    result = function(*arguments)
    if result[0]:
        raise _failure(function, result[0])
    return result[1] if len(result) > 1 else None


def _failure(function: Callable[..., object], status: Any) -> DeviceError:
    status = cu.CUresult(status)
    text = cu.cuGetErrorString(status)[1] or b"unknown error"
    message = f"{function.__name__} failed with {status.name}: {text.decode()}."
    if status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        return OutOfMemory(f"{message} {MAKE_ROOM}")
    return DeviceError(message)


def launch_failure(function: Callable[..., object], status: Any) -> DeviceError:
    """For a call that prepares or makes a launch."""
    failure = _failure(function, status)
    return Rejected(str(failure)) if cu.CUresult(status).name in _REFUSALS else failure


def device_count() -> int:
    call(cu.cuInit, 0)
    return call(cu.cuDeviceGetCount)


def device_facts(device: int) -> DeviceFacts:
    handle, attribute = call(cu.cuDeviceGet, device), cu.CUdevice_attribute
    major, minor, multiprocessors, shared_bytes = (
        call(cu.cuDeviceGetAttribute, which, handle)
        for which in (
            attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
            attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
            attribute.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
            attribute.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
        )
    )
    name = call(cu.cuDeviceGetName, 256, handle).split(b"\0")[0].decode()
    memory = call(cu.cuDeviceTotalMem, handle)
    return DeviceFacts(name, (major, minor), memory, multiprocessors, shared_bytes)


def checked_facts(device: int) -> DeviceFacts:
    """Raises unless it is a GPU that dnnwrap can use."""
    count = device_count()
    if device >= count:
        raise DeviceError(f"there is no cuda:{device}; the last GPU is cuda:{count - 1}.")
    facts = device_facts(device)
    if facts.capability < OLDEST_CAPABILITY:
        raise DeviceError(
            "{} has compute capability {}.{}, but dnnwrap needs {}.{} or newer. Use "
            "device='cpu'.".format(facts.name, *facts.capability, *OLDEST_CAPABILITY)
        )
    return facts


def memory_bus_width(device: int) -> int:
    attribute = cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH
    return call(cu.cuDeviceGetAttribute, attribute, call(cu.cuDeviceGet, device))


def primary_context(owner: ExitStack, device: int) -> int:
    """The context that PyTorch, CuPy and cuDNN use too."""
    handle = call(cu.cuDeviceGet, device)
    context = call(cu.cuDevicePrimaryCtxRetain, handle)
    owner.callback(call, cu.cuDevicePrimaryCtxRelease, handle)
    return int(context)


def context_reader() -> Callable[[], int]:
    """A quicker `current_context`, for one thread at a time."""
    context = c_void_p()
    get, target = library().cuCtxGetCurrent, byref(context)

    def read() -> int:
        if status := get(target):
            raise _failure(cu.cuCtxGetCurrent, status)
        return context.value or 0

    return read


def current_context() -> int:
    return context_reader()()


def set_context(context: int) -> None:
    call(cu.cuCtxSetCurrent, cu.CUcontext(context))


@contextmanager
def using_context(context: int) -> Iterator[None]:
    previous = current_context()
    set_context(context)
    try:
        yield
    finally:
        set_context(previous)


def create_stream(owner: ExitStack) -> int:
    stream = call(cu.cuStreamCreate, int(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
    owner.callback(call, cu.cuStreamDestroy, stream)
    return int(stream)


def wait_for_stream(stream: int) -> None:
    call(cu.cuStreamSynchronize, stream)


def is_capturing(stream: int) -> bool:
    return bool(call(cu.cuStreamIsCapturing, stream))


def create_event(owner: ExitStack, timed: bool) -> Any:
    flags = 0 if timed else int(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING)
    event = call(cu.cuEventCreate, flags)
    owner.callback(call, cu.cuEventDestroy, event)
    return event


def record_event(event: Any, stream: int) -> None:
    call(cu.cuEventRecord, event, stream)


def order_after_event(stream: int, event: Any) -> None:
    call(cu.cuStreamWaitEvent, stream, event, 0)


def order_after_stream(later: int, earlier: int) -> None:
    with ExitStack() as owner:
        event = create_event(owner, timed=False)
        record_event(event, earlier)
        order_after_event(later, event)


def wait_for_event(event: Any) -> None:
    call(cu.cuEventSynchronize, event)


def seconds_between(start: Any, end: Any) -> float:
    wait_for_event(end)
    return call(cu.cuEventElapsedTime, start, end) / 1000


def allocate(owner: ExitStack, nbytes: int) -> int:
    address = call(cu.cuMemAlloc, max(nbytes, 1))
    owner.callback(call, cu.cuMemFree, address)
    return int(address)


def allocate_on_host(owner: ExitStack, nbytes: int) -> int:
    """Pinned, and with unified addressing at the same address on the device."""
    try:
        address = call(cu.cuMemHostAlloc, max(nbytes, 1), cu.CU_MEMHOSTALLOC_DEVICEMAP)
    except OutOfMemory:
        raise LimitError(
            f"the passes over this item need {nbytes >> 20} MiB of pinned host memory, which is "
            "not free. Cut the item, or raise arena_limit so that it runs whole."
        ) from None
    owner.callback(call, cu.cuMemFreeHost, address)
    return int(address)


def is_nearly_full() -> bool:
    """False where there is no driver, or no current device."""
    with suppress(RuntimeError, OSError):
        status, free, _ = cu.cuMemGetInfo()
        return not status and free < _NEARLY_FULL_BYTES
    return False


def zeros(owner: ExitStack, nbytes: int) -> int:
    address, source = allocate(owner, nbytes), ctypes.create_string_buffer(nbytes)
    with ExitStack() as borrowed:  # a plan can be built in any thread
        copy_to_device(address, ctypes.addressof(source), nbytes, create_stream(borrowed))
    return address


def copy_to_device(address: int, host_address: int, nbytes: int, stream: int) -> None:
    call(cu.cuMemcpyHtoDAsync, address, host_address, nbytes, stream)
    wait_for_stream(stream)


def copy_to_host(host_address: int, address: int, nbytes: int, stream: int) -> None:
    call(cu.cuMemcpyDtoHAsync, host_address, address, nbytes, stream)
    wait_for_stream(stream)


def has_virtual_memory(device: int) -> bool:
    """Whether the calls from here to `map_memory` work. On some vGPUs they do not."""
    attribute = cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED
    return bool(call(cu.cuDeviceGetAttribute, attribute, call(cu.cuDeviceGet, device)))


def _device_memory(device: int) -> Any:
    properties = cu.CUmemAllocationProp()
    properties.type = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    properties.location.id = device
    return properties


def page_size(device: int) -> int:
    least = cu.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
    return call(cu.cuMemGetAllocationGranularity, _device_memory(device), least)


def reserve_addresses(owner: ExitStack, nbytes: int) -> int:
    address = call(cu.cuMemAddressReserve, nbytes, 0, 0, 0)
    owner.callback(call, cu.cuMemAddressFree, address, nbytes)
    return int(address)


def map_memory(owner: ExitStack, device: int, address: int, nbytes: int) -> None:
    memory = call(cu.cuMemCreate, nbytes, _device_memory(device), 0)
    try:
        call(cu.cuMemMap, address, nbytes, 0, memory, 0)
    finally:
        call(cu.cuMemRelease, memory)  # the mapping keeps it from here
    owner.callback(call, cu.cuMemUnmap, address, nbytes)
    access = cu.CUmemAccessDesc()
    access.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    access.location.id = device
    access.flags = cu.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    call(cu.cuMemSetAccess, address, nbytes, [access], 1)


def load_function(owner: ExitStack, cubin: bytes, name: str) -> Any:
    module = call(cu.cuModuleLoadData, cubin)
    owner.callback(call, cu.cuModuleUnload, module)
    return call(cu.cuModuleGetFunction, module, name.encode())


def launcher(
    function: Any,
    blocks: int,
    threads: int,
    arguments: Any,
    shared_bytes: int = 0,
    starts_early: bool = True,
) -> Callable[[int], None]:
    """A launch on a stream. `arguments` is a ctypes array of pointers, read at each launch.

    A kernel that starts early must call `wait_for_prior_grid`.
    """
    if shared_bytes > _USUAL_SHARED_BYTES:
        most = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        if status := cu.cuFuncSetAttribute(function, most, shared_bytes)[0]:
            raise launch_failure(cu.cuFuncSetAttribute, status)
    # Too many blocks must reach the driver as too many, and not wrap around.
    config = _LaunchConfig((min(blocks, 2**32 - 1), 1, 1), (threads, 1, 1), shared_bytes)
    generation = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_BINARY_VERSION
    if starts_early and call(cu.cuFuncGetAttribute, generation, function) >= 90:
        config.attributes, config.attribute_count = ctypes.addressof(_EARLY_LAUNCH), 1
    launch_kernel = library().cuLaunchKernelEx
    given = byref(config), c_void_p(int(function)), byref(arguments), None

    def launch(stream: int) -> None:
        config.stream = stream
        if status := launch_kernel(*given):
            raise launch_failure(launch_kernel, status)

    return launch


@contextmanager
def _captured(stream: int, work: Callable[[], None]) -> Iterator[Any]:
    """The graph of what `work` launches on `stream`, none of which runs."""
    # Relaxed, so that other threads may go on allocating.
    call(cu.cuStreamBeginCapture, stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
    with ExitStack() as captured:
        try:
            work()
        finally:
            status, graph = cu.cuStreamEndCapture(stream)
            if not status:
                captured.callback(call, cu.cuGraphDestroy, graph)
        if status:
            raise _failure(cu.cuStreamEndCapture, status)
        yield graph


def largest_stack_frame(stream: int, work: Callable[[], None]) -> int:
    """In bytes, of the kernels that `work` would launch on `stream`."""
    with _captured(stream, work) as graph:
        status, _, count = cu.cuGraphGetNodes(graph)
        if status:
            raise _failure(cu.cuGraphGetNodes, status)
        nodes = call(cu.cuGraphGetNodes, graph, count) if count else []
        return max(map(_stack_frame, nodes), default=0)


def _stack_frame(node: Any) -> int:
    if call(cu.cuGraphNodeGetType, node) != cu.CUgraphNodeType.CU_GRAPH_NODE_TYPE_KERNEL:
        return 0
    launch = call(cu.cuGraphKernelNodeGetParams, node)
    function = launch.func if int(launch.func) else call(cu.cuKernelGetFunction, launch.kern)
    local_bytes = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES
    return call(cu.cuFuncGetAttribute, local_bytes, function)


def capture_graph(
    owner: ExitStack, stream: int, work: Callable[[], None]
) -> Callable[[object, int], None]:
    """Record what `work` launches on `stream`, as a launch that ignores its addresses."""
    with _captured(stream, work) as graph:
        executable = call(cu.cuGraphInstantiate, graph, 0)
    owner.callback(call, cu.cuGraphExecDestroy, executable)
    call(cu.cuGraphUpload, executable, stream)  # or else its first launch would
    wait_for_stream(stream)
    launch_graph, handle = library().cuGraphLaunch, c_void_p(int(executable))

    def replay(_: object, stream: int) -> None:
        if status := launch_graph(handle, c_void_p(stream) if stream else None):
            raise _failure(launch_graph, status)

    return replay
