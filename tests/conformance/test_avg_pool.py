"""Average pooling, as a layer and in a model with a time axis."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import dnnwrap as dw
from tests.stacks import INPUTS, Stack, conv

X = np.float32([[[1, 2, 4, 8, 16, 32]]])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [7 / 3, 28 / 3]),
        ({"padding": 1}, [3 / 3, 14 / 3, 56 / 3]),
        ({"padding": 1, "count_include_pad": False}, [3 / 2, 14 / 3, 56 / 3]),
        ({"ceil_mode": True}, [7 / 3, 28 / 3, 48 / 2]),
        # The last window holds 32, one of padding, and one that is past the padding.
        ({"padding": 1, "ceil_mode": True}, [3 / 3, 14 / 3, 56 / 3, 32 / 2]),
        ({"padding": 1, "ceil_mode": True, "count_include_pad": False}, [1.5, 14 / 3, 56 / 3, 32]),
        ({"padding": 1, "ceil_mode": True, "divisor_override": 2}, [1.5, 7, 28, 16]),
    ],
)
def test_by_hand(runtime, options, expected):
    assert_allclose(dw.AvgPool1d(3, 2, runtime=runtime, **options)(X), [[expected]], 1e-6)


def test_nan_reaches_only_its_windows(runtime):
    y = dw.AvgPool1d(2, runtime=runtime)(np.where(X == 4, np.nan, X))
    assert_allclose(y, [[[1.5, np.nan, 24]]])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"padding": 3}, "nothing but padding"),
        ({"divisor_override": 0}, "divisor_override must be an integer of at least 1"),
        ({"count_include_pad": "no"}, "count_include_pad must be true or false"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(dw.InputError, match=f"AvgPool2d: .*{message}"):
        dw.AvgPool2d(3, **options)


@pytest.mark.parametrize("limit", ["1GiB", "24KiB"])
@pytest.mark.parametrize("seed", range(8))
def test_each_packed_item_is_divided_by_its_own_count(device, tmp_path, seed, limit):
    rank = 1 + seed % 2
    pool = {"type": f"avg_pool{rank}d", "kernel_size": [4, 3][:rank], "stride": [3, 2][:rank]}
    pool |= {"padding": [[2, 1], [1, 1]][:rank], "activation": "elu"}
    pool |= {"ceil_mode": bool(seed & 2), "count_include_pad": bool(seed & 4)}
    first, last = (conv(name, 8, [3, 3][:rank], [2, 1][:rank], [[1, 1]] * rank) for name in "ab")
    given, dtype = INPUTS[0 if rank == 2 else 2], ("float32", "float16")[seed % 3 == 2]
    stack = Stack(given, [first, pool, last], dtype, tmp_path, np.random.default_rng(seed))
    with dw.Runtime(
        device, arena_limit=limit if rank == 1 else "96KiB", tune="heuristic"
    ) as runtime:
        stack.check_every_way_in(stack.load(runtime), [500, 0, 1, 2, 7, 8, 9, 10, 11, 12, 40])
