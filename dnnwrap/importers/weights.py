"""A model's weights: read from a checkpoint, or drawn at random."""

import math
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dnnwrap.base import arrays
from dnnwrap.base.errors import InputError
from dnnwrap.nn import weight_norm
from dnnwrap.nn.layer import Weight


def stored_keys(checkpoint: Mapping[str, Any]) -> dict[str, tuple[str, ...]]:
    """The checkpoint's keys behind each that it can serve.

    A `std` serves as an `istd` too, and the two tensors of a weight norm as a weight.
    """
    keys = {key: (key,) for key in checkpoint if isinstance(key, str)}
    divisors = {f"{key[:-3]}istd": (key,) for key in keys if f".{key}".endswith(".std")}
    return {**divisors, **keys, **weight_norm.pairs(keys)}


def read(checkpoint: Mapping[str, Any], key: str, stored: tuple[str, ...]) -> Any:
    if len(stored) > 1:
        return weight_norm.folded(key, *(checkpoint[each] for each in stored))
    if (stored_key := stored[0]) == key:
        return checkpoint[key]
    divisor = arrays.to_numpy(checkpoint[stored_key]).astype(np.float64)
    if not divisor.all():
        raise InputError(f"{stored_key!r} holds a zero, but the input is divided by it.")
    return 1 / divisor


def random_state(weights: Mapping[str, Weight]) -> dict[str, NDArray[Any]]:
    """The same on every run, and scaled so that activations stay near one."""
    state = {}
    for key, weight in weights.items():
        values = np.random.default_rng(zlib.crc32(key.encode())).random(weight.shape, np.float32)
        usual = math.prod(weight.shape[1:]) * ("N" in weight.axes)
        fan_in = usual if weight.fan_in is None else weight.fan_in
        bound = math.sqrt(3 / fan_in) if fan_in else 0.1
        state[key] = np.asarray((2 * values - 1) * bound + weight.typical)
    return state
