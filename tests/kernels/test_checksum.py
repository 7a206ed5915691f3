"""Checksums of a caller's arrays."""

import numpy as np
import pytest

import dnnwrap as dw
from dnnwrap.base import arrays
from dnnwrap.execution.checksums import Checksums


@pytest.mark.parametrize("start", [0, 3])
@pytest.mark.parametrize("size", [1, 17, 8192, 40_001])
def test_any_changed_bit_or_swap_within_an_array_shows(size, start, on_gpu):
    rng = np.random.default_rng(size)
    whole = on_gpu(rng.integers(0, 255, start + size + 16, np.uint8))
    other, watched = on_gpu(np.zeros(100, np.float32)), whole[start : start + size]
    views = [arrays.view(other), arrays.view(watched)]

    def shows(change):
        checksums = Checksums(runtime.executor(), views, 0)
        assert not checksums.start(0)()
        change()
        return checksums.start(0)()

    def flip(array, index, bit):
        array[index : index + 1] ^= 1 << bit

    def swap(width):
        watched[: 2 * width] = watched[np.roll(np.arange(2 * width), width)]

    with dw.Runtime("cuda", providers=["kernels"]) as runtime:
        for index in {0, size - 1, *rng.integers(size, size=4).tolist()}:
            assert shows(lambda index=index: flip(watched, index, index % 8))
        for width in (8, 512, 8192):
            assert 2 * width > size or shows(lambda width=width: swap(width))
        assert not shows(lambda: flip(whole, start + size, 0))
