"""An exact row holds whatever fails, and whatever has or has not been compiled."""

import json
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest

import dnnwrap as dw
from dnnwrap.lowering.protocols import Rejected
from tests import toy_engines
from tests.toy_engines import FIRST, MODEL

X = np.zeros((1, 1000, 16), "f4")
LONGER = MODEL.replace("}]", "}, {type: conv1d, name: last, out_channels: 8, kernel_size: 1}]")


class Site:
    """One model and the store that it runs with."""

    def __init__(self, folder, model=MODEL, name="model.yaml"):
        self.folder, self.path = folder, folder / name
        self.path.write_text(model)

    def tune_at_another_size(self, **settings):
        with self.runtime(**settings) as runtime:
            dw.load(self.path, "random", runtime=runtime)(X[:, :400])

    def runtime(self, tune="measure", **settings):
        return dw.Runtime("cpu", tune=tune, cache_dir=self.folder, **settings)

    def warm_up(self, **settings):
        with self.runtime(**settings) as runtime:
            dw.load(self.path, "random", runtime=runtime).warmup(batch=1, length=1000)
            return runtime.stats().arena_bytes

    def call(self, **settings):
        with self.runtime(**settings) as runtime:
            model = dw.load(self.path, "random", runtime=runtime)
            with suppress(dw.DeviceError):  # which says to call again
                model(X)
            model(X)
            return runtime.stats().arena_bytes

    def audit(self, **settings):
        with self.runtime(**settings) as runtime:
            return dw.audit(self.path, 1, 1000, runtime=runtime)

    def entries(self, kind):
        found = (self.folder / "store").glob("*.entry")
        headers = {each: json.loads(each.read_bytes().partition(b"\n")[0]) for each in found}
        return [each for each, header in headers.items() if header["kind"] == kind]


@pytest.fixture(params=[16, 4 << 20], ids=["smaller winner", "larger winner"])
def compiling(request, toy):
    toy.compiling, toy.serialize, toy.workspace = "toy", lambda: b"compiled", request.param


@pytest.fixture
def site(compiling, toy, tmp_path):
    """Its winner compiles for each size, and has so far run only at another."""
    made = Site(tmp_path)
    made.tune_at_another_size()
    assert toy.last_run == FIRST
    return made


def refuse(*_):
    raise Rejected("it will not do")


def interrupt(*_):
    raise KeyboardInterrupt


def assert_is_exactly_the_winner(site, **settings):
    report = site.audit(**settings)
    assert (report.worst.exact, report.worst.arena_bytes) == (True, site.call(**settings))
    assert FIRST in [step.engine for step in report.steps]


@pytest.mark.parametrize("stage", ["validate", "bind", "launch"])
def test_a_winner_that_fails_leaves_the_arena_as_it_was_audited(site, toy, monkeypatch, stage):
    chain = toy_engines.chain

    def unbindable(*given):
        offer = chain(*given)
        return replace(offer, build=lambda owner: replace(offer.build(owner), bind=refuse))

    audited = site.warm_up(), site.audit()
    if stage == "validate":
        toy.validate = refuse
    elif stage == "bind":
        monkeypatch.setattr(toy_engines, "chain", unbindable)
    else:
        toy.failure = Rejected("it will not do")
    toy.last_run, worst = None, audited[1].worst
    assert (worst.exact, worst.arena_bytes, toy.last_run) == (True, site.call(), None)
    assert (site.warm_up(), site.audit()) == audited
    assert audited[1].warm_arena_bytes == audited[0]


@pytest.mark.parametrize("stage", ["serialize", "validate"])
def test_an_interrupted_warmup_leaves_no_row_too_small(site, toy, monkeypatch, stage):
    with site.runtime() as runtime:
        model = dw.load(site.path, "random", runtime=runtime)
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(toy, stage, interrupt)
            model.warmup(batch=1, length=1000)
        before = site.audit()
        model(X)
        assert before.warm_arena_bytes >= runtime.stats().arena_bytes
    assert before.worst.arena_bytes >= site.call()


def test_a_size_that_was_compiled_under_another_limit_gets_a_bound(site, toy):
    site.warm_up()
    worst, toy.last_run = site.audit(arena_limit="40MiB").worst, None
    assert not worst.exact and worst.arena_bytes >= site.call(arena_limit="40MiB")
    assert toy.last_run == FIRST


@pytest.mark.parametrize("model", [MODEL, LONGER], ids=["one step", "two steps"])
def test_so_does_one_that_was_compiled_before_its_class_was_tuned(compiling, toy, tmp_path, model):
    site = Site(tmp_path, model)
    site.warm_up(tune="heuristic")
    site.tune_at_another_size()
    worst, toy.last_run = site.audit().worst, None
    assert not worst.exact and worst.arena_bytes >= site.call()
    assert toy.last_run == FIRST
    assert_is_exactly_the_winner(site)


def test_and_one_that_a_search_kept_beside_a_new_winner(compiling, toy, tmp_path):
    lookup = toy.lookup

    def only_the_last_layer_has_knobs(owner, problem, engine, limit):
        offer = lookup(owner, problem, engine, limit)
        if offer and problem[0].op.out_channels == 8:
            return replace(offer, workspace=16, restore=None)
        return offer if engine == FIRST else None

    toy.lookup, site = only_the_last_layer_has_knobs, Site(tmp_path, LONGER)
    site.warm_up()
    site.tune_at_another_size(tune="search", search_trials=20)
    worst = site.audit().worst
    assert not worst.exact and worst.arena_bytes >= site.call()
    assert toy.last_run != FIRST
    assert_is_exactly_the_winner(site)


@pytest.mark.parametrize("workspace", [16, 4 << 20])
@pytest.mark.parametrize("has_run", [False, True])
def test_a_failure_in_another_model_changes_no_arena(toy, tmp_path, workspace, has_run):
    toy.workspace, lookup = workspace, toy.lookup

    def only_the_shared_layer(owner, problem, engine, limit):
        offer = lookup(owner, problem, engine, limit)
        return offer if offer and problem[0].op.out_channels == 16 else None

    toy.lookup = only_the_shared_layer
    first, second = Site(tmp_path), Site(tmp_path, LONGER, "longer.yaml")
    for site in (first, second):
        site.tune_at_another_size()
        if has_run:
            site.call()
    worst = second.audit().worst
    toy.failure = Rejected("it will not do")
    with first.runtime() as runtime:
        with pytest.raises(dw.DeviceError):
            dw.load(first.path, "random", runtime=runtime)(X)
        dw.load(second.path, "random", runtime=runtime)(X)
        assert runtime.stats().arena_bytes <= max(
            worst.arena_bytes, first.audit().worst.arena_bytes
        )
    assert (worst.exact, worst.arena_bytes) == (True, second.call())
    assert second.audit().worst == worst


def test_a_compiled_plan_that_is_gone_changes_no_arena(site):
    site.warm_up()
    for entry in site.entries("plan"):
        entry.unlink()
    worst = site.audit().worst
    assert (worst.exact, worst.arena_bytes) == (True, site.call())


@pytest.mark.parametrize("fault", [refuse, interrupt])
def test_a_warmup_after_a_fault_takes_the_winner_again(site, toy, monkeypatch, fault):
    with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
        patch.setattr(toy, "validate", fault)
        site.warm_up()
    site.warm_up()
    assert_is_exactly_the_winner(site)


def test_damaged_records_cost_no_speed_and_are_replaced(site, toy):
    site.warm_up()
    for entry in site.entries("workspaces"):
        entry.write_bytes(entry.read_bytes()[:-5])
    toy.last_run = None
    site.call()
    assert toy.last_run == FIRST
    assert_is_exactly_the_winner(site)


def test_a_winner_that_is_only_partly_compiled_gives_way_within_the_audited_arena(
    compiling, toy, tmp_path
):
    lookup = toy.lookup

    def only_the_last_layer_has_knobs(owner, problem, engine, limit):
        offer = lookup(owner, problem, engine, limit)
        return offer if offer and (engine == FIRST or problem[0].op.out_channels == 8) else None

    toy.lookup, site = only_the_last_layer_has_knobs, Site(tmp_path, LONGER)
    site.warm_up()
    site.tune_at_another_size(tune="search", search_trials=20)
    assert toy.last_run != FIRST
    worst, toy.last_run = site.audit().worst, None
    assert worst.arena_bytes >= site.call() and toy.last_run is None
    worst = site.audit().worst
    assert (worst.exact, worst.arena_bytes) == (True, site.call())


def test_it_knows_what_a_heuristic_warmup_compiles_for_a_stored_winner(site):
    site.warm_up(tune="heuristic")
    assert_is_exactly_the_winner(site, tune="heuristic")


def test_a_substitute_computes_the_same_and_asks_for_no_more_workspace(toy, tmp_path):
    """The toy takes 16 bytes, and NumPy's usual engine 256 KiB."""
    site, x = Site(tmp_path), np.random.default_rng(0).standard_normal(X.shape, "f4")
    with site.runtime() as runtime:
        expected = dw.load(site.path, "random", runtime=runtime)(x)
    worst, toy.validate = site.audit().worst, refuse
    with site.runtime() as runtime:
        model = dw.load(site.path, "random", runtime=runtime)
        np.testing.assert_allclose(model(x), expected, atol=1e-5)
        assert (worst.exact, worst.arena_bytes) == (True, runtime.stats().arena_bytes)
        assert "direct" in [step.engine for step in dw.explain(model).steps]


def test_a_fused_winner_that_nothing_can_replace_in_its_arena_is_an_error(toy, tmp_path):
    wide = LONGER.replace("out_channels: 16", "out_channels: 512")

    def fused(problem, limit):
        if [task.op.name for task in problem] != ["conv", "conv"]:
            return []
        offer = toy_engines.chain(problem)
        return [
            replace(offer, build=lambda owner: replace(offer.build(owner), validate=toy.validate))
        ]

    toy.candidates = fused
    toy.lookup = lambda owner, problem, engine, limit: next(iter(fused(problem, limit)), None)
    site = Site(tmp_path, wide)
    arena = site.call()
    assert site.audit().worst.arena_bytes == arena < 1000 * 512 * 4
    toy.validate = refuse
    with site.runtime() as runtime:
        model = dw.load(site.path, "random", runtime=runtime)
        with pytest.raises(dw.DeviceError, match=r"chain failed: it will not do.*store --clear"):
            model(X)
        assert runtime.stats().arena_bytes <= arena
        assert model(X[:, :20]).shape == (1, 18, 8)  # another class is tuned without it
