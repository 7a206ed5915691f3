"""Our kernels on graphs with branches, views, upsampling and pooling."""

import numpy as np
import pytest

import dnnwrap as dw
from tests.conformance.test_lengths import least_arena
from tests.networks import Network, RandomNetwork
from tests.reference import assert_close, f64


@pytest.mark.parametrize("seed", [0, 1, 2, 4, 5, 6, 8, 10, 11])
def test_random_networks(forced, tmp_path, seed):
    family = ["tensor_gemm", "hopper_gemm", "narrow_gemm"][seed % 3]
    dtype, widths = ("float16", (32, 64)) if seed % 6 else ("float32", (3, 8))
    network = RandomNetwork(seed, tmp_path, seed % 2 == 0, dtype, widths)
    knobs = {"warpgroups": 2, "bands": 1, "passes": 1} if family == "narrow_gemm" else None
    lengths = [70, 0, 1, 9, 33]
    items = [network.item(length) for length in lengths]
    needed = least_arena("cpu", lambda runtime: network.load(runtime)(items))
    for limit in ("1GiB", 2 * dw.Runtime(arena_limit=needed).settings.arena_limit):
        with forced.runtime(family, knobs and network.rng, knobs, arena_limit=limit) as runtime:
            model = network.load(runtime)
            network.check_batches(model, lengths)
            if seed % 2:
                network.check_stream(model, 40, [0, 1, 7])


def test_statistics_keep_a_small_deviation_and_an_infinite_mean(gpu, tmp_path):
    rng, names = np.random.default_rng(0), ["mean_pool", "std_pool"]
    layers = [{"type": name, "input": "input", "output": name} for name in names]
    network = Network(layers, names, 4, "float32", tmp_path, rng)
    x = 1000 + network.item(500) / 100
    x[1, 3] = np.inf
    with dw.Runtime("cuda", providers=["kernels"], tune="heuristic") as runtime:
        [y] = network.load(runtime)([x])
    assert_close(y["std_pool"][:3], f64(x[:, :3]).std(0))
    assert y["mean_pool"][3] == np.inf


@pytest.mark.parametrize(
    ("pool", "tile"),
    [
        ({"type": "mean_pool"}, (128, 64, 2, 2)),
        ({"type": "stats_pool", "eps": 0.0}, (256, 32, 2, 1)),
        ({"type": "std_pool", "eps": 0.0}, (64, 128, 1, 1)),
        ({"type": "stats_pool", "eps": 0.0, "logits": "logits"}, None),
        ({"type": "mean_pool", "logits": "logits"}, None),
    ],
)
def test_a_gemm_pools_its_own_result(forced, tmp_path, pool, tile):
    conv, rng = {"type": "conv1d", "out_channels": 96, "kernel_size": [1]}, np.random.default_rng(0)
    layers = [
        conv | {"name": "a", "input": "input", "output": "a", "activation": "relu"},
        {"type": "batch_norm", "name": "norm", "input": "a", "output": "frames"},
        conv | {"name": "b", "input": "frames", "output": "logits"},
        pool | {"input": "frames", "output": "pooled"},
    ]
    if "logits" not in pool:
        del layers[2]
    network = Network(layers, ["pooled"], 8, "float16", tmp_path, rng)
    forcing = ["attentive_stats"]
    if tile:
        knobs = dict(zip(("pixels", "channels", "warpgroups", "teams"), tile, strict=True))
        forcing = ["hopper_gemm", rng, knobs | {"parts": 1}]
    for limit in ("1GiB", "96KiB"):  # the second in windows
        with forced.runtime(*forcing, arena_limit=limit) as runtime:
            model = network.load(runtime)
            network.check_batches(model, [700, 0, 1, 2, 127, 130])
            fused = forced.fused(runtime, forcing[0])
        assert any(each.endswith(("mean", "deviation")) for each in fused)


@pytest.mark.parametrize(("width", "pixels", "teams"), [(160, 128, 2), (320, 256, 1)])
def test_a_block_changes_its_tables_with_its_channels(forced, gpu, tmp_path, width, pixels, teams):
    conv = {"type": "conv1d", "out_channels": width, "kernel_size": [1], "activation": "relu"}
    layers = [
        conv | {"name": "a", "input": "input", "output": "a"},
        {"type": "batch_norm", "name": "norm", "input": "a", "output": "frames"},
        {"type": "mean_pool", "input": "frames", "output": "pooled"},
    ]
    rng = np.random.default_rng(0)
    network = Network(layers, ["frames", "pooled"], 8, "float16", tmp_path, rng)
    knobs = {"pixels": pixels, "channels": 32, "teams": teams, "parts": 1}
    with forced.runtime("hopper_gemm", rng, knobs) as runtime:
        network.check_batches(network.load(runtime), [100 * gpu.multiprocessors, 3])
        assert any("norm" in each for each in forced.fused(runtime, "hopper_gemm"))


@pytest.mark.parametrize("offer", [0, 1])
@pytest.mark.parametrize(
    ("inputs", "width", "dtype"), [(16, 288, "bfloat16"), (128, 160, "float16")]
)
def test_attentive_pooling_with_extreme_logits(forced, tmp_path, inputs, width, dtype, offer):
    conv, rng = {"type": "conv1d", "input": "input", "kernel_size": [1]}, np.random.default_rng(0)
    pool = {"type": "stats_pool", "eps": 0.0, "input": "frames", "logits": "logits"}
    layers = [
        conv | {"name": "a", "out_channels": width, "output": "frames"},
        conv | {"name": "b", "out_channels": width, "output": "logits"},
        pool | {"output": "pooled"},
    ]
    network = Network(layers, ["pooled"], inputs, dtype, tmp_path, rng)
    state = {name: np.zeros_like(each) for name, each in network.state.items()}
    state["a.weight"][:, 0], state["b.weight"][1:, -1] = 1, 1
    state["b.bias"][2:5] = 1e4, -np.inf, np.nan
    x = np.zeros((600, inputs), np.float32)
    x[:, 0], x[590, -1] = np.arange(600) % 2 + 100, 200
    with forced.runtime("attentive_stats", offer=offer) as runtime:
        model = network.load(runtime)
        model.load_state_dict(state)
        _, y = model([np.full((3, inputs), np.nan, np.float32), x])
        assert forced.fused(runtime, "attentive_stats")
    # Channel 0 weighs all frames alike. In the others, frame 590 has all the weight.
    expected = np.float32([[100], [0]]).repeat(width, 1)
    expected[:, 0], expected[:, 3:5] = (100.5, 0.5), np.nan
    np.testing.assert_allclose(f64(y).reshape(2, width), expected, atol=1e-6)
