"""What a kernel's module hands to the provider."""

from collections.abc import Callable
from typing import NamedTuple

from dnnwrap.backends.cuda.compiler import Kernel
from dnnwrap.backends.cuda.kernels.arguments import Field
from dnnwrap.planning.protocols import Places, Prospect


class Grid(NamedTuple):
    blocks: int
    threads: int
    fields: Field


class Offer(NamedTuple):
    engine: str
    kernel: Kernel
    grid: Callable[[Places], Grid]
    prospect: Prospect = Prospect.GOOD
