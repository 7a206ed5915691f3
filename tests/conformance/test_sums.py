"""int8 is exact, and float16 sums are used only on request."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import dnnwrap as dw
from tests import reference
from tests.reference import assert_close, normal, weight_and_bias


def full(shape, value, dtype=np.int8):
    return np.full(shape, value, dtype)


def test_four_channels_of_100_give_40000(runtime):
    y = dw.conv2d(full((1, 4, 2, 2), 100), full((1, 4, 1, 1), 100), runtime=runtime)
    assert y.dtype == np.int32
    assert_array_equal(y, full((1, 1, 2, 2), 40000, np.int32))


def test_sums_and_a_bias_that_float32_would_round(runtime):
    x, weight = full((1, 2051, 1), 127), full((2, 2051, 1), 127)
    y = dw.conv1d(x, weight, np.int32([0, 2**30 + 2]), runtime=runtime)
    assert y.ravel().tolist() == [33_080_579, 1_106_822_405]


def test_the_longest_sum_fits(runtime):
    x = full((1, 131_071, 1), -128)
    assert dw.conv1d(x, x, runtime=runtime).item() == 2**31 - 2**14


@pytest.mark.parametrize("seed", range(12))
def test_random_int8_layers(runtime, seed):
    rng = np.random.default_rng(seed)
    inputs, outputs, groups = [(3, 5, 1), (24, 16, 1), (1, 8, 1), (8, 12, 4), (16, 16, 16)][
        seed % 5
    ]
    x = rng.integers(-128, 128, (2, inputs, 11, 9), np.int8)
    weight = rng.integers(-128, 128, (outputs, inputs // groups, 3, 2), np.int8)
    bias = [None, np.int8, np.int32][seed % 3]
    bias = bias and rng.integers(-(2**29), 2**29, outputs).astype(bias)
    geometry = ((1 + seed % 2, 2), ((seed % 3, 1), (0, 2)), (1, 1 + seed % 2), groups)
    shape = reference.conv2d(x, weight, None, *geometry).shape
    residual = rng.integers(-(2**29), 2**29, shape, np.int32) if seed % 4 == 1 else None
    epilogue = {"activation": "relu" if seed % 4 < 2 else None, "residual": residual}
    out = np.empty(shape, np.int32) if seed % 2 else None
    y = dw.conv2d(x, weight, bias, *geometry, **epilogue, out=out, runtime=runtime)
    assert_array_equal(y, reference.conv2d(x, weight, bias, *geometry, **epilogue))


def test_int8_work_is_split_under_a_small_arena(device):
    rng = np.random.default_rng(0)
    x, weight = (rng.integers(-128, 128, shape, np.int8) for shape in ((3, 8, 900), (8, 8, 5)))
    with dw.Runtime(device, arena_limit="8KiB", tune="heuristic") as runtime:
        y = dw.conv1d(x, weight, padding=2, out_layout="NCL", runtime=runtime)
    assert_array_equal(y, reference.conv1d(x, weight, padding=(2, 2)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weight": full((2, 4, 1), 1, np.int32)}, "weight has dtype int32.*Convert it to int8"),
        ({"bias": np.float32([1, 2])}, "bias has dtype float32.*Convert it to int32"),
        ({"input": full((1, 4, 3), 1, np.uint8)}, "input has dtype uint8"),
        ({"out": full((1, 2, 3), 0)}, "out has dtype int8, but must have int32"),
        ({"activation": "gelu"}, "'gelu' has no integer result"),
        ({"accumulate": "float16"}, "does not go with int8, which is summed in int32"),
        ({"weight": full((2, 4, 2**15), 1)}, "131072 products.*only 131071"),
    ],
)
def test_what_could_not_be_exact_is_refused(changes, message):
    with pytest.raises(dw.InputError, match=message):
        dw.conv1d(**{"input": full((1, 4, 3), 1), "weight": full((2, 4, 1), 1)} | changes)


@pytest.mark.parametrize("accumulate", ["float16", "fp16", np.float16, "float32", None])
def test_float16_sums_on_request(runtime, accumulate):
    rng = np.random.default_rng(0)
    x, (weight, bias) = normal(rng, (2, 32, 9, 9), "float16"), weight_and_bias(rng, (24, 32, 3, 3))
    conv = dw.Conv2d(32, 24, 3, dtype="float16", accumulate=accumulate, runtime=runtime)
    conv.load_state_dict({"weight": weight, "bias": bias})
    assert_close(conv(x), reference.conv2d(x, weight, bias), "float16")
    assert ("accumulate" in repr(conv)) == (accumulate not in ("float32", None))


@pytest.mark.parametrize(
    ("dtype", "accumulate"),
    [("float32", "float16"), ("bfloat16", "float16"), ("bfloat16", "bfloat16"), ("float16", 16)],
)
def test_other_sums_are_refused(dtype, accumulate):
    with pytest.raises(
        dw.InputError, match=f"does not go with {dtype}, which is summed in float32"
    ):
        dw.Conv1d(4, 4, 1, dtype=dtype, accumulate=accumulate)
