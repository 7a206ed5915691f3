"""Element types. Inside dnnwrap a dtype is always a NumPy dtype."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from dnnwrap.base import checks
from dnnwrap.base.errors import InputError

DType = np.dtype[Any]

FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
INT8: DType = np.dtype(np.int8)
INT16: DType = np.dtype(np.int16)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)

HALVES = (FLOAT16, BFLOAT16)
COMPUTED = (FLOAT32, *HALVES)
FLOATS = (*COMPUTED, FLOAT64)

_BY_NAME = {dtype.name: dtype for dtype in COMPUTED}
_ALIASES = {"fp32": FLOAT32, "fp16": FLOAT16, "half": FLOAT16, "bf16": BFLOAT16}


def parse(value: object) -> DType:
    """The compute type for a name or for a NumPy, PyTorch or CuPy dtype. None is float32."""
    if value is None:
        return FLOAT32
    name = name_of(value)
    if name in ("float64", "fp64", "double"):  # whose nearest spelling would be float16
        raise InputError(f"dtype {name!r} is not supported. The widest is float32.")
    return _BY_NAME[checks.choice("dtype", name, _BY_NAME)]


def name_of(value: object) -> str:
    name = str(getattr(value, "__name__", value)).strip().lower().removeprefix("torch.")
    return _ALIASES[name].name if name in _ALIASES else name


def of_sums(dtype: DType) -> DType:
    """What a convolution of this dtype gives."""
    return INT32 if dtype == INT8 else dtype


def cast_weight(name: str, values: NDArray[Any], dtype: DType) -> NDArray[Any]:
    """Copy a float tensor into `dtype`, refusing to turn a finite value into an infinite one."""
    if values.dtype not in FLOATS:
        raise InputError(f"weight {name!r} is {values.dtype}, but it must hold floats.")
    with np.errstate(over="ignore"):
        cast = values.astype(dtype, order="C")
    if not _is_all_finite(cast) and (overflowed := np.isinf(cast) & np.isfinite(values)).any():
        largest = float(np.nextafter(dtype.type(np.inf), dtype.type(0)))
        raise InputError(
            f"weight {name!r} holds {float(values[overflowed][0]):g}, past the largest {dtype} "
            f"({largest:g}). Use a dtype with a wider range."
        )
    return cast


def _is_all_finite(values: NDArray[Any]) -> bool:
    """By the largest bits of each sign, since `np.isfinite` takes ten times as long on halves."""
    limits = np.array([np.inf, -np.inf], values.dtype)
    kinds = f"i{values.itemsize}", f"u{values.itemsize}"
    return all(
        values.view(kind).max(initial=0) < limit.view(kind)
        for kind, limit in zip(kinds, limits, strict=True)
    )
