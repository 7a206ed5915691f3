"""Norms, GLU, pooling, padding, depthwise convolution and residual blocks, called as layers."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import dnnwrap as dw
from tests import reference
from tests.reference import ACTIVATIONS, DTYPES, assert_close, f64, normal


def with_random_weights(layer, rng):
    """Returns them. No statistic or scale is left at the value that would hide its absence."""
    state = {}
    for key, weight in layer.weights().items():
        scale = np.prod(weight.shape[1:]) ** -0.5
        is_positive = key.endswith("running_var")
        values = (
            rng.uniform(0.5, 2, weight.shape) if is_positive else rng.normal(0, scale, weight.shape)
        )
        state[key] = values.astype(np.float32)
    layer.load_state_dict(state)
    return state


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("kind", ["batch", "group", "layer"])
def test_norms(runtime, kind, seed):
    rng, dtype = np.random.default_rng(seed), list(DTYPES)[seed % 3]
    channels, groups = [(6, 2), (40, 40), (70, 1), (1400, 35)][seed // 3]
    x = normal(rng, (3, channels, int(rng.integers(1, 30)), 5), dtype)
    options = {"eps": 0.01, "activation": "gelu", "dtype": dtype, "runtime": runtime}
    layer, function = {
        "batch": (dw.BatchNorm2d(channels, **options), reference.batch_norm),
        "group": (
            dw.GroupNorm(groups, channels, **options),
            lambda x, **rest: reference.group_norm(x, groups, **rest),
        ),
        "layer": (dw.LayerNorm(channels, layout="NCHW", **options), reference.layer_norm),
    }[kind]
    state, residual = with_random_weights(layer, rng), normal(rng, x.shape, dtype)
    expected = ACTIVATIONS["gelu"](function(x, eps=0.01, **state) + f64(residual))
    assert_close(layer(x, residual), expected, dtype)


def test_norms_do_not_cancel_on_values_far_from_zero(runtime):
    x = np.float32(4096 + np.resize([-1, 1], (1, 1000, 1)))
    assert_allclose(dw.GroupNorm(1, 1, 0, False, layout="NLC", runtime=runtime)(x), x - 4096, 1e-6)
    x = x.reshape(1000)
    assert_allclose(dw.LayerNorm(1000, 0, False, runtime=runtime)(x), x - 4096, 1e-6)


def test_a_group_norm_keeps_nan_within_its_item_and_group(runtime):
    x = normal(np.random.default_rng(0), (2, 4, 200))
    x[1, 2, 150] = np.nan
    y = dw.GroupNorm(2, 4, affine=False, runtime=runtime)(x)
    assert_array_equal(np.isnan(y).mean(axis=2), [[0, 0, 0, 0], [0, 0, 1, 1]])


def test_a_group_norm_layer_is_split_by_item_and_never_by_row(device):
    x = normal(np.random.default_rng(0), (4, 8, 300))
    with dw.Runtime(device, arena_limit="16KiB") as runtime:
        norm = dw.GroupNorm(2, 8, affine=False, runtime=runtime)
        assert_close(norm(x)[..., None], reference.group_norm(x[..., None], 2, [1], [0]))
        with pytest.raises(dw.LimitError, match="an item cannot be split, and one needs an arena"):
            norm(np.tile(x, 4))


def test_glu_gates_the_first_half_by_the_second(runtime):
    x = np.float32([[[2, 4, 0, np.log(3)]]])  # the gates are 1/2 and 3/4
    assert_allclose(dw.GLU(runtime=runtime)(x), [[[1, 3]]], 1e-6)
    assert_allclose(dw.GLU(1, runtime=runtime)(x.swapaxes(1, 2)), [[[1], [3]]], 1e-6)


def test_max_pooling_pads_below_every_value_and_keeps_nan(runtime):
    x = np.float32([[[-4, -2, -3, -5, np.nan, -7, -6, -8]]])
    assert_array_equal(dw.MaxPool1d(3, 2, 1, runtime=runtime)(x), [[[-2, -2, np.nan, -6]]])
    assert_array_equal(dw.MaxPool1d(3, runtime=runtime)(x), [[[-2, np.nan]]])
    assert_array_equal(dw.MaxPool1d(3, ceil_mode=True, runtime=runtime)(x), [[[-2, np.nan, -6]]])
    assert_array_equal(dw.MaxPool1d(2, 5, 0, 2, runtime=runtime)(x), [[[-3, -7]]])


def test_padding_counts_from_the_last_axis_and_is_zero_before_a_pool(runtime):
    x, pad = np.float32([[[[-1, -2]]]]), dw.ZeroPad2d((1, 0, 0, 1), runtime=runtime)
    assert_array_equal(pad(x), [[[[0, -1, -2], [0, 0, 0]]]])
    assert_array_equal(dw.Sequential(pad, dw.MaxPool2d((1, 2), 1))(x), [[[[0, -1], [0, 0]]]])


@pytest.mark.parametrize("seed", range(12))
def test_depthwise_convolution_by_our_own_kernel(device, seed):
    rng, dtype = np.random.default_rng(seed), list(DTYPES)[seed % 3]
    channels = [3, 20, 64, 264][seed // 3]
    kernel, stride, dilation = (rng.integers(1, top, 2).tolist() for top in (6, 4, 3))
    geometry = (stride, rng.integers(0, 4, (2, 2)).tolist(), dilation, channels)
    x = normal(rng, (2, channels, 37, 11), dtype)
    weight, bias = reference.weight_and_bias(rng, (channels, 1, *kernel), dtype)
    residual = normal(rng, reference.conv2d(x, weight, None, *geometry).shape, dtype)
    options = {"activation": "silu", "residual": residual}
    with dw.Runtime(device, providers=["kernels", "numpy"]) as runtime:
        y = dw.conv2d(x, weight, bias, *geometry, runtime=runtime, **options)
    assert_close(y, reference.conv2d(x, weight, bias, *geometry, **options), dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_residual_block_with_a_projection(runtime, dtype):
    rng, typed = np.random.default_rng(0), {"dtype": dtype, "runtime": runtime}
    body = dw.Sequential(
        dw.ZeroPad2d(1), dw.Conv2d(4, 8, 3, 2, **typed), dw.BatchNorm2d(8, **typed)
    )
    block = dw.Residual(body, dw.Conv2d(4, 8, 1, 2, bias=False, **typed), activation="relu")
    state, x = with_random_weights(block, rng), normal(rng, (2, 4, 9, 8), dtype)
    y = reference.conv2d(x, state["body.1.weight"], state["body.1.bias"], (2, 2), ((1, 1),) * 2)
    y = reference.batch_norm(y, **{k[7:]: v for k, v in state.items() if k.startswith("body.2.")})
    y += reference.conv2d(x, state["shortcut.weight"], None, (2, 2))
    assert_close(block(x), np.maximum(y, 0), dtype)
    extra = normal(rng, y.shape, dtype)
    assert_close(block(x, extra), np.maximum(y + f64(extra), 0), dtype)


def test_a_residual_block_may_write_over_its_input(runtime):
    x = np.float32([[[1, 5, 2, -3]]])
    block = dw.Residual(dw.MaxPool1d(3, 1, 1), activation="relu", runtime=runtime)
    assert_array_equal(block(x, out=x), [[[6, 10, 7, 0]]])


@pytest.mark.parametrize(
    ("weight", "variance", "x", "expected"),
    [
        (2.0**-26, 2.0**-40, 64, 1),  # float16 has no such weight, but it has the folded one
        (2.0**10, 2.0**-20, 2.0**-12, 256),  # the other way round
        (2.0**-10, 2.0**36, 2.0**15, 2.0**-13),  # and where the folded one would be zero
    ],
)
def test_folding_a_batch_norm_keeps_within_float16(runtime, weight, variance, x, expected):
    typed = {"dtype": "float16", "runtime": runtime}
    block = dw.Sequential(
        dw.Linear(1, 1, bias=False, **typed), dw.BatchNorm1d(1, 0, affine=False, **typed)
    )
    state = {"0.weight": [[weight]], "1.running_mean": [0.0], "1.running_var": [variance]}
    state["1.num_batches_tracked"] = 7
    block.load_state_dict({key: np.array(values) for key, values in state.items()})
    assert_array_equal(block(np.float16([[x]])), [[expected]])


def test_a_resnets_norms_and_sums_all_join_convolutions():
    runtime = dw.Runtime("cpu", tune="heuristic")
    model = dw.load("resnet18", "random", runtime=runtime, params={"width": 2})
    steps = [step.fused for step in dw.explain(model, length=32).steps]
    assert ("conv", "batch norm", "residual", "relu") in steps
    assert [fused for fused in steps if "conv" not in fused] == [("copy in",), ("max pool",)]


def test_a_group_norm_over_more_items_than_a_round_holds(runtime, tmp_path):
    (tmp_path / "m.yaml").write_text(
        "format: 1\ninput: {axes: [channels, time], channels: 4}\n"
        "layers: [{type: group_norm, name: n, num_groups: 2, affine: false}]"
    )
    model = dw.load(tmp_path / "m.yaml", "random", runtime=runtime)
    for shape in ((1251, 4, 3), (5, 4, 193)):
        x = normal(np.random.default_rng(0), shape)
        assert_close(
            model(x), reference.group_norm(x[..., None], 2, [1], [0])[..., 0].swapaxes(1, 2)
        )


def test_explain_shows_the_whole_model_where_it_runs_in_passes():
    runtime = dw.Runtime("cpu", arena_limit="64KiB", tune="heuristic")
    model = dw.load("wav2vec2-base", "random", runtime=runtime, params={"width": 8})
    assert sum("conv" in step.fused for step in dw.explain(model, length=20000).steps) == 7
