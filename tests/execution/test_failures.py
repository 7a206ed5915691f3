"""Candidates that fail after they have won, and forks of a CPU runtime."""

import multiprocessing
import threading
from dataclasses import replace

import numpy as np
import pytest

import dnnwrap as dw
from dnnwrap.lowering.protocols import OutOfMemory, Rejected
from tests.reference import assert_close
from tests.toy_engines import EXPECTED, FIRST, WEIGHT, X


@pytest.fixture
def layer(toy, tmp_path):
    """The toy has won its size class."""
    with dw.Runtime("cpu", cache_dir=tmp_path) as runtime:
        made = dw.Conv2d(4, 3, 3, bias=False, layout="NHWC", runtime=runtime)
        made.load_state_dict({"weight": WEIGHT})
        made(X)
        assert toy.last_run == FIRST
        toy.last_run = None
        yield made


def fail_to_build(toy, error):
    lookup, attempts = toy.lookup, []

    def build(owner):
        attempts.append(error)
        raise error

    toy.lookup = lambda *given: (found := lookup(*given)) and replace(found, build=build)
    return attempts


def test_a_winner_that_cannot_be_built_for_a_new_shape_is_dropped_once(toy, layer):
    attempts = fail_to_build(toy, Rejected("too odd"))
    for _ in range(2):
        assert_close(layer(X[:, :5]), EXPECTED[:, :3])
        layer.load_state_dict({"weight": WEIGHT})  # which forgets its plans
    assert (len(attempts), toy.last_run) == (1, None)


def test_a_winner_that_fails_in_a_call_is_named_and_then_replaced(toy, layer):
    toy.failure = Rejected("the driver says no")
    with pytest.raises(dw.DeviceError, match=r"toy.* failed: the driver says no\. Call again"):
        layer(X)
    toy.failure = None
    assert_close(layer(X), EXPECTED)
    assert toy.last_run is None


def test_a_lack_of_memory_is_held_against_no_candidate(toy, layer):
    fail_to_build(toy, OutOfMemory("full"))
    with pytest.raises(dw.DeviceError, match="full"):
        layer(X[:, :5])
    del toy.lookup
    assert_close(layer(X[:, :5]), EXPECTED[:, :3])
    assert toy.last_run == FIRST


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_cpu_runtime_works_in_a_child_that_was_forked_during_a_call():
    runtime, ones = dw.Runtime("cpu"), np.ones((1, 2, 3), np.float32)
    entered, forked = threading.Event(), threading.Event()

    def busy():
        with runtime.executor().planning():
            entered.set()
            forked.wait()

    def child():
        assert dw.conv1d(ones, ones, runtime=runtime).item() == 6

    threading.Thread(target=busy).start()
    entered.wait()
    worker = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    worker.start()
    forked.set()
    worker.join(60)
    assert worker.exitcode == 0
