"""From its third call on a shape, a model skips the checks. Nothing else may change."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import dnnwrap as dw
from dnnwrap.execution.plan import BoundPlan
from dnnwrap.lowering.protocols import Rejected
from tests import reference
from tests.reference import assert_close, normal

NAME = "wenet-conv2d4"
STATE = reference.wenet_checkpoint(NAME, np.random.default_rng(0))


def batch(length=19, items=2, seed=0):
    return normal(np.random.default_rng(seed), (items, length, 80))


def known(runtime, *inputs):
    model = dw.load(NAME, STATE, runtime=runtime)
    for x in inputs * 2:
        model(x)
    return model


def assert_right(model, x, state=STATE):
    assert_close(model(x), reference.wenet(NAME, state, x))


@pytest.fixture
def runtime():
    with dw.Runtime("cpu", tune="heuristic", max_plans=2) as own:
        yield own


def test_known_shapes_skip_the_checks_and_count_as_hits(runtime, monkeypatch):
    model = known(runtime, batch(19), batch(90))
    monkeypatch.delattr(dw.Runtime, "execute")
    inputs = [batch(length, seed=seed) for seed, length in enumerate((19, 19, 90, 19), start=1)]
    for x, y in [(x, model(x)) for x in inputs]:  # no result is overwritten by a later one
        assert_close(y, reference.wenet(NAME, STATE, x))
    assert (runtime.stats().plan_hits, runtime.stats().plan_misses) == (6, 2)


def test_an_input_that_only_looks_alike_is_read_as_it_is(runtime):
    x = batch()
    model = known(runtime, x)
    for other in (np.asfortranarray(x), x[:, ::-1], x.astype(np.float64), x.astype(">f4"), x):
        for _ in range(3):
            assert_right(model, other)
    for wrong in (x.astype(np.int32), x[..., :79], None):
        with pytest.raises(dw.InputError):
            model(wrong)


def test_a_plan_stays_recent_while_it_is_used_and_is_made_again_once_evicted(runtime):
    model = known(runtime, batch(19))
    misses = []
    for length in (90, 19, 19, 200, 19, 90, 200, 19):
        assert_right(model, batch(length))
        misses.append(runtime.stats().plan_misses)
    assert misses == [2, 2, 2, 3, 3, 4, 5, 6]


def test_new_weights_are_used_and_a_dead_models_plans_are_freed(runtime):
    model, other = known(runtime, batch()), known(runtime, batch())
    del model
    gc.collect()
    other(batch())
    assert runtime.stats().plans == 1
    state = reference.wenet_checkpoint(NAME, np.random.default_rng(1))
    other.load_state_dict(dw.load(NAME, state, runtime=runtime).state_dict())
    assert_right(other, batch(), state)


def test_batches_that_are_split_or_empty():
    with dw.Runtime("cpu", tune="heuristic", arena_limit="2MiB") as runtime:
        x = batch(60, items=3)
        model = known(runtime, x, x[:0])
        hits = runtime.stats().plan_hits
        assert_right(model, x)
        assert runtime.stats().plan_hits > hits + 1
        assert model(x[:0]).shape == (0, 14, 256)


def test_threads_each_get_their_own_result(runtime):
    model, inputs = known(runtime, batch(11)), [batch(11, seed=seed) for seed in range(24)]
    with ThreadPoolExecutor(8) as pool:
        for x, y in zip(inputs, pool.map(model, inputs), strict=True):
            assert_close(y, reference.wenet(NAME, STATE, x))


def test_a_closed_runtime_says_so(runtime):
    model = known(runtime, batch())
    runtime.close()
    with pytest.raises(dw.Error, match="closed"):
        model(batch())


def test_a_refused_launch_is_named_and_its_plan_dropped(runtime):
    def refuse(addresses, stream):
        raise Rejected("the driver says no")

    model = known(runtime, batch())
    [(_, plan)] = runtime.executor().plans._all()
    plan.in_arena.bind(None)[0] = refuse
    with pytest.raises(dw.DeviceError, match=r"failed: the driver says no\. Call again"):
        model(batch())
    assert runtime.stats().plans == 0


def test_a_lack_of_host_memory_is_our_error(runtime, monkeypatch):
    def fail(*_):
        raise MemoryError

    model = known(runtime, batch())
    with monkeypatch.context() as patch:
        patch.setattr(BoundPlan, "run", fail)
        with pytest.raises(dw.LimitError, match=NAME):
            model(batch())
    assert_right(model, batch())


def test_a_list_after_a_known_batch_is_still_a_list_of_items(runtime):
    found = known(runtime, batch())(list(batch()))
    assert isinstance(found, list)
    assert_close(np.stack(found), reference.wenet(NAME, STATE, batch()))
