"""Each whole network against its upstream class, from the checkpoint that upstream would write."""

import functools

import numpy as np
import pytest

import dnnwrap as dw
from tests.reference import assert_close
from tests.upstream.networks import (
    HALVES,
    OTHER_CHECKPOINTS,
    OTHER_GEOMETRIES,
    USUAL,
    dac,
    hifigan,
    mimi,
)

NETWORKS = USUAL | OTHER_GEOMETRIES
MIMI_SETTINGS = {
    "pad_mode": "replicate",
    "use_causal_conv": False,
    "trim_right_ratio": 0.5,
    "use_conv_shortcut": True,
    "num_residual_layers": 2,
    "compress": 1,
    "kernel_size": 5,
    "last_kernel_size": 7,
    "residual_kernel_size": 5,
}
HIFIGAN_SETTINGS = {
    "normalize_before": False,
    "leaky_relu_slope": 0.2,
    "upsample_rates": [2, 2, 4, 4],  # with the usual kernels, so that no tensor's shape tells
    "resblock_kernel_sizes": [3, 5, 7],
    "resblock_dilation_sizes": [[1, 2, 4], [1, 3, 5], [2, 6, 3]],
}
UNUSUAL = {
    **{
        f"mimi-{half}, {setting}": mimi(half, **{setting: value})
        for half in HALVES
        for setting, value in MIMI_SETTINGS.items()
    },
    **{f"hifigan, {key}": hifigan(**{key: value}) for key, value in HIFIGAN_SETTINGS.items()},
    "hifigan, two branches": hifigan(resblock_kernel_sizes=[3, 7]),
    "hifigan, five stages": hifigan(upsample_rates=[2] * 5, upsample_kernel_sizes=[4] * 5),
    **{f"dac-{half}, three stages": dac(half, strides=(2, 4, 5)) for half in HALVES},
    **{f"dac-{half}, five stages": dac(half, strides=(2, 2, 2, 2, 2)) for half in HALVES},
}


@pytest.fixture(scope="module")
def loaded(device, tmp_path_factory):
    with dw.Runtime(device, tune="heuristic") as runtime:
        yield functools.cache(
            lambda name: NETWORKS[name].load(tmp_path_factory.mktemp("in"), runtime)
        )


def assert_equal_alone(model, network, length):
    item = network.item(length)
    assert_close(model(item[None])[0], network.alone(item))


@pytest.mark.parametrize("name", NETWORKS)
def test_an_item_alone(loaded, name):
    network = NETWORKS[name]
    for length in (max(network.lengths), min(network.lengths)):
        assert_equal_alone(loaded(name), network, length)


@pytest.mark.parametrize("name", NETWORKS)
def test_a_list_equals_each_item_alone(loaded, name):
    network = NETWORKS[name]
    items = [network.item(length) for length in reversed(network.lengths)]
    for item, found in zip(items, loaded(name)(items), strict=True):
        assert_close(found, network.alone(item))


@pytest.mark.parametrize("name", NETWORKS)
def test_a_padded_batch_equals_each_item_alone(loaded, name):
    network = NETWORKS[name]
    items = [network.item(length) for length in network.lengths]
    padded = np.full((len(items), *items[0].shape), np.nan, np.float32)
    for row, item in zip(padded, items, strict=True):
        row[: len(item)] = item
    y, lengths = loaded(name)(padded, network.lengths)
    for item, row, length in zip(items, y, lengths, strict=True):
        if network.model in ("wespeaker-resnet34-embedding", "ecapa-tdnn"):
            assert length == 1
            assert_close(row, network.alone(item))
        else:
            assert_close(row[:length], network.alone(item))
            assert not row[length:].any()


@pytest.mark.parametrize("name", OTHER_CHECKPOINTS)
def test_another_checkpoint_of_the_same_network(name, tmp_path):
    network = OTHER_CHECKPOINTS[name]
    with dw.Runtime("cpu") as runtime:
        assert_equal_alone(network.load(tmp_path, runtime), network, network.lengths[1])


@pytest.mark.parametrize("name", UNUSUAL)
def test_a_setting_is_followed_or_refused(name, tmp_path):
    network = UNUSUAL[name]
    with dw.Runtime("cpu") as runtime:
        try:
            model = network.load(tmp_path, runtime)
        except dw.Error:
            return
        assert_equal_alone(model, network, network.lengths[0])
