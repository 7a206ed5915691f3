"""The lengths of a padded batch, as the caller holds them."""

from typing import Any

import numpy as np

from dnnwrap.base import arrays
from dnnwrap.base.errors import InputError

_SEQUENCES = (list, tuple, range)


class Lengths:
    def __init__(self, model: str, given: Any, name: str = "lengths") -> None:
        """The ids of streams are held in the same ways."""
        self._given, what = given, f"{model}: {name}"
        cure = " Give them in frames." * (name == "lengths")
        if isinstance(given, _SEQUENCES):
            is_plain = {int}.issuperset(map(type, given))
            self.values = list(given) if is_plain else [_integer(what, cure, n) for n in given]
            return
        if not hasattr(given, "shape"):
            raise InputError(f"{what} must be a list or an array, not {type(given).__name__}.")
        on_host = np.asarray(given) if isinstance(given, np.generic) else arrays.to_numpy(given)
        if on_host.ndim != 1 or (on_host.dtype.kind not in "iu" and on_host.size):
            raise InputError(
                f"{what} must be one integer for each item, not {on_host.dtype} of shape "
                f"{on_host.shape}.{cure}"
            )
        self._dtype = on_host.dtype
        self.values = on_host.tolist()

    def like(self, values: list[int]) -> Any:
        """Other lengths, of the same kind and on the same device."""
        if isinstance(self._given, _SEQUENCES):
            return tuple(values) if isinstance(self._given, tuple) else values
        try:
            array = np.array(values, self._dtype)
        except OverflowError:  # padding can make an output longer than its input
            array = np.array(values)
        return arrays.adapter_of(self._given).from_numpy(self._given, array)


def _integer(what: str, cure: str, value: Any) -> int:
    """From a NumPy or PyTorch scalar too."""
    plain = value.item() if getattr(value, "shape", None) == () else value
    if type(plain) is not int:
        raise InputError(f"{what} must be integers, not {value!r}.{cure}")
    return plain
