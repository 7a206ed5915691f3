"""A repeated call uploads its table only if it must, whatever table the arena last held."""

import numpy as np
import pytest

from dnnwrap.lowering import segment_table
from tests.networks import Network
from tests.pools import on_host
from tests.reference import assert_close, normal


@pytest.fixture
def network(tmp_path):
    conv = {"type": "conv1d", "name": "conv", "out_channels": 8, "kernel_size": [3]}
    conv |= {"padding": [[2, 0]], "input": "input", "output": "y"}
    return Network([conv], ["y"], 8, "float16", tmp_path, np.random.default_rng(0))


def check(network, found, items):
    for y, item in zip(found, items, strict=True):
        assert_close(on_host(y), network.alone(item)["y"], "float16")


def test_dense_and_ragged_batches_take_turns_on_one_plan(forced, on_gpu, network):
    with forced.runtime("direct") as runtime:
        model = network.load(runtime)
        for turn in range(4):
            items = [normal(network.rng, (length, 8), "float16") for length in (9, 11)]
            check(network, model([*map(on_gpu, items)]), items)
            x = normal(network.rng, (2, 10, 8), "float16")
            with pytest.MonkeyPatch.context() as patch:
                if turn >= 2:
                    patch.delattr(segment_table, "words_past_first")
                check(network, model(on_gpu(x)), x)
        assert runtime.stats().plans == 1


@pytest.mark.parametrize("orders", [[(0, 1, 2), (2, 0, 1)], [(1, 2, 0), (2, 0, 1)]])
def test_pools_with_their_ids_in_other_orders_take_turns(forced, on_gpu, network, orders):
    inputs = normal(network.rng, (2, 3, 24, 8), "float16")
    with forced.runtime("direct") as runtime:
        model = network.load(runtime)
        pools = [model.stream_pool(3) for _ in orders]
        opened, parts = [[pool.open() for _ in range(3)] for pool in pools], ([], [])
        for start in range(0, 24, 4):
            for pool, ids, order, x, own in zip(pools, opened, orders, inputs, parts, strict=True):
                chunk = on_gpu(x[:, start : start + 4].copy())
                own.append(on_host(pool.push([ids[n] for n in order], chunk)[0]))
        for pool, x, own in zip(pools, inputs, parts, strict=True):
            assert pool._last.fast_push
            check(network, np.concatenate(own, 1), x)
