"""The benchmarks of plain modules, on the CPU and at small sizes."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from benchmarks import drop_in, from_pytorch, plain_modules
from benchmarks.lengths import WrongResultError
from benchmarks.peers import modules
from benchmarks.workloads import WHOLE_NETWORKS
from tests.upstream.zoo import ZOO

ON_THE_CPU = from_pytorch.Options("cpu")


@pytest.fixture(autouse=True)
def untimed_and_without_inductor(monkeypatch):
    def medians(calls, _):
        return {name: (call(), 1.0)[1] for name, call in calls.items()}

    monkeypatch.setattr(from_pytorch, "medians", medians)
    monkeypatch.setattr(drop_in, "medians", medians)
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", lambda graph, *_, **__: graph)
    with torch.no_grad():
        yield


def by_measure(figures):
    return {measure: theirs if ours is None else ours for measure, ours, theirs in figures}


def timed(figures):
    return {measure.removesuffix(", us") for measure in figures if measure.endswith(", us")}


def test_every_whole_network_has_a_plain_module():
    assert set(plain_modules.TWINS) == {each.model for each in WHOLE_NETWORKS}


def test_every_way_runs_a_network_and_gives_the_shipped_models_result():
    figures = by_measure(from_pytorch.network(WHOLE_NETWORKS[0], ON_THE_CPU))
    ours = {"shipped", "accelerate", "frozen", "backend", "convert"}
    assert timed(figures) == {*ours, "eager", "compile"}
    assert figures["accelerate, share taken"] > 0.95


def test_every_way_runs_a_whole_encoder(monkeypatch):
    build = partial(modules.ConformerEncoder, 80, 32, 2, 48, 1)
    small = replace(plain_modules.WHOLES["conformer"], build=build)
    monkeypatch.setitem(plain_modules.WHOLES, "conformer", small)
    figures = by_measure(from_pytorch.whole("conformer", replace(ON_THE_CPU, peers=["eager"])))
    assert timed(figures) == {"accelerate", "backend", "eager"}


def test_parakeet_runs_with_a_ragged_mask(monkeypatch):
    monkeypatch.setattr(drop_in, "_BATCHES", (2,))
    assert len(list(drop_in.parakeet("cpu", frames=24))) == 4


class Breaking(torch.nn.Conv1d):
    def forward(self, x):
        torch._dynamo.graph_break()
        return super().forward(x)


def contest_of(monkeypatch, build):
    def error(_, found, expected):
        return plain_modules.relative_error(found, expected)

    toy = replace(plain_modules.WHOLES["dac"], build=build, size=(2, 400), error=error)
    monkeypatch.setitem(plain_modules.WHOLES, "toy", toy)
    return from_pytorch.whole("toy", ON_THE_CPU)


@pytest.mark.parametrize("wrong", [torch.neg, None])
def test_a_wrong_or_broken_contender_loses_only_its_own_time(monkeypatch, capsys, wrong):
    monkeypatch.setattr("dnnwrap.torch.accelerate", lambda *_, **__: wrong)
    figures = []
    with pytest.raises(from_pytorch.FailedError, match=r"^accelerate$"):
        figures.extend(contest_of(monkeypatch, partial(torch.nn.Conv1d, 1, 1, 1)))
    assert timed(by_measure(figures)) == {"eager", "backend", "compile"}
    assert "accelerate FAILED\nTraceback" in capsys.readouterr().err


def test_each_compiler_has_the_whole_recompile_limit_and_its_end_is_reported(monkeypatch):
    def build():
        return torch.nn.Sequential(*(Breaking(width, width + 1, 1) for width in range(1, 12)))

    figures = by_measure(contest_of(monkeypatch, build))
    assert figures["compile, graphs"] == figures["backend, graphs"] > 1
    assert figures["compile, functions left eager by the recompile limit"] > 0


@pytest.mark.parametrize("name", ["dac", "mimi"])
def test_a_codecs_check_allows_a_flipped_code_but_no_wrong_half(name):
    module, arguments, _ = ZOO[name]()
    [x] = arguments(4, 19_200)
    error, expected, found = plain_modules.WHOLES[name].error, module(x), module(x)
    found.audio_codes[0, 0, 0] ^= 1
    found.audio_values = module.decode(audio_codes=found.audio_codes).audio_values[..., :19_200]
    assert error(module, found, expected) < 1e-5
    found.audio_values = expected.audio_values.flip(0)
    assert error(module, found, expected) > plain_modules.TOLERANCE
    with pytest.raises(WrongResultError, match="first codebook"):
        error(module, module(x.flip(0)), expected)
