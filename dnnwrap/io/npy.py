"""One array in NumPy's format, whose header is not taken on trust."""

import math
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from dnnwrap.base import checks
from dnnwrap.io.faults import FileFault


def read(file: IO[bytes], size: int) -> NDArray[Any]:
    """From a file of `size` bytes, in this machine's byte order."""
    try:
        is_first_version = np.lib.format.read_magic(file) == (1, 0)
        if is_first_version:
            shape, _, dtype = np.lib.format.read_array_header_1_0(file)
        else:
            shape, _, dtype = np.lib.format.read_array_header_2_0(file)
        if not dtype.hasobject:  # which NumPy refuses below
            _check_claim(shape, dtype.itemsize, size - file.tell())
        file.seek(0)
        array = np.lib.format.read_array(file, allow_pickle=False)
    except (FileFault, MemoryError, OSError):
        raise
    except Exception as error:  # a damaged header can raise almost anything
        raise FileFault(
            f"is not a sound .npy file of numbers: {str(error).rstrip('.')}. "
            "Save it again, as an array of floats."
        ) from None
    return array.astype(dtype.newbyteorder("="), copy=False)


def _check_claim(shape: tuple[int, ...], itemsize: int, held: int) -> None:
    count = math.prod(shape)
    if count * itemsize > held:
        raise FileFault(
            f"is truncated: its shape {shape} takes {count * itemsize} bytes, but it holds {held}. "
            "Save or copy it again."
        )
    if count > checks.LARGEST_INTEGER:
        raise FileFault(
            f"has {count} values, over the limit of {checks.LARGEST_INTEGER}. Split it."
        )
