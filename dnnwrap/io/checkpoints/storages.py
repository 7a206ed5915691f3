"""PyTorch's storages, and reading the part of one that a tensor views."""

import math
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from dnnwrap.base import arrays, checks
from dnnwrap.base.arrays import Dims
from dnnwrap.base.dtypes import DType

_MAX_AXES = 32
_SMALL_READ = 1 << 16  # bytes; under this, reading the gaps costs less than seeking over them


@dataclass(frozen=True)
class Storage:
    file: IO[bytes]  # holds this storage and nothing else
    size: int  # in bytes
    is_big_endian: bool = False


def read_view(
    storage: Storage, dtype: DType, offset: Any, shape: Any, strides: Any
) -> NDArray[Any]:
    """The offset and the strides count elements. All come from the file, and none is trusted."""
    if not (_is_dims((offset,)) and _is_dims(shape) and _is_dims(strides)):
        raise ValueError("its offset, shape and strides must be integers, and none negative")
    if len(shape) != len(strides):
        raise ValueError(f"it has the shape {shape} but the strides {strides}")
    if math.prod(shape) > checks.LARGEST_INTEGER:
        raise ValueError(f"its shape {shape} is over the limit of {checks.LARGEST_INTEGER} values")
    if 0 in shape:
        return np.empty(shape, dtype)
    end, held = offset + _span(shape, strides), storage.size // dtype.itemsize
    if end > held:
        raise ValueError(
            f"offset {offset}, shape {shape} and strides {strides} need {end} elements, "
            f"but its storage has {held}"
        )
    strides = tuple(stride if size > 1 else 0 for size, stride in zip(shape, strides, strict=True))
    bits = np.dtype(f"{'>' if storage.is_big_endian else '<'}u{dtype.itemsize}")
    return _gather(storage.file, bits, offset, shape, strides).view(dtype)


def _is_dims(values: object) -> bool:
    return (
        isinstance(values, tuple)
        and len(values) <= _MAX_AXES
        and all(type(value) is int and 0 <= value < 1 << 63 for value in values)
    )


def _span(shape: Dims, strides: Dims) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def _gather(file: IO[bytes], bits: DType, offset: int, shape: Dims, strides: Dims) -> NDArray[Any]:
    span = _span(shape, strides)
    is_mostly_gaps = span > max(2 * math.prod(shape), _SMALL_READ // bits.itemsize)
    # The halves of a view that overlaps itself would read the same bytes over and over.
    if is_mostly_gaps and not arrays.may_repeat_elements(shape, strides):
        axis = max(range(len(shape)), key=lambda axis: strides[axis] * (shape[axis] > 1))
        middle, halves = shape[axis] // 2, []
        for start, size in ((0, middle), (middle, shape[axis] - middle)):
            half = (*shape[:axis], size, *shape[axis + 1 :])
            halves.append(_gather(file, bits, offset + start * strides[axis], half, strides).copy())
        return np.concatenate(halves, axis)
    file.seek(offset * bits.itemsize)
    content = file.read(span * bits.itemsize)
    if len(content) < span * bits.itemsize:
        raise EOFError
    native = np.frombuffer(content, bits).astype(bits.newbyteorder("="), copy=False)
    return np.ndarray(shape, native.dtype, native, 0, [step * bits.itemsize for step in strides])
