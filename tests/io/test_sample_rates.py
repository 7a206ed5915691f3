"""A model whose features are not at 16 kHz, through every way of reading audio."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import soundfile
import soxr
from numpy.testing import assert_allclose, assert_array_equal

import dnnwrap as dw
from dnnwrap import pickling
from dnnwrap.io import features
from tests.corpora import noise, saved
from tests.recordings import by_libsndfile
from tests.reference import assert_close, f64

pytestmark = pytest.mark.filterwarnings("error")

AT_24K = "type: waveform, normalize: false, sample_rate: 24000"


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def load(keys=AT_24K):
    axes = "[time]" if "waveform" in keys else "[time, channels], channels: 80"
    Path("model.yaml").write_text(
        f"format: 1\nfeatures: {{{keys}}}\ninput: {{axes: {axes}}}\n"
        "layers: [{type: conv1d, name: conv, out_channels: 2, kernel_size: 4, stride: 2}]"
    )
    return dw.load("model.yaml", "random", device="cpu")


def at_24k(pcm, rate):
    samples = np.float32(pcm) / 32768
    return samples if rate == 24000 else soxr.resample(samples, rate, 24000)


@pytest.mark.parametrize("rate", [16000, 24000, 44100, 48000])
def test_files_and_samples_are_resampled_to_the_models_rate(rate):
    pcm, model = noise(Path("a.wav"), 2, rate), load()
    for given in ("a.wav", by_libsndfile(pcm, rate, "FLAC"), (pcm, rate)):
        found = dw.read_input(model, given)
        assert len(found) == 48000
        assert_array_equal(found, at_24k(pcm, rate))


@pytest.mark.parametrize("rate", [16000, 44100, 48000])
def test_torchaudios_resampler_goes_to_the_models_rate(rate):
    def tone(rate):
        return np.sin(2 * np.pi * 440 / rate * np.arange(rate))

    found = dw.read_input(load(f"{AT_24K}, resampler: torchaudio"), (tone(rate), rate))
    assert_allclose(found[50:-50], tone(24000)[50:-50], atol=2e-3)


@pytest.mark.parametrize("decoders", [0, 1])
def test_a_corpus_of_files_segments_and_pipes(decoders):
    a, b = noise(Path("a.wav"), 2, 44100), noise(Path("b.flac"), 2, 16000)
    whole = noise(Path("folder/whole.wav"), 0.5, 48000)
    Path("data").mkdir()
    Path("data/wav.scp").write_text("A a.wav\nB b.flac\nC sox b.flac -r 24000 -t wav - |\n")
    Path("data/segments").write_text("a A 0.5 1.5\nb1 B 0.25 1\nb2 B 0.5 -1\nc C 1 1.5\n")
    line = {"audio_filepath": "a.wav", "offset": 1, "duration": 0.5}
    Path("nemo.jsonl").write_text(json.dumps(line))
    expected = {
        "a": at_24k(a[22050:66150], 44100),
        "a_00001000-00001500": at_24k(a[44100:66150], 44100),
        "b1": at_24k(b[4000:16000], 16000),
        "b2": at_24k(b[8000:], 16000),
        "c": np.round(at_24k(b, 16000)[24000:36000] * 32768) / 32768,
        "whole": at_24k(whole, 48000),
    }
    model = load()
    report = dw.run_corpus(model, ["data", "nemo.jsonl", "folder"], "out", decoders=decoders)
    assert report.failures == [] and saved(Path("out")) == sorted(expected)
    for name, samples in expected.items():
        assert_close(np.load(f"out/{name}.npy"), f64(model(samples[None])[0]))


def test_only_results_that_a_rate_or_a_resampler_changes_are_made_again():
    def written(keys):
        found = []
        dw.run_corpus(load(keys), "in", "out", progress=lambda each, *_: found.append(each))
        return [each.path.stem for each in found if each.status == "written"]

    for rate in (16000, 24000):
        noise(Path(f"in/{rate}.wav"), rate=rate)
    assert written("type: waveform, normalize: false") == ["16000", "24000"]
    assert written("type: waveform, normalize: false, sample_rate: 16000, multiple: 1") == []
    assert written(AT_24K) == ["16000", "24000"]
    assert written(f"{AT_24K}, resampler: torchaudio") == ["16000"]


@pytest.mark.parametrize("suffix", ["wav", "flac", None])
def test_the_limit_on_length_counts_samples_at_the_models_rate(suffix):
    given = (np.zeros(12_000_000, np.int16), 1000)  # within the limit at 16 kHz
    if suffix:
        soundfile.write(f"a.{suffix}", *given)
        given = f"a.{suffix}"
    with pytest.raises(dw.InputError, match="2304000000 samples, over the limit"):
        dw.read_input(load("type: waveform, sample_rate: 192000"), given)


@pytest.mark.parametrize(
    "keys",
    [
        f"{AT_24K}, multiple: 320",
        "type: mel, sample_rate: 22050, high: null, edges: hifigan, log: ln, eps: 1.0e-9",
        "type: speechbrain, resampler: torchaudio",
        "type: icefall, channel: 0",
    ],
)
def test_a_pickle_keeps_the_features(keys):
    model, given = load(keys), (noise(Path("a.wav")), 44100)
    copy = pickle.loads(pickle.dumps(model))
    assert_array_equal(dw.run(copy, given), dw.run(model, given))
    assert pickling.fingerprint(copy) == pickling.fingerprint(model)


def test_a_description_has_no_key_that_an_older_reader_need_not_know():
    recipe = load("type: waveform, sample_rate: 16000, multiple: 1").interface.features
    assert features.described(recipe) == {"type": "waveform", "normalize": True}
