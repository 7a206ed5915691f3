"""The depthwise convolution, at odd sizes and with random knobs."""

import numpy as np
import pytest

import dnnwrap as dw
from tests import reference
from tests.reference import ACTIVATIONS, assert_close, normal, weight_and_bias


@pytest.mark.parametrize("seed", range(9))
def test_any_setting_is_right(forced, seed):
    rng, dtype = np.random.default_rng(seed), ["float16", "bfloat16", "float32"][seed % 3]
    channels = int(rng.choice([3, 6, 20, 40]))
    kernel, stride, dilation = (rng.integers(1, top, 2).tolist() for top in (4, 4, 3))
    geometry = stride, rng.integers(0, 3, (2, 2)).tolist(), dilation, channels
    x = normal(rng, (2, channels, int(rng.integers(40, 90)), 7), dtype)
    weight, bias = weight_and_bias(rng, (channels, 1, *kernel), dtype)
    residual = normal(rng, reference.conv2d(x, weight, None, *geometry).shape, dtype)
    bias, residual = (each if rng.integers(3) else None for each in (bias, residual))
    epilogue = {"activation": list(ACTIVATIONS)[seed % len(ACTIVATIONS)], "residual": residual}
    with forced.runtime("depthwise", rng) as runtime:
        y = dw.conv2d(x, weight, bias, *geometry, **epilogue, runtime=runtime)
    assert forced.engines
    assert_close(y, reference.conv2d(x, weight, bias, *geometry, **epilogue), dtype)
