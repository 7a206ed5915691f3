"""Audits for an H100 that is not here, with the real cuDNN."""

import json
import os
from contextlib import ExitStack
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import pytest

import dnnwrap as dw
from dnnwrap.backends.cuda.cudnn import deviceless, deviceless_helper, engines, library
from dnnwrap.backends.cuda.cudnn.provider import CudnnProvider
from dnnwrap.backends.cuda.traits import Versions
from dnnwrap.base.dtypes import FLOAT16
from dnnwrap.base.settings import Settings
from dnnwrap.io import profile_file
from dnnwrap.ir.graph import Epilogue
from dnnwrap.ir.types import Shape
from dnnwrap.ir.window import Window
from dnnwrap.lowering.tasks import Task
from dnnwrap.ops.conv import Conv
from dnnwrap.tools.audit.abstract_plan import AbstractPlan
from dnnwrap.tuning import records
from dnnwrap.tuning.autotune import TacticId
from dnnwrap.tuning.partition import GroupChoice, Partition
from dnnwrap.tuning.store import Store

H100 = profile_file.read("h100")
LIMIT = Settings().workspace_limit


@pytest.fixture(autouse=True)
def empty_store(tmp_path, monkeypatch):
    monkeypatch.setenv("DNNWRAP_CACHE_DIR", str(tmp_path))


@pytest.fixture(scope="module")
def cudnn():
    with ExitStack() as owner:
        yield CudnnProvider(engines.Profile(owner, H100.gpu.cudnn_description), Settings())


def wenet(batch, length, profile="h100", dtype="float16", **others):
    return dw.audit("wenet-conv2d4", batch, length, dtype, profile, **others)


def abstract_plan(name, bucket):
    program = dw.load(name, "random", "float16", device="cpu").dense_call().program
    return AbstractPlan(program, program.packed_signature(bucket), Settings())


def teach(folder, abstract, picks, cudnn_version, workspaces=None):
    """Fill a store as a runtime on the card would, with these winners."""
    identity = Versions(cudnn_version, "13.0").identity(H100.name)
    key = records.class_key(abstract.items, abstract.size_class, LIMIT)
    solution = Partition(
        tuple(GroupChoice(index, "alone", (pick,)) for index, pick in enumerate(picks))
    )
    digest = records.class_digest(identity, Settings(), key)
    record = records.TuningRecord(digest, "a test", identity, "measure", 0, [solution])
    records.save(Store(folder), record)
    if workspaces:
        plan = records.plan_digest(
            record, [each.task.shape for each in abstract.items], LIMIT, solution
        )
        records.save_workspaces(Store(folder), record, plan, workspaces, trim=False)


def has_clusters(offer):
    return "_k27=" in offer.engine


def hungriest_picks(cudnn, abstract, prefer=lambda offer: True):
    offers = [cudnn.candidates((entry.task,), LIMIT) for entry in abstract.items[1:-1]]
    convs = [max(each, key=lambda offer: (prefer(offer), offer.workspace)) for each in offers]
    ends = TacticId("kernels", "pack", False), TacticId("kernels", "unpack(steps=1)", False)
    return [ends[0], *map(TacticId.of, convs), ends[1]], [0, *(each.workspace for each in convs), 0]


def test_a_smaller_workspace_limit_changes_the_engine(cudnn):
    problems = [
        (entry.task,)
        for size in (8, 256, 8192)
        for entry in abstract_plan("wenet-conv2d4", size).items[1:-1]
    ]
    problem = max(problems, key=lambda each: cudnn.candidates(each, LIMIT)[0].workspace)
    [first, *_] = roomy = cudnn.candidates(problem, LIMIT)
    assert first.workspace > 0
    [other, *_] = tight = cudnn.candidates(problem, first.workspace - 1)
    assert other.engine != first.engine and other.workspace < first.workspace
    assert first.engine not in [each.engine for each in tight] and len(tight) < len(roomy)


def test_the_audit_follows_a_smaller_workspace_limit_and_shows_what_it_refuses():
    settings = {"dtype": "float32", "providers": "cudnn"}  # with no engine that has clusters
    roomy = wenet(1, 1000, **settings).steps[2]
    tight = wenet(1, 1000, **settings, workspace_limit=roomy.workspace_bytes - 1).steps[2]
    assert roomy.provider == tight.provider == "cudnn" and roomy.engine != tight.engine
    assert 0 < tight.workspace_bytes < roomy.workspace_bytes <= LIMIT
    assert tight.uncapped_bytes >= roomy.workspace_bytes


def test_every_bucket_is_covered_and_a_smaller_batch_can_want_more(cudnn):
    rows = wenet((1, 64), (100, 3000)).rows
    assert sum(row.length - row.shortest + 1 for row in rows) == 64 * 2901
    at_1000 = [row for row in rows if row.shortest <= 1000 <= row.length]
    assert any(a.workspace_bytes > 1.5 * b.workspace_bytes for a, b in pairwise(at_1000))
    for batch, bucket in ((1, 256), (8, 2048), (32, 8192)):
        _, workspaces = hungriest_picks(cudnn, abstract_plan("wenet-conv2d4", bucket))
        assert max(workspaces) <= at_1000[batch - 1].workspace_bytes < LIMIT


def test_a_process_is_bounded_by_the_smaller_sizes_that_want_more():
    rows = wenet(32, (100, 260)).rows
    row = next(b for a, b in pairwise(rows) if a.total_bytes > b.total_bytes)
    smaller = [each for each in rows if each.length < row.length]
    report = wenet(32, row.length)
    assert report.peak_bytes >= max(each.total_bytes for each in smaller) > row.total_bytes
    assert report.warm_arena_bytes >= max(each.arena_bytes for each in smaller)
    assert report.versions == [f"cuDNN {library.load().version}"]


def test_more_helpers_give_the_same_answers(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0})
    alone = wenet(1, (100, 250))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2})
    monkeypatch.setattr(deviceless, "_QUESTIONS_A_HELPER", 1)
    assert wenet(1, (100, 250)) == alone


def test_the_limit_stands_in_for_engines_that_compile_at_run_time():
    report = dw.audit("whisper-tiny", 1, 100, "float16", "h100", workspace_limit="5MiB")
    gelus = [step for step in report.steps if "gelu" in step.fused]
    assert {(step.engine, step.workspace_bytes) for step in gelus} == {(None, 5 << 20)}


def test_a_stored_winner_is_asked_for_its_workspace_at_another_size(cudnn, tmp_path):
    abstract = abstract_plan("wenet-conv2d4", 256)
    picks, workspaces = hungriest_picks(cudnn, abstract, lambda offer: not has_clusters(offer))
    teach(tmp_path, abstract_plan("wenet-conv2d4", 128), picks, library.load().version)
    report = wenet(1, 1000)
    assert report.worst.exact and report.worst.tuning_bytes == 0
    assert [step.workspace_bytes for step in report.steps] == workspaces


def test_a_winner_with_clusters_is_exact_only_where_the_card_gave_its_workspace(cudnn, tmp_path):
    abstract = abstract_plan("wenet-conv2d4", 256)
    picks, workspaces = hungriest_picks(cudnn, abstract, has_clusters)
    teach(tmp_path, abstract_plan("wenet-conv2d4", 128), picks, library.load().version)
    report = wenet(1, 1000)
    assert not report.worst.exact and report.worst.tuning_bytes == 0
    assert workspaces[2] < report.steps[2].workspace_bytes < LIMIT
    teach(tmp_path, abstract, picks, library.load().version, workspaces)
    worst = wenet(1, 1000).worst
    assert worst.exact and worst.workspace_bytes == max(workspaces)


def test_a_workspace_is_not_under_what_the_card_was_seen_to_take(cudnn):
    """cuDNN 9.19 says 0 from the profile. On the card it shares out 32 tiles of 32 KiB."""
    conv = Conv(1024, 1024, Window(3, 2, 1, 1, 1))
    problem = (Task(conv, Shape(1, 96, 1, 1024), FLOAT16, Epilogue(bias=True)),)
    engine = "eng41_k2=5_k13=1_k18=0_k25=0_k27=2_k28=4"
    [(_, workspace, is_bound)] = deviceless_helper._answer(cudnn, 132, problem, engine, LIMIT)
    assert workspace > 1 << 20 and is_bound


@pytest.mark.parametrize("limit", [LIMIT, 1 << 20])
@pytest.mark.parametrize("groups", [1, 4])
def test_workspaces_hold_though_cudnn_takes_the_card_for_a_smaller_one(cudnn, groups, limit):
    described = json.loads(H100.gpu.cudnn_description) | {"multiProcessorCount": 36}
    with ExitStack() as owner:
        misled = CudnnProvider(engines.Profile(owner, json.dumps(described)), Settings())
        for rows in (48, 700, 2100, 8400, 17000):
            conv = Conv(1024, 1024, Window(3), groups=groups)
            problem = (Task(conv, Shape(1, rows, 1, 1024), FLOAT16),)
            for offer in cudnn.candidates(problem, limit):
                [(_, told, is_bound)] = deviceless_helper._answer(
                    misled, 132, problem, offer.engine, limit
                )
                assert offer.workspace <= told <= limit
                assert is_bound or told == offer.workspace


def test_a_store_of_another_cudnn_is_exact_only_for_the_plans_that_it_saw(cudnn, tmp_path):
    abstract = abstract_plan("wenet-conv2d4", 256)
    teach(tmp_path, abstract, hungriest_picks(cudnn, abstract)[0], "9.0.1", [0, 256, 512, 0, 0])
    report = wenet(1, [500, 1000])
    found = [(row.exact, row.workspace_bytes) for row in report.rows]
    assert found == [(False, LIMIT), (True, 512)]
    assert any("is of cuDNN 9.0.1" in note for note in report.notes)

    # A profile says which version runs there, so the store is stale.
    versions = (f"cuDNN {library.load().version}", "NVRTC 13.0")
    (tmp_path / "p.yaml").write_text(profile_file.text_of(replace(H100, versions=versions)))
    assert not wenet(1, 1000, tmp_path / "p.yaml").worst.exact


def test_a_description_that_cudnn_refuses_gives_bounds_and_says_so(tmp_path):
    gpu = H100.gpu._replace(cudnn_description=json.dumps({"deviceVer": 900}))
    (tmp_path / "p.yaml").write_text(profile_file.text_of(replace(H100, gpu=gpu)))
    report = wenet(1, 100, tmp_path / "p.yaml")
    assert report.worst.workspace_bytes == LIMIT and "DEVICEPROP" in report.notes[0]


@pytest.mark.parametrize("depth", [3, 12])
def test_blocks_that_may_be_fused_do_not_loosen_the_bound(depth):
    """A block holds its input, its depthwise result and its own, however many blocks there are."""
    report = dw.audit(
        Path(__file__).parents[2] / "examples" / "separable.yaml",
        *(1, 8192, "float16", "h100"),
        params={"depth": depth, "width": 256},
        providers=["kernels"],
    )
    tensor = 4096 * 256 * 2
    assert 3 * tensor <= report.worst.arena_bytes - report.worst.workspace_bytes < 4 * tensor


@pytest.mark.parametrize(
    ("name", "batch", "length", "mebibytes_on_an_h100"),
    [
        ("wenet-conv2d4", 32, 1000, 81),
        ("nemo-dw-striding", 32, 1000, 100),
        ("whisper-large-v3", 16, 3000, 132),
        ("wav2vec2-base", 16, 160_000, 768),
    ],
)
def test_the_expected_arena_is_near_the_measured_one(name, batch, length, mebibytes_on_an_h100):
    expected = dw.audit(name, batch, length, "float16", "h100").worst.expected_arena_bytes
    assert 1 / 1.5 < expected / 2**20 / mebibytes_on_an_h100 < 1.5
