"""The dtypes of elementwise work, and PyTorch's rules for mixing them."""

from collections.abc import Iterable
from functools import reduce

import numpy as np

from dnnwrap.base import checks, dtypes
from dnnwrap.base.dtypes import DType
from dnnwrap.base.errors import InputError

_WHOLE = ("bool", "uint8", "int8", "int16", "int32", "int64")
ELEMENTS: dict[str, DType] = {
    each.name: each
    for each in (
        *map(np.dtype, _WHOLE),
        *dtypes.FLOATS,
        *map(np.dtype, ("complex64", "complex128")),
    )
}
_BOOLEAN, _INTEGER, _FLOAT, _COMPLEX = range(4)


def parse(value: object) -> DType:
    return ELEMENTS[checks.choice("dtype", dtypes.name_of(value), ELEMENTS)]


def computed_in(dtype: DType) -> DType:
    return dtypes.FLOAT32 if dtype in dtypes.HALVES else dtype


def result_type(operands: Iterable[tuple[DType, int]], wanted: object = None) -> DType:
    """For these dtypes and ranks. One with no axes counts only if it is of a wider kind."""
    with_axes: list[DType] = []
    without: list[DType] = []
    for dtype, rank in operands:
        if dtype not in ELEMENTS.values():
            raise InputError(f"an input has dtype {dtype}. Convert it to: {', '.join(ELEMENTS)}.")
        (with_axes if rank else without).append(dtype)
    if not (with_axes and without):
        common = reduce(_promoted, with_axes or without)
    else:
        common, lone = reduce(_promoted, with_axes), reduce(_promoted, without)
        if (_kind(common), _kind(lone)) == (_FLOAT, _COMPLEX):
            common = _promoted(common, ELEMENTS["complex64"])
        elif _kind(lone) > _kind(common):
            common = lone
    if wanted is None:
        return common
    if _kind(parse(wanted)) < _kind(common) == _COMPLEX:
        raise InputError(f"dtype={wanted!r} would drop an input's imaginary part. Leave it out.")
    return parse(wanted)


def with_number(dtype: DType, number: object) -> DType:
    """For a tensor and a Python number."""
    if isinstance(number, bool | np.bool_):
        return dtype
    own = dtypes.FLOAT32 if isinstance(number, float | np.floating) else dtypes.INT64
    return result_type([(dtype, 1), (own, 0)])


def _kind(dtype: DType) -> int:
    return {"b": _BOOLEAN, "u": _INTEGER, "i": _INTEGER, "c": _COMPLEX}.get(dtype.kind, _FLOAT)


def _promoted(first: DType, second: DType) -> DType:
    low, high = sorted((first, second), key=_kind)
    if low == high or _kind(low) < min(_kind(high), _FLOAT):
        return high
    return np.promote_types(computed_in(low), computed_in(high))
