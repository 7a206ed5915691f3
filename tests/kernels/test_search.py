"""A search's check passes our kernels in every kind of run that they take, and a winner is kept."""

import json

import numpy as np
import pytest

import dnnwrap as dw
from dnnwrap.backends.cuda import compiler, driver
from tests.kernels.conftest import FOR_SM_90
from tests.stacks import INPUTS, Stack, conv

BOTH = [[1, 1], [1, 1]]
STEM = conv("stem", 128, [3, 3], [2, 4], BOTH, activation="relu")


@pytest.mark.parametrize(
    ("families", "layers"),
    [
        ({"stem_gemm", "hopper_gemm"}, [STEM, conv("b", 32, [2, 1], [2, 2], BOTH)]),
        ({"tensor_gemm"}, [conv("a", 24, [3, 3], [2, 4]), conv("b", 24, [2, 1], [2, 2], BOTH)]),
        (
            {"stem_separable", "stem_depthwise", "separable", "depthwise"},
            [STEM, conv("b", 128, [3, 3], [2, 2], BOTH, groups=128), conv("c", 32, [1, 1], [1, 1])],
        ),
        (
            {"stem_norm"},
            [
                conv("stem", 32, [3, 3], [2, 4]),
                {"type": "group_norm", "name": "b", "num_groups": 4},
            ],
        ),
    ],
)
def test_every_trial_is_right(gpu, tmp_path, families, layers):
    stack = Stack(INPUTS[0], layers, "float16", tmp_path, np.random.default_rng(0))
    item, log = stack.item(21), tmp_path / "trials.jsonl"
    shared = {"device": "cuda", "providers": ["kernels"], "cache_dir": tmp_path}
    with dw.Runtime(tune="search", search_trials=1, search_log=log, **shared) as runtime:
        [searched] = stack.load(runtime)([item])
    stack.check(stack.by_time(searched), item)
    trials = [json.loads(line) for line in log.read_text().splitlines()]
    assert [trial for trial in trials if trial["status"] != "ok"] == []
    usable = families if gpu.capability == (9, 0) else families - FOR_SM_90
    assert usable <= {trial["engine"].partition("(")[0] for trial in trials}

    with dw.Runtime(**shared) as runtime:
        assert stack.load(runtime)([item])[0].tobytes() == searched.tobytes()
        assert runtime.stats().tunings == 0


def test_int8_is_searched(gpu, tmp_path):
    x, log = np.full((1, 1040, 3, 3), 127, np.int8), tmp_path / "trials.jsonl"
    settings = {"tune": "search", "search_trials": 2, "search_log": log}
    with dw.Runtime("cuda", providers=["kernels"], **settings) as runtime:
        assert dw.conv2d(x, x, np.int32([1]), runtime=runtime).item() == 150_967_441
    assert {json.loads(line)["status"] for line in log.read_text().splitlines()} == {"ok"}


def test_all_kernels_are_compiled_before_any_is_timed(gpu, tmp_path, monkeypatch):
    events, load, measure = [], compiler.Loader.load, driver.seconds_between
    monkeypatch.setattr(compiler.Loader, "load", lambda *a: events.append(a[1]) or load(*a))
    monkeypatch.setattr(driver, "seconds_between", lambda *a: events.append(None) or measure(*a))
    x = np.ones((1, 40, 9), np.float16)
    with dw.Runtime("cuda", providers=["kernels"], cache_dir=tmp_path) as runtime:
        y = dw.conv1d(x, x, np.float16([-1]), activation="relu", runtime=runtime)
    assert y.item() == 359
    first = events.index(None)
    late = {each.function for each in events[first:] if each and each not in events[:first]}
    assert late <= {"fill"}  # which makes a trial's inputs
