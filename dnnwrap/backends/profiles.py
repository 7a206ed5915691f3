"""A profile describes a device well enough to plan for it elsewhere."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from dnnwrap.tuning.records import TuningRecord


class Gpu(NamedTuple):
    capability: tuple[int, int]
    memory: int
    multiprocessors: int
    shared_bytes: int  # the most that a block can have
    cudnn_description: str  # cuDNN's own, in JSON
    has_virtual_memory: bool = True


@dataclass(frozen=True)
class Profile:
    name: str | None  # of the hardware; None for whichever CPU is here
    gpu: Gpu | None = None
    versions: tuple[str, ...] = ()  # of the libraries there, such as "cuDNN 9.19.0"; or else any
    records: Mapping[str, TuningRecord] = field(default_factory=dict)  # by digest
