"""The tensor-core convolutions, at odd sizes and with random knobs."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import dnnwrap as dw
from dnnwrap.backends.cuda.kernels.gemm import hopper_gemm
from dnnwrap.base.arrays import to_numpy
from dnnwrap.base.dtypes import FLOAT16
from dnnwrap.ir.types import Shape
from dnnwrap.lowering.tasks import Task
from dnnwrap.ops.conv import Conv
from tests import emulator, reference
from tests.reference import ACTIVATIONS, DTYPES, assert_close, f64, normal, weight_and_bias
from tests.stacks import INPUTS, Stack

FAMILIES = ["tensor_gemm", "hopper_gemm"]
CHANNELS = {  # in, out
    "tensor_gemm": [(3, 24), (24, 3), (1, 7), (6, 50), (20, 36), (64, 136), (136, 64), (5, 264)],
    "hopper_gemm": [(8, 32), (24, 96), (64, 64), (80, 160), (136, 64), (16, 288)],
}


def random_geometry(rng, is_line):
    """Input size, kernel, and then the arguments of a convolution."""
    axes = []
    for longest in (150, 0) if is_line else (12, 12):
        kernel, stride, dilation = (int(rng.integers(1, top)) for top in (4, 4, 3))
        padding = tuple(rng.integers(0, 4, 2).tolist())
        size = max(1, dilation * (kernel - 1) + 1 - sum(padding)) + int(rng.integers(longest + 1))
        axes.append((size, kernel, stride, padding, dilation) if longest else (1, 1, 1, (0, 0), 1))
    size, kernel, *geometry = zip(*axes, strict=True)
    return size, kernel, geometry


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.parametrize("family", FAMILIES)
def test_any_setting_is_right(forced, family, seed):
    rng, dtype = np.random.default_rng(seed), ["float16", "bfloat16"][seed % 5 % 2]
    inputs, outputs = CHANNELS[family][seed % len(CHANNELS[family])]
    size, kernel, geometry = random_geometry(rng, is_line=seed % 7 < 2)
    x = normal(rng, (int(rng.integers(1, 6)), inputs, *size), dtype)
    weight, bias = weight_and_bias(rng, (outputs, inputs, *kernel), dtype)
    residual = normal(rng, reference.conv2d(x, weight, None, *geometry).shape, dtype)
    bias, residual = (each if rng.integers(3) else None for each in (bias, residual))
    activation = list(ACTIVATIONS)[seed % len(ACTIVATIONS)]
    epilogue = {"activation": activation, "residual": residual}

    with forced.runtime(family, rng, {"parts": 1} if seed % 3 else {}) as runtime:
        y = dw.conv2d(x, weight, bias, *geometry, **epilogue, runtime=runtime)
        assert_close(y, reference.conv2d(x, weight, bias, *geometry, **epilogue), dtype)
        x[-1, -1, size[0] // 2, size[1] // 2] = np.nan
        y = dw.conv2d(x, weight, bias, *geometry, **epilogue, runtime=runtime)
    assert forced.engines
    assert_array_equal(np.isnan(f64(y)), np.isnan(reference.conv2d(x, weight, bias, *geometry)))


def test_the_fewest_pixels_that_a_wide_tile_takes_are_all_fetched(forced):
    rng = np.random.default_rng(0)
    x, (weight, bias) = (
        normal(rng, (1, 16, 40), "float16"),
        weight_and_bias(rng, (256, 16, 3), "float16"),
    )
    for pixels, warp_pixels in ((16, 16), (32, 32)):
        knobs = {"pixels": pixels, "warp_pixels": warp_pixels, "channels": 256, "warp_channels": 32}
        with forced.runtime("tensor_gemm", rng, knobs) as runtime:
            y = dw.conv1d(x, weight, bias, runtime=runtime)
        assert_close(y, reference.conv1d(x, weight, bias), "float16")
        assert bool(forced.engines) == (pixels == 32)


@pytest.mark.parametrize("teams", [1, 2])
def test_a_block_takes_many_tiles_through_a_short_ring(forced, gpu, teams):
    rng = np.random.default_rng(0)
    x = normal(rng, (1, 16, 128 * 4 * gpu.multiprocessors + 131), "float16")
    weight, bias = weight_and_bias(rng, (96, 16, 3), "float16")
    knobs = {"pixels": 128, "channels": 64, "warpgroups": 2, "stages": 2, "parts": 1}
    with forced.runtime("hopper_gemm", rng, knobs | {"teams": teams}) as rt:
        assert_close(
            dw.conv1d(x, weight, bias, runtime=rt), reference.conv1d(x, weight, bias), "float16"
        )
    assert forced.engines


@pytest.mark.parametrize(("pixels", "teams"), [(128, 2), (256, 1)])
@pytest.mark.parametrize("batch", [1, 9])  # with one, the second block's share lies past the end
def test_a_pair_of_blocks_shares_its_loads_of_x(forced, pixels, teams, batch):
    rng, geometry = np.random.default_rng(batch), ((2, 1), ((1, 1), (0, 2)))
    x = normal(rng, (batch, 24, 13, 9), "float16")
    weight, bias = weight_and_bias(rng, (128, 24, 3, 3), "float16")
    knobs = {"pixels": pixels, "teams": teams, "channels": 32, "stages": 3, "parts": 1}
    with forced.runtime("hopper_gemm", rng, knobs) as runtime:
        y = dw.conv2d(x, weight, bias, *geometry, runtime=runtime)
    assert forced.engines
    assert_close(y, reference.conv2d(x, weight, bias, *geometry), "float16")


@pytest.mark.parametrize(
    ("inputs", "outputs", "expected"),
    [
        (1024, 1024, [(128, 128, 2, True), (256, 128, 2, True)]),
        (1024, 640, [(128, 128, 1, False), (128, 160, 2, True), (256, 128, 1, False)]),
        (1024, 128, [(128, 128, 1, True), (256, 128, 1, True)]),
        (3072, 3072, [(256, 128, 2, True)]),
    ],
)
def test_large_tiles_pair_up_or_start_late(inputs, outputs, expected):
    odd = emulator.GPU._replace(multiprocessors=131)
    problem = (Task(Conv(inputs, outputs), Shape(1, 32768, 1, inputs), FLOAT16),)
    group = hopper_gemm._group(problem, odd)
    pipes = [each.pipeline(group) for each in dict.fromkeys(hopper_gemm._usual(problem, odd))]
    assert [(p.block_m, p.block_n, p.multicast, p.starts_early) for p in pipes] == expected
    assert all(each.blocks(group.out, odd) % each.multicast == 0 for each in pipes)


@pytest.mark.parametrize("parts", [2, 3, 4, 6, 8])
@pytest.mark.parametrize(("pixels", "channels"), [(64, 32), (64, 160), (256, 64)])
def test_a_cluster_adds_its_parts_and_the_bias_once(forced, pixels, channels, parts):
    rng = np.random.default_rng(parts)
    x = normal(rng, (2, 136, 141), "float16")
    weight, bias = weight_and_bias(rng, (96, 136, 3), "float16")
    knobs = {"pixels": pixels, "channels": channels, "parts": parts}
    with forced.runtime("hopper_gemm", rng, knobs) as runtime:
        y = dw.conv1d(x, weight, bias, activation="relu", runtime=runtime)
    assert forced.engines
    assert_close(y, np.maximum(reference.conv1d(x, weight, bias), 0), "float16")


def test_a_warm_plan_follows_the_callers_arrays(forced, on_gpu):
    rng = np.random.default_rng(0)
    shapes = ((2, 70, 16), (32, 3, 16))
    calls = [[normal(rng, shape, "float16") for shape in shapes] for _ in range(2)]
    with forced.runtime("hopper_gemm") as runtime:
        options = {"layout": "NLC", "weight_layout": "OLI", "runtime": runtime}
        results = [dw.conv1d(*each, **options) for each in [[*map(on_gpu, c)] for c in calls]]
        assert forced.engines and runtime.stats().plan_hits == 1
    for (x, weight), y in zip(calls, results, strict=True):
        expected = reference.conv1d(x.swapaxes(1, 2), weight.swapaxes(1, 2))
        assert_close(to_numpy(y).swapaxes(1, 2), expected, "float16")


@pytest.mark.parametrize(
    ("dtype", "accumulate"),
    [("float16", "float16"), ("float16", "float32"), ("bfloat16", "float32")],
)
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("kernel", [3, 1])
def test_128_channels_with_hwio_weights(forced, gpu, kernel, stride, dtype, accumulate):
    rng, side = np.random.default_rng(0), 6 if gpu is emulator.GPU else 64
    x = normal(rng, (1, 128, side, side), dtype)
    weight, _ = weight_and_bias(rng, (128, 128, kernel, kernel), dtype)
    with forced.runtime("tensor_gemm") as runtime:
        y = dw.conv2d(
            *(x.transpose(0, 2, 3, 1).copy(), weight.transpose(2, 3, 1, 0).copy()),
            *(None, stride, kernel // 2),
            **{"layout": "NHWC", "weight_layout": "HWIO", "accumulate": accumulate},
            runtime=runtime,
        )
    assert {"half_sums=1" in name for name in forced.engines} == {accumulate == "float16"}
    expected = reference.conv2d(x, weight, None, [stride] * 2, [[kernel // 2] * 2] * 2)
    assert_close(y.transpose(0, 3, 1, 2), expected, dtype)


@pytest.mark.parametrize("seed", range(10))
def test_int8_is_exact(forced, seed):
    rng = np.random.default_rng(seed)
    inputs, outputs = [*CHANNELS["tensor_gemm"], (4, 1), (128, 128)][seed]
    size, kernel, geometry = random_geometry(rng, is_line=False)
    x = rng.integers(-128, 128, (2, inputs, *size), np.int8)
    weight = rng.integers(-128, 128, (outputs, inputs, *kernel), np.int8)
    bias = rng.integers(-(2**30), 2**30, outputs).astype([np.int32, np.int8][seed % 2])
    activation = "relu" if seed % 3 == 0 else None
    with forced.runtime("tensor_gemm", rng) as runtime:
        y = dw.conv2d(x, weight, bias, *geometry, activation=activation, runtime=runtime)
    assert forced.engines
    assert y.dtype == np.int32
    assert_array_equal(y, reference.conv2d(x, weight, bias, *geometry, 1, activation))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_the_quick_gelu_is_within_a_rounding_of_every_half(forced, dtype):
    x = np.arange(2**16, dtype=np.uint16).view(DTYPES[dtype])
    with np.errstate(invalid="ignore"):
        x = np.where(np.isfinite(x) & (abs(x) > 1e-30), x, np.zeros_like(x))
    with forced.runtime("tensor_gemm", np.random.default_rng(0), {"pixels": 256}) as runtime:
        one = np.ones((1, 1, 1), x.dtype)
        y = dw.conv1d(x[None, None], one, activation="gelu", runtime=runtime).ravel()
    assert forced.engines
    half_a_step, least = {"float16": (2**-11, 2**-24), "bfloat16": (2**-8, 1e-8)}[dtype]
    np.testing.assert_allclose(f64(y), ACTIVATIONS["gelu"](f64(x)), half_a_step + 1e-5, least)


@pytest.mark.parametrize("parts", [1, 2])
@pytest.mark.parametrize("rank", [1, 2])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_last_convolution_unpacks(forced, on_gpu, tmp_path, family, rank, parts):
    rng = np.random.default_rng(rank + 2 * parts)
    last = {
        "name": "last",
        "out_channels": 64,
        "kernel_size": [3, 2][:rank],
        "stride": [2, 5][:rank],
    }
    last |= {"type": f"conv{rank}d", "padding": [[1, 1], [0, 0]][:rank], "activation": "gelu"}
    widening = last | {"name": "first", "stride": [1, 3][:rank], "out_channels": 32}
    positions = [{"type": "positions", "name": "positions", "count": 200}] * (rank == 1)
    stack = Stack(INPUTS[2 - rank], [widening, last, *positions], "float16", tmp_path, rng)
    with forced.runtime(family, rng, {"parts": parts}) as runtime:
        model = stack.load(runtime)
        stack.check_every_way_in(model, [150, 0, 1, 37, 64])
        assert dw.explain(model, 1, 64).steps[-1].engine.startswith(family)

        pair = np.stack([stack.item(45), stack.item(45)])
        out = on_gpu(np.full(model(pair).shape[::-1], np.nan, np.float16).T)
        for item, found in zip(pair, to_numpy(model(on_gpu(pair), out=out)), strict=True):
            stack.check(stack.by_time(found), item)


@pytest.mark.parametrize(
    ("family", "dtype"), [("hopper_gemm", "float16"), ("split_gemm", "float32")]
)
@pytest.mark.parametrize("stride", [1, 9])
def test_windows_of_odd_channels_are_read_whole(forced, family, dtype, stride):
    rng = np.random.default_rng(stride)
    x, parameters = normal(rng, (1, 40, 150), dtype), weight_and_bias(rng, (32, 40, 5), dtype)
    x[0, 3, 46] = np.nan
    with forced.runtime(family) as runtime:
        y = f64(dw.conv1d(x, *parameters, stride, runtime=runtime))
        assert forced.fused(runtime, family)
    expected = reference.conv1d(x, *parameters, stride)
    assert_array_equal(np.isnan(y), np.isnan(expected))
    assert_close(np.nan_to_num(y), np.nan_to_num(expected), dtype)
