"""PyTorch's tracers cannot see work that is done through addresses, so they are kept out of it."""

import functools
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from dnnwrap.base.errors import InputError

P = ParamSpec("P")
R = TypeVar("R")

_REFUSAL = (
    "a dnnwrap call cannot be recorded in a PyTorch graph. Call it outside the traced code, or use "
    "torch.compile without fullgraph=True."
)
_probes: list[Callable[[], object]] = []  # looking them up would take longer than calling them


def untraced(function: Callable[P, R]) -> Callable[P, R]:
    """torch.compile breaks its graph around the function; torch.jit.trace and export are errors."""

    @functools.wraps(function)
    def entry(*args: P.args, **kwargs: P.kwargs) -> R:
        if _probes or ("torch" in sys.modules and _find_probes()):
            is_compiling, is_tracing, dynamo_callback = _probes
            # Dynamo may pass over this frame and still take those below it, hence the last.
            if is_compiling() or is_tracing() or dynamo_callback():
                torch = sys.modules["torch"]
                return torch.compiler.disable(_run)(torch, entry, function, args, kwargs)
        return function(*args, **kwargs)

    # The marks of torch.compiler.disable, whose own wrapper would need PyTorch to be imported.
    vars(entry).update(_torchdynamo_disable=True, _torchdynamo_disable_msg=_REFUSAL)
    return entry


def _find_probes() -> bool:
    torch = sys.modules["torch"]
    try:
        callback = torch._C._dynamo.eval_frame.get_eval_frame_callback
        _probes[:] = torch.compiler.is_compiling, torch._C._is_tracing, callback
    except AttributeError:  # another thread is still importing it
        return False
    return True


def _run(torch: Any, entry: Any, function: Callable[..., R], args: Any, kwargs: Any) -> R:
    # The flag of an export is the whole process's, but its fake tensors are this thread's.
    is_fake = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
    if torch.jit.is_tracing() or (is_fake and torch.compiler.is_exporting()):
        tracer = "torch.jit.trace" if torch.jit.is_tracing() else "torch.export"
        raise InputError(f"{function.__qualname__} was called under {tracer}, but {_REFUSAL}")
    # Every entry has the same code, which Dynamo would otherwise compile up to its limit.
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(entry.__code__, frames._FrameExecStrategy(skip, skip))
    return function(*args, **kwargs)
