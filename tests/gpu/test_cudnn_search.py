"""A search over the knobs of cuDNN's engines, which only a GPU can build."""

import json

import numpy as np
import pytest

import dnnwrap as dw
from tests import reference
from tests.reference import DTYPES, assert_close, normal, weight_and_bias


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_it_tries_new_settings_and_keeps_a_right_winner(tmp_path, dtype):
    rng = np.random.default_rng(0)
    given = (normal(rng, (2, 64, 21, 19)), *weight_and_bias(rng, (64, 64, 3, 3)))
    operands = [each.astype(DTYPES[dtype]) for each in given]
    expected, log = reference.conv2d(*operands, activation="relu"), tmp_path / "trials.jsonl"

    def convolve(**settings):
        with dw.Runtime("cuda", providers=["cudnn"], cache_dir=tmp_path, **settings) as runtime:
            y = dw.conv2d(*operands, activation="relu", runtime=runtime)
            assert_close(y, expected, dtype)
            return y.tobytes(), runtime.stats().tunings

    def trials():
        return [json.loads(line) for line in log.read_text().splitlines()]

    convolve(tune="search", search_trials=0, search_log=log)
    offered = trials()
    searched, _ = convolve(tune="search", search_trials=8, search_log=log)
    bred = trials()[len(offered) :]
    assert any(trial["status"] == "ok" for trial in bred)
    names = [(trial["digest"], trial["engine"]) for trial in offered + bred]
    assert len(set(names)) == len(names)
    assert convolve() == (searched, 0)
