"""Whole models against the float64 reference."""

import numpy as np
import pytest
import yaml

import dnnwrap as dw
from dnnwrap.lowering.fusion_options import fusion_options
from dnnwrap.tuning import partition
from tests import reference
from tests.reference import ACTIVATIONS, DTYPES, WENET, WHISPER, assert_close, f64, normal


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", WENET)
def test_wenet(runtime, name, dtype):
    rng = np.random.default_rng(0)
    state, x = reference.wenet_checkpoint(name, rng), normal(rng, (3, 53, 80))
    y = dw.load(name, state, dtype, runtime)(x)
    assert y.dtype == DTYPES[dtype]
    assert_close(y, reference.wenet(name, state, x), dtype)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *((name, "float32") for name in WHISPER),
        ("whisper-tiny", "bfloat16"),
        ("whisper-base", "float16"),
    ],
)
def test_whisper(runtime, name, dtype):
    rng = np.random.default_rng(0)
    state, x = reference.whisper_checkpoint(name, rng), normal(rng, (3, WHISPER[name][0], 37))
    assert_close(dw.load(name, state, dtype, runtime)(x), reference.whisper(state, x), dtype)


@pytest.mark.parametrize(
    ("name", "shortest"), [("wenet-conv2d4", 7), ("wenet-conv2d6", 11), ("wenet-conv2d8", 15)]
)
def test_the_shortest_input_gives_one_frame(runtime, name, shortest):
    rng = np.random.default_rng(0)
    state, x = reference.wenet_checkpoint(name, rng, cmvn=False), normal(rng, (1, shortest, 80))
    model = dw.load(name, state, runtime=runtime)
    assert model(x).shape == (1, 1, 256)
    assert_close(model(x), reference.wenet(name, state, x))
    with pytest.raises(dw.InputError, match=f"at least {shortest}"):
        model(x[:, 1:])


def test_batches_that_pack_to_one_length_share_a_plan_and_stay_apart(runtime):
    rng = np.random.default_rng(0)
    state = reference.whisper_checkpoint("whisper-tiny", rng)
    model, misses = dw.load("whisper-tiny", state, runtime=runtime), runtime.stats().plan_misses
    for batch, length in [(1, 23), (4, 5), (2, 10), (12, 1), (1, 17)]:
        x = normal(rng, (batch, 80, length))
        assert_close(model(x), reference.whisper(state, x))
    assert runtime.stats().plan_misses == misses + 1


@pytest.mark.parametrize("name", ["wenet-conv2d4", "whisper-tiny"])
def test_nan_reaches_no_other_item_and_no_later_call(runtime, name):
    model = dw.load(name, "random", "float16", runtime)
    x = normal(np.random.default_rng(0), (3, 80, 80))
    clean, spoiled = model(x), x.copy()
    spoiled[1] = np.nan
    y = model(spoiled)
    assert np.isnan(y[1]).all()
    np.testing.assert_array_equal(y[::2], clean[::2])
    np.testing.assert_array_equal(model(x), clean)


def load(tmp_path, runtime, source, layers, weights="random"):
    path = tmp_path / "model.yaml"
    path.write_text(yaml.safe_dump({"format": 1, "input": source, "layers": layers}))
    return dw.load(path, weights, runtime=runtime)


def test_a_bias_does_not_leak_from_the_gap_between_items(tmp_path, runtime):
    conv = {"type": "conv1d", "out_channels": 1, "kernel_size": 3, "stride": 2, "padding": 1}
    state = {f"{n}.weight": np.ones((1, 1, 3)) for n in "ab"} | {
        f"{n}.bias": np.ones(1) for n in "ab"
    }
    model = load(tmp_path, runtime, {"axes": ["time"]}, [conv | {"name": n} for n in "ab"], state)
    # Five ones give [3, 4, 3], and then [8, 8].
    np.testing.assert_array_equal(model(np.ones((3, 5), np.float32)), np.full((3, 2, 1), 8))
    # Beside nine ones, which give [3, 4, 4, 4, 3] and then [8, 13, 8].
    y, lengths = model(np.ones((2, 9), np.float32), [5, 9])
    assert (y[..., 0].tolist(), lengths) == ([[8, 8, 0], [8, 13, 8]], [2, 3])


@pytest.mark.parametrize("seed", range(24))
def test_random_stacks_over_every_kind_of_input(tmp_path, runtime, seed):
    rng = np.random.default_rng(seed)
    source, shape, order = [
        ({"axes": ["time", "freq"], "freq": 31}, (2, 61, 31), None),
        ({"axes": ["channels", "time"], "channels": 5}, (3, 5, 62), (0, 1, 2)),
        ({"axes": ["time", "channels"], "channels": 16}, (3, 63, 16), (0, 2, 1)),
        ({"axes": ["time"]}, (4, 64), None),
        ({"axes": ["channels", "height", "width"], "channels": 3}, (2, 3, 33, 30), (0, 1, 2, 3)),
        ({"axes": ["time", "freq"], "freq": 33}, (3, 60, 33), None),
    ][seed % 6]
    x = normal(rng, shape)
    expected = x.transpose(order) if order else x[:, None]
    rank, layers = expected.ndim - 2, []
    for index in range(2):
        kernel, stride, dilation = (rng.integers(1, top, rank).tolist() for top in (5, 4, 3))
        layers.append(
            {
                "type": f"conv{rank}d",
                "name": f"c{index}",
                "out_channels": int(rng.choice([1, 6, 16])),
            }
            | {"kernel_size": kernel, "stride": stride, "dilation": dilation}
            | {"padding": rng.integers(0, 5, (rank, 2)).tolist()}
            | {"activation": list(ACTIVATIONS)[rng.integers(3)]}
        )
    flattens = seed % 6 == 5
    model = load(tmp_path, runtime, source, layers + [{"type": "flatten"}] * flattens)

    state = model.state_dict()
    for layer in layers:
        geometry = [
            layer[key] if rank == 2 else layer[key][0] for key in ("stride", "padding", "dilation")
        ]
        weight, bias = state[layer["name"] + ".weight"], state[layer["name"] + ".bias"]
        conv = reference.conv2d if rank == 2 else reference.conv1d
        expected = conv(expected, weight, bias, *geometry, activation=layer["activation"])
    if rank == 1 or flattens:
        expected = expected.swapaxes(1, 2).reshape(len(x), expected.shape[2], -1)
    assert_close(model(x), expected)


def test_layers_that_work_on_single_frames_run_anywhere_in_a_model(tmp_path, runtime):
    layers = [
        {"type": "flatten"},
        {"type": "normalize", "name": "norm"},
        {"type": "conv1d", "name": "conv", "out_channels": 8, "kernel_size": 3, "padding": 1},
        {"type": "normalize", "name": "last"},
    ]
    model = load(tmp_path, runtime, {"axes": ["time", "freq"], "freq": 12}, layers)
    state, x = model.state_dict(), normal(np.random.default_rng(0), (3, 9, 12))
    y = ((f64(x) - state["norm.mean"]) * state["norm.istd"]).swapaxes(1, 2)
    y = reference.conv1d(y, state["conv.weight"], state["conv.bias"], padding=(1, 1)).swapaxes(1, 2)
    assert_close(model(x), (y - state["last.mean"]) * state["last.istd"])


@pytest.mark.parametrize(
    "kind", ["activation apart", "activation later", "epilogue apart", "epilogue later"]
)
def test_every_route_is_right_whether_or_not_it_would_win(tmp_path, device, monkeypatch, kind):
    def only_this_kind(entries):
        offered = list(fusion_options(entries))
        forced = [route for route in offered if route.kind == kind]
        covered = {index for route in forced for index in range(route.start, route.end)}
        assert forced
        return [r for r in offered if r in forced or not covered & set(range(r.start, r.end))]

    monkeypatch.setattr(partition, "fusion_options", only_this_kind)
    conv = {
        "type": "conv2d",
        "name": "c",
        "out_channels": 8,
        "kernel_size": 3,
        "activation": "silu",
    }
    rng = np.random.default_rng(0)
    x = normal(rng, (2, 9, 12))
    with dw.Runtime(device, tune="heuristic", cache_dir=tmp_path) as runtime:
        for last in ([], [{"type": "flatten"}]):
            model = load(tmp_path, runtime, {"axes": ["time", "freq"], "freq": 12}, [conv, *last])
            weight, bias = model.state_dict().values()
            expected = reference.conv2d(x[:, None], weight, bias, activation="silu")
            assert_close(model(x), expected.swapaxes(1, 2).reshape(2, 7, -1) if last else expected)
        residual = normal(rng, expected.shape)
        options = {"activation": "silu", "residual": residual}
        y = dw.conv2d(x[:, None], weight, bias, out_layout="NCHW", runtime=runtime, **options)
        assert_close(y, reference.conv2d(x[:, None], weight, bias, **options))
