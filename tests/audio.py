"""Small models with features, and the checks that every backend must pass on them."""

from pathlib import Path

import numpy as np
import soundfile
from numpy.testing import assert_allclose

import dnnwrap as dw

_CLIP = soundfile.read(Path(__file__).parents[1] / "examples" / "speech.wav", dtype="float32")[0]
# The clip is synthetic, with bins 100 dB under their frame's peak. A recording has a noise floor.
SPEECH = _CLIP + np.random.default_rng(0).normal(0, 0.003, len(_CLIP)).astype(np.float32)
ATOL = 2e-3

HIFIGAN = (
    "type: mel, sample_rate: 22050, low: 0, high: 8000, edges: hifigan, log: ln, floor: 1.0e-5, "
    "eps: 1.0e-9"
)
STREAMED = ["type: kaldi_fbank", "type: nemo, normalize: false", "type: icefall", HIFIGAN]
WITH_STATS = [
    "type: kaldi_fbank, window: hamming, subtract_mean: true",
    "type: nemo",
    "type: whisper, chunk_size: 4800",
    "type: speechbrain",
    "type: waveform, multiple: 7",
]


def model_with(folder, features, bins=80, axes="time, channels", layers=None, **options):
    """A small model that takes these features."""
    sized = next((name for name in ("channels", "freq") if name in axes), None)
    source = "[time]" if "waveform" in features else f"[{axes}], {sized}: {bins}"
    layers = layers or "[{type: conv1d, name: conv, out_channels: 8, kernel_size: 3, padding: 1}]"
    (folder / "model.yaml").write_text(
        f"format: 1\nfeatures: {{{features}}}\ninput: {{axes: {source}}}\nlayers: {layers}"
    )
    return dw.load(folder / "model.yaml", "random", **options)


def clips(lengths):
    return [np.resize(SPEECH[3000 + 1000 * index :], n) for index, n in enumerate(lengths)]


def padded(items, filling=np.nan):
    batch = np.full((len(items), max(map(len, items)) + 500), filling, items[0].dtype)
    for row, item in zip(batch, items, strict=True):
        row[: len(item)] = item
    return batch


def as_int16(samples):
    return np.round(samples * 32768).clip(-32768, 32767).astype(np.int16)


def expected(model, samples, rate=None):
    """By the path that tests/upstream holds to each toolkit's code. Too little audio has none."""
    try:
        return dw.read_input(model, (samples, rate or model.interface.sample_rate))
    except dw.InputError:
        return None


def assert_features(found, wanted, atol=ATOL):
    assert found.dtype == np.float32
    if wanted is None:
        assert not found.size
    else:
        assert found.shape == wanted.shape
        assert_allclose(found, wanted, rtol=0, atol=atol)


def check_batches(model, lengths, rate=None):
    """As a list, as a padded batch and as a dense one, in floats and in int16."""
    features, items = model.features(rate), clips(lengths)
    wanted = [expected(model, each, rate) for each in items]
    for found, own in zip(features(items), wanted, strict=True):
        assert_features(found, own)
    batch, counts = features(padded(items), lengths)
    for found, count, own in zip(batch, counts, wanted, strict=True):
        assert_features(found[:count], own)
        assert not found[count:].any()
    dense = as_int16(np.stack(clips([max(lengths)] * 3)))
    for found, samples in zip(features(dense), dense, strict=True):
        assert_features(found, expected(model, samples, rate))


def check_resampled_chunks(folder, rate, resampler, runtime):
    """Against the whole item resampled first, with ends on each side of a cut."""
    waveform, model = (
        model_with(folder, f"{features}, resampler: {resampler}", runtime=runtime)
        for features in ("type: waveform, normalize: false", "type: whisper, chunk_size: 4800")
    )
    size = 4800 * rate // 16000
    items = clips([2 * size + 700, size + 40, size + 2, size + 1, size, size - 1, 50])
    wanted = [expected(model, each) for each in waveform.features(rate)(items)]
    batch, counts = model.features(rate)(padded(items), [*map(len, items)])
    for found, count, own, samples in zip(batch, counts, wanted, items, strict=True):
        assert_features(found[:count], own)
        assert not found[count:].any()
        assert_features(model.features(rate)(padded([samples] * 2)[:, : len(samples)])[1], own)


def streamed(model, samples, sizes):
    stream, parts, at = model.stream(), [], 0
    while at < len(samples):
        for size in sizes:
            parts.append(stream.push(samples[at : at + size]))
            at += size
    return np.concatenate([*parts, stream.flush()])
