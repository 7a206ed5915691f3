"""The convolution that keeps its weights, and reads its taps from one tile of x."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import dnnwrap as dw
from tests import reference
from tests.reference import assert_close, f64, normal, weight_and_bias

CASES = [  # x, output channels, kernel, padding, dilation
    ((1, 32, 23, 21), 32, (3, 3), ((1, 1), (1, 1)), (1, 1)),
    ((3, 16, 9, 14), 64, (2, 3), ((0, 2), (4, 0)), (2, 2)),
    ((1, 96, 300, 1), 96, (3, 1), ((9, 2), (0, 0)), (9, 1)),
    ((4, 48, 77, 1), 32, (5, 1), ((4, 0), (0, 0)), (1, 1)),
    ((1, 128, 270, 1), 128, (1, 1), ((0, 0), (0, 0)), (1, 1)),
    ((1, 32, 5, 130), 32, (3, 1), ((0, 0), (0, 0)), (1, 1)),
]


@pytest.mark.parametrize("case", range(len(CASES)))
def test_any_setting_is_right(forced, case):
    shape, outputs, kernel, padding, dilation = CASES[case]
    rng, dtype = np.random.default_rng(case), ["float16", "bfloat16"][case % 2]
    x, (weight, bias) = (
        normal(rng, shape, dtype),
        weight_and_bias(rng, (outputs, shape[1], *kernel), dtype),
    )
    operands = (x, weight, bias, (1, 1), padding, dilation)
    added = {"residual": normal(rng, reference.conv2d(*operands).shape, dtype), "activation": "elu"}
    with forced.runtime("narrow_gemm", rng) as runtime:
        y = dw.conv2d(*operands, **added, runtime=runtime)
        assert_close(y, reference.conv2d(*operands, **added), dtype)
        x[0, -1, -1, -1] = x[-1, 0, 2, 0] = np.nan  # beside another item, and another row
        y = dw.conv2d(*operands, **added, runtime=runtime)
    assert forced.engines
    assert_array_equal(np.isnan(f64(y)), np.isnan(reference.conv2d(*operands)))


@pytest.mark.parametrize(("warpgroups", "bands"), [(4, 1), (3, 2), (2, 1)])
def test_a_block_takes_many_tiles_through_a_short_ring(forced, gpu, warpgroups, bands):
    rng = np.random.default_rng(0)
    x = normal(rng, (1, 16, 64 * warpgroups * bands * 3 * gpu.multiprocessors + 131), "float16")
    weight, bias = weight_and_bias(rng, (32, 16, 3), "float16")
    knobs = {"warpgroups": warpgroups, "bands": bands, "stages": 2}
    with forced.runtime("narrow_gemm", rng, knobs) as runtime:
        y = dw.conv1d(x, weight, bias, runtime=runtime)
    assert forced.engines
    assert_close(y, reference.conv1d(x, weight, bias), "float16")
