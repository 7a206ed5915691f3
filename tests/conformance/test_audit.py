"""The audit against the memory that each backend then takes."""

import numpy as np
import pytest

import dnnwrap as dw
from dnnwrap.ir.types import Shape
from tests.networks import NARROW

MODELS = [summary.name for summary in dw.list_models()]
SIZES = [(1, 40), (2, 41), (5, 23), (1, 150), (3, 64)]
AT_ALL_SIZES = ("wenet-conv2d4", "whisper-tiny", "nemo-dw-striding", "wav2vec2-base", "resnet18")
SAMPLES_A_FRAME = 80
PARAMS = NARROW | {"wespeaker-resnet34": {"width": 8, "depth3": 2}, "resnet18": {"width": 16}}


def call(model, batch, length):
    port = model.interface.source
    columns = port.columns or (1 if model.interface.has_time else length)
    x = np.zeros(port.dims_of(Shape(batch, length, columns, port.channels or 1)), model.dtype)
    return x, model(x)


def scaled(name, length):
    return length * SAMPLES_A_FRAME if name.startswith(("wav2vec2", "moonshine")) else length


def audited_and_run(name, batch, length, dtype, device, params=None, **settings):
    """The audit before a fresh runtime's call, the audit after it, and that runtime's arena."""
    before = dw.audit(name, batch, length, dtype, device=device, params=params, **settings).worst
    with dw.Runtime(device, **settings) as runtime:
        x, y = call(dw.load(name, "random", dtype, runtime, params=params), batch, length)
        after = dw.audit(name, batch, length, dtype, runtime=runtime, params=params).worst
        assert (after.input_bytes, after.output_bytes) == (x.nbytes, y.nbytes)
        return before, after, runtime.stats().arena_bytes


@pytest.mark.parametrize("name", MODELS)
def test_every_model_is_bounded_and_with_its_store_exact(device, name, tmp_path):
    dtype = "float32" if device == "cpu" else "float16"
    for index, (batch, length) in enumerate(SIZES if name in AT_ALL_SIZES else SIZES[:2]):
        size = (batch, scaled(name, length))
        before, after, arena = audited_and_run(
            name, *size, dtype, device, PARAMS.get(name), cache_dir=tmp_path
        )
        assert before.arena_bytes >= arena == after.arena_bytes
        assert before.workspace_bytes >= after.workspace_bytes
        assert after.exact and after.tuning_bytes == 0
        assert index or (not before.exact and before.tuning_bytes > 0)


@pytest.mark.parametrize(
    ("name", "batch", "length", "limit", "split"),
    [
        ("wenet-conv2d4", 7, 100, "8MiB", "batch"),
        ("wenet-conv2d4", 2, 900, "8MiB", "windows"),
        ("wav2vec2-base", 1, 20_000, "4MiB", "windows"),
        ("ecapa-tdnn", 2, 400, "256KiB", "windows"),
        ("resnet18", 5, 64, "1MiB", "batch"),
    ],
)
def test_work_that_is_split(device, name, batch, length, limit, split, tmp_path):
    settings = {"arena_limit": limit, "cache_dir": tmp_path}
    before, after, arena = audited_and_run(
        name, batch, length, "float32", device, NARROW.get(name), **settings
    )
    assert before.arena_bytes >= arena == after.arena_bytes
    assert before.split == after.split == split
    with dw.Runtime(device, **settings) as runtime:
        call(dw.load(name, "random", runtime=runtime, params=NARROW.get(name)), batch, length)
        stats = runtime.stats()
    assert after.exact and after.rounds == stats.plan_hits + stats.plan_misses


def test_a_warmup_makes_a_range_exact_and_its_arena_size_is_enough(device, tmp_path):
    name, sizes = "whisper-tiny", ((1, 3), (10, 90))
    advised = dw.audit(name, *sizes, device=device, cache_dir=tmp_path).warm_arena_bytes
    with dw.Runtime(device, arena_size=advised, cache_dir=tmp_path) as runtime:
        dw.load(name, "random", runtime=runtime).warmup(3, 90)
        assert runtime.stats().arena_allocations == 1
    report = dw.audit(name, *sizes, device=device, cache_dir=tmp_path)
    assert all(row.exact for row in report.rows)
    with dw.Runtime(device, cache_dir=tmp_path) as runtime:
        dw.load(name, "random", runtime=runtime).warmup(3, 90)
        assert report.warm_arena_bytes == runtime.stats().arena_bytes <= advised


def test_a_saved_profile_holds_the_stores_choices(device, tmp_path):
    with dw.Runtime(device, cache_dir=tmp_path / "there") as runtime:
        call(dw.load("whisper-tiny", "random", "float16", runtime), 2, 60)
        arena = runtime.stats().arena_bytes
    dw.save_profile(tmp_path / "my card.yaml", device=device, cache_dir=tmp_path / "there")
    report = dw.audit(
        "whisper-tiny", 2, 60, "float16", tmp_path / "my card.yaml", cache_dir=tmp_path / "here"
    )
    assert report.worst.exact and report.worst.arena_bytes == arena
    assert not (tmp_path / "here").exists()


@pytest.mark.parametrize("settings", [{}, {"arena_limit": "3MiB"}, {"tune": "search"}])
def test_weights_and_tuning_against_what_the_backend_allocates(device, settings, tmp_path):
    settings = {"cache_dir": tmp_path, "workspace_limit": "1MiB", "search_trials": 0, **settings}
    params = {"width": 32}
    row = dw.audit("wenet-conv2d4", 4, 200, params=params, device=device, **settings).worst
    live, peaks, kept = [], [0], []
    with dw.Runtime(device, **settings) as runtime:
        backend = runtime.executor().backend
        allocate, place = backend.allocate, backend.place

        def counted(owner, nbytes):
            live.append(nbytes)
            owner.callback(live.remove, nbytes)
            peaks.append(sum(live))
            return allocate(owner, nbytes)

        def placed(owner, data):
            kept.append(data.nbytes)
            owner.callback(kept.remove, data.nbytes)
            return place(owner, data)

        backend.allocate, backend.place = counted, placed
        model = dw.load("wenet-conv2d4", "random", runtime=runtime, params=params)
        model.warmup(4, 200)
        assert sum(kept) == dw.audit(model, 4, 200).worst.weight_bytes <= row.weight_bytes
    assert max(peaks) <= row.tuning_bytes <= 3 * max(peaks)
