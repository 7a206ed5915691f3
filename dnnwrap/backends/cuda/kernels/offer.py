"""What a kernel's module hands to the provider."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from dnnwrap.backends.cuda.compiler import Kernel
from dnnwrap.backends.cuda.kernels.arguments import Field
from dnnwrap.planning.protocols import Places, Prospect


class Grid(NamedTuple):
    blocks: int
    threads: int
    fields: Field


class Pass(NamedTuple):
    kernel: Kernel
    grid: Callable[[Places], Grid]  # the last task's places include a "workspace"


class Offer(NamedTuple):
    engine: str
    passes: Sequence[Pass]  # launched in order
    prospect: Prospect = Prospect.GOOD
    workspace: int = 0
