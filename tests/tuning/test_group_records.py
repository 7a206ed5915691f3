"""Tuning is kept for each fusion group, and is found by keys that outlive a rename."""

import numpy as np
import pytest

import dnnwrap as dw
from dnnwrap.base.dtypes import FLOAT16
from dnnwrap.base.settings import Settings
from dnnwrap.ir.graph import Epilogue
from dnnwrap.ir.types import Shape
from dnnwrap.ir.window import Window
from dnnwrap.lowering.tasks import Task
from dnnwrap.ops.conv import Conv
from dnnwrap.tuning import records, tuner
from tests.toy_engines import FIRST

LAYER = "{type: conv1d, name: c$index, out_channels: 16, kernel_size: 3, padding: 1, bias: false"
MODEL = f"""
format: 1
params: {{depth: 1, last: 0}}
input: {{axes: [time, channels], channels: 16}}
layers:
  - {LAYER}, repeat: $depth}}
  - {{type: conv1d, name: last, out_channels: 8, kernel_size: 1, bias: false, repeat: $last}}
"""


@pytest.fixture
def timed(tmp_path, monkeypatch):
    """Calls a model in a new runtime, and lists the problems whose candidates were timed."""
    (tmp_path / "model.yaml").write_text(MODEL)
    autotune, problems = tuner.autotune, []

    def recording(backend, settings, problem, replayed, offers, is_timed):
        problems.extend([(problem, [each.engine for each in offers])] * is_timed)
        return autotune(backend, settings, problem, replayed, offers, is_timed)

    def call(frames=100, settings=None, **params):
        problems.clear()
        with dw.Runtime("cpu", cache_dir=tmp_path, **settings or {}) as runtime:
            model = dw.load(tmp_path / "model.yaml", "random", runtime=runtime, params=params)
            model(np.ones((1, frames, 16), np.float32))
            assert runtime.stats().tunings == bool(problems)
        return list(problems)

    monkeypatch.setattr(tuner, "autotune", recording)
    return call


def names(problems):
    return [task.op.name for problem, _ in problems for task in problem]


def test_equal_layers_are_timed_once_and_a_deeper_model_times_nothing(timed):
    assert names(timed(depth=5)) == ["pack", "conv", "fill_halo", "unpack"]
    assert timed(depth=6) == []


def test_one_more_layer_times_only_what_is_new(timed):
    timed(depth=2)
    found = timed(depth=2, last=1)
    assert names(found) == ["conv", "unpack"]
    assert [problem[0].y.shape.channels for problem, _ in found] == [8, 8]


def test_other_settings_share_nothing(timed):
    first = names(timed(depth=2))
    assert names(timed(depth=3, settings={"workspace_limit": "1MiB"})) == first


def test_a_nearby_shape_times_only_the_finalists(toy, timed, monkeypatch):
    def six(problem, limit):
        offers = (toy.lookup(None, problem, f"toy(a=0,b={b})", limit) for b in range(6))
        return list(filter(None, offers))

    toy.candidates = six
    assert max(len(engines) for _, engines in timed(70, depth=2)) == 7
    [engines] = [engines for problem, engines in timed(120, depth=3) if problem[0].op.convolves]
    assert engines[0] == toy.last_run == "toy(a=0,b=3)" and len(engines) == 4


def test_a_winner_that_is_not_on_offer_is_not_reused(toy, timed):
    timed(depth=2)
    assert toy.last_run == FIRST
    toy.candidates, toy.last_run = lambda *_: [], None
    assert names(timed(depth=3)) == ["conv"] and toy.last_run is None


def test_a_store_that_others_can_write_lends_no_group(timed, tmp_path):
    first = names(timed(depth=2))
    (tmp_path / "store").chmod(0o777)
    with pytest.warns(RuntimeWarning, match="other users can write"):
        assert names(timed(depth=3)) == first


def test_a_stored_key_is_pinned():
    """Renaming a field of a task or an op would make every user tune again, in silence."""
    conv = Conv(8, 16, Window(3, 2, 1, 1, 1))
    task = Task(conv, Shape(1, 100, 1, 8), FLOAT16, Epilogue(True, False, "relu"), alignment=2)
    digest = records.group_digest(("a GPU",), Settings(), (task,), 1 << 20, True, True)
    assert digest[:16] == "efde122184c883cc"
