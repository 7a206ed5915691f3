"""An audit covers the real arena where a winner fails, or where its warmup is cut short."""

from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest

import dnnwrap as dw
from dnnwrap.planning.protocols import Rejected
from tests import toy_engines
from tests.toy_engines import FIRST, MODEL

X = np.zeros((1, 1000, 16), "f4")


class Site:
    """One store, whose winner compiles for each size and has so far run only at another."""

    def __init__(self, folder):
        self.folder, self.path = folder, folder / "model.yaml"
        self.path.write_text(MODEL)
        with self.runtime() as runtime:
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


@pytest.fixture(params=[16, 4 << 20], ids=["smaller winner", "larger winner"])
def site(request, toy, tmp_path):
    toy.compiling, toy.serialize, toy.workspace = "toy", lambda: b"compiled", request.param
    made = Site(tmp_path)
    assert toy.last_run == FIRST
    return made


def refuse(*_):
    raise Rejected("it will not do")


def interrupt(*_):
    raise KeyboardInterrupt


@pytest.mark.parametrize("stage", ["screen", "bind", "launch"])
def test_a_size_whose_winner_fails_gets_a_bound(site, toy, monkeypatch, stage):
    chain = toy_engines.chain

    def unbindable(*given):
        offer = chain(*given)
        return replace(offer, build=lambda owner: replace(offer.build(owner), bind=refuse))

    if stage == "screen":
        toy.screen = refuse
    elif stage == "bind":
        monkeypatch.setattr(toy_engines, "chain", unbindable)
    warm = site.warm_up()
    if stage == "launch":
        toy.failure = Rejected("it will not do")
    real, report = site.call(), site.audit()
    assert not report.worst.exact
    assert report.worst.arena_bytes >= real
    assert report.warm_arena_bytes >= max(warm, real)


@pytest.mark.parametrize("stage", ["compiling", "screen"])
def test_it_is_exact_after_an_interrupted_warmup_and_after_the_next(site, toy, stage):
    usual = toy.serialize, toy.screen
    toy.serialize, toy.screen = (
        (interrupt, toy.screen) if stage == "compiling" else (usual[0], interrupt)
    )
    with pytest.raises(KeyboardInterrupt):
        site.warm_up()
    toy.serialize, toy.screen = usual
    worst = site.audit().worst
    assert (worst.exact, worst.arena_bytes) == (True, site.call())

    site.warm_up()
    report = site.audit()
    assert (report.worst.exact, report.worst.arena_bytes) == (True, site.call())
    assert FIRST in [step.engine for step in report.steps]


def test_it_knows_what_a_heuristic_warmup_compiles_for_a_stored_winner(site):
    site.warm_up(tune="heuristic")
    report = site.audit(tune="heuristic")
    assert (report.worst.exact, report.worst.arena_bytes) == (True, site.call(tune="heuristic"))
    assert FIRST in [step.engine for step in report.steps]
