"""In a corpus, each input gets the result or the error that it gets alone."""

import threading

import numpy as np
import pytest

import dnnwrap as dw
from tests import reference
from tests.audio import model_with
from tests.corpora import assert_as_alone, noise, noises, saved, small


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("wenet-conv2d4", "float32"),
        ("nemo-dw-striding", "bfloat16"),
        ("wav2vec2-base", "float16"),
        ("wespeaker-resnet34", "float32"),
        ("whisper-tiny", "float32"),
    ],
)
def test_audio(runtime, tmp_path, name, dtype):
    model, sources = small(name, dtype, runtime), noises(tmp_path / "in", 2)
    sources.append(tmp_path / "in" / "long.flac")
    noise(sources[-1], 31 if name == "whisper-tiny" else 1, rate=8000)
    assert dw.run_corpus(model, tmp_path / "in", tmp_path / "out").written == 3
    for source in sources:
        assert_as_alone(model, source, tmp_path / "out" / f"{source.stem}.npy")


def test_bad_short_and_long_inputs_fail_by_themselves(runtime, tmp_path):
    rng, folder = np.random.default_rng(0), tmp_path / "in"
    state = reference.whisper_checkpoint("whisper-tiny", rng)
    model = dw.load("whisper-tiny", state, runtime=runtime)
    good = {"a": reference.normal(rng, (80, 9)), "d": rng.normal(size=(80, 30)).astype(">f8")}
    good["z"] = np.asfortranarray(reference.normal(rng, (80, 1)))
    bad = {"b": np.ones((80, 3001)), "c": np.ones((80, 0)), "e": np.ones((79, 9))}
    bad["f"] = np.ones((80, 9), int)
    folder.mkdir()
    for name, x in (good | bad | {"nan": np.full((80, 9), np.nan)}).items():
        np.save(folder / name, x)
    (folder / "g.wav").write_text("not audio")
    report = dw.run_corpus(model, folder, tmp_path / "out")
    assert (report.failed, saved(tmp_path / "out")) == (5, ["a", "d", "nan", "z"])
    for name, x in good.items():
        expected = reference.whisper(state, x[None].astype(np.float32))[0]
        reference.assert_close(np.load(tmp_path / "out" / f"{name}.npy"), expected)
    for failure in report.failures:
        with pytest.raises(dw.InputError) as alone:
            dw.run(model, failure.input)
        assert str(alone.value) == f"{failure.input}: {failure.error}"


def test_images_of_several_sizes(runtime, tmp_path):
    model, rng = small("resnet18", runtime=runtime), np.random.default_rng(0)
    shapes = {"a": (3, 32, 32), "b": (3, 40, 32), "c": (3, 32, 32), "grey": (1, 32, 32)}
    for name, shape in shapes.items():
        np.save(tmp_path / name, reference.normal(rng, shape))
    assert dw.run_corpus(model, tmp_path, tmp_path / "out").failed == 1
    for name in "abc":
        assert_as_alone(model, tmp_path / f"{name}.npy", tmp_path / "out" / f"{name}.npy")


@pytest.fixture
def room(runtime, monkeypatch):
    """The device has memory for only so many frames. It lists those of each call."""
    execute, calls = runtime.execute, []

    def limit(frames):
        def limited(work, inputs, out=None):
            calls.append(sum(view.array.size // 80 for view in inputs))
            if calls[-1] > frames:
                raise dw.DeviceError("out of memory.")
            return execute(work, inputs, out)

        monkeypatch.setattr(runtime, "execute", limited)
        return calls

    return limit


def test_a_batch_without_memory_is_halved_and_later_ones_start_smaller(runtime, room, tmp_path):
    model, calls = small(runtime=runtime), room(25)
    for index in range(41):
        frames = np.full((10 if index < 40 else 30, 80), index, np.float32)
        np.save(tmp_path / f"{index:02}", frames)
    report = dw.run_corpus(model, tmp_path, tmp_path / "out", batch=4)
    assert sorted(calls) == [7, *[20] * 20, 30, 40]  # the 7 see whether the device still works
    assert [(each.input[-6:], each.error) for each in report.failures] == [
        ("40.npy", "out of memory.")
    ]
    assert_as_alone(model, tmp_path / "03.npy", tmp_path / "out" / "03.npy")


def test_a_device_that_runs_nothing_ends_the_run(runtime, room, tmp_path):
    noises(tmp_path, 3)
    room(0)
    with pytest.raises(dw.DeviceError):
        dw.run_corpus(small(runtime=runtime), tmp_path, tmp_path / "out")


def test_audio_of_any_rate_and_saved_features_run_together(runtime, tmp_path):
    model, sources = small(runtime=runtime), noises(tmp_path / "in", 20)
    noise(sources[3], rate=8000)
    np.save(saved := tmp_path / "in" / "0055.npy", dw.read_input(model, sources[5]))
    assert dw.run_corpus(model, tmp_path / "in", tmp_path / "out", batch=3).written == 21
    for source in (*sources, saved):
        on_features = model(dw.read_input(model, source)[None])[0]
        found = np.load(tmp_path / "out" / f"{source.stem}.npy")
        np.testing.assert_allclose(found, on_features, rtol=0, atol=2e-3)


@pytest.fixture
def batches(runtime, monkeypatch):
    """Each one's number of items, and whether it ran in the caller's thread."""
    execute, found, caller = runtime.execute, [], threading.current_thread()

    def watched(work, inputs, outs=()):
        found.append((len(inputs), threading.current_thread() is caller))
        return execute(work, inputs, outs)

    monkeypatch.setattr(runtime, "execute", watched)
    return found


def test_slow_batches_run_where_ctrl_c_reaches_them(runtime, device, batches, tmp_path):
    noises(tmp_path / "in", 6)
    dw.run_corpus(small(runtime=runtime), tmp_path / "in", tmp_path / "out", batch=2)
    assert batches == [(2, True), *[(2, device == "cpu")] * 2]


def test_a_short_file_fills_a_batch_as_its_whole_chunk_does(runtime, batches, tmp_path):
    model = model_with(tmp_path, "type: whisper, chunk_size: 2800000", 4, runtime=runtime)
    noises(tmp_path / "in", 4)
    dw.run_corpus(model, tmp_path / "in", tmp_path / "out")
    assert [items for items, _ in batches] == [2, 2]  # three would pass 2 ** 23 samples
