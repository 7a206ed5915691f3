"""An operation whose launch would do lasting harm is never launched."""

import threading

import numpy as np
import pytest

import dnnwrap as dw
from dnnwrap.lowering.protocols import Rejected
from tests import reference
from tests.toy_engines import FIRST, MODEL, WEIGHT

TUNES = ["heuristic", "measure", "search"]


@pytest.fixture
def path(tmp_path):
    (tmp_path / "model.yaml").write_text(MODEL)
    return tmp_path / "model.yaml"


def refuse(stream):
    raise Rejected("it would do harm")


def run_graph(runtime, rows):
    x, graph = reference.normal(np.random.default_rng(0), (1, 4, rows, 5)), dw.Graph()
    given = {graph.tensor_like(each): each for each in (x, WEIGHT)}
    [y] = runtime.build(graph, [graph.conv_fprop(*given)]).execute(given)
    reference.assert_close(y, reference.conv2d(x, WEIGHT))


@pytest.mark.parametrize("tune", TUNES)
def test_a_candidate_is_screened_before_its_trial(toy, convolve, tune):
    toy.validate = refuse
    convolve(4, tune=tune)
    assert (toy.built[0], toy.last_run) == (FIRST, None)


@pytest.mark.parametrize("tune", TUNES)
def test_a_winner_is_screened_again_when_it_compiles_for_another_size(toy, tmp_path, tune):
    toy.compiling = "toy"
    with dw.Runtime("cpu", tune=tune, search_trials=0, cache_dir=tmp_path) as runtime:
        run_graph(runtime, 101)
        assert toy.last_run == FIRST
        toy.validate, toy.last_run = refuse, None
        run_graph(runtime, 102)
    assert toy.last_run is None


def test_a_stored_plan_is_screened_without_compiling_again(toy, tmp_path):
    toy.compiling, toy.serialize = "toy", lambda: b"compiled"
    with dw.Runtime("cpu", tune="measure", cache_dir=tmp_path) as runtime:
        run_graph(runtime, 101)
    assert toy.last_run == FIRST
    toy.validate, toy.last_run, toy.built = refuse, None, []
    with dw.Runtime("cpu", tune="measure", cache_dir=tmp_path) as runtime:
        run_graph(runtime, 101)
    assert (toy.restored, toy.built, toy.last_run) == ([FIRST], [], None)


@pytest.mark.parametrize("tune", TUNES)
def test_only_the_calling_thread_screens_what_workers_compile(toy, path, tmp_path, tune):
    """On a GPU, screening uses the one stream and the one cuDNN handle."""
    screeners, caller = set(), threading.current_thread()
    toy.compiling, toy.validate = "toy", lambda stream: screeners.add(threading.current_thread())
    with dw.Runtime("cpu", tune=tune, search_trials=0, cache_dir=tmp_path) as runtime:
        dw.load(path, "random", runtime=runtime).warmup(batch=4, length=300)
    assert toy.threads - {caller}
    assert screeners == {caller}


def test_a_refusal_does_not_make_a_warmup_build_its_other_plans_again(toy, path, tmp_path):
    toy.compiling, toy.serialize = "toy", lambda: b"compiled"
    restored = []
    for validate in (toy.validate, toy.validate, refuse):  # the first tunes and compiles
        toy.validate, toy.restored = validate, []
        with dw.Runtime("cpu", tune="measure", cache_dir=tmp_path) as runtime:
            dw.load(path, "random", runtime=runtime).warmup(batch=1, length=1000)
        restored.append(len(toy.restored))
    assert restored[2] == restored[1] > 2
