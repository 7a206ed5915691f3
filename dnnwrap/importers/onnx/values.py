"""What a tensor of the file can stand for, beside a builder's Tensor."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dnnwrap.base import dtypes
from dnnwrap.base.dtypes import DType
from dnnwrap.importers.building.tensors import (
    Constant,
    Size,
    Tensor,
    Unsupported,
    at_example,
    is_fixed,
)

MOST_SIZES = 64  # in one tensor of them


@dataclass(frozen=True, eq=False)
class Known:
    """It does not depend on the input. A stored one is read when it is first needed."""

    shape: tuple[int, ...]
    dtype: DType
    name: str
    read: Callable[[], NDArray[Any]]

    @classmethod
    def of(cls, array: NDArray[Any], name: str = "") -> "Known":
        return cls(array.shape, array.dtype, name, lambda: array)

    @cached_property
    def array(self) -> NDArray[Any]:
        return self.read()


@dataclass(frozen=True, eq=False)
class Sampled:
    """A few numbers that depend on the input's size. The last axis of `samples` is over sizes."""

    samples: NDArray[Any]  # floats are in float64, since the file's own are inexact on long inputs
    dtype: DType

    @property
    def shape(self) -> tuple[int, ...]:
        return self.samples.shape[:-1]


@dataclass(frozen=True, eq=False)
class Filled:
    """One number throughout a shape that follows the input's, as in the mask of a whole item."""

    shape: Sequence[Size]
    value: Known | Sampled
    is_range: bool = False  # it holds the integers below that number instead

    @property
    def dtype(self) -> DType:
        return self.value.dtype


@dataclass(frozen=True, eq=False)
class Rows:
    """The start of a table of positions, as long as the input makes it."""

    shape: Sequence[Size]
    table: Known


@dataclass(frozen=True, eq=False)
class Reshaped:
    """A tensor in a shape that splits one of our axes. Only a group norm can use it."""

    shape: Sequence[Size]
    x: Tensor


@dataclass(frozen=True, eq=False)
class Positive:
    """The condition x > 0."""

    x: Tensor

    @property
    def shape(self) -> Sequence[Size]:
        return self.x.shape


@dataclass(frozen=True)
class Missing:
    reason: str  # why the first node on the way to it could not be imported


Value = Any  # one of these, a Tensor, a list of them, or None for an input that is left out
DATA = (Tensor, Reshaped, Positive)  # those that hold the input's values


def sampled(samples: NDArray[Any], dtype: DType) -> Known | Sampled:
    first = samples[..., :1]
    if (samples == first).all():
        return Known.of(first[..., 0].astype(dtype))
    return Sampled(samples, dtype)


def samples(value: Value) -> NDArray[Any]:
    if not isinstance(value, Known | Sampled) or math.prod(value.shape) > MOST_SIZES:
        raise Unsupported("it needs a few numbers that are constant or follow the input's size")
    array = value.samples if isinstance(value, Sampled) else value.array[..., None]
    return array.astype(np.float64) if array.dtype in dtypes.FLOATS else array


def of_sizes(given: Sequence[Size]) -> Known | Sampled:
    rows = np.broadcast_arrays(np.zeros(1, np.int64), *given)
    return sampled(np.array(rows, np.int64)[1:], dtypes.INT64)


def sizes(value: Value) -> list[Any]:
    """Each of its numbers, as itself or as samples."""
    rows = samples(value)
    return [at_example(row) if is_fixed(row) else row for row in rows.reshape(-1, rows.shape[-1])]


def integers(value: Value) -> list[int]:
    """Of an input or an attribute, since later opsets have made many attributes inputs."""
    if value is None or isinstance(value, list):
        return value or []
    if isinstance(value, Sampled):
        raise Unsupported("one of its settings depends on the input's size")
    return sizes(value)


def uniform(value: Value) -> Filled | None:
    """The same tensor, if it is known to hold one number."""
    if isinstance(value, Known | Sampled) and math.prod(value.shape) == 1:
        single = Known.of(value.array.reshape(())) if isinstance(value, Known) else None
        return Filled(value.shape, single or Sampled(samples(value).ravel(), value.dtype))
    return value if isinstance(value, Filled) else None


def number(value: Value) -> Any:
    """None unless it holds only one. It is samples where it depends on the input's size."""
    found = uniform(value)
    if found is None or found.is_range:
        return None
    if isinstance(found.value, Sampled):
        return found.value.samples
    return decimal(found.value.array.item())


def decimal(value: float) -> float:
    """The shortest that gives the same float32, so that a saved model reads well."""
    return float(str(np.float32(value)))


def constant(value: Value) -> Constant:
    if not isinstance(value, Known):
        raise Unsupported("it needs weights where it has a tensor that depends on the input")

    def read(_: object) -> NDArray[Any]:
        return value.array if value.dtype in dtypes.FLOATS else value.array.astype(np.float64)

    # It becomes a layer's name, which is printed. Only those that we make up have a space.
    return Constant(value.shape, re.sub(r"[^\w./:-]", "_", value.name), read)


def optional(value: Value) -> Constant | None:
    return None if value is None else constant(value)
