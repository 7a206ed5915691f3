"""Each backend's features against upstream's formulas, with upstream's filters, in float64."""

from functools import partial

import numpy as np
import pytest
import soxr
import torch
import transformers
from torch.nn import functional
from transformers.audio_utils import mel_filter_bank

import dnnwrap as dw
from tests.audio import SPEECH, model_with
from tests.recordings import speech


@pytest.fixture(scope="module")
def torchaudio(import_or_skip):
    return import_or_skip("torchaudio")


def kaldi(x, gain=32768, **options):
    from torchaudio.compliance import kaldi

    return kaldi.fbank(x[None] * gain, **{"num_mel_bins": 80, **options})


def power(x, size, hop, window, **options):
    spectrum = torch.stft(x, size, hop, len(window), window.to(x), return_complex=True, **options)
    return spectrum.abs().square().T


def slaney(x, frequencies, bins, low, high, rate):
    return torch.tensor(mel_filter_bank(frequencies, bins, low, high, rate, "slaney", "slaney")).to(
        x
    )


def hann(size, periodic=True):
    return torch.hann_window(size, periodic, dtype=torch.float64)


def nemo(x):
    emphasized = torch.cat([x[:1], x[1:] - 0.97 * x[:-1]])
    frames = power(emphasized, 512, 160, hann(400, False), pad_mode="constant")[: len(x) // 160]
    levels = (frames @ slaney(x, 257, 80, 0, 8000, 16000) + 2**-24).log()
    return (levels - levels.mean(0)) / (levels.std(0) + 1e-5)


def whisper(x):
    bank = torch.tensor(transformers.WhisperFeatureExtractor(128).mel_filters).to(x)
    frames = power(functional.pad(x, (0, 480_000 - len(x))), 400, 160, hann(400))[:-1]
    levels = (frames @ bank).clamp(min=1e-10).log10()
    return (torch.maximum(levels, levels.max() - 8).T + 4) / 4


def speechbrain(x):
    hz = 700 * (10 ** (torch.linspace(0, np.log10(1 + 8000 / 700), 82, dtype=x.dtype)) - 1)
    slopes = (torch.linspace(0, 8000, 201, dtype=x.dtype)[:, None] - hz[1:-1]) / hz.diff()[:-1]
    window = torch.hamming_window(400, dtype=torch.float64)
    mels = power(x, 400, 160, window, pad_mode="constant") @ (1 - slopes.abs()).clamp(min=0)
    levels = 10 * mels.clamp(min=1e-10).log10()
    levels = torch.maximum(levels, levels.max() - 80)
    return levels - levels.mean(0)


def speecht5(x):
    mels = power(x, 1024, 256, hann(1024)).sqrt() @ slaney(x, 513, 80, 80, 7600, 16000)
    return mels.clamp(min=1e-10).log10()


def hifigan(x):
    padded = functional.pad(x[None], (384, 384), "reflect")[0]
    magnitudes = (power(padded, 1024, 256, hann(1024), center=False) + 1e-9).sqrt()
    return (magnitudes @ slaney(x, 513, 80, 0, 8000, 22050)).clamp(min=1e-5).log()


UPSTREAM = {
    "wenet-conv2d4": kaldi,
    "wespeaker-resnet34": partial(kaldi, window_type="hamming", subtract_mean=True),
    "zipformer": partial(kaldi, gain=1, snip_edges=False, high_freq=-400),
    "nemo-dw-striding": nemo,
    "whisper-large-v3": whisper,
    "ecapa-tdnn": speechbrain,
    "hifigan": speecht5,
    "hifigan-v1": hifigan,
    "wav2vec2-base": lambda x: (x - x.mean()) / (x.var(correction=0) + 1e-7).sqrt(),
}


def errors(model, upstream, samples):
    """The largest of ours, and of upstream's own in float32."""
    x = torch.from_numpy(samples)
    [found], exact = model.features()([x]), upstream(x.double())
    assert found.shape == exact.shape
    return [float((each - exact).abs().max()) for each in (found, upstream(x))]


@pytest.mark.parametrize("name", UPSTREAM)
def test_a_shipped_recipe(torchaudio, runtime, name):
    model = dw.load(name, "random", "bfloat16", runtime)
    assert errors(model, UPSTREAM[name], SPEECH)[0] < 2e-3
    # With no noise floor, float32's own rounding shows in the weakest bins.
    ours, theirs = errors(model, UPSTREAM[name], speech().astype(np.float32))
    assert ours < max(2e-3, 2 * theirs)


def test_kaldi_at_8_khz(torchaudio, runtime, tmp_path):
    sizes = "sample_rate: 8000, window_size: 200, hop: 80, fft_size: 256"
    features = f"type: kaldi_fbank, {sizes}, window: hamming, preemphasis: 0.9, remove_dc: false"
    options = {"sample_frequency": 8000, "num_mel_bins": 40, "window_type": "hamming"}
    upstream = partial(kaldi, preemphasis_coefficient=0.9, remove_dc_offset=False, **options)
    assert errors(model_with(tmp_path, features, 40, runtime=runtime), upstream, SPEECH)[0] < 2e-3


def test_torchaudios_mel_spectrogram_in_decibels(torchaudio, runtime, tmp_path):
    sizes = "fft_size: 600, window_size: 441, hop: 147, low: 0, high: null"
    features = f"type: mel, {sizes}, power: 2, mel_scale: htk, log: db, dynamic_range: 60"
    mels = torchaudio.transforms.MelSpectrogram(16000, 600, 441, 147, n_mels=64)
    decibels = torchaudio.transforms.AmplitudeToDB(top_db=60)
    model = model_with(tmp_path, features, 64, runtime=runtime)
    assert errors(model, lambda x: decibels(mels.to(x.dtype)(x)).T, SPEECH)[0] < 2e-3


@pytest.mark.parametrize("rate", [8000, 11025, 22050, 44100, 48000])
def test_resampling_as_torchaudio_does(torchaudio, runtime, tmp_path, rate):
    features = "type: waveform, normalize: false, resampler: torchaudio"
    clip = torch.from_numpy(soxr.resample(SPEECH, 16000, rate))
    items = [clip, clip[:1001], clip[5000:5003]]
    model = model_with(tmp_path, features, runtime=runtime).features(rate)
    for found, samples in zip(model(items), items, strict=True):
        wanted = torchaudio.functional.resample(samples.double(), rate, 16000)
        assert found.shape == wanted.shape
        assert (found - wanted).norm() < 1e-5 * wanted.norm()
