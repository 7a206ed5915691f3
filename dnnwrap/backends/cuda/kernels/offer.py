"""What a kernel's module hands to the provider."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from dnnwrap.backends.cuda.compiler import Kernel
from dnnwrap.lowering.protocols import Launch, Priority, TensorArgs


class Pass(NamedTuple):
    kernel: Kernel
    # (the loaded function, tensors). The last task's tensors include a "workspace".
    bind: Callable[[Any, TensorArgs], Launch]
    has_counter: bool = False  # they also include a "counter": a zero, which each launch leaves so


class Offer(NamedTuple):
    engine: str
    passes: Sequence[Pass]  # launched in order
    priority: Priority = Priority.NORMAL
    workspace: int = 0
