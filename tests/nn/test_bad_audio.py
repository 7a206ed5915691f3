"""What a model of samples refuses."""

import numpy as np
import pytest

import dnnwrap as dw
from tests.audio import clips, model_with


@pytest.fixture(scope="module")
def model():
    return dw.load("wenet-conv2d4", "random", device="cpu")


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize(
    ("value", "words"),
    [(np.nan, "NaN or infinite"), (-np.inf, "NaN or infinite"), (-2000, "reach 2000, .* 32768")],
)
def test_host_samples_are_looked_at_in_every_call(model, dtype, value, words):
    audio, x = model.from_audio(), np.zeros((2, 2000), dtype)
    for _ in range(4):
        audio(x)
    x[1, 1500], stream = value, audio.stream()
    for call, culprit in (
        (lambda: audio(x), "item at index 1"),
        (lambda: audio(x, [5, 1501]), "item at index 1"),
        (lambda: audio(list(x)), "item at index 1"),
        (lambda: stream.push(x[1]), "chunk"),
    ):
        with pytest.raises(dw.InputError, match=f"wenet-conv2d4: the {culprit}: .*{words}"):
            call()
    assert np.isfinite(audio(x, [2000, 1500])[0]).all()
    assert len(stream.push(x[0])) == 2


@pytest.mark.parametrize(
    ("x", "words"),
    [
        (np.zeros((1, 1, 2000)), "must have 2 axes: .* no channel axis"),
        (np.zeros((1, 2000, 2)), "must have 2 axes: .* no channel axis"),
        ([np.zeros((2, 2000))], "item at index 0 has shape .* no channel axis"),
        (np.zeros((2000, 2)), r"as \(frames, channels\) would"),
        (np.zeros(2000), r"must have 2 axes: \(batch, time\)\.$"),
        (np.zeros((1, 2000), np.int32), "dtype int32, but samples must be floats .* or int16"),
        (np.zeros((1, 1359)), "1359 samples .* at least 1360"),
    ],
)
def test_a_wrong_array(model, x, words):
    with pytest.raises(dw.InputError, match=words):
        model.from_audio()(x)


def test_features_are_not_int16(model):
    with pytest.raises(dw.InputError, match="dtype int16, but it must hold floats"):
        model(np.zeros((1, 20, 80), np.int16))


@pytest.mark.parametrize(
    ("rate", "words"),
    [
        (16, "sample_rate is 16, .* Give it in Hz"),
        (44.1, "sample_rate must be an integer"),
        (True, "sample_rate must be an integer"),
        (10**6, "from 1000000 to 16000 Hz would take a filter of over 8192 taps"),
        (96001, "from 96001 to 16000 Hz would take a filter .* Resample the audio first"),
    ],
)
def test_a_wrong_rate(tmp_path, rate, words):
    with pytest.raises(dw.InputError, match=words):
        model_with(tmp_path, "type: nemo", device="cpu").from_audio(rate)


@pytest.mark.parametrize("name", ["conformer-conv", "mimi-decoder", "resnet18"])
@pytest.mark.parametrize("make", [dw.Model.from_audio, dw.Model.features])
def test_a_model_with_no_features(name, make):
    with pytest.raises(dw.InputError, match=f"{name}: its file names no audio features"):
        make(dw.load(name, "random", device="cpu"), 16000)


@pytest.mark.parametrize(
    ("features", "words"),
    [
        ("type: nemo", "'features' is a variance over all of time"),
        ("type: whisper", "'features' is a maximum over all of time"),
        ("type: whisper, dynamic_range: null", "in chunks of 480000 samples"),
    ],
)
def test_what_cannot_stream(tmp_path, features, words):
    with pytest.raises(dw.InputError, match=f"cannot stream: .*{words}"):
        model_with(tmp_path, features, device="cpu").from_audio().stream()


def test_chunks_need_a_sample_and_a_whole_number_of_them(tmp_path):
    model = model_with(tmp_path, "type: whisper, chunk_size: 1000", device="cpu")
    with pytest.raises(dw.InputError, match="has no samples"):
        model.from_audio()(np.zeros((1, 0)))
    with pytest.raises(dw.InputError, match="chunks that end between samples"):
        model.from_audio(44100)
    assert len(model.from_audio(8000)(clips([501]))[0]) == 12
