"""Audio from whatever the caller holds: its channel, its resampling and its memory."""

import gzip
import io
import os
import pickle
import subprocess
import sys
import tarfile
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import soxr
from numpy.testing import assert_allclose, assert_array_equal

import dnnwrap as dw
from tests.corpora import small
from tests.recordings import SPEECH, by_libsndfile, samples_of, speech

pytestmark = pytest.mark.filterwarnings("error")

PCM = np.round(SPEECH * 32768).astype(np.int16)
STEREO = np.stack([SPEECH, SPEECH[::-1]], axis=1)


class Download:
    """It can only be read."""

    def __init__(self, content):
        self.read = io.BytesIO(content).read


@pytest.mark.parametrize("container", ["WAV", "FLAC"])
def test_bytes_and_files(tmp_path, container):
    content, model = by_libsndfile(PCM, 16000, container), small()
    (tmp_path / "a.raw").write_bytes(content)
    expected = dw.run(model, path=tmp_path / "a.raw")
    within = io.BytesIO(b"header" + content)
    within.seek(6)
    with (tmp_path / "a.raw").open("rb") as file:
        for given in (
            content,
            bytearray(content),
            memoryview(content),
            within,
            Download(content),
            file,
        ):
            assert_array_equal(dw.run(model, given), expected)
        assert not file.closed


def test_a_member_of_a_streamed_shard_and_a_file_that_fails(tmp_path):
    (tmp_path / "a.wav").write_bytes(content := by_libsndfile(PCM, 16000, "WAV"))
    with tarfile.open(tmp_path / "0.tar", "w") as archive:
        archive.add(tmp_path / "a.wav")
    with tarfile.open(tmp_path / "0.tar", "r|") as archive:
        assert_array_equal(samples_of(archive.extractfile(archive.next())), SPEECH)
    with pytest.raises(dw.InputError, match="truncated"):
        samples_of(gzip.open(io.BytesIO(gzip.compress(content)[:9000])))  # noqa: SIM115


def test_saved_features_as_bytes():
    file, x = io.BytesIO(), np.ones((9, 80), np.float32)
    np.save(file, x)
    assert_array_equal(dw.read_input(small(), file.getvalue()), x)
    with pytest.raises(dw.InputError, match=r"a channel is chosen, but it is a \.npy"):
        dw.read_input(small(), file.getvalue(), channel=1)


def test_samples_give_what_a_file_of_them_does():
    expected = samples_of(by_libsndfile(STEREO, 22050, "WAV", "FLOAT"))
    whole, before = np.round(STEREO * 32768), STEREO.copy()
    for samples in (STEREO, STEREO.T, np.float64(STEREO), np.int16(whole), np.int32(whole) << 16):
        assert_array_equal(samples_of((samples, 22050)), expected)
    assert_array_equal(samples_of((np.uint8([0, 128, 192]), 16000.0)), [-1, 0, 0.5])
    assert not np.shares_memory(samples_of((SPEECH, 16000)), SPEECH)
    assert_array_equal(STEREO, before)


def at_its_end():
    file = io.BytesIO()
    file.write(b"RIFF")
    return file


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (SPEECH, r"or \(samples, rate\), not array"),
        ((16000, SPEECH), r"Give \(samples, rate\)"),
        ((SPEECH, "16k"), "rate must be an integer"),
        ((SPEECH, 16), "rate is 16 Hz"),
        ((SPEECH * 32768, 16000), "divide them by 32768"),
        ((np.float32([0, np.nan]), 16000), "NaN"),
        ((np.int64([1, 2]), 16000), "samples are int64"),
        ((np.zeros((300, 80)), 16000), r"shape \(300, 80\)"),
        ((np.zeros((1, 2, 900)), 16000), r"shape \(1, 2, 900\)"),
        ((np.zeros(0), 16000), "holds no samples"),
        (b"", "is empty"),
        (io.StringIO("RIFF"), "opened with 'rb'"),
        (at_its_end(), r"seek\(0\)"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_inputs(given, words):
    with pytest.raises(dw.InputError, match=words):
        samples_of(given)


def features(model, samples, rate=16000, **options):
    return dw.read_input(model, (samples, rate), **options)


def test_wenet_takes_the_first_channel_and_the_others_average():
    for name, mono in (("wenet-conv2d4", SPEECH), ("wespeaker-resnet34", STEREO.mean(axis=1))):
        model = small(name)
        assert_array_equal(features(model, STEREO), features(model, mono))
        assert_array_equal(features(model, STEREO, channel=1), features(model, STEREO[:, 1]))
        mixed = features(model, STEREO, channel="average")
        assert_array_equal(mixed, features(model, STEREO.mean(axis=1)))


@pytest.mark.parametrize(
    ("channel", "words"),
    [
        (2, "no channel 2: it has 2"),
        (-1, "from 0, or 'average'"),
        (True, "not True"),
        ("left", "not 'left'"),
    ],
)
def test_a_bad_channel(channel, words):
    with pytest.raises(dw.InputError, match=words):
        samples_of((STEREO, 16000), channel=channel)


def test_a_mix_that_cancels_is_a_warning():
    opposed = np.stack([SPEECH, -SPEECH], axis=1)
    with pytest.warns(RuntimeWarning, match="cancel in their average"):
        assert not samples_of((opposed, 16000)).any()
    assert_array_equal(samples_of((opposed, 16000), channel=1), -SPEECH)
    for harmless in (opposed * [1, 0], opposed * 0):
        assert_array_equal(samples_of((harmless, 16000)), harmless.mean(axis=1, dtype=np.float64))


def waveform_with(tmp_path, keys):
    text = (
        f"format: 1\nextends: wav2vec2-base\nfeatures: {{type: waveform, normalize: false, {keys}}}"
    )
    (tmp_path / "m.yaml").write_text(text)
    return dw.load(tmp_path / "m.yaml", "random", device="cpu", params={"width": 4})


@pytest.mark.parametrize("rate", [1000, 8000, 11025, 44100, 44101, 96000])
@pytest.mark.parametrize("length", [1, 7, 1000])
def test_torchaudios_filter_by_its_formula_in_any_blocks(tmp_path, monkeypatch, rate, length):
    x = np.random.default_rng(length).uniform(-1, 1, length)
    cutoff, times = 0.99 * min(rate, 16000), np.arange(-(-length * 16000 // rate)) / 16000
    crossings = np.clip(cutoff * (np.arange(length) / rate - times[:, None]), -6, 6)
    expected = cutoff / rate * (np.sinc(crossings) * np.cos(crossings * np.pi / 12) ** 2) @ x
    model = waveform_with(tmp_path, "resampler: torchaudio")
    for block in (3, 1 << 16):
        monkeypatch.setattr("dnnwrap.io.audio.samples.BLOCK_FRAMES", block)
        assert_allclose(features(model, x, rate), expected, atol=1e-6)


def test_soxr_in_blocks_equals_soxr_on_the_whole():
    x = speech(44100, repeats=2)
    assert_array_equal(samples_of((x, 44100)), soxr.resample(x, 44100, 16000))


@pytest.mark.parametrize("keys", ["channel: left", "resampler: sox"])
def test_bad_keys_are_refused_with_their_line(tmp_path, keys):
    with pytest.raises(dw.InputError, match=f"line 3: .*{keys.split(':')[0]}"):
        waveform_with(tmp_path, keys)


def test_a_pickle_keeps_the_keys_and_one_without_them_averages_and_uses_soxr():
    model = small()
    expected = features(model, STEREO, 8000)
    assert_array_equal(features(pickle.loads(pickle.dumps(model)), STEREO, 8000), expected)
    released = pickle.loads((Path(__file__).parents[1] / "stored/wenet.pickle").read_bytes())
    resampled = soxr.resample(STEREO.mean(axis=1), 8000, 16000)
    assert_array_equal(features(released, STEREO, 8000), features(model, resampled))


@pytest.mark.parametrize("container", ["WAV", "FLAC"])
def test_long_audio_is_never_held_at_its_own_rate(tmp_path, container):
    path, model = tmp_path / "long", small()
    path.write_bytes(by_libsndfile(np.tile(STEREO, (56, 1)), 48000, container))  # a minute
    dw.read_input(model, (SPEECH, 8000))
    tracemalloc.start()
    try:
        dw.read_input(model, path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 56 * len(STEREO) * 4  # of one channel in floats


SHORT_OF_MEMORY = """
import resource, sys
import numpy as np
import dnnwrap as dw

model = dw.load("wenet-conv2d4", "random", device="cpu")
dw.run(model, (np.zeros(700), 8000))
silence = np.broadcast_to(np.float32(0), (2**28,))
x = np.broadcast_to(np.float32(0), (1, 2**23, 80))
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (40 << 20),) * 2)
for call in (lambda: dw.run(model, (silence, 16000)), lambda: model(x)):
    try:
        call()
    except dw.LimitError as error:
        print(error)
print(dw.run(model, (np.zeros(700), 8000)).shape)
"""


def test_a_lack_of_host_memory_is_our_error():
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    line = [sys.executable, "-c", SHORT_OF_MEMORY]
    done = subprocess.run(line, capture_output=True, text=True, env=environment, timeout=120)
    reading, calling, after = done.stdout.splitlines()
    assert "the input does not fit in the host's memory" in reading
    assert "cannot allocate" in calling and after == "(1, 256)"
