"""The kernels that read and write the state of streams."""

import numpy as np
import pytest

import dnnwrap as dw
from tests.networks import NARROW, Network, RandomNetwork
from tests.pools import check_pool, check_random_network, check_steady_ticks
from tests.reference import assert_close, f64, normal


def steps_of(runtime):
    plans = runtime.executor().plans._plans.items()
    return {step.engine for _, plan in plans for step in plan.items}


@pytest.mark.parametrize("seed", [1, 3, 5, 7])
def test_random_networks(forced, tmp_path, seed):
    network = RandomNetwork(seed, tmp_path, False, "float16" if seed % 4 == 1 else "float32")
    with forced.runtime("direct") as runtime:
        check_random_network(network, network.load(runtime), (50, 1, 23, 9), (0, 1, 4, 4))


@pytest.mark.parametrize(
    ("mode", "channels", "dilation"), [("reflect", 3, 2), ("replicate", 8, 1), ("zeros", 164, 20)]
)
def test_padding_and_a_state_of_several_tiles(forced, tmp_path, mode, channels, dilation):
    sides = {"padding": [[3 * dilation, dilation]], "padding_mode": mode, "dilation": [dilation]}
    conv = {"type": "conv1d", "name": "conv", "out_channels": 2, "kernel_size": [5], **sides}
    layers, rng = [conv | {"input": "input", "output": "y"}], np.random.default_rng(0)
    network = Network(layers, ["y"], channels, "float32", tmp_path, rng)
    with forced.runtime("direct") as runtime:
        check_random_network(network, network.load(runtime), (120, 7, 60), (0, 1, 16, 50))
        assert "gather_taps" in steps_of(runtime)


@pytest.mark.parametrize(("name", "keeps_layers"), [("wenet-conv2d4", False), ("zipformer", True)])
def test_audio(forced, name, keeps_layers):
    rng, params = np.random.default_rng(0), NARROW.get(name, {"width": 8})
    whole = dw.load(name, "random", device="cpu", params=params).from_audio()
    items = [(normal(rng, (n,)) * 3000).astype(np.int16) for n in (6000, 2500, 4000)]

    def check(parts, x):
        assert_close(np.concatenate(parts), f64(whole([x])[0]), "float32")

    with forced.runtime("direct") as runtime:
        model = dw.load(name, "random", runtime=runtime, params=params).from_audio()
        with np.errstate(invalid="ignore"):  # its padding of NaN is none in int16
            check_pool(model, items, (0, 640, 1280, 1999), rng, check)
        assert ("gather_taps" in steps_of(runtime)) == keeps_layers


@pytest.mark.parametrize(
    ("name", "chunk"),
    [("wenet-conv2d4", (8, 80)), ("wenet-conv2d4", (640,)), ("conformer-conv", (4, 8))],
)
def test_steady_ticks_in_any_order(forced, on_gpu, name, chunk):
    def load(**where):
        model = dw.load(name, "random", params={"width": 8}, **where)
        return model if len(chunk) > 1 else model.from_audio()

    x = normal(np.random.default_rng(0), (3, 24 * chunk[0], *chunk[1:]), scale=0.2)
    with forced.runtime("direct") as runtime:
        check_steady_ticks(load(runtime=runtime), load(device="cpu"), x, chunk[0], on_gpu)
