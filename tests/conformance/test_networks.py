"""Graphs with branches, upsampling and pooling: batched = alone = windowed = streamed."""

import pytest

import dnnwrap as dw
from tests.conformance.test_lengths import least_arena
from tests.networks import RandomNetwork
from tests.reference import DTYPES


@pytest.mark.parametrize("seed", range(16))
@pytest.mark.parametrize("reduces", [False, True])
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
