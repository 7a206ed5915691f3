"""The convolutions that read all their taps from one tile of x."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import dnnwrap as dw
from tests import reference
from tests.networks import Network
from tests.reference import assert_close, f64, normal, weight_and_bias

CASES = [  # x, output channels, kernel, padding, dilation
    ((1, 32, 23, 21), 32, (3, 3), ((1, 1), (1, 1)), (1, 1)),
    ((3, 32, 9, 14), 64, (2, 3), ((0, 2), (4, 0)), (2, 2)),
    ((1, 96, 300, 1), 96, (3, 1), ((9, 2), (0, 0)), (9, 1)),
    ((4, 64, 77, 1), 32, (5, 1), ((4, 0), (0, 0)), (1, 1)),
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


@pytest.mark.parametrize(("warpgroups", "buffers", "stages"), [(4, 1, 2), (3, 2, 0), (1, 2, 3)])
def test_a_warpgroup_takes_many_tiles(forced, gpu, warpgroups, buffers, stages):
    rng = np.random.default_rng(0)
    x = normal(rng, (1, 32, 64 * warpgroups * 3 * gpu.multiprocessors + 131), "float16")
    weight, bias = weight_and_bias(rng, (32, 32, 3), "float16")
    knobs = {"warpgroups": warpgroups, "buffers": buffers, "stages": stages}
    knobs |= {"bands": 1, "passes": 1}
    with forced.runtime("narrow_gemm", rng, knobs) as runtime:
        y = dw.conv1d(x, weight, bias, runtime=runtime)
    assert forced.engines
    assert_close(y, reference.conv1d(x, weight, bias), "float16")


def conv(channels, kernel, padding=None, dilation=1, **rest):
    padding = padding or [[(size - 1) * dilation // 2] * 2 for size in kernel]
    sizes = {"kernel_size": kernel, "padding": padding, "dilation": [dilation] * len(kernel)}
    return {"type": f"conv{len(kernel)}d", "out_channels": channels, **sizes, **rest}


SNAKE, ADD = {"type": "snake"}, {"type": "add"}
# Neither keeps a zero, so each shows any padding that is not written after it.
NORM, SIGMOID = {"type": "batch_norm"}, {"type": "activation", "activation": "sigmoid"}
UP = {"type": "conv_transpose1d", "out_channels": 32, "kernel_size": [4], "stride": [2]}
UNITS = {  # the layers before the unit, within it, and after its sum; and what one launch does
    "snakes": (
        [conv(64, [1])],
        [SNAKE, conv(64, [7], dilation=9), SNAKE, conv(64, [1])],
        [SNAKE, conv(32, [3], stride=[2])],
        "snake, fill gaps, conv, bias, snake, conv, bias, add, snake, fill gaps",
    ),
    "upsampled": (
        [UP | {"padding": [[1, 1]]}],
        [NORM, conv(32, [3], dilation=5), SIGMOID, conv(32, [11])],
        [conv(1, [7], activation="tanh")],
        "batch norm, fill gaps, conv, bias, sigmoid, fill gaps, conv, bias, add, fill gaps",
    ),
    "causal bottleneck": (
        [conv(96, [1])],
        [SIGMOID, conv(32, [3], [[2, 0]], activation="elu"), conv(96, [2], [[1, 0]])],
        [conv(32, [1], stride=[2])],
        "sigmoid, fill gaps, conv, bias, elu, fill gaps, conv, bias, add",
    ),
    "image": (
        [conv(32, [3, 3])],
        [conv(64, [3, 3], activation="sigmoid"), conv(32, [3, 2], [[1, 1], [0, 1]])],
        [conv(32, [1, 1], stride=[2, 2])],
        "conv, bias, sigmoid, fill gaps, conv, bias, add",
    ),
    "image with an activation first": (
        [conv(8, [3, 3]), conv(32, [1, 1])],
        [NORM, conv(32, [1, 3], dilation=2), NORM, conv(32, [3, 3])],
        [conv(32, [1, 1], stride=[2, 2])],
        "batch norm, conv, bias, batch norm, fill gaps, conv, bias, add",
    ),
}


def chained(layers, shortcut=None):
    """Each reads the one before, and a sum reads layer `shortcut` too."""
    names = ["input", *(f"t{number}" for number in range(len(layers)))]
    for number, layer in enumerate(layers):
        own = (
            {"inputs": [names[number], f"t{shortcut}"]}
            if layer is ADD
            else {"input": names[number]}
        )
        yield layer | own | {"name": f"layer{number}", "output": names[number + 1]}


@pytest.mark.parametrize(("buffers", "stages"), [(2, 0), (1, 3)])
@pytest.mark.parametrize("name", UNITS)
def test_a_residual_unit_is_one_launch_and_right(forced, tmp_path, name, buffers, stages):
    before, within, after, fused = UNITS[name]
    rng, rank = np.random.default_rng(len(name) + stages), 1 + name.startswith("image")
    layers = list(chained([*before, *within, ADD, *after], len(before) - 1))
    dtype = "bfloat16" if stages else "float16"
    network = Network(layers, [layers[-1]["output"]], 8, dtype, tmp_path, rng, rank)
    knobs = {"buffers": buffers, "stages": stages, "passes": 2}
    with forced.runtime("residual_unit", rng, knobs) as runtime:
        model = network.load(runtime)
        network.check_batches(model, [300 // rank**2, 0, 1, 37, 64])
        network.check_stream(model, 40, [0, 1, 17])
        assert forced.fused(runtime, "residual_unit") == {fused}


def test_a_unit_in_a_batch_of_images(forced):
    rng = np.random.default_rng(0)
    x = normal(rng, (3, 3, 45, 50), "float16")
    params = {"width": 32, "depth1": 1, "depth2": 1, "depth3": 1, "depth4": 1}

    def run(runtime):
        return dw.load("resnet18", "random", "float16", runtime, params=params)(x)

    with forced.runtime("residual_unit", rng) as runtime:
        assert_close(run(runtime), f64(run(dw.Runtime("cpu"))), "float16")
    assert forced.engines


@pytest.mark.parametrize("mode", ["reflect", "replicate"])
def test_padding_by_copies_needs_no_launch(forced, tmp_path, mode):
    rng = np.random.default_rng(len(mode))
    padded = conv(32, [3], [[7, 1]], 4, padding_mode=mode)
    layers = list(chained([conv(64, [1], stride=[2]), padded, NORM]))
    network = Network(layers, ["t2"], 8, "float16", tmp_path, rng)
    with forced.runtime("narrow_gemm", rng, {"passes": 1}) as runtime:
        model = network.load(runtime)
        network.check_batches(model, [700, 16, 0, 41, 128])
        network.check_stream(model, 60, [0, 1, 17])
        assert any(each.startswith(mode[:4]) for each in forced.fused(runtime, "narrow_gemm"))


@pytest.mark.parametrize(
    ("shape", "kernel", "padding", "dilation"),
    [((2, 32, 1100), 7, 3, 1), ((1, 96, 600), 11, 40, 5), ((3, 256, 9), 1, 0, 1)],
)
def test_one_output_channel(forced, shape, kernel, padding, dilation):
    rng, dtype = np.random.default_rng(0), "bfloat16" if kernel == 11 else "float16"
    x, parameters = normal(rng, shape, dtype), weight_and_bias(rng, (1, shape[1], kernel), dtype)
    operands, exact = ((x, *parameters, 1, each, dilation) for each in (padding, [padding] * 2))
    with forced.runtime("one_output") as runtime:
        y = dw.conv1d(*operands, activation="tanh", runtime=runtime)
        assert_close(y, np.tanh(reference.conv1d(*exact)), dtype)
        x[0, 5, -1] = np.nan
        y = dw.conv1d(*operands, runtime=runtime)
    assert forced.engines
    assert_array_equal(np.isnan(f64(y)), np.isnan(reference.conv1d(*exact)))


def test_a_unit_may_add_another_tensor_than_its_input(forced, tmp_path):
    rng = np.random.default_rng(0)
    strided = conv(32, [3], stride=[2])
    layers = list(chained([strided, UP, strided, NORM, conv(32, [3]), conv(32, [3]), ADD], 0))
    layers[1] |= {"padding": [[1, 1]]}
    layers.append(conv(1, [1]) | {"name": "last", "input": "t6", "output": "y"})
    network = Network(layers, ["y"], 8, "float16", tmp_path, rng)
    with forced.runtime("residual_unit", rng, {"buffers": 2, "passes": 1}) as runtime:
        network.check_batches(network.load(runtime), [301, 0, 2, 77])
        assert all(each.endswith("add") for each in forced.fused(runtime, "residual_unit") or "?")
