"""A repeated call with a lone segment launches no upload, whatever table the arena last held."""

import numpy as np
import pytest

from dnnwrap.lowering import segment_table
from tests.networks import Network
from tests.pools import on_host
from tests.reference import assert_close, normal

CONV = {
    "type": "conv1d",
    "name": "conv",
    "out_channels": 8,
    "kernel_size": [3],
    "padding": [[1, 1]],
}


def test_dense_and_ragged_batches_take_turns_on_one_plan(forced, on_gpu, tmp_path):
    rng = np.random.default_rng(0)
    network = Network(
        [CONV | {"input": "input", "output": "y"}], ["y"], 8, "float16", tmp_path, rng
    )
    with forced.runtime("direct") as runtime:
        model = network.load(runtime)
        for turn in range(4):
            x = normal(rng, (2, 10, 8), "float16")
            items = [x[0, :9], normal(rng, (11, 8), "float16")]
            for item, y in zip(items, model([*map(on_gpu, items)]), strict=True):
                assert_close(on_host(y), network.alone(item)["y"], "float16")
            with pytest.MonkeyPatch.context() as patch:
                if turn >= 2:
                    patch.delattr(segment_table, "words_past_first")
                y = on_host(model(on_gpu(x)))
            assert_close(y, np.stack([network.alone(item)["y"] for item in x]), "float16")
        assert runtime.stats().plans == 1
