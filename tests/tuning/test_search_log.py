"""The log of a search's trials, and resuming from it."""

import json
import re
import subprocess
import sys

import pytest

import dnnwrap as dw
from dnnwrap.backends.cpu.backend import CpuBackend
from dnnwrap.tuning import search_log
from tests.toy_engines import FIRST, engines, records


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


def test_writers_that_share_a_log_lose_nothing(log):
    program = (
        "import sys, dnnwrap; from dnnwrap.tuning.search_log import Result, SearchLog\n"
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
