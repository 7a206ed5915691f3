"""Buckets, size classes, warmup and the store: what is never done twice."""

import gc

import numpy as np
import pytest

import dnnwrap as dw
from tests import reference
from tests.reference import assert_close, normal

MODEL = """\
format: 1
input: {axes: [time, channels], channels: 16}
layers:
  - {type: conv1d, name: conv, out_channels: 16, kernel_size: 3, stride: 2, padding: 1,
     activation: %s}
"""


@pytest.fixture
def load(tmp_path):
    def loaded(runtime, activation="relu"):
        (tmp_path / "model.yaml").write_text(MODEL % activation)
        return dw.load(tmp_path / "model.yaml", "random", "float16", runtime)

    return loaded


def check(model, x, activation="relu"):
    weight, bias = model.state_dict().values()
    expected = reference.conv1d(x.swapaxes(1, 2), weight, bias, 2, (1, 1), activation=activation)
    assert_close(model(x), expected.swapaxes(1, 2), "float16")


def files(runtime):
    return {path.name: path.stat().st_ino for path in runtime.store.folder.iterdir()}


def test_after_warmup_no_size_type_or_way_of_calling_misses(device, load, tmp_path):
    rng, reports = np.random.default_rng(0), []
    with dw.Runtime(device, max_plans=1, cache_dir=tmp_path) as runtime:
        model = load(runtime)
        model.warmup(batch=32, length=1500, progress=lambda *report: reports.append(report))
        warm, stored = runtime.stats(), files(runtime)
        assert warm.tunings <= 9 < 36 <= warm.plans <= 50
        assert (reports[0], reports[-1]) == ((0, warm.plans), (warm.plans, warm.plans))

        check(model, normal(rng, (32, 1500, 16)))
        for _ in range(30):
            x = normal(rng, (rng.integers(1, 33), int(1500 ** rng.random()), 16), "bfloat16")
            check(model, x)
            model(np.asfortranarray(x, float), rng.integers(0, x.shape[1] + 1, len(x)))
            model(list(x))
            model.stream().push(x[0])
        now = runtime.stats()
        assert (now.plan_misses, now.tunings) == (warm.plan_misses, warm.tunings)
        assert now.arena_allocations == warm.arena_allocations
        assert files(runtime) == stored  # so nothing was compiled

        del model
        gc.collect()
        check(load(runtime), x)
        assert runtime.stats().plans == 1


def test_nearby_lengths_share_a_plan_and_a_class_is_tuned_once(device, load, tmp_path):
    with dw.Runtime(device, cache_dir=tmp_path) as runtime:
        model = load(runtime)
        for length in range(520, 2040, 20):  # from 261 to 1011 units, in 8 buckets
            check(model, normal(np.random.default_rng(length), (1, length, 16)))
        assert (runtime.stats().plans, runtime.stats().tunings) == (8, 1)


@pytest.mark.parametrize("activation", ["relu", "gelu"])
def test_a_new_shape_in_a_known_class_is_neither_timed_nor_compiled(device, tmp_path, activation):
    rng = np.random.default_rng(0)
    weight, bias = reference.weight_and_bias(rng, (64, 64, 3, 3), "float16")
    with dw.Runtime(device, cache_dir=tmp_path) as runtime:
        seen = []
        for rows in (60, 61, 100, 150):
            x = normal(rng, (1, 64, rows, 20), "float16")
            y = dw.conv2d(x, weight, bias, activation=activation, runtime=runtime)
            assert_close(y, reference.conv2d(x, weight, bias, activation=activation), "float16")
            seen.append((runtime.stats().tunings, files(runtime)))
        assert seen == [(1, seen[0][1])] * 4


@pytest.mark.parametrize("activation", ["relu", "gelu"])
def test_a_second_runtime_learns_from_the_store(device, load, tmp_path, activation):
    x, outcomes = normal(np.random.default_rng(0), (3, 100, 16)), []
    for settings in ({}, {}, {"tune": "heuristic"}, {"workspace_limit": "1MiB"}):
        with dw.Runtime(device, cache_dir=tmp_path, **settings) as runtime:
            model = load(runtime, activation)
            check(model, x, activation)
            outcomes.append((runtime.stats().tunings, files(runtime), model(x).tobytes()))
    assert outcomes[0][0] == outcomes[3][0] == 1
    assert outcomes[1] == outcomes[2] == (0, *outcomes[0][1:])


def test_a_torn_store_is_only_a_miss(device, load, tmp_path):
    x = normal(np.random.default_rng(0), (3, 100, 16))
    for _ in range(2):
        with dw.Runtime(device, cache_dir=tmp_path) as runtime:
            check(load(runtime), x)
            assert runtime.stats().tunings == 1
        for path in runtime.store.folder.iterdir():
            path.write_bytes(path.read_bytes()[:-5])


def test_a_store_of_another_library_version_is_only_a_miss(device, load, tmp_path, monkeypatch):
    providers = ["cudnn", "kernels", "numpy"]  # a barred library's version does not count

    def tunings():
        with dw.Runtime(device, providers=providers, cache_dir=tmp_path) as runtime:
            check(load(runtime), normal(np.random.default_rng(0), (3, 100, 16)))
            return runtime.stats().tunings

    with monkeypatch.context() as patch:
        if device == "cpu":
            patch.setattr(np, "__version__", "2.0.0.dev0")
        else:
            from dnnwrap.backends.cuda.cudnn import library

            patch.setattr(library.load(), "version", "9.99.0")
        assert tunings() == 1
    assert [tunings(), tunings()] == [1, 0]


def test_a_bias_that_cancels_a_large_sum_is_added_before_rounding(runtime):
    x, weight = np.full((1, 64, 40, 40), 40, np.float16), np.full((8, 64, 1, 1), 30, np.float16)
    y = dw.conv2d(x, weight, np.full(8, -60000, np.float16), out_layout="NCHW", runtime=runtime)
    assert (y == 16800).all()  # the sum, 76800, is past the largest float16


def test_what_won_under_a_tight_limit_is_not_taken_for_the_best(device, load, tmp_path):
    for limit in ("64KiB", "2GiB"):
        with dw.Runtime(device, arena_limit=limit, cache_dir=tmp_path) as runtime:
            check(load(runtime), normal(np.random.default_rng(0), (1, 20, 16)))
            assert runtime.stats().tunings == 1
