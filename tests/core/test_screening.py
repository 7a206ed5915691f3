"""An operation whose launch would do lasting harm is never launched."""

import threading

import numpy as np
import pytest

import dnnwrap as dw
from dnnwrap.planning.protocols import Rejected
from tests import reference
from tests.toy_engines import FIRST, WEIGHT

TUNES = ["heuristic", "measure", "search"]
MODEL = """
format: 1
input: {axes: [time]}
layers: [{type: conv1d, name: conv, out_channels: 2, kernel_size: 3}]
"""


def refuse(stream):
    raise Rejected("it would do harm")


def run_graph(runtime, rows):
    x, graph = reference.normal(np.random.default_rng(0), (1, 4, rows, 5)), dw.Graph()
    given = {graph.tensor_like(each): each for each in (x, WEIGHT)}
    [y] = runtime.build(graph, [graph.conv_fprop(*given)]).execute(given)
    reference.assert_close(y, reference.conv2d(x, WEIGHT))


@pytest.mark.parametrize("tune", TUNES)
def test_a_candidate_is_screened_before_its_trial(toy, convolve, tune):
    toy.screen = refuse
    convolve(4, tune=tune)
    assert (toy.built[0], toy.last_run) == (FIRST, None)


@pytest.mark.parametrize("tune", TUNES)
def test_a_winner_is_screened_again_when_it_compiles_for_another_size(toy, tmp_path, tune):
    toy.compiling = "toy"
    with dw.Runtime("cpu", tune=tune, search_trials=0, cache_dir=tmp_path) as runtime:
        run_graph(runtime, 101)
        assert toy.last_run == FIRST
        toy.screen, toy.last_run = refuse, None
        run_graph(runtime, 102)
    assert toy.last_run is None


def test_a_stored_plan_is_screened_without_compiling_again(toy, tmp_path):
    toy.compiling, toy.serialize = "toy", lambda: b"compiled"
    with dw.Runtime("cpu", tune="measure", cache_dir=tmp_path) as runtime:
        run_graph(runtime, 101)
    assert toy.last_run == FIRST
    toy.screen, toy.last_run, toy.built = refuse, None, []
    with dw.Runtime("cpu", tune="measure", cache_dir=tmp_path) as runtime:
        run_graph(runtime, 101)
    assert (toy.restored, toy.built, toy.last_run) == ([FIRST], [], None)


@pytest.mark.parametrize("tune", TUNES)
def test_only_the_calling_thread_screens_what_workers_compile(toy, tmp_path, tune):
    """On a GPU, screening uses the one stream and the one cuDNN handle."""
    screeners, caller = set(), threading.current_thread()
    toy.compiling, toy.screen = "toy", lambda stream: screeners.add(threading.current_thread())
    (tmp_path / "model.yaml").write_text(MODEL)
    with dw.Runtime("cpu", tune=tune, search_trials=0, cache_dir=tmp_path) as runtime:
        dw.load(tmp_path / "model.yaml", "random", runtime=runtime).warmup(batch=4, length=300)
    assert toy.threads - {caller}
    assert screeners == {caller}
