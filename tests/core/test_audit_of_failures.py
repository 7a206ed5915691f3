"""An audit covers the real arena where a winner fails, or is compiled and has no record."""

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
def test_a_size_whose_winner_fails_gets_a_bound(site, toy, monkeypatch, stage):
    chain = toy_engines.chain

    def unbindable(*given):
        offer = chain(*given)
        return replace(offer, build=lambda owner: replace(offer.build(owner), bind=refuse))

    if stage == "validate":
        toy.validate = refuse
    elif stage == "bind":
        monkeypatch.setattr(toy_engines, "chain", unbindable)
    warm = site.warm_up()
    if stage == "launch":
        toy.failure = Rejected("it will not do")
    real, report = site.call(), site.audit()
    assert not report.worst.exact
    assert report.worst.arena_bytes >= real
    assert report.warm_arena_bytes >= max(warm, real)


@pytest.mark.parametrize("stage", ["serialize", "validate"])
def test_so_does_one_whose_warmup_was_interrupted(site, toy, monkeypatch, stage):
    with site.runtime() as runtime:
        model = dw.load(site.path, "random", runtime=runtime)
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(toy, stage, interrupt)
            model.warmup(batch=1, length=1000)
        assert not site.audit().worst.exact
        model(X)
        assert site.audit().warm_arena_bytes >= runtime.stats().arena_bytes
    assert site.audit().worst.arena_bytes >= site.call()


def test_and_one_that_was_compiled_under_another_limit(site, toy):
    site.warm_up()
    worst, toy.last_run = site.audit(arena_limit="40MiB").worst, None
    assert not worst.exact and worst.arena_bytes >= site.call(arena_limit="40MiB")
    assert toy.last_run == FIRST


@pytest.mark.parametrize("model", [MODEL, LONGER], ids=["one step", "two steps"])
def test_and_one_that_was_compiled_before_its_class_was_tuned(compiling, toy, tmp_path, model):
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
        if offer and problem[0].conv.out_channels == 8:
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
def test_and_one_whose_winner_failed_in_another_model(toy, tmp_path, workspace, has_run):
    toy.workspace, lookup = workspace, toy.lookup

    def only_the_shared_layer(owner, problem, engine, limit):
        offer = lookup(owner, problem, engine, limit)
        return offer if offer and problem[0].conv.out_channels == 16 else None

    toy.lookup = only_the_shared_layer
    first, second = Site(tmp_path), Site(tmp_path, LONGER, "longer.yaml")
    for site in (first, second):
        site.tune_at_another_size()
        if has_run:
            site.call()
    assert second.audit().worst.exact
    toy.failure = Rejected("it will not do")
    with first.runtime() as runtime:
        with pytest.raises(dw.DeviceError):
            dw.load(first.path, "random", runtime=runtime)(X)
        dw.load(second.path, "random", runtime=runtime)(X)
    worst = second.audit().worst
    assert not worst.exact and worst.arena_bytes >= second.call()


def test_and_one_whose_compiled_plan_a_call_finds_gone(site):
    site.warm_up()
    for entry in site.entries("plan"):
        entry.unlink()
    real, worst = site.call(), site.audit().worst
    assert not worst.exact and worst.arena_bytes >= real


@pytest.mark.parametrize("fault", [refuse, interrupt])
def test_a_warmup_that_succeeds_makes_it_exact_again(site, toy, monkeypatch, fault):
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


def test_a_winner_that_is_only_partly_compiled_leaves_the_fallback_exact(compiling, toy, tmp_path):
    lookup = toy.lookup

    def only_the_last_layer_has_knobs(owner, problem, engine, limit):
        offer = lookup(owner, problem, engine, limit)
        return offer if offer and (engine == FIRST or problem[0].conv.out_channels == 8) else None

    toy.lookup, site = only_the_last_layer_has_knobs, Site(tmp_path, LONGER)
    site.warm_up()
    site.tune_at_another_size(tune="search", search_trials=20)
    assert toy.last_run != FIRST
    worst, toy.last_run = site.audit().worst, None
    assert (worst.exact, worst.arena_bytes) == (True, site.call())
    assert toy.last_run is None


def test_it_knows_what_a_heuristic_warmup_compiles_for_a_stored_winner(site):
    site.warm_up(tune="heuristic")
    assert_is_exactly_the_winner(site, tune="heuristic")
