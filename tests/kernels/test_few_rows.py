"""The two halves of a Conformer's convolution module, as kernels for the few rows of a push."""

import numpy as np
import pytest

import dnnwrap as dw
from tests.networks import Network
from tests.pools import check_random_network, check_steady_ticks, on_host
from tests.reference import assert_close, f64, normal

EITHER = pytest.mark.parametrize("family", ["pack_glu", "stream_separable"])
GLU, NORM = {"type": "glu"}, {"type": "layer_norm", "name": "norm", "activation": "silu"}


def conv(name, channels, taps=1, **more):
    return {"type": "conv1d", "name": name, "out_channels": channels, "kernel_size": [taps], **more}


def module(width, taps, sides, *norm, outputs=None, **more):
    depthwise = conv("depthwise", width, taps, padding=[sides], groups=width, **more)
    return [conv("gated", 2 * width), GLU, depthwise, *norm, conv("last", outputs or width)]


def network_of(layers, channels, dtype, folder):
    names = ["input", *(f"y{n}" for n in range(len(layers)))]
    wired = [
        {"output": y} | ({} if "inputs" in layer else {"input": x}) | layer
        for layer, x, y in zip(layers, names, names[1:], strict=False)
    ]
    return Network(wired, names[-1:], channels, dtype, folder, np.random.default_rng(0))


CASES = {
    "causal": (24, [{"type": "pad", "padding": [[14, 0]]}, *module(40, 15, [0, 0], NORM)]),
    "cropped": (8, [{"type": "crop", "crop": [[3, 0]]}, *module(8, 5, [1, 3], activation="gelu")]),
    "a state of several bands": (16, module(16, 9, [33, 7], NORM, dilation=[5])),
    "more padding than taps": (8, module(8, 4, [21, 0])),
    "wide": (72, module(264, 4, [2, 1], NORM, outputs=280)),
    "a residual, and a layer after it": (
        16,
        [
            *module(16, 7, [6, 0]),
            {"type": "add", "inputs": ["y3", "y1"]},
            {"type": "leaky_relu", "negative_slope": 0.25},
            conv("after", 8, 3, padding=[[2, 0]]),
        ],
    ),
}


@pytest.mark.parametrize("case", CASES)
@EITHER
def test_random_pushes(forced, tmp_path, case, family):
    channels, layers = CASES[case]
    network = network_of(layers, channels, "bfloat16" if case == "cropped" else "float16", tmp_path)
    with forced.runtime(family) as runtime:
        check_random_network(network, network.load(runtime), (90, 1, 37, 64), (0, 1, 4, 7, 35))
        assert forced.fused(runtime, family)


@pytest.mark.parametrize("name", ["conformer-conv", "conformer-conv-causal"])
@EITHER
def test_steady_ticks_in_any_order(forced, on_gpu, name, family):
    params = {"width": 32}
    model = dw.load(name, "random", "float16", params=params, device="cpu")
    whole = dw.load(name, model.state_dict(), params=params, device="cpu")
    x = normal(np.random.default_rng(0), (3, 24 * 7, 32), "float16")
    with forced.runtime(family) as runtime:
        model = dw.load(name, model.state_dict(), "float16", runtime, params=params)
        check_steady_ticks(model, whole, x, 7, on_gpu)
        assert forced.fused(runtime, family)


def test_sources_of_any_dtype_and_strides(forced, on_gpu, tmp_path):
    network = network_of([conv("gated", 48), GLU], 40, "float16", tmp_path)
    x = normal(network.rng, (2, 21, 41), "float16")
    expected = np.stack([network.alone(item[:, 1:])["y1"] for item in x])
    with forced.runtime("pack_glu") as runtime:
        model, aligned = network.load(runtime), x[..., 1:].copy()
        for given in (
            on_gpu(aligned),
            on_gpu(x)[..., 1:],
            on_gpu(aligned.astype(np.float32)),
            on_gpu(aligned.swapaxes(1, 2).copy()).swapaxes(1, 2),
        ):
            y = model(given)
            assert_close(on_host(y), f64(expected), "float16")
        assert forced.fused(runtime, "pack_glu")
