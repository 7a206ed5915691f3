"""A model's weights: found among a checkpoint's keys, or drawn at random."""

import math
import zlib
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dnnwrap import checks
from dnnwrap.errors import InputError
from dnnwrap.nn.layer import Weight


def find_prefix(checkpoint: Collection[str], wanted: Collection[str], given: str | None) -> str:
    """What stands before all the wanted keys: "", or a path that ends in a dot."""
    keys = [key for key in checkpoint if isinstance(key, str)]
    if given is not None:
        prefix = given and given.removesuffix(".") + "."
    else:
        hits = Counter(prefix for key in wanted for prefix in _prefixes(keys, key))
        whole = sorted(prefix for prefix, count in hits.items() if count == len(wanted))
        if len(whole) > 1:
            raise InputError(
                f"the weights are there {len(whole)} times, under "
                f"{checks.listing([repr(each) for each in whole])}. Choose one with prefix."
            )
        prefix = hits.most_common(1)[0][0] if hits else ""
    if missing := [prefix + key for key in wanted if prefix + key not in checkpoint]:
        others = set(keys) - {prefix + key for key in wanted}
        near = [repr(key) for key in checks.nearest(missing[0], others, count=3)]
        hint = f"The nearest keys there are {checks.listing(near)}. " if near else ""
        raise InputError(
            f"the weights lack {checks.listing([repr(key) for key in missing])}. {hint}"
            "Check that they are this model's."
        )
    return prefix


def find_optional(
    checkpoint: Collection[str], wanted: Collection[str], prefix: str, is_only_model: bool
) -> str | None:
    """The prefix of an optional layer, which upstream may keep above the other layers."""
    keys = [key for key in checkpoint if isinstance(key, str)]
    found = {each for key in wanted for each in _prefixes(keys, key)}
    above = [each for each in found if prefix.startswith(each)]
    if above:
        return find_prefix(checkpoint, wanted, max(above, key=len))
    return find_prefix(checkpoint, wanted, None) if found and is_only_model else None


def _prefixes(keys: Collection[str], wanted: str) -> list[str]:
    return [key.removesuffix(wanted) for key in keys if f".{key}".endswith(f".{wanted}")]


def random_state(weights: Mapping[str, Weight]) -> dict[str, NDArray[Any]]:
    """The same on every run, and scaled so that activations stay near one."""
    state = {}
    for key, weight in weights.items():
        values = np.random.default_rng(zlib.crc32(key.encode())).random(weight.shape, np.float32)
        fan_in = math.prod(weight.shape[1:])
        bound = math.sqrt(3 / fan_in) if "N" in weight.axes else 0.1
        state[key] = (2 * values - 1) * bound + (1 if key.endswith(".istd") else 0)
    return state
