"""Seeded random layers against the float64 reference."""

import numpy as np
import pytest

import dnnwrap as dw
from tests import reference
from tests.reference import ACTIVATIONS, DTYPES, assert_close, normal, weight_and_bias

CHANNELS = [  # in, out, groups
    *[(1, 1, 1), (1, 24, 1), (1, 256, 1), (1, 7, 1), (3, 5, 1), (24, 16, 1), (64, 64, 1)],
    *[(8, 12, 4), (16, 16, 16), (6, 12, 6), (32, 40, 1)],
]


def pick(rng, options):
    return list(options)[rng.integers(len(options))]


def random_axis(rng):
    """Input length, kernel, stride, padding and dilation."""
    kernel, stride, dilation = (int(rng.integers(1, top)) for top in (5, 4, 3))
    before, after = (int(rng.integers(0, 4)) for _ in range(2))
    padding = pick(rng, [(0, 0), (before, before), (before, after)])
    shortest = max(1, dilation * (kernel - 1) + 1 - sum(padding))
    return shortest + int(rng.integers(0, 14)), kernel, stride, padding, dilation


def laid_out(rng, array, source, target):
    """The array with its axes in the order `target`, over memory in some other order."""
    array = array.transpose([source.index(axis) for axis in target])
    order = rng.permutation(array.ndim)
    return pick(
        rng,
        [
            array,
            np.ascontiguousarray(array),
            np.ascontiguousarray(array.transpose(order)).transpose(np.argsort(order)),
            np.repeat(array, 2, axis=-1)[..., ::2],
            np.flip(np.flip(array, 1).copy(), 1),
        ],
    )


@pytest.mark.parametrize("seed", range(72))
def test_conv2d(runtime, seed):
    rng, dtype = np.random.default_rng(seed), list(DTYPES)[seed % 3]
    inputs, outputs, groups = pick(rng, CHANNELS)
    size, kernel, stride, padding, dilation = zip(random_axis(rng), random_axis(rng), strict=True)
    x = normal(rng, (int(rng.integers(1, 4)), inputs, *size), dtype)
    weight, bias = weight_and_bias(rng, (outputs, inputs // groups, *kernel), dtype)
    bias, activation = pick(rng, [bias, bias, None]), pick(rng, ACTIVATIONS)
    geometry = (stride, padding, dilation, groups)
    residual = pick(
        rng, [None, normal(rng, reference.conv2d(x, weight, None, *geometry).shape, dtype)]
    )
    expected = reference.conv2d(x, weight, bias, *geometry, activation, residual)

    layout, out_layout = pick(rng, ["NCHW", "NHWC"]), pick(rng, [None, "NCHW", "NHWC"])
    weight_layout, result_layout = pick(rng, ["OIHW", "OHWI", "HWIO"]), out_layout or layout
    x, weight = laid_out(rng, x, "NCHW", layout), laid_out(rng, weight, "OIHW", weight_layout)
    if residual is not None:
        residual = laid_out(rng, residual, "NCHW", result_layout)
    out = pick(
        rng, [None, laid_out(rng, np.full(expected.shape, np.nan, x.dtype), "NCHW", result_layout)]
    )
    options = {"layout": layout, "out_layout": out_layout, "weight_layout": weight_layout}
    options |= {"activation": activation, "runtime": runtime}
    if seed % 2:
        y = dw.conv2d(x, weight, bias, *geometry, residual=residual, out=out, **options)
    else:
        layer = dw.Conv2d(
            inputs, outputs, kernel, *geometry, bias is not None, dtype=dtype, **options
        )
        layer.load_state_dict({"weight": weight} | ({} if bias is None else {"bias": bias}))
        y = layer(x, residual=residual, out=out)

    assert y.dtype == x.dtype
    assert out is None or y is out
    assert_close(y.transpose([result_layout.index(axis) for axis in "NCHW"]), expected, dtype)


@pytest.mark.parametrize("seed", range(24))
def test_conv1d(runtime, seed):
    rng, dtype = np.random.default_rng(1000 + seed), list(DTYPES)[seed % 3]
    (inputs, outputs, groups), (length, kernel, *geometry) = pick(rng, CHANNELS), random_axis(rng)
    x = normal(rng, (int(rng.integers(1, 4)), inputs, length + 60), dtype)
    weight, bias = weight_and_bias(rng, (outputs, inputs // groups, kernel), dtype)
    activation = pick(rng, ACTIVATIONS)
    expected = reference.conv1d(x, weight, bias, *geometry, groups, activation)

    layout, weight_layout = pick(rng, ["NCL", "NLC"]), pick(rng, ["OIL", "OLI", "LIO"])
    x, weight = laid_out(rng, x, "NCL", layout), laid_out(rng, weight, "OIL", weight_layout)
    options = {"layout": layout, "out_layout": "NCL", "weight_layout": weight_layout}
    options |= {"activation": activation, "runtime": runtime}
    if seed % 2:
        y = dw.conv1d(x, weight, bias, *geometry, groups, **options)
    else:
        layer = dw.Conv1d(inputs, outputs, kernel, *geometry, groups, dtype=dtype, **options)
        layer.load_state_dict({"weight": weight, "bias": bias})
        y = layer(x)
    assert y.flags.c_contiguous
    assert_close(y, expected, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("leading", [(), (5,), (2, 7), (2, 3, 4)])
def test_linear(runtime, dtype, leading):
    rng = np.random.default_rng(len(leading))
    x, (weight, bias) = normal(rng, (*leading, 40), dtype), weight_and_bias(rng, (24, 40), dtype)
    layer = dw.Linear(40, 24, dtype=dtype, runtime=runtime)
    layer.load_state_dict({"weight": weight, "bias": bias})
    expected = reference.f64(x) @ reference.f64(weight).T + reference.f64(bias)
    assert_close(layer(x), expected, dtype)


@pytest.mark.parametrize("seed", range(9))
def test_sequential(runtime, seed):
    rng, dtype = np.random.default_rng(2000 + seed), list(DTYPES)[seed % 3]
    channels = [pick(rng, [1, 3, 16]), 32, 8, 24]
    x = normal(rng, (2, channels[0], 45, 39), dtype)
    expected, layers, state = x, [], {}
    for index in range(3):
        kernel, stride, activation = pick(rng, [1, 3]), pick(rng, [1, 2]), pick(rng, [None, "relu"])
        sizes = channels[index : index + 2]
        weight, bias = weight_and_bias(rng, (*sizes[::-1], kernel, kernel), dtype)
        layers.append(dw.Conv2d(*sizes, kernel, stride, 1, dtype=dtype, activation=activation))
        state |= {f"{index}.weight": weight, f"{index}.bias": bias}
        geometry = ((stride, stride), ((1, 1), (1, 1)))
        expected = reference.conv2d(expected, weight, bias, *geometry, activation=activation)
    block = dw.Sequential(*layers, runtime=runtime)
    block.load_state_dict(state)
    misses = runtime.stats().plan_misses
    assert_close(block(x), expected, dtype)
    assert runtime.stats().plan_misses == misses + 1


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(
    ("shape", "weight_shape", "stride", "padding", "dilation"),
    [
        ((2, 32, 15, 15), (16, 32, 1, 1), 2, 0, 1),
        ((4, 2, 8, 16), (512, 2, 5, 5), 1, 4, 2),
        ((1251, 3, 5, 4), (24, 3, 3, 3), 1, 1, 1),
        ((1251, 1, 5, 4), (24, 1, 3, 3), 2, 0, 1),
        ((1, 1, 30, 30), (1100, 1, 3, 3), 2, 1, 1),
        ((1, 1, 30, 30), (16, 1, 11, 11), 1, 0, 1),
        ((3, 136, 21, 19), (200, 136, 3, 3), 2, 1, 1),
    ],
)
def test_sizes_that_fast_paths_get_wrong(
    runtime, dtype, shape, weight_shape, stride, padding, dilation
):
    rng = np.random.default_rng(0)
    x, (weight, bias) = normal(rng, shape, dtype), weight_and_bias(rng, weight_shape, dtype)
    geometry = ((stride,) * 2, ((padding,) * 2,) * 2, (dilation,) * 2)
    y = dw.conv2d(x, weight, bias, *geometry, activation="relu", runtime=runtime)
    assert_close(y, reference.conv2d(x, weight, bias, *geometry, activation="relu"), dtype)
