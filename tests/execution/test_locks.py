"""What other threads can do while one of them plans."""

import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest

import dnnwrap as dw
from dnnwrap.execution.calls.passes import Passes
from dnnwrap.passes import streaming
from dnnwrap.tuning.tuner import Tuner
from tests.reference import assert_close, conv1d, normal

PATIENCE = 120  # seconds, after which a thread is taken to be stuck


@contextmanager
def held_in_tuning(*cold_calls, at=(Tuner, "tune")):
    """Gives their futures once the first is tuning. It stays there until the block ends."""
    has_begun, may_end, tune = threading.Event(), threading.Event(), getattr(*at)

    def held(*arguments, **options):
        has_begun.set()
        assert may_end.wait(PATIENCE)
        return tune(*arguments, **options)

    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(len(cold_calls)) as pool:
        patch.setattr(*at, held)
        futures = [*map(pool.submit, cold_calls)]
        try:
            assert has_begun.wait(PATIENCE)
            yield futures
            assert not any(each.done() for each in futures)
        finally:
            may_end.set()


def convolution(runtime, channels):
    """A call of a size that no other has, and its right result."""
    rng = np.random.default_rng(channels)
    x, weight = normal(rng, (2, channels, 30)), normal(rng, (4, channels, 3))
    return partial(dw.conv1d, x, weight, runtime=runtime), conv1d(x, weight)


@pytest.fixture
def fresh(device, tmp_path):
    return partial(dw.Runtime, device, tune="heuristic", cache_dir=tmp_path)


def pooled(runtime):
    """A model whose long items run in passes."""
    params = {"width": 8}
    return dw.load("wav2vec2-base", "random", runtime=runtime, params=params)


def test_warm_calls_of_each_kind_run_while_other_threads_tune(fresh):
    with fresh(arena_limit="256KiB") as runtime:
        model = dw.load("wenet-conv2d4", "random", runtime=runtime, params={"width": 8})
        rng, waves, layer = np.random.default_rng(0), pooled(runtime), dw.GLU(runtime=runtime)
        x, wave, long = (normal(rng, shape) for shape in [(2, 40, 80), (1, 90_000), (1, 90_000)])
        calls = [
            lambda: model(x),
            lambda: model(x, [40, 20])[0],
            lambda: model.stream().push(x[0]),
            lambda: waves(wave),
            lambda: layer(long),
        ]
        expected = [call() for call in calls]
        # More of them than there are staging buffers.
        cold, right = zip(*(convolution(runtime, n) for n in (3, 5, 7)), strict=True)
        with held_in_tuning(*cold) as futures:
            for call, wanted in zip(calls * 3, expected * 3, strict=True):
                np.testing.assert_array_equal(call(), wanted)
        for future, wanted in zip(futures, right, strict=True):
            assert_close(future.result(), wanted)


def test_a_warm_long_item_runs_while_another_models_passes_are_tuned(fresh):
    with fresh(arena_limit="256KiB") as runtime:
        warm, wave = pooled(runtime), normal(np.random.default_rng(0), (1, 90_000))
        cold = dw.load("wav2vec2-base", "random", runtime=runtime, params={"width": 4})
        expected = warm(wave)
        with held_in_tuning(partial(cold, wave)) as [future]:
            np.testing.assert_array_equal(warm(wave), expected)
        np.testing.assert_array_equal(future.result(), cold(wave))


def test_a_warm_call_runs_while_graphs_are_rewritten_for_streams_and_for_passes(fresh):
    with fresh(arena_limit="256KiB") as runtime:
        warm, right = convolution(runtime, 3)
        warm()
        deep = dw.load("conformer-conv", "random", runtime=runtime, params={"width": 8})
        for cold, at in (
            (partial(deep.stream_pool, 2), (streaming, "with_state")),
            (partial(pooled(runtime), np.zeros((1, 90_000), np.float32)), (Passes, "__init__")),
        ):
            with held_in_tuning(cold, at=at) as [future]:
                assert_close(warm(), right)
            future.result()


def test_threads_that_need_the_same_plan_make_it_once(fresh):
    with fresh() as runtime:
        model = dw.load("wenet-conv2d4", "random", runtime=runtime, params={"width": 8})
        call = partial(model, np.ones((1, 40, 80), np.float32))
        with held_in_tuning(call, call, call) as futures:
            wait(futures, 0.2)
        assert len({each.result().tobytes() for each in futures}) == 1
        assert runtime.stats().plan_misses == 1


def test_closing_waits_for_the_thread_that_tunes_and_refuses_those_that_wait(fresh):
    runtime = fresh()
    cold, right = zip(*(convolution(runtime, n) for n in (3, 5)), strict=True)
    with ThreadPoolExecutor(1) as pool, held_in_tuning(*cold) as futures:
        closing = pool.submit(runtime.close)
        assert not wait([closing], 0.2).done
    closing.result()
    for future, wanted in zip(futures, right, strict=True):
        if error := future.exception():
            assert "the runtime is closed" in str(error)
        else:
            assert_close(future.result(), wanted)
    assert not all(each.exception() for each in futures)


def test_long_items_stay_apart_while_their_plans_evict_each_other(fresh):
    with fresh(arena_limit="256KiB", max_plans=1) as runtime, ThreadPoolExecutor(4) as pool:
        model, rng = pooled(runtime), np.random.default_rng(0)
        waves = [normal(rng, (1, 40_000 + 9_000 * n), scale=1 + n) for n in range(4)]
        expected = [*map(model, waves)]
        for found, wanted in zip(pool.map(model, waves * 3), expected * 3, strict=True):
            assert_close(found, wanted)
