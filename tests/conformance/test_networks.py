"""Graphs with branches, upsampling and pooling: batched = alone = windowed = streamed."""

import pickle

import numpy as np
import pytest
import yaml

import dnnwrap as dw
from tests.conformance.test_lengths import least_arena
from tests.networks import NARROW, Network, RandomNetwork
from tests.reference import DTYPES, assert_close, f64, normal

POOLING = ("wespeaker-resnet34-embedding", "ecapa-tdnn", "moonshine")


@pytest.mark.parametrize(
    ("seed", "reduces"),
    [
        *((seed, reduces) for seed in range(10) for reduces in (False, True)),
        *((seed, False) for seed in (90, 186)),  # the outputs' windows differ
        *((seed, True) for seed in (12, 20, 190, 220, 385)),  # vectors go from pass to pass
    ],
)
def test_random_networks(device, tmp_path, seed, reduces):
    network = RandomNetwork(seed, tmp_path, reduces, list(DTYPES)[max(seed % 7 - 4, 0)])
    lengths = [150, 0, 1, *network.rng.integers(2, [8, 16, 60, 60]).tolist()]
    items = [network.item(length) for length in lengths]
    needed = least_arena(device, lambda runtime: network.load(runtime)(items))
    for limit in ("1GiB", dw.Runtime(arena_limit=needed).settings.arena_limit * (1 + seed % 2)):
        with dw.Runtime(device, arena_limit=limit, tune="heuristic") as runtime:
            model = network.load(runtime)
            network.check_batches(model, lengths)
            for length in () if reduces else lengths[:5]:
                network.check_stream(model, length, [0, 1, 2, 7, 40] if length > 20 else [0, 1, 2])
            assert runtime.stats().arena_bytes <= runtime.settings.arena_limit


@pytest.mark.parametrize("name", NARROW)
def test_a_shipped_network_in_windows_in_a_stream_and_from_a_pickle(device, name):
    def load(runtime):
        return dw.load(name, "random", runtime=runtime, params=NARROW[name])

    rng, length = np.random.default_rng(0), {"moonshine": 9000, "dac-encoder": 2000}.get(name, 700)
    with dw.Runtime(device, tune="heuristic") as runtime:
        source = (model := load(runtime)).interface.source
        x = normal(rng, (1, length, source.columns or source.channels)[: len(source.axes)])
        whole = f64(model(x))
        assert_close(pickle.loads(pickle.dumps(model))(x), whole)
        if name in POOLING:
            with pytest.raises(dw.InputError, match="cannot stream"):
                model.stream()
        else:
            stream = model.stream()
            pushed = [*map(stream.push, np.split(x[0], [1, 9, 9, 300])), stream.flush()]
            assert_close(np.concatenate(pushed), whole[0])
    least = least_arena(device, lambda runtime: load(runtime)(x))
    limit = 3 * dw.Runtime(arena_limit=least).settings.arena_limit
    with dw.Runtime(device, arena_limit=limit, tune="heuristic") as runtime:
        model = load(runtime)
        assert_close(model(x), whole)
        assert runtime.stats().plan_hits + runtime.stats().plan_misses > 1
        assert runtime.stats().arena_bytes <= limit


def squeeze_excite(depth, folder):
    layers, x = [], "input"
    for n in range(depth):
        conv = {"type": "conv1d", "out_channels": 8, "kernel_size": [3], "padding": [[1, 1]]}
        layers += [
            conv | {"name": f"conv{n}", "input": x, "output": f"y{n}", "activation": "tanh"},
            {"type": "mean_pool", "input": f"y{n}", "output": f"mean{n}"},
            {"type": "multiply", "inputs": [f"y{n}", f"mean{n}"], "output": f"gated{n}"},
            {"type": "add", "inputs": [x, f"gated{n}"], "output": (x := f"x{n}")},
        ]
    return Network(layers, [x], 8, "float32", folder, np.random.default_rng(0))


def test_the_passes_over_a_long_item_grow_no_faster_than_the_depth(device, tmp_path):
    work = []
    for depth in (4, 12):
        network = squeeze_excite(depth, tmp_path)
        with dw.Runtime(device, arena_limit="64KiB", tune="heuristic") as runtime:
            model, item = network.load(runtime), network.item(3000)
            network.check({network.outputs[0]: model(item[None])[0]}, item)
            row = dw.audit(model, 1, 3000).worst
        passes = model.dense_call().packed.passes.programs
        work.append(sum(node.op.convolves for each in passes for node in each.program.graph.nodes))
        assert row.split == "windows" and item.nbytes <= row.spill_bytes <= 5 * item.nbytes
    assert work == [5, 13]  # only the first convolution runs twice


def test_a_warmup_covers_the_passes(device, tmp_path):
    network = squeeze_excite(2, tmp_path)
    with dw.Runtime(device, arena_limit="16KiB", tune="heuristic") as runtime:
        model = network.load(runtime)
        model.warmup(batch=3, length=700)
        warm = runtime.stats().plan_misses
        network.check_batches(model, [697, 0, 33])
        assert runtime.stats().plan_misses == warm
        assert "mean" in [label for step in dw.explain(model, 1, 20).steps for label in step.fused]


def test_more_items_than_a_micro_batch_has_vectors_for(runtime, tmp_path):
    network = squeeze_excite(1, tmp_path)
    network.check_batches(network.load(runtime), [1 + (300 - n) % 7 for n in range(300)])


@pytest.fixture
def load(runtime, tmp_path):
    def loaded(layers, axes=("time", "channels"), **more):
        file = {"format": 1, "input": {"axes": list(axes), "channels": 2}, "layers": layers}
        (tmp_path / "m.yaml").write_text(yaml.safe_dump(file | more))
        return dw.load(tmp_path / "m.yaml", "random", runtime=runtime)

    return loaded


def test_two_outputs_by_hand(load):
    model = load(
        [
            {"type": "pad", "padding": [2, 1], "mode": "reflect"},
            {"type": "split", "outputs": ["a", "b"]},
            {"type": "multiply", "inputs": ["a", "b"], "output": "product"},
            {"type": "stats_pool", "input": "a", "correction": 1, "output": "stats"},
        ],
        outputs=["product", "stats"],
    )
    x = np.float32([[[1, 1], [2, -1], [6, 2], [np.nan] * 2], [[0, 0]] * 4])
    out = {"product": np.ones((2, 7, 1), np.float32), "stats": np.ones((2, 2), np.float32)}
    y, lengths = model(x, [3, 2], out=out)  # two frames are too few to reflect two
    assert lengths == {"product": [6, 0], "stats": [1, 0]} and y["stats"] is out["stats"]
    assert y["product"][..., 0].tolist() == [[12, -2, 1, -2, 12, -2, 0], [0] * 7]
    # Of 6, 2, 1, 2, 6, 2, whose squares add up to 85.
    np.testing.assert_allclose(y["stats"], [[19 / 6, ((85 - 19**2 / 6) / 5) ** 0.5], [0, 0]], 1e-6)


def test_a_deviation_survives_a_large_mean_and_one_frame_with_all_the_weight(load):
    x = np.float32([1000, 0]) + normal(np.random.default_rng(0), (1, 500, 2), scale=0.01)
    assert_close(load([{"type": "std_pool"}])(x), f64(x).std(1))
    x[0, 77, 1] = 200
    y = load([{"type": "stats_pool", "logits": "input"}])(x)
    assert (y[0, 1], y[0, 3] < 1e-6) == (200, True)


def test_a_mean_keeps_an_infinity(load):
    x = np.ones((1, 300, 2), np.float32)
    x[0, 1, 0] = np.inf
    assert load([{"type": "mean_pool"}])(x).tolist() == [[np.inf, 1]]


def test_an_image_with_branches(load):
    up = {"type": "conv_transpose2d", "name": "up", "out_channels": 2, "kernel_size": 2}
    down = {"type": "max_pool2d", "kernel_size": 2}
    branch = {"type": "sequential", "layers": [down, up | {"stride": 2, "bias": False}]}
    layers = [
        {"type": "pad", "multiple": 2, "output": "even"},
        {"type": "concat", "inputs": ["even"], "branches": [branch]},
    ]
    model = load(layers, ("channels", "height", "width"))
    model.load_state_dict({"up.weight": np.eye(2)[:, :, None, None] * np.ones((2, 2))})
    y = model(np.float32([[[[1, 2, 3]], [[6, 5, 4]]]]))
    assert y[0, :2].tolist() == [[[1, 2, 3, 0], [0] * 4], [[6, 5, 4, 0], [0] * 4]]
    assert y[0, 2:].tolist() == [[[2, 2, 3, 3]] * 2, [[6, 6, 4, 4]] * 2]
