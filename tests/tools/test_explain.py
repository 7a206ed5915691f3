"""Floors and runners-up."""

import hashlib
import json

import pytest

import dnnwrap as dw
from dnnwrap.backends.cpu.backend import CpuBackend
from dnnwrap.base.dtypes import FLOAT16
from dnnwrap.ir.graph import Epilogue
from dnnwrap.ir.types import Shape
from dnnwrap.ir.window import LengthRule, Window
from dnnwrap.lowering.tasks import Task
from dnnwrap.ops.conv import Conv
from dnnwrap.ops.movement import FillHalo
from dnnwrap.tuning.reports import Ceilings
from dnnwrap.tuning.roofline import floor_seconds, least_bytes, multiply_adds

FIRST = Task(Conv(2, 8, Window(3)), Shape(1, 10, 1, 2), FLOAT16, Epilogue(bias=True), alignment=1)
GAP = Task(FillHalo(), Shape(1, 8, 1, 8), FLOAT16, alignment=1, rule=LengthRule())
SECOND = Task(Conv(8, 4, Window(1, 2), groups=2), Shape(1, 8, 1, 8), FLOAT16)


def test_a_floor_counts_each_operand_once_and_no_link():
    assert least_bytes((FIRST,)) == 2 * (20 + 48 + 8 + 64)  # x, weight, bias, y
    assert least_bytes((SECOND,)) == 2 * (32 + 16 + 16)  # it reads every other row
    assert least_bytes((GAP,)) == 0
    fused = (FIRST, GAP, SECOND)
    assert least_bytes(fused) == 2 * (20 + 48 + 8 + 16 + 16) == 216
    assert multiply_adds(fused) == 64 * 6 + 16 * 4 == 448
    assert floor_seconds(fused, Ceilings(108, 448)) == 2
    assert floor_seconds(fused, Ceilings(108, 112)) == 4
    assert floor_seconds(fused, Ceilings(108, None)) == 2


def load(runtime):
    return dw.load("wenet-conv2d4", "random", runtime=runtime, params={"width": 8})


def kinds(runtime):
    return [group.kind for group in runtime.store.contents()]


@pytest.mark.parametrize("tune", ["measure", "search"])
def test_ceilings_are_measured_once_within_the_limit_and_not_for_bench(tmp_path, monkeypatch, tune):
    # Within 3/4 MiB: a copy of 4n x n floats for n = 128, and 2n x n by n x n for n = 192.
    expected = Ceilings(2 * 4 * 128 * 128 * 4 / 0.5, 2 * 192**3 / 0.5)
    settings = {"arena_limit": "1MiB", "tune": tune, "search_trials": 0, "cache_dir": tmp_path}
    for seconds in (0.5, 0.25):  # the second runtime finds the first one's
        monkeypatch.setattr(CpuBackend, "time", lambda *_, seconds=seconds: seconds)
        with dw.Runtime("cpu", **settings) as runtime:
            model = load(runtime)
            dw.bench(model, length=31)
            assert kinds(runtime).count("ceiling") == (0 if seconds == 0.5 else 2)
            before, report = runtime.stats(), dw.explain(model, length=31)
            after = runtime.stats()
        assert report.ceilings == expected
        assert (after.tunings, after.plan_misses) == (before.tunings, before.plan_misses)
        assert after.arena_bytes == before.arena_bytes
        assert all(step.floor_seconds > 0 for step in report.steps)


def test_runners_up_outlive_their_process_and_an_entry_without_them_opens(tmp_path):
    def explained(**settings):
        with dw.Runtime("cpu", cache_dir=tmp_path, **settings) as runtime:
            steps = dw.explain(load(runtime), length=67).steps
            return [(step.engine, step.runners_up) for step in steps], runtime.stats().tunings

    searched, _ = explained(tune="search", search_trials=6)
    assert [len(others) for engine, others in searched if "gemm" in engine] == [3, 3, 3]
    for engine, others in searched:
        ratios = [1, *(each.times_slower for each in others)]
        assert ratios == sorted(ratios)
        assert engine not in {each.engine for each in others}
    assert explained() == (searched, 0)

    files = (tmp_path / "store").iterdir()
    [path] = [each for each in files if b'"kind": "choices"' in each.read_bytes()]
    header, entry = map(json.loads, path.read_bytes().splitlines())
    content = json.dumps({key: entry[key] for key in ("tune", "solutions")}).encode()
    header["sha256"] = hashlib.sha256(content).hexdigest()
    path.write_bytes(json.dumps(header).encode() + b"\n" + content)
    assert explained() == ([(engine, ()) for engine, _ in searched], 0)
