"""The audit's rows, budgets and arguments, on the cpu profile."""

import shutil
import sys
import xml.etree.ElementTree as ET
from dataclasses import replace
from itertools import combinations, pairwise

import numpy as np
import pytest

import dnnwrap as dw
from dnnwrap.base.settings import parse_size
from dnnwrap.lowering.memory_plan import aligned
from dnnwrap.tools.audit import bounds, plot
from dnnwrap.tuning import records
from dnnwrap.tuning.store import Store

SMALL = {"params": {"width": 16}, "profile": "cpu"}


@pytest.fixture(autouse=True)
def empty_store(tmp_path, monkeypatch):
    monkeypatch.setenv("DNNWRAP_CACHE_DIR", str(tmp_path / "cache"))


def wenet(batch, length, **others):
    return dw.audit("wenet-conv2d4", batch, length, **SMALL, **others)


def model_file(tmp_path, name="a"):
    (path := tmp_path / "model.yaml").write_text(
        "format: 1\ninput: {axes: [time, channels], channels: 4}\nlayers:\n"
        f"  - {{type: conv1d, name: '{name}', out_channels: 64, kernel_size: 1}}\n"
    )
    return path


def test_a_layer_by_hand(tmp_path):
    report = dw.audit(model_file(tmp_path), 2, 8, profile="cpu")
    [row] = report.rows
    # 16 rows fill a bucket. 4 x 64 weights and 64 biases; gemm holds its patches and its sums.
    assert (row.weight_bytes, row.input_bytes, row.output_bytes) == (1280, 256, 4096)
    assert row.workspace_bytes == 16 * (4 + 64) * 4
    table = 8 * (12 + 16 * 17)  # its header, and a segment for each unit
    sizes = {block.name + " workspace" * block.is_workspace: block.bytes for block in report.blocks}
    assert sizes == {"table": table, "input": 256, "a": 4096, "a workspace": 4352}
    assert row.arena_bytes == 2304 + 256 + 4096 + 4352
    assert row.total_bytes == 1280 + 256 + 4096 + row.arena_bytes + row.tuning_bytes


@pytest.mark.parametrize("limit", ["2GiB", "300KiB"])
def test_rows_cover_every_length_and_are_never_under_its_own_audit(limit):
    rows = wenet([1, 3], (7, 160), arena_limit=limit).rows
    assert {row.split for row in rows} == (
        {None} if limit == "2GiB" else {None, "batch", "windows"}
    )
    alone = {
        (r.batch, r.length): r for r in wenet([1, 3], [*range(7, 161)], arena_limit=limit).rows
    }
    covered = [(row, n) for row in rows for n in range(row.shortest, row.length + 1)]
    assert [(row.batch, length) for row, length in covered] == list(alone)
    for row, length in covered:
        own = alone[row.batch, length]
        assert row.split == own.split and row.total_bytes >= own.total_bytes
        assert row.arena_bytes == own.arena_bytes or row.split


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (3, [3]),
        ([4, 1, 4], [1, 4]),
        ((2, 4), [2, 3, 4]),
        (range(2, 4), [2, 3]),
        (range(2, 7, 2), [2, 4, 6]),
        ([1, (3, 4)], [1, 3, 4]),
        ((1, 2, 8), [1, 2, 8]),
        (np.array([2, 1]), [1, 2]),
        (" 1, 3 : 5,4", [1, 3, 4, 5]),
    ],
)
def test_ways_to_give_sizes(given, expected):
    assert [row.batch for row in wenet(given, 20).rows] == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"batch": 0}, "batch must be an integer of at least 1"),
        ({"batch": []}, "batch is empty"),
        ({"batch": "1-4"}, "such as 1,32 or 100:3000"),
        ({"batch": (1, 10**6)}, "over the limit of 4096"),
        ({"batch": 2**31 - 1, "length": 2**31 - 1}, "limit for an audit"),
        ({"length": (30, 20)}, "smaller one first"),
        ({"length": 2.5}, "must be an integer"),
        ({"length": (2, 100)}, "at least 7"),
        ({"width": 3}, "takes no width"),
        ({"budget": "lots"}, "budget must be a number of bytes"),
        ({"workspace_limt": 0}, "Did you mean 'workspace_limit'"),
        ({"arena_limit": 1000}, "Raise the limit"),
        ({"providers": "cudnn"}, "cannot run on the CPU"),
        ({"runtime": "cpu"}, "must be a dnnwrap.Runtime"),
        ({"runtime": dw.Runtime(), "config": "default"}, "not both"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(dw.Error, match=message):
        dw.audit("wenet-conv2d4", **SMALL, **arguments)


def test_a_loaded_model_brings_its_dtype_and_its_runtime():
    with dw.Runtime("cpu", arena_size="1GiB") as runtime:
        model = dw.load("whisper-tiny", "random", "bfloat16", runtime)
        report = dw.audit(model)
        assert (report.dtype, report.device, report.worst.arena_bytes) == ("bfloat16", "cpu", 2**30)
        assert dw.audit(model, arena_size=0).worst.arena_bytes < 2**30
        assert runtime.stats().plans == 0
        with pytest.raises(dw.InputError, match="already loaded in bfloat16"):
            dw.audit(model, dtype="float32")


def test_blocks_that_live_together_do_not_overlap():
    report = dw.audit("resnet18", 2, 40, profile="cpu", width=56)
    assert report.worst.input_bytes == 2 * 3 * 40 * 56 * 4
    for a, b in combinations(report.blocks, 2):
        if a.first_step <= b.last_step and b.first_step <= a.last_step:
            assert a.offset + a.bytes <= b.offset or b.offset + b.bytes <= a.offset
    top = max(block.offset + aligned(block.bytes) for block in report.blocks)
    assert max(step.live_bytes for step in report.steps) <= top == report.worst.arena_bytes


def test_a_budget_names_the_first_size_over_it():
    lengths = [*range(20, 120)]
    totals = {(row.batch, row.length): row.total_bytes for row in wenet([1, 2], lengths).rows}
    for budget in (0, totals[1, 50], totals[1, 119], totals[2, 100] - 1):
        over = wenet([1, 2], (20, 119), budget=budget).over
        first = next(size for size, total in totals.items() if total > budget)
        assert (over.batch, over.length, over.total_bytes) == (*first, totals[first])
    assert wenet([1, 2], (20, 119), budget=max(totals.values())).over is None


def test_a_budget_names_the_step_and_says_if_tuning_is_the_cause():
    report = wenet(1, 400)
    row = report.worst
    beside_arena = row.total_bytes - row.tuning_bytes - row.arena_bytes
    over = wenet(1, 400, budget=beside_arena + report.steps[0].live_bytes).over
    assert (over.step, over.layer, over.while_tuning) == (2, "conv.0", False)
    over = wenet(1, 400, budget=row.total_bytes - 1).over
    assert over.while_tuning and report.steps[over.step - 1].tuning_bytes == row.tuning_bytes


@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        ("whisper-tiny", {"fit": "30MiB"}, "budget"),
        ("whisper-tiny", {"fit": "1GiB", "arena_limit": "2MiB"}, "split"),
        ("resnet18", {"fit": "75MiB"}, "budget"),
    ],
)
def test_fit_is_the_reverse_of_a_budget(name, settings, cause):
    for fit in dw.audit(name, 1, [40, 64], profile="cpu", **settings).fits:
        *fitting, beyond = dw.audit(
            name, (1, fit.batch + 1), fit.length, profile="cpu", **settings | {"fit": None}
        ).rows
        budget = parse_size("fit", settings["fit"])
        assert fit.batch > 1 and fit.limited_by == cause
        assert all(row.total_bytes <= budget and not row.split for row in fitting)
        assert beyond.split if cause == "split" else beyond.total_bytes > budget


def test_fit_over_a_range_reaches_zero():
    fits = wenet(1, (20, 20_000), fit="8MiB").fits
    assert (fits[0].length, fits[-1].length, fits[-1].batch) == (20, 20_000, 0)
    assert all(a.length < b.length and a.batch >= b.batch for a, b in pairwise(fits))


def test_a_store_makes_it_exact_only_for_the_settings_and_the_layers_that_filled_it(tmp_path):
    run_on_cpu(tmp_path / "there")
    copy = shutil.copytree(tmp_path / "there", tmp_path / "copy")
    (copy / "store").chmod(0o777)  # which a runtime would refuse, for the code in it
    report = wenet(1, [50, 60, 5000], cache_dir=copy)
    assert [row.exact for row in report.rows] == [True, True, False]
    assert any("without global_cmvn" in note for note in report.notes)
    for other in ({"workspace_limit": "9MiB"}, {"dtype": "float16"}, {"tune": "search"}):
        assert not wenet(1, 50, cache_dir=copy, **other).worst.exact
    for path in (copy / "store").iterdir():
        path.write_bytes(path.read_bytes()[:-9])
    assert not wenet(1, 50, cache_dir=copy).worst.exact


def test_with_too_many_routes_to_try_the_bound_is_the_steps_apart_and_a_workspace(monkeypatch):
    """WeNet's largest workspace is needed where its tensors take the most, so nothing is lost."""
    usual = wenet(2, 100).worst
    monkeypatch.setattr(bounds, "_MOST_PATHS", 0)
    report = wenet(2, 100, budget=usual.total_bytes - 1)
    assert report.worst.arena_bytes == usual.arena_bytes and report.over.layer


def test_the_plot_has_a_box_for_each_block_and_keeps_names_as_text(tmp_path):
    name = r"$\nonsense$ <b>"
    report = dw.audit(model_file(tmp_path, name), [1, 4], (1, 300), profile="cpu", budget="1MiB")
    lengths, arena = plot.draw(report).axes
    boxes = [(box.get_y() * 2**20, box.get_height() * 2**20) for box in arena.patches]
    assert boxes == [(block.offset, block.bytes) for block in report.blocks]
    assert max(lengths.lines[2].get_ydata()) * 2**20 == report.worst.total_bytes
    report.plot(tmp_path / "a plot.SVG")
    assert ET.parse(tmp_path / "a plot.SVG").getroot().tag.endswith("svg")
    report.plot(tmp_path / "a.png")
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def test_a_plot_that_cannot_be_made(tmp_path, monkeypatch):
    report = wenet(1, 20)
    with pytest.raises(dw.InputError, match=r"must end in \.png"):
        report.plot(tmp_path / "a.txt")
    with pytest.raises(dw.InputError, match="cannot write"):
        report.plot(tmp_path / "nowhere" / "a.png")
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(dw.Error, match=r"dnnwrap\[plot\]"):
        report.plot(tmp_path / "a.png")


def run_on_cpu(folder, **settings):
    with dw.Runtime("cpu", cache_dir=folder, **settings) as runtime:
        model = dw.load("wenet-conv2d4", "random", None, runtime, params={"width": 16})
        model(np.ones((1, 50, 80)))
        return runtime.stats().arena_bytes


def test_a_profiles_winners_count_before_those_of_the_store_here(tmp_path):
    here = run_on_cpu(tmp_path / "here")
    store = Store(shutil.copytree(tmp_path / "here", tmp_path / "there"))
    [record] = records.read_all(store).values()
    text = replace(record, workspaces={}).serialized().replace('"gemm"', '"direct"')
    records.save(store, records.TuningRecord.parse(text))
    there = run_on_cpu(tmp_path / "there")
    dw.save_profile(tmp_path / "p.yaml", device="cpu", cache_dir=tmp_path / "there")
    given = SMALL | {"profile": tmp_path / "p.yaml", "cache_dir": tmp_path / "here"}
    assert dw.audit("wenet-conv2d4", 1, 50, **given).worst.arena_bytes == there != here


def test_a_store_that_its_runtime_refuses_is_not_counted(tmp_path):
    run_on_cpu(tmp_path)
    runtime = dw.Runtime("cpu", cache_dir=tmp_path)
    assert wenet(1, 50, runtime=runtime).worst.exact
    runtime.store.folder.chmod(0o777)
    report = wenet(1, 50, runtime=runtime)
    assert not report.worst.exact and "Other users can write" in report.notes[0]


def test_every_shape_of_an_image_model_leaves_its_workspaces_in_the_store():
    with dw.Runtime("cpu") as runtime:
        model = dw.load("resnet18", "random", runtime=runtime)
        for side in (33, 34):
            model(np.zeros((1, 3, side, side), np.float32))
        [record] = records.read_all(runtime.store).values()
        assert (runtime.stats().tunings, len(record.workspaces)) == (1, 2)


def test_the_expected_arena_is_that_of_the_likely_winners(tmp_path):
    """On an H100 the first convolution is computed inside the second, and never stored."""
    given = {"dtype": "float16", "profile": "h100", "providers": ["kernels"]}
    report = dw.audit("wenet-conv2d4", 32, 1000, **given)
    first_result = 32 * 499 * 39 * 256 * 2
    assert 3 * report.worst.expected_arena_bytes < first_result < report.worst.arena_bytes
    top = max(block.offset + aligned(block.bytes) for block in report.expected_blocks)
    assert top == report.worst.expected_arena_bytes
    assert any(step.engine.startswith("stem_gemm") for step in report.expected_steps)
    boxes = [box.get_height() * 2**20 for box in plot.draw(report).axes[1].patches]
    assert boxes == [block.bytes for block in report.expected_blocks]

    arena = run_on_cpu(tmp_path)
    worst = wenet(1, 50, cache_dir=tmp_path).worst
    assert (worst.exact, worst.expected_arena_bytes) == (True, arena)
