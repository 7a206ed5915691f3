"""Fixtures that run the toy engines."""

import pytest

import dnnwrap as dw
from dnnwrap.backends.cpu.backend import CpuBackend
from dnnwrap.backends.cpu.provider import NumPyProvider
from tests import reference
from tests.toy_engines import EXPECTED, WEIGHT, Toy, X


@pytest.fixture
def toy(monkeypatch):
    provider, start = Toy(), CpuBackend.__init__

    def with_toy(backend, store=None):
        start(backend, store)
        backend.providers = [provider, *backend.providers]

    def time(backend, launch, addresses):
        provider.cost = 50
        launch(addresses, 0)
        return provider.cost / 100

    monkeypatch.setattr(CpuBackend, "__init__", with_toy)
    monkeypatch.setattr(CpuBackend, "time", time)
    monkeypatch.setattr(NumPyProvider, "space", lambda *_: None)
    return provider


@pytest.fixture
def log(tmp_path):
    return tmp_path / "trials.jsonl"


@pytest.fixture
def convolve(tmp_path, log):
    """Runs one problem in a new runtime, by default with an empty store, and counts its tunings."""
    stores = (tmp_path / f"cache{number}" for number in range(100))

    def run(trials, **settings):
        given = {"tune": "search", "search_log": log, "cache_dir": next(stores)} | settings
        with dw.Runtime("cpu", search_trials=trials, **given) as runtime:
            y = dw.conv2d(X, WEIGHT, layout="NHWC", runtime=runtime)
            reference.assert_close(y, EXPECTED)
            return runtime.stats().tunings

    return run
