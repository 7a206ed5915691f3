"""Weight norm, which PyTorch stores as a gain and a direction in place of the weight."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dnnwrap.base import arrays
from dnnwrap.base.errors import InputError

# The older spelling, and that of torch.nn.utils.parametrizations.
_SPELLINGS = (
    ("weight_g", "weight_v"),
    ("parametrizations.weight.original0", "parametrizations.weight.original1"),
)


def pairs(keys: Iterable[Any]) -> dict[str, tuple[str, str]]:
    """The keys of a gain and a direction, by the key of the weight that they stand for."""
    known, found = dict.fromkeys(key for key in keys if isinstance(key, str)), dict[str, Any]()
    for gain, direction in _SPELLINGS:
        for key in known:
            if f".{key}".endswith(f".{direction}"):
                start = key.removesuffix(direction)
                found |= {f"{start}weight": (start + gain, key)} if start + gain in known else {}
    return found


def folded(key: str, gain: Any, direction: Any) -> NDArray[np.float64]:
    """gain * direction / its norm over every axis along which the gain is one number."""
    g, v = (arrays.to_numpy(each).astype(np.float64) for each in (gain, direction))
    g = g.reshape((1,) * v.ndim) if g.size == 1 else g
    if g.ndim != v.ndim or any(n not in (1, m) for n, m in zip(g.shape, v.shape, strict=True)):
        raise InputError(
            f"weight {key!r} has a gain of shape {g.shape}, which does not fit its direction's "
            f"{v.shape}."
        )
    axes = tuple(axis for axis, size in enumerate(g.shape) if size == 1)
    norm = np.sqrt(np.square(v).sum(axes, keepdims=True))
    if not norm.all():
        raise InputError(
            f"weight {key!r} has a direction of zeros, which has no norm to divide by."
        )
    v *= g  # in place, since a new array's page faults cost more than the arithmetic
    v /= norm
    return v
