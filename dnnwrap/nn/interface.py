"""What a model takes and gives, and how its input is made from audio."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

from numpy.typing import NDArray

from dnnwrap.lowering.io_spec import IOSpec
from dnnwrap.ops.audio.log_mel import LogMel
from dnnwrap.ops.audio.stats import FeatureStats


class FeatureOps(NamedTuple):
    """What makes a model's input from samples, in order."""

    log_mel: LogMel | None
    stats: Sequence[FeatureStats]  # each is applied before the next is taken
    multiple: int = 1  # up to which samples are then padded
    chunk_size: int | None = None  # each run of so many samples is an item of its own


class Features(Protocol):
    """How an input is made from audio."""

    @property
    def channel(self) -> int | Literal["average"]: ...

    @property
    def resampler(self) -> str: ...

    @property
    def sample_rate(self) -> int: ...

    def ops(self, bins: int) -> FeatureOps: ...

    def __call__(self, samples: NDArray[Any], bins: int) -> NDArray[Any]: ...


@dataclass(frozen=True)
class Interface:
    source: IOSpec
    results: tuple[IOSpec, ...]
    features: Features | None

    @property
    def has_time(self) -> bool:
        return "time" in self.source.axis_names

    @property
    def sample_rate(self) -> int:
        """At which a recording is read for it."""
        return self.source.sample_rate or (self.features.sample_rate if self.features else 0)

    @property
    def bins(self) -> int:
        return self.source.columns or self.source.channels or 1

    def named(self, values: Sequence[Any]) -> Any:
        """One for each output, as a caller gets them: by name where there are several."""
        if len(self.results) == 1:
            return values[0]
        return {spec.name: each for spec, each in zip(self.results, values, strict=True)}
