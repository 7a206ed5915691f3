"""The search and its log, mostly on engines whose times are made up."""

import json
import re
import subprocess
import sys
import threading
from dataclasses import replace

import numpy as np
import pytest

import dnnwrap as dw
from dnnwrap.backends.cpu.backend import CpuBackend
from dnnwrap.backends.cpu.provider import NumPyProvider
from dnnwrap.planning import search_log
from dnnwrap.planning.protocols import Prospect, Rejected, Space
from dnnwrap.planning.tasks import ConvTask
from tests import reference
from tests.chains import chain

X = reference.normal(np.random.default_rng(0), (1, 6, 5, 4))
WEIGHT = reference.normal(np.random.default_rng(1), (3, 4, 3, 3))
EXPECTED = reference.conv2d(X.transpose(0, 3, 1, 2), WEIGHT).transpose(0, 2, 3, 1)
FIRST, BEST = "toy(a=0,b=0)", "toy(a=5,b=3)"


class Toy:
    """Fastest at a=5, b=3. With a=1 it is faster still, and wrong; b=7 is invalid."""

    name = "kernels"

    def __init__(self):
        self.built, self.threads, self.last_run, self.cost = [], set(), None, None
        self.wrong, self.broken, self.compiling = r"a=1,", r"never", r"never"
        self.failure = None

    def candidates(self, problem, workspace_limit):
        return list(filter(None, [self.recall(None, problem, FIRST, workspace_limit)]))

    def anticipate(self, problems, workspace_limit):
        pass

    def space(self, problem, engine):
        if not (named := re.fullmatch(r"(\w+)\(a=(\d),b=(\d)\)", engine)):
            return None
        setting = {"a": int(named[2]), "b": int(named[3])}
        return Space(
            {"a": range(8), "b": range(8)}, setting, (named[1] + "(a={a},b={b})").format_map
        )

    def recall(self, owner, problem, engine, workspace_limit):
        space = self.space(problem, engine)
        if not space or space.setting["b"] == 7 or [*map(type, problem)] != [ConvTask]:
            return None
        is_wrong, (a, b) = re.search(self.wrong, engine), space.setting.values()

        def launch(tensors, run):
            if self.failure:
                raise self.failure
            run()
            tensors.y[...] += bool(is_wrong)
            self.last_run, self.cost = engine, 0.1 if is_wrong else 1 + abs(a - 5) + abs(b - 3)

        def build(owner, saved=None):
            self.built.append(engine)
            self.threads.add(threading.current_thread())
            if re.search(self.broken, engine):
                raise dw.DeviceError("it does not compile")
            return candidate.build(owner)

        candidate = chain(problem, engine, launch)
        restore = build if re.search(self.compiling, engine) else None
        return replace(candidate, build=build, compiles=True, restore=restore)


@pytest.fixture
def toy(monkeypatch):
    provider, start = Toy(), CpuBackend.__init__

    def with_toy(backend):
        start(backend)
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


def records(log):
    return [json.loads(line) for line in log.read_text().splitlines()]


def engines(log):
    return [record["engine"] for record in records(log)]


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
        return [] if ConvTask in map(type, problem) else offered(provider, problem, limit)

    monkeypatch.setattr(NumPyProvider, "candidates", no_convolutions)
    with dw.Runtime("cpu", cache_dir=tmp_path) as runtime:
        toy.failure = kind("out of memory.")
        with pytest.raises(dw.Error, match=r"out of memory\.($| Allow)"):
            dw.conv2d(X, WEIGHT, layout="NHWC", runtime=runtime)
        toy.failure = None
        reference.assert_close(dw.conv2d(X, WEIGHT, layout="NHWC", runtime=runtime), EXPECTED)


def test_a_line_of_the_log(toy, convolve, log):
    convolve(0)
    first, _ = records(log)
    assert re.fullmatch("[0-9a-f]{64}", first.pop("digest"))
    assert first == {
        "format": 1,
        "device": CpuBackend().identity[0],
        "problem": "conv 1x6x5x4 float32 to 3 3x3/1x1",
        "provider": "kernels",
        "engine": FIRST,
        "status": "ok",
        "seconds": 0.09,
    }


def test_a_search_is_repeatable_and_ends_with_its_space(toy, convolve, log, tmp_path):
    convolve(1000)
    convolve(1000, search_log=tmp_path / "again")
    assert engines(log) == engines(tmp_path / "again")
    assert 45 < len(engines(log)) <= 1 + 8 * 7


def test_a_resumed_search_builds_only_new_trials_and_finalists(toy, convolve, log):
    convolve(12)
    before = engines(log)
    toy.built.clear()
    convolve(15)
    assert engines(log)[:14] == before
    assert len(set(engines(log))) == len(engines(log)) == 2 + 15
    assert len(set(toy.built) & set(before)) <= 4
    convolve(3)
    assert len(engines(log)) == 2 + 15


def test_a_logged_time_picks_nothing_unchecked_or_foreign(toy, convolve, log):
    convolve(0)
    line = records(log)[0] | {"seconds": 1e-9}
    names = ("toy(a=1,b=1)", "other(a=5,b=3)", "toy(a=5,b=7)", "nonsense")
    with log.open("a") as file:
        file.writelines(json.dumps(line | {"engine": name}) + "\n" for name in names)
        file.write(json.dumps(line | {"provider": "numpy", "engine": "gemm"}))  # the slowest
    convolve(0)
    assert toy.last_run == FIRST
    assert (records(log)[-1]["engine"], records(log)[-1]["status"]) == (names[0], "wrong")


FOREIGN = b'\n# a note \xe9\n[1]\n{"format": 2, "digest": 0}\n' + b"[" * 100_000 + b"\n"


@pytest.mark.parametrize(
    ("change", "lost"),
    [
        (lambda text: text[:-20], 1),
        (lambda text: text[:-1], 0),
        (lambda text: text + bytes(30), 0),
        (lambda text: text[:30], 7),
        (lambda text: b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n"), 0),
        (lambda text: FOREIGN + text.replace(b"\n", b"\n\n") + FOREIGN, 0),
        (lambda text: text.replace(b'"format": 1', b'"format": 2'), 7),
        (lambda text: text.replace(b'"digest": "', b'"digest": "0'), 7),
        (lambda text: text.replace(b'"seconds": 0.5', b'"seconds": NaN'), 1),
        (lambda text: text.replace(b'"gemm"', b'["gemm"]'), 1),
    ],
)
def test_a_damaged_log_loses_only_what_is_damaged(toy, convolve, log, change, lost):
    convolve(5)
    damaged = change(log.read_bytes())
    log.write_bytes(damaged)
    for _ in range(2):  # the second can read what the first added
        convolve(5)
        assert log.read_bytes().startswith(damaged)
        assert len(log.read_bytes()[len(damaged) :].strip().splitlines()) == lost


@pytest.mark.parametrize("setting", [{"allow_tf32": True}, {"workspace_limit": "1MiB"}])
def test_other_settings_make_another_problem(toy, convolve, log, setting):
    convolve(2)
    convolve(2, **setting)
    assert (len(records(log)), len({each["digest"] for each in records(log)})) == (8, 2)


def test_writers_that_share_a_log_lose_nothing(log):
    program = (
        "import sys, dnnwrap; from dnnwrap.planning.search_log import Result, SearchLog\n"
        "runtime = dnnwrap.Runtime(tune='search', search_log=sys.argv[1])\n"
        "log = SearchLog(runtime.settings, runtime.store)\n"
        "for n in range(500):\n"
        "    log.append('d', {'problem': 'p' * 9000}, Result(sys.argv[2], str(n), 'ok', 1.0))"
    )
    writers = [subprocess.Popen([sys.executable, "-c", program, log, name]) for name in "ab"]
    assert [writer.wait() for writer in writers] == [0, 0]
    assert len({(each["provider"], each["engine"]) for each in records(log)}) == 1000


@pytest.mark.parametrize(
    "content",
    [
        b"format: 1\n",
        b'{"format": 1}\n',
        b'{\n  "a": 1\n}',
        b'{"a": 1}\n{"a": 2}\n',
        b"\x93NUMPY\0",
    ],
)
def test_a_file_that_is_no_log_is_refused_untouched(log, content):
    log.write_bytes(content)
    with pytest.raises(dw.InputError, match=r"trials\.jsonl is not a log of trials"):
        dw.Runtime(tune="search", search_log=log)
    assert log.read_bytes() == content


def test_a_log_that_cannot_be_written_is_refused_before_any_work(tmp_path):
    with pytest.raises(dw.InputError, match=r"cannot use .*absent/log as search_log: No such"):
        dw.Runtime(tune="search", search_log=tmp_path / "absent" / "log")
    with pytest.raises(dw.InputError, match="is not a log"):
        dw.Runtime(tune="search", search_log=tmp_path)
    dw.Runtime(search_log=tmp_path / "unused")
    assert not any(tmp_path.iterdir())


def test_the_default_log_is_bounded_and_cleared(toy, convolve, tmp_path, monkeypatch):
    monkeypatch.setattr(search_log, "PART_BYTES", 2000)
    convolve(40, search_log=None, cache_dir=tmp_path)
    store = dw.Runtime(cache_dir=tmp_path).store
    [group] = [each for each in store.contents() if each.kind == "log"]
    assert 2000 < group.bytes < 2 * (2000 + 2 * 300)
    store.clear()
    assert not any(store.folder.iterdir())


def test_the_default_log_resumes_and_stops_nothing_if_unwritable(toy, convolve, tmp_path):
    for trials in (3, 5):
        convolve(trials, search_log=None, cache_dir=tmp_path)
    assert len(records(tmp_path / "store" / "search.jsonl")) == 2 + 5
    convolve(3, search_log=None, cache_dir=tmp_path / "store" / "search.jsonl")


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
        return [replace(each, prospect=Prospect.LAST_RESORT) for each in offered(*arguments)]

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
        return [chain(problem)] if [*map(type, problem)] == [ConvTask] * 2 else []

    def allocate(backend, owner, nbytes):
        live.append(nbytes)
        owner.callback(live.remove, nbytes)
        peaks.append(sum(live))
        return real(backend, owner, nbytes)

    toy.candidates = fused
    toy.recall = lambda _, problem, engine, limit: next(iter(fused(problem, limit)), None)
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
