"""float32 on the tensor cores keeps float32's accuracy and its range."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import dnnwrap as dw
from tests import reference
from tests.reference import f64, normal, weight_and_bias

MOST = np.finfo(np.float32).max


def error(found, expected):
    return np.linalg.norm(f64(found) - expected) / np.linalg.norm(expected)


@pytest.fixture
def convolve(forced):
    def run(*operands, **options):
        with forced.runtime("split_gemm") as runtime:
            y = dw.conv1d(*operands, **options, runtime=runtime)
        assert forced.engines
        return y

    return run


@pytest.mark.parametrize("seed", range(4))
def test_any_setting_is_right(forced, seed):
    rng = np.random.default_rng(seed)
    inputs, outputs = [(4, 32), (36, 160), (64, 96), (100, 64)][seed]
    x = normal(rng, (2, inputs, 19, 13), "float32")
    parameters = weight_and_bias(rng, (outputs, inputs, 3, 2), "float32")
    operands = (x, *parameters, (1 + seed % 2, 1), ((1, 2), (0, 1)), (1, 2))
    residual = normal(rng, reference.conv2d(*operands).shape, "float32")
    added = {"residual": residual, "activation": "gelu"}
    with forced.runtime("split_gemm", rng) as runtime:
        y = dw.conv2d(*operands, **added, runtime=runtime)
    assert forced.engines
    assert error(y, reference.conv2d(*operands, **added)) < 5e-7


def test_a_long_sum_of_one_sign_does_not_drift(convolve):
    rng = np.random.default_rng(0)
    x, weight = (1 + rng.random(shape, np.float32) for shape in ((1, 4096, 11), (32, 4096, 8)))
    assert error(convolve(x, weight), reference.conv1d(x, weight)) < 2e-6


def test_a_filter_may_cancel_a_large_offset(convolve):
    rng = np.random.default_rng(0)
    x, weight = 30 + normal(rng, (1, 64, 40), "float32"), normal(rng, (32, 64, 3), "float32")
    weight -= weight.mean(axis=(1, 2), keepdims=True)
    assert error(convolve(x, weight), reference.conv1d(x, weight)) < 6e-6


@pytest.mark.parametrize(
    ("of_x", "of_weight"),
    [(2e-38, 1e30), (1e30, 2e-38), (1e37, 1e-3), (1e-3, 1e37), (1e-18, 1e-18)],
)
def test_tiny_and_huge_values_keep_their_digits(convolve, of_x, of_weight):
    rng = np.random.default_rng(0)
    x = normal(rng, (1, 64, 20), "float32") * np.float32(of_x)
    weight = normal(rng, (32, 64, 3), "float32") * np.float32(of_weight)
    assert error(convolve(x, weight), reference.conv1d(x, weight)) < 2e-6


def test_infinities_nan_and_the_largest_value_are_as_in_ieee(convolve):
    x, weight = np.ones((1, 128, 6), np.float32), np.zeros((32, 128, 1), np.float32)
    x[0, 0] = np.inf, -np.inf, np.nan, MOST, 0, 1 + 2**-20
    x[0, 0, 2:3].view(np.uint32)[:] = 0x7F800001  # a NaN whose top bits are an infinity's
    weight[:5, 0, 0] = 0.5, -(1 - 2**-15), 0, np.inf, 2**-20
    with np.errstate(invalid="ignore"):
        expected = weight[:5, 0] * x[0, 0]
    found = convolve(x, weight)[0, :5]
    is_finite = np.isfinite(expected)
    assert_array_equal(found[~is_finite], expected[~is_finite])
    np.testing.assert_allclose(found[is_finite], expected[is_finite], rtol=5e-7)
