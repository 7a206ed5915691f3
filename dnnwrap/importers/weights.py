"""A model's weights: read from a checkpoint, or drawn at random."""

import math
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dnnwrap.base import arrays
from dnnwrap.base.errors import InputError
from dnnwrap.nn.layer import Weight


def stored_keys(checkpoint: Mapping[str, Any]) -> dict[str, str]:
    """The checkpoint's key for each that it can serve: a `std` serves as an `istd` too."""
    keys = {key: key for key in checkpoint if isinstance(key, str)}
    divisors = [key for key in keys if f".{key}".endswith(".std")]
    return {key.removesuffix("std") + "istd": key for key in divisors} | keys


def read(checkpoint: Mapping[str, Any], key: str, stored_key: str) -> Any:
    if stored_key == key:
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
        fan_in = math.prod(weight.shape[1:])
        bound = math.sqrt(3 / fan_in) if "N" in weight.axes else 0.1
        state[key] = (2 * values - 1) * bound + weight.typical
    return state
