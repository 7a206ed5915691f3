"""The search, mostly on engines whose times are made up."""

import threading
from dataclasses import replace

import numpy as np
import pytest

import dnnwrap as dw
from dnnwrap.backends.cpu.backend import CpuBackend
from dnnwrap.backends.cpu.provider import NumPyProvider
from dnnwrap.lowering.protocols import OutOfMemory, Priority, Rejected
from dnnwrap.lowering.tasks import convolves
from dnnwrap.ops.conv import Conv
from tests import reference
from tests.chains import chain
from tests.toy_engines import BEST, EXPECTED, FIRST, WEIGHT, X, engines, records


def test_the_search_finds_the_best_and_never_counts_a_wrong_time(toy, convolve, log):
    convolve(40)
    assert toy.last_run == BEST
    assert engines(log)[:2] == [FIRST, "gemm"]
    assert len(set(engines(log))) == len(engines(log)) == 2 + 40
    assert not any("b=7" in engine for engine in engines(log))
    wrong = [record for record in records(log) if "a=1," in record["engine"]]
    assert {(each["status"], each.get("seconds")) for each in wrong} == {("wrong", None)}
    assert toy.threads - {threading.current_thread()}


@pytest.mark.parametrize("tune", ["heuristic", "measure"])
def test_without_a_search_a_refused_launch_only_drops_its_candidate(toy, convolve, tune):
    toy.failure = Rejected("the launch is refused")
    convolve(0, tune=tune)
    assert (toy.built, toy.last_run) == ([FIRST], None)


@pytest.mark.parametrize("kind", [dw.DeviceError, Rejected])
def test_a_failure_that_passes_is_not_remembered(toy, tmp_path, monkeypatch, kind):
    offered = NumPyProvider.candidates

    def no_convolutions(provider, problem, limit):
        return [] if convolves(problem) else offered(provider, problem, limit)

    monkeypatch.setattr(NumPyProvider, "candidates", no_convolutions)
    with dw.Runtime("cpu", cache_dir=tmp_path) as runtime:
        toy.failure = kind("out of memory.")
        with pytest.raises(dw.Error, match=r"out of memory\.($| Allow)"):
            dw.conv2d(X, WEIGHT, layout="NHWC", runtime=runtime)
        toy.failure = None
        reference.assert_close(dw.conv2d(X, WEIGHT, layout="NHWC", runtime=runtime), EXPECTED)


@pytest.mark.parametrize("tune", ["measure", "search"])
def test_a_lack_of_memory_does_not_hand_the_win_to_a_slower_engine(toy, convolve, tmp_path, tune):
    toy.failure = OutOfMemory("out of memory.")
    with pytest.raises(dw.DeviceError, match="out of memory"):
        convolve(0, tune=tune, cache_dir=tmp_path)
    toy.failure = None
    assert convolve(0, tune=tune, cache_dir=tmp_path) == 1
    assert toy.last_run == FIRST


def test_a_search_is_repeatable_and_ends_with_its_space(toy, convolve, log, tmp_path):
    convolve(1000)
    convolve(1000, search_log=tmp_path / "again")
    assert engines(log) == engines(tmp_path / "again")
    assert 45 < len(engines(log)) <= 1 + 8 * 7


@pytest.mark.parametrize("setting", [{"allow_tf32": True}, {"workspace_limit": "1MiB"}])
def test_other_settings_make_another_problem(toy, convolve, log, setting):
    convolve(2)
    convolve(2, **setting)
    assert (len(records(log)), len({each["digest"] for each in records(log)})) == (8, 2)


def test_an_entry_serves_only_searches_that_are_no_longer(toy, convolve, tmp_path):
    def tunings(trials, tune="search"):
        return convolve(trials, tune=tune, cache_dir=tmp_path)

    assert [tunings(9, "measure"), tunings(0), tunings(8), tunings(8), tunings(4)] == [
        1,
        1,
        1,
        0,
        0,
    ]
    assert [tunings(50), tunings(99, "measure")] == [1, 0]
    assert toy.last_run == BEST


def test_a_setting_that_does_not_compile_is_only_a_failed_trial(toy, convolve, log):
    toy.broken = "b=0"
    convolve(8)
    assert (records(log)[0]["status"], records(log)[0]["reason"]) == (
        "failed",
        "it does not compile",
    )
    assert "b=0" not in toy.last_run  # the only parent that there was still bred


def test_a_trial_that_ruins_the_device_ends_the_search_once(toy, convolve, log, monkeypatch):
    def synchronize(_):
        if toy.built:  # as on a GPU, every later call fails too
            raise dw.DeviceError("an illegal address.")

    toy.broken, named = "a=0,b=0", r"kernels toy\(a=0,b=0\) on conv .* unusable"
    with monkeypatch.context() as patch:
        patch.setattr(CpuBackend, "synchronize", synchronize)
        with pytest.warns(RuntimeWarning, match=named), pytest.raises(dw.DeviceError):
            convolve(4)
    assert engines(log) == [FIRST]
    convolve(4)
    assert toy.built.count(FIRST) == 1


def test_with_nothing_valid_the_last_resort_runs_or_the_error_says_why(toy, convolve, monkeypatch):
    def last_resorts(*arguments):
        return [replace(each, priority=Priority.LAST_RESORT) for each in offered(*arguments)]

    def no_convolutions(*arguments):
        return [each for each in offered(*arguments) if each.engine != "gemm"]

    toy.wrong, offered = "toy", NumPyProvider.candidates
    monkeypatch.setattr(NumPyProvider, "candidates", last_resorts)
    convolve(4)
    monkeypatch.setattr(NumPyProvider, "candidates", no_convolutions)
    with pytest.raises(dw.LimitError, match="5 dropped: its error is over 1e-05"):
        convolve(4)


def test_a_provider_that_is_not_allowed_is_not_searched(toy, convolve, log):
    convolve(4, providers=["numpy"])
    assert (engines(log), toy.built) == (["gemm"], [])


def test_a_winner_that_compiles_for_each_shape_comes_with_one_that_does_not(
    toy, convolve, tmp_path
):
    toy.compiling = "toy"
    convolve(40, cache_dir=tmp_path)
    assert toy.last_run == BEST
    toy.built.clear()
    assert convolve(40, cache_dir=tmp_path) == 0
    assert not toy.built  # NumPy's ran, though it was the slowest of all


def test_a_fused_problems_trial_keeps_its_links_within_the_limit(toy, monkeypatch, tmp_path, log):
    def fused(problem, workspace_limit):
        return [chain(problem)] if [type(task.op) for task in problem] == [Conv] * 2 else []

    def allocate(backend, owner, nbytes):
        live.append(nbytes)
        owner.callback(live.remove, nbytes)
        peaks.append(sum(live))
        return real(backend, owner, nbytes)

    toy.candidates = fused
    toy.lookup = lambda _, problem, engine, limit: next(iter(fused(problem, limit)), None)
    limit, live, peaks, real = 200_000, [], [], CpuBackend.allocate
    settings = {"arena_limit": limit, "search_log": log, "cache_dir": tmp_path}
    with dw.Runtime("cpu", tune="search", workspace_limit=4096, **settings) as runtime:
        monkeypatch.setattr(CpuBackend, "allocate", allocate)
        block = dw.Sequential(*(dw.Linear(8, 8, bias=False) for _ in "ab"), runtime=runtime)
        block.load_state_dict({f"{i}.weight": 2 * np.eye(8) for i in range(2)})
        assert (block(np.ones((2500, 8), np.float32)) == 4).all()  # each tensor has 80,000 bytes
    assert ("chain", "ok") in {(each["engine"], each["status"]) for each in records(log)}
    assert max(peaks) <= limit


@pytest.mark.parametrize("name", ["wenet-conv2d4", "nemo-dw-striding", "wav2vec2-base"])
def test_a_models_own_problems_pass_the_check_and_the_result_stands(name, tmp_path, log):
    x = reference.normal(np.random.default_rng(0), (2, 900) if "wav" in name else (2, 37, 80))
    results = []
    for tune in ("heuristic", "search"):
        settings = {"search_trials": 2, "search_log": log, "cache_dir": tmp_path}
        with dw.Runtime("cpu", tune=tune, **settings) as runtime:
            results.append(dw.load(name, "random", runtime=runtime, params={"width": 8})(x))
    reference.assert_close(results[1], results[0].astype(np.float64))
    assert {record["status"] for record in records(log)} == {"ok"}
    assert all(record["problem"].startswith("conv") for record in records(log))
    assert any(engine.startswith("gemm(rows=") for engine in engines(log))
