"""Audio features, from a file, against the ones that transformers, PyTorch and Kaldi make."""

import tracemalloc
from pathlib import Path

import kaldi_native_fbank as knf
import numpy as np
import pytest
import soundfile
import soxr
import torch
import transformers
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal
from transformers import audio_utils

import dnnwrap as dw

SPEECH = Path(__file__).parents[2] / "examples" / "speech.wav"
SAMPLES = soundfile.read(SPEECH, dtype="float32")[0]
# The clip is synthetic, with bins 100 dB under their frame's peak: in float32, mostly rounding.
WITH_HISS = SAMPLES + np.random.default_rng(0).normal(0, 0.01, len(SAMPLES)).astype(np.float32)
ATOL = 1e-3
LONG = np.tile(WITH_HISS, 3)  # several blocks of frames
SPEECHT5 = (
    "type: mel, sample_rate: 16000, fft_size: 1024, window_size: 1024, hop: 256, low: 80, "
    "high: 7600, edges: centered, log: log10, floor: 1.0e-10, eps: 0"
)
HIFIGAN = (
    "type: mel, sample_rate: 22050, low: 0, high: 8000, edges: hifigan, log: ln, floor: 1.0e-5, "
    "eps: 1.0e-9"
)


@pytest.fixture
def saved(tmp_path):
    def save(samples):
        soundfile.write(tmp_path / "clip.wav", samples, 16000, "FLOAT")
        return tmp_path / "clip.wav"

    return save


@pytest.fixture
def with_features(tmp_path):
    """A model of one layer that takes these features."""

    def load(features, bins=80):
        source = f"[time, channels], channels: {bins}" if bins else "[time]"
        (tmp_path / "model.yaml").write_text(
            f"format: 1\nfeatures: {{{features}}}\ninput: {{axes: {source}}}\n"
            "layers: [{type: conv1d, name: conv, out_channels: 1, kernel_size: 1}]"
        )
        return dw.load(tmp_path / "model.yaml", "random", device="cpu")

    return load


def shipped(name):
    return dw.load(name, "random", device="cpu")


def whisper_features(samples, mels=80):
    extractor = transformers.WhisperFeatureExtractor(feature_size=mels)
    return extractor(samples, sampling_rate=16000, return_tensors="np").input_features[0]


def nemo_features(samples, mels=80):
    made = transformers.ParakeetFeatureExtractor(mels)(samples, sampling_rate=16000)
    return made.input_features[made.attention_mask].numpy()


def kaldi_features(window):
    filters = audio_utils.mel_filter_bank(
        257, 80, 20, 8000, 16000, mel_scale="kaldi", triangularize_in_mel_space=True
    )
    return audio_utils.spectrogram(
        WITH_HISS * 32768,
        audio_utils.window_function(400, window, periodic=False),
        frame_length=400,
        hop_length=160,
        fft_length=512,
        power=2,
        center=False,
        preemphasis=0.97,
        remove_dc_offset=True,
        mel_filters=filters,
        mel_floor=np.finfo(np.float32).eps,
        log_mel="log",
    ).T


def assert_same(found, expected, atol=ATOL):
    assert (found.shape, found.dtype) == (expected.shape, np.float32)
    assert_allclose(found, expected, rtol=0, atol=atol)


@pytest.mark.parametrize(("name", "mels"), [("whisper-tiny", 80), ("whisper-large-v3", 128)])
def test_whisper(name, mels):
    assert_same(dw.read_input(shipped(name), SPEECH), whisper_features(SAMPLES, mels))


@pytest.mark.parametrize(("length", "pieces"), [(480_000, 1), (500_000, 2)])
def test_whisper_takes_each_30_seconds_alone(saved, length, pieces):
    samples = np.resize(SAMPLES, length)
    samples[480_000:] /= 50  # so a floor taken from the first piece would show in the second
    expected = [whisper_features(samples[480_000 * n :][:480_000]) for n in range(pieces)]
    assert_same(dw.read_input(shipped("whisper-tiny"), saved(samples)), np.hstack(expected))


@pytest.mark.parametrize("length", [8000, 8159, len(SAMPLES)])
def test_nemo(saved, length):
    found = dw.read_input(shipped("nemo-dw-striding"), saved(SAMPLES[:length]))
    assert_same(found, nemo_features(SAMPLES[:length]))


def test_nemo_with_128_bins(with_features):
    found = dw.read_input(with_features("type: nemo", bins=128), SPEECH)
    assert_same(found, nemo_features(SAMPLES, 128))


def test_nemo_without_its_norm(with_features):
    emphasised = np.append(SAMPLES[0], SAMPLES[1:] - 0.97 * SAMPLES[:-1])
    expected = audio_utils.spectrogram(
        emphasised,
        audio_utils.window_function(400, "hann", periodic=False, frame_length=512),
        frame_length=512,
        hop_length=160,
        power=2,
        pad_mode="constant",
        mel_filters=audio_utils.mel_filter_bank(257, 80, 0, 8000, 16000, "slaney", "slaney"),
        mel_floor=0,
    ).T[: len(SAMPLES) // 160]
    found = dw.read_input(with_features("type: nemo, normalize: false"), SPEECH)
    assert_same(found, np.log(expected + 2**-24))


def test_wenet(saved):
    assert_same(dw.read_input(shipped("wenet-conv2d4"), saved(WITH_HISS)), kaldi_features("povey"))


def test_wespeaker(saved):
    expected = kaldi_features("hamming")
    found = dw.read_input(shipped("wespeaker-resnet34"), saved(WITH_HISS))
    assert_same(found, expected - expected.mean(axis=0, dtype=np.float64))


@pytest.mark.parametrize("rate", [8000, 22050, 44100, 48000])
@pytest.mark.parametrize(
    ("name", "window"), [("wenet-conv2d4", "povey"), ("wespeaker-resnet34", "hamming")]
)
def test_other_rates_as_torchaudio_resamples_them(import_or_skip, tmp_path, name, window, rate):
    torchaudio = import_or_skip("torchaudio")
    soundfile.write(tmp_path / "clip.wav", soxr.resample(SAMPLES, 16000, rate), rate)
    samples = torch.from_numpy(soundfile.read(tmp_path / "clip.wav", dtype="float32")[0])[None]
    resampled = torchaudio.transforms.Resample(rate, 16000)(samples)
    expected = torchaudio.compliance.kaldi.fbank(
        resampled * 32768, num_mel_bins=80, energy_floor=0, window_type=window
    ).numpy()
    expected -= expected.mean(axis=0) * (window == "hamming")
    for given in (tmp_path / "clip.wav", (samples, rate)):  # the latter as torchaudio.load gives it
        found = dw.read_input(shipped(name), given)
        assert np.linalg.norm(found - expected) < 1e-3 * np.linalg.norm(expected)


def test_kaldi_with_a_hann_window(with_features, saved):
    found = dw.read_input(with_features("type: kaldi_fbank, window: hanning"), saved(WITH_HISS))
    assert_same(found, kaldi_features("hann"))


def test_wav2vec2(saved):
    samples = SAMPLES / 2 + 0.1
    expected = transformers.Wav2Vec2FeatureExtractor()(samples, sampling_rate=16000).input_values[0]
    assert_same(dw.read_input(shipped("wav2vec2-base"), saved(samples)), expected, atol=1e-5)


@pytest.mark.parametrize("length", [1, 319, 320, 321, len(SAMPLES)])
def test_dac(with_features, length):
    model = with_features("type: waveform, normalize: false, sample_rate: 24000, multiple: 320", 0)
    extractor = transformers.DacFeatureExtractor(sampling_rate=24000, hop_length=320)
    expected = extractor(WITH_HISS[:length], sampling_rate=24000, return_tensors="np").input_values
    assert_array_equal(dw.read_input(model, (WITH_HISS[:length], 24000)), expected.ravel())


def test_the_padding_to_a_multiple_stays_out_of_the_norm(with_features):
    model = with_features("type: waveform, multiple: 3", bins=None)
    assert_allclose(dw.read_input(model, (np.float32([0, 1]), 16000)), [-1, 1, 0], atol=1e-6)


@pytest.mark.parametrize("features", [SPEECHT5, "type: mel"])
@pytest.mark.parametrize("length", [513, 1023, 1024, 128 * 256, len(LONG)])
def test_speecht5(with_features, features, length):
    made = transformers.SpeechT5FeatureExtractor()(audio_target=LONG[:length], sampling_rate=16000)
    found = dw.read_input(with_features(features), (LONG[:length], 16000))
    assert_same(found, made.input_values[0], atol=1e-5)


def torch_power(samples, fft_size, hop, window, **options):
    """(time, frequencies)"""
    x = torch.as_tensor(samples, dtype=torch.float64)
    spectrum = torch.stft(x, fft_size, hop, len(window), window, return_complex=True, **options)
    return spectrum.abs().square().T.numpy()


@pytest.mark.parametrize("length", [385, 511, 512, 129 * 256, len(LONG)])
def test_hifigan(with_features, length):
    samples = LONG[:length].copy()
    samples[3000:6000] = 0  # where the floor shows
    samples[6000:9000] /= 1000  # and eps
    window = torch.hann_window(1024, dtype=torch.float64)
    power = torch_power(np.pad(samples, 384, "reflect"), 1024, 256, window, center=False)
    bank = audio_utils.mel_filter_bank(513, 80, 0, 8000, 22050, "slaney", "slaney")
    expected = np.log(np.maximum(np.sqrt(power + 1e-9) @ bank, 1e-5))
    assert len(expected) == length // 256
    assert_same(dw.read_input(with_features(HIFIGAN), (samples, 22050)), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("fft", "window", "hop"), [(2048, 1200, 300), (512, 401, 16), (801, 800, 800)]
)
def test_a_mel_spectrogram_of_other_sizes(with_features, fft, window, hop):
    sizes = f"fft_size: {fft}, window_size: {window}, hop: {hop}"
    model = with_features(f"type: mel, sample_rate: 24000, high: null, {sizes}", bins=40)
    power = torch_power(LONG, fft, hop, torch.hann_window(window, dtype=torch.float64))
    corners = audio_utils.mel_to_hertz(
        np.linspace(*audio_utils.hertz_to_mel(np.array([80.0, 12000]), "slaney"), 42), "slaney"
    )
    hz = np.fft.rfftfreq(fft, 1 / 24000)
    bank = [np.interp(hz, c, [0, 2 / (c[2] - c[0]), 0]) for c in sliding_window_view(corners, 3)]
    expected = np.log10(np.sqrt(power) @ np.transpose(bank))
    assert_same(dw.read_input(model, (LONG, 24000)), expected, atol=1e-5)


@pytest.mark.parametrize("length", [100, 8159, 8160, len(LONG)])
def test_speechbrain(with_features, length):
    samples = LONG[:length].copy()
    samples[3000:6000] = 0  # where the floor shows
    window = torch.hamming_window(400, dtype=torch.float64)
    power = torch_power(samples, 400, 160, window, pad_mode="constant")
    centres = audio_utils.mel_to_hertz(np.linspace(0, audio_utils.hertz_to_mel(8000), 82))
    distances = np.abs(40 * np.arange(201)[:, None] - centres[1:-1])
    bank = np.maximum(1 - distances / np.diff(centres)[:-1], 0)
    expected = audio_utils.power_to_db(power @ bank, db_range=80)
    found = dw.read_input(with_features("type: speechbrain"), (samples, 16000))
    assert_same(found, expected - expected.mean(axis=0), atol=1e-4)


@pytest.mark.parametrize("length", [79, 80, 119, 239, 240, 401, 8079, 8080, len(LONG)])
def test_icefall(with_features, length):
    options = knf.FbankOptions()
    options.frame_opts.dither, options.frame_opts.snip_edges = 0, False
    options.mel_opts.num_bins, options.mel_opts.high_freq = 80, -400
    fbank = knf.OnlineFbank(options)
    fbank.accept_waveform(16000, LONG[:length].tolist())
    fbank.input_finished()
    expected = np.reshape([fbank.get_frame(n) for n in range(fbank.num_frames_ready)], (-1, 80))
    assert_same(dw.read_input(with_features("type: icefall"), (LONG[:length], 16000)), expected)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("features", "level"),
    [(SPEECHT5, -10), (HIFIGAN, np.log(1e-5)), ("type: icefall", np.log(2**-23))],
)
def test_silence_gives_the_floor(with_features, features, level):
    assert_allclose(dw.read_input(with_features(features), (np.zeros(4000), 8000)), level, 1e-6)


@pytest.mark.parametrize(
    ("features", "rate", "length"), [(SPEECHT5, 16000, 512), (HIFIGAN, 22050, 384)]
)
def test_audio_must_be_longer_than_its_reflection(with_features, features, rate, length):
    with pytest.raises(
        dw.InputError, match=f"{length} samples .* edges, .* least {length + 1}. Pad"
    ):
        dw.read_input(with_features(features), (SAMPLES[:length], rate))


@pytest.mark.parametrize(
    ("keys", "bins", "words"),
    [
        ("fft_size: 256, window_size: 256", 128, "hold no frequency .* Raise fft_size"),
        ("low: 1001, high: 1002", 1, "from 1001 to 1002 Hz hold no frequency"),
        ("fft_size: 8192", 513, "only 1 to 512"),
    ],
)
def test_too_many_mel_filters(with_features, keys, bins, words):
    with pytest.raises(dw.InputError, match=f"has {bins} bins, .*{words}"):
        dw.read_input(with_features(f"type: mel, {keys}", bins), SPEECH)


@pytest.mark.parametrize("kind", ["mel", "speechbrain", "icefall"])
def test_memory_stays_near_the_size_of_the_result(with_features, kind):
    recipe, samples = (
        with_features(f"type: {kind}").interface.features,
        np.resize(LONG, 300 * 16000),
    )
    tracemalloc.start()
    try:
        size = recipe(samples, 80).nbytes
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < size + (8 << 20) < size + samples.nbytes


def test_the_waveform_without_its_norm(with_features):
    model = with_features("type: waveform, normalize: false", bins=None)
    assert_array_equal(dw.read_input(model, SPEECH), SAMPLES)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("features", "bins", "frames"),
    [
        ("type: kaldi_fbank, subtract_mean: true", 80, {1: 0, 399: 0, 400: 1, 16000: 98}),
        ("type: nemo", 80, {1: 0, 159: 0, 160: 1, 16000: 100}),
        ("type: speechbrain", 80, {1: 1, 159: 1, 160: 2, 16000: 101}),
        ("type: waveform", None, {1: 1, 16000: 16000}),
        ("type: waveform, multiple: 320", None, {1: 320, 320: 320, 321: 640}),
    ],
)
def test_silence_of_any_length_is_normalised_to_zero(with_features, saved, features, bins, frames):
    model = with_features(features, bins)
    for length, count in frames.items():
        found = dw.read_input(model, saved(np.zeros(length)))
        assert len(found) == count
        assert not found.any()


@pytest.mark.filterwarnings("error")
def test_whisper_on_one_silent_sample(saved):
    found = dw.read_input(shipped("whisper-tiny"), saved(np.zeros(1)))
    assert_same(found, np.full((80, 3000), (-10 + 4) / 4))


@pytest.mark.parametrize(
    ("kind", "most"),
    [("kaldi_fbank", 126), ("nemo", 192), ("whisper", 149), ("icefall", 124), ("speechbrain", 88)],
)
def test_the_limits_on_bins(with_features, saved, kind, most):
    clip = saved(SAMPLES[:1600])
    for bins in range(1, most + 1):
        model = with_features(f"type: {kind}", bins)
        assert model.interface.features.ops(bins).log_mel.bank.bins == bins
    assert dw.read_input(model, clip).shape[1] == most
    with pytest.raises(dw.InputError, match=f"has {most + 1} bins, .* hold no frequency"):
        dw.read_input(with_features(f"type: {kind}", most + 1), clip)


@pytest.mark.parametrize(
    ("features", "words"),
    [
        ("window: povey", "features needs a type"),
        ("type: kaldi", "Did you mean 'kaldi_fbank'"),
        ("type: kaldi_fbank, window: hann", "Did you mean 'hanning'"),
        ("type: whisper, multiple: 2", "unknown key 'multiple'"),
        ("type: waveform, hop: 160", "unknown key 'hop'"),
        ("type: whisper, chunk_size: 30", "chunk_size is 30, .* Give it in samples"),
        ("type: whisper, eps: 1.0e-9", "eps goes under the root of power: 1"),
        ("type: nemo, power: 3", "power must be an integer from 1 to 2"),
        ("type: nemo, scale: -1", "scale must be a number from 0.001"),
        ("type: nemo, mel_scale: slany", "Did you mean 'slaney'"),
        ("type: nemo, normalize: NA", "normalize must be true or false"),
        ("type: waveform, sample_rate: 0", "sample_rate must be .* 1000 to 192000, not 0. .* Hz"),
        ("type: waveform, sample_rate: 22.05", "sample_rate must be an integer"),
        ("type: mel, sample_rate: 1000000", "sample_rate must be .* to 192000"),
        ("type: icefall, sample_rate: 8000", "sample_rate is 8000, .* for 16000 Hz. Remove .* hop"),
        ("type: waveform, multiple: 0", "multiple must be .* 1 to 65536"),
        ("type: waveform, multiple: true", "multiple must be an integer"),
        ("type: waveform, multiple: 2000000000", "multiple must be .* 1 to 65536"),
        ("type: mel, fft_size: 1048576", "fft_size must be .* to 8192"),
        ("type: mel, fft_size: 512", "window_size is 1024, over the fft_size of 512. Lower"),
        ("type: mel, hop: 1025", "hop is 1025, so the window_size of 1024 would skip"),
        ("type: mel, hop: 31", "hop is 31, under the limit of 32"),
        ("type: mel, sample_rate: 8000", "high is 7600 Hz, over half .* 4000. .* null"),
        ("type: mel, low: 8000, high: null", "low is 8000 Hz, but high is only 8000"),
        ("type: mel, low: -1", "low must be a number from 0"),
        ("type: mel, high: 1e999", "high must be a number from 0"),
        ("type: mel, floor: 0", "floor is 0, so the log of silence"),
        ("type: mel, eps: -1.0e-9", "eps must be a number from 0 to 1"),
        ("type: mel, edges: center", "Did you mean 'centered'"),
        ("type: mel, log: log2", "The choices are: log10, ln"),
    ],
)
def test_a_bad_recipe_is_refused_with_its_line(with_features, features, words):
    with pytest.raises(dw.InputError, match=f"line 2: .*{words}"):
        with_features(features)
