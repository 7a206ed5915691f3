"""Another framework's tensors, as a builder knows them."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dnnwrap.base.errors import InputError
from dnnwrap.ir.types import TensorType
from dnnwrap.nn.layer import Layer

# A size that depends on the input's is known by its values at many sample inputs.
# In a graph from PyTorch, each result's shape is checked against PyTorch's at all of them.
Size = int | NDArray[np.int64]
SAMPLES = 256
_SPREAD = 1 << 16


class Unsupported(InputError):
    """Why an op cannot be imported. It follows the op's name in a sentence."""


def samples_of(example: int, seed: int) -> Size:
    """For one free size of the input. The example comes first, and none is smaller."""
    return example + np.random.default_rng(seed).integers(_SPREAD, size=SAMPLES) * (
        np.arange(SAMPLES) > 0
    )


def same(one: Any, other: Any) -> bool:
    return bool(np.all(one == other))


def is_fixed(size: Any) -> bool:
    return same(size, np.ravel(size)[0])


def at_example(size: Any) -> Any:
    return np.ravel(size)[0].item()


def fixed(size: Size, what: str) -> int:
    if not is_fixed(size):
        raise Unsupported(f"its {what} depends on the input's size")
    return at_example(size)


@dataclass(frozen=True, eq=False)
class Constant:
    """A tensor that does not depend on the input. Its values are read only to make a model."""

    shape: tuple[int, ...]
    name: str  # of the weight that it comes from
    read: Callable[[Any], NDArray[Any]]  # from the importer's own source of weights

    def mapped(self, function: Callable[[NDArray[Any]], Any], *shape: int) -> "Constant":
        def read(source: Any) -> NDArray[Any]:
            with np.errstate(all="ignore"):
                return function(self.read(source))

        return Constant(shape or self.shape, self.name, read)


@dataclass(frozen=True, eq=False)
class Step:
    """One op of the model. Patterns match `op` and `operands`, and unused steps are dropped."""

    op: str
    operands: tuple[Any, ...]
    type: TensorType
    is_flat: bool  # it has no second axis
    layer: Layer | None = None  # without weights. None for the input, and for part of a pattern.
    inputs: tuple["Step", ...] = ()
    weights: Mapping[str, Constant] = field(default_factory=dict)
    depth: int = 0  # the most layers from the input to here

    @property
    def is_computed(self) -> bool:
        return self.layer is not None or self.op == "input"


def partial_step(op: str, like: Step, *operands: Any) -> Step:
    """One that cannot run, unless a later op completes its pattern."""
    return Step(op, operands, like.type, like.is_flat)


@dataclass(frozen=True, eq=False)
class Tensor:
    """A step's result, on the other framework's axes.

    Each axis lists those of ours that it runs over, the slowest first: none for a size of one, or
    "CW" after a reshape. "c" and "w" are the two factors of channels that we have flattened. An
    item's vector that is repeated over time has "H" too.
    """

    step: Step
    axes: tuple[str, ...]
    sizes: Mapping[str, Size]  # by letter

    @classmethod
    def of(cls, step: Step, axes: Sequence[str], sizes: Mapping[str, Size]) -> "Tensor":
        kept = ["".join(a for a in axis if not same(sizes[a], 1)) for axis in axes]
        return cls(step, tuple(axis.replace("cw", "C") for axis in kept), sizes)

    @property
    def shape(self) -> list[Size]:
        return [math.prod(self.sizes[letter] for letter in axis) for axis in self.axes]

    @property
    def letters(self) -> str:
        return "".join(self.axes)

    @property
    def channels(self) -> int:
        assert self.step.type.channels is not None
        return self.step.type.channels

    @property
    def is_repeated(self) -> bool:
        return self.step.type.is_per_item and not {"H", "W"}.isdisjoint(self.letters)

    def holding(self, step: Step) -> "Tensor":
        """Another result of the same shape."""
        return replace(self, step=step)

    def index(self, dim: int) -> int:
        return dim % max(len(self.axes), 1)
