"""Models that take samples. tests/upstream holds `read_input` to each toolkit's own features."""

import copy
import pickle

import numpy as np
import pytest
import soxr
from numpy.testing import assert_allclose, assert_array_equal

import dnnwrap as dw
from tests import audio
from tests.audio import SPEECH, STREAMED, WITH_STATS, assert_features, clips, expected, model_with
from tests.conformance.test_lengths import least_arena
from tests.networks import NARROW
from tests.reference import assert_close, f64

LENGTHS = [9000, 0, 1, 79, 201, 399, 400, 513, 4800, 4801]
WITH_FEATURES = [
    each.name
    for each in dw.list_models()
    if each.name not in ("dac-decoder", "mimi-decoder", "resnet18")
    if not each.name.startswith(("conformer", "whisper")) or each.name == "whisper-tiny"
]


@pytest.mark.parametrize("features", STREAMED + WITH_STATS)
def test_each_item_gets_its_own_features(runtime, tmp_path, features):
    audio.check_batches(model_with(tmp_path, features, runtime=runtime), LENGTHS)


@pytest.mark.parametrize("rate", [8000, 44100])
@pytest.mark.parametrize("features", ["type: icefall", "type: nemo", "type: whisper"])
def test_another_rate_gives_the_features_of_the_resampled_item(runtime, tmp_path, features, rate):
    waveform = model_with(tmp_path, "type: waveform, normalize: false", runtime=runtime)
    model, items = model_with(tmp_path, features, runtime=runtime), clips([9000, 1000])
    resampled = model.features()(waveform.features(rate)(items))
    for found, wanted in zip(model.features(rate)(items), resampled, strict=True):
        assert_features(found, wanted)


@pytest.mark.parametrize("rate", [8000, 11025, 16001, 22050, 44100, 48000, 192000])
def test_resampling_has_soxrs_band_and_length(runtime, tmp_path, rate):
    model = model_with(tmp_path, "type: waveform, normalize: false", runtime=runtime)
    clip = soxr.resample(SPEECH[:20000], 16000, rate)
    items = [clip, clip[:1001], clip[:1002], clip[:1003]]
    for found, samples in zip(model.features(rate)(items), items, strict=True):
        wanted = soxr.resample(samples, rate, 16000)
        assert found.shape == wanted.shape
        assert np.linalg.norm(found - wanted) < 1e-3 * np.linalg.norm(wanted)
    if rate > 17000:
        tone = np.sin(2 * np.pi * 8050 / rate * np.arange(rate // 4)).astype(np.float32)
        assert abs(model.features(rate)([tone])[0][500:-500]).max() < 1e-5


@pytest.mark.parametrize(
    ("rate", "resampler"), [(None, "soxr"), (8000, "soxr"), (44100, "torchaudio")]
)
@pytest.mark.parametrize("features", [*STREAMED, "type: waveform, normalize: false, multiple: 7"])
def test_a_stream_gives_the_whole_items_features(runtime, tmp_path, features, rate, resampler):
    model = model_with(tmp_path, f"{features}, resampler: {resampler}", runtime=runtime)
    model, samples = model.features(rate), audio.as_int16(clips([12000])[0])
    for length, sizes in ((12000, [0, 1, 159, 700, 3000]), (900, [250]), (150, [100])):
        [whole] = model([samples[:length]])
        assert_close(audio.streamed(model, samples[:length], sizes), f64(whole))


@pytest.mark.parametrize("rate", [8000, 44100])
def test_a_stream_is_resampled_to_the_very_same_samples(runtime, tmp_path, rate):
    """Since their rounding is all that log mel bins see in a band that upsampling left empty."""
    model = model_with(tmp_path, "type: waveform, normalize: false", runtime=runtime).features(rate)
    [samples] = clips([12000])
    assert_array_equal(audio.streamed(model, samples, [1, 159, 700, 3000]), model([samples])[0])


@pytest.mark.parametrize("rate", [None, 44100])
@pytest.mark.parametrize("features", STREAMED + WITH_STATS)
def test_a_long_item_runs_in_windows(device, runtime, tmp_path, features, rate):
    items = clips([60_000, 700])

    def run(own):
        return model_with(tmp_path, features, runtime=own).from_audio(rate)(items)

    limit = 2 * dw.Runtime(arena_limit=least_arena("cpu", run)).settings.arena_limit
    with dw.Runtime(device, arena_limit=limit) as small:
        for found, whole in zip(run(small), run(runtime), strict=True):
            assert_close(found, f64(whole))
        assert small.stats().plan_hits > 1


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("name", WITH_FEATURES)
def test_a_shipped_model_from_audio_is_that_model_on_its_features(runtime, name, dtype):
    # With random weights, the whole DAC magnifies float16's rounding past the tolerance.
    params = NARROW[name] if (name, dtype) == ("dac-encoder", "float16") else None
    model, items = dw.load(name, "random", dtype, runtime, params=params), clips([2400, 1900])
    features = [expected(model, each) for each in items]
    for found, wanted in zip(model.features()(items), features, strict=True):
        assert_features(found, wanted)
    for found, wanted in zip(
        model.from_audio()(items), model(model.features()(items)), strict=True
    ):
        assert found.dtype == model.dtype
        assert_close(found, f64(wanted), dtype)


def test_features_are_normalized_before_they_are_rounded(runtime, tmp_path):
    layers = "[{type: normalize, name: cmvn}]"
    model = model_with(tmp_path, "type: kaldi_fbank", layers=layers, dtype="bf16", runtime=runtime)
    [samples] = clips([400])
    model.load_state_dict(
        {"cmvn.mean": expected(model, samples)[0] - 0.25, "cmvn.istd": np.ones(80)}
    )
    # bfloat16 has steps of 0.125 at such levels.
    assert_allclose(f64(model.from_audio()([samples])[0]), 0.25, atol=4e-3)


def test_whispers_chunks_run_alone_and_are_joined(runtime):
    model, samples = dw.load("whisper-tiny", "random", runtime=runtime), clips([500_000])[0]
    samples[480_000:] /= 50  # so a floor taken from the first chunk would show in the second
    chunks = np.stack(np.hsplit(expected(model, samples), 2))
    y, lengths = model.from_audio()(audio.padded([samples, samples[:9], samples]), [500_000, 9, 0])
    assert (y.shape, lengths) == ((3, 3000, 384), [3000, 1500, 0])
    assert_close(y[0], f64(np.concatenate(model(chunks))))
    assert not y[1, 1500:].any()
    assert not y[2].any()
    assert_features(model.features()(np.stack([samples] * 2))[1], np.hstack(chunks))


@pytest.mark.parametrize(
    ("rate", "resampler"), [(8000, "soxr"), (44100, "soxr"), (48000, "torchaudio")]
)
def test_chunks_are_cut_from_the_resampled_item(runtime, tmp_path, rate, resampler):
    audio.check_resampled_chunks(tmp_path, rate, resampler, runtime)


def test_chunks_of_a_model_that_pools_are_not_joined(runtime, tmp_path):
    features, layers = "type: whisper, chunk_size: 4800", "[{type: mean_pool}]"
    model = model_with(tmp_path, features, layers=layers, runtime=runtime)
    y, lengths = model.from_audio()(np.stack(clips([4800] * 2)), [100, 0])
    assert_allclose(y[0], expected(model, clips([100])[0]).mean(axis=0), atol=1e-4)
    assert lengths == [1, 0]
    with pytest.raises(dw.InputError, match=r"4801 samples, .* one vector for a chunk of 4800"):
        model.from_audio()(clips([4801]))


@pytest.mark.parametrize("features", STREAMED + WITH_STATS)
def test_silence_a_constant_and_a_square_wave_are_finite(runtime, tmp_path, features):
    square = np.where(np.arange(4000) // 20 % 2, 32767, -32768)
    batch = np.stack([np.zeros(4000), np.full(4000, -32768), square]).astype(np.int16)
    for rate in (None, 8000):
        model = model_with(tmp_path, features, dtype="float16", runtime=runtime)
        assert np.isfinite(model.from_audio(rate)(batch)).all()


def test_any_float_dtype_and_strides_and_out(runtime, tmp_path):
    model = model_with(tmp_path, "type: icefall", axes="channels, time", runtime=runtime)
    stereo = np.stack(clips([2000] * 2), axis=1)
    items = [stereo[:, 1], stereo[::-1, 0], f64(stereo[:, 0]), stereo[:, 0].astype(np.float16)]
    for found, samples in zip(model.features()(items), items, strict=True):
        assert_features(found, expected(model, samples))
    out = np.empty((2, 80, 13), np.float32)
    assert model.features()(stereo.T, out=out) is out
    assert_features(out[1], expected(model, stereo[:, 1]))


def test_many_short_items(runtime, tmp_path):
    model = model_with(tmp_path, "type: kaldi_fbank", bins=4, runtime=runtime)
    batch = np.resize(SPEECH[8000:], (1500, 401))
    found = model.features()(batch)
    for index in (0, 1023, 1024, 1499):
        assert_features(found[index], expected(model, batch[index]))


def test_it_shares_the_models_weights(runtime, tmp_path):
    model, items = model_with(tmp_path, "type: nemo", runtime=runtime), clips([2000])
    from_audio = model.from_audio(16000)
    assert from_audio is model.from_audio() is from_audio.from_audio()
    [before] = from_audio(items)
    model.load_state_dict({key: 2 * value for key, value in model.state_dict().items()})
    assert_close(from_audio(items)[0], 2 * f64(before))
    assert not model.features().state_dict()


@pytest.mark.parametrize("make", [dw.Model.from_audio, dw.Model.features])
def test_pickles_and_copies(runtime, tmp_path, make):
    model = make(model_with(tmp_path, "type: nemo, hop: 200", runtime=runtime), 8000)
    [wanted] = model(clips([2000]))
    for other in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        assert_close(other(clips([2000]))[0], f64(wanted))
    assert b"AudioModel" in pickle.dumps(model)  # which a release without them refuses


@pytest.mark.parametrize("features", ["type: icefall", "type: whisper, chunk_size: 4800"])
def test_warmup_and_the_audit_cover_every_call(device, tmp_path, features):
    with dw.Runtime(device, tune="heuristic", cache_dir=tmp_path) as own:
        model = model_with(tmp_path, features, runtime=own)
        from_audio = model.from_audio(8000)
        from_audio.warmup(3, 6000)
        warm = own.stats()
        for lengths in ([6000] * 3, [100], [2401, 5000]):
            from_audio(clips(lengths))
        assert (own.stats().plan_misses, own.stats().arena_bytes) == (
            warm.plan_misses,
            warm.arena_bytes,
        )
        profile = "cpu" if device == "cpu" else None
        report = dw.audit(model, (1, 3), (100, 6000), profile=profile, sample_rate=8000)
        assert report.warm_arena_bytes >= warm.arena_bytes
        assert report.worst.input_bytes == 3 * 6000 * 4
        assert any("log mel" in step.fused for step in dw.explain(from_audio, 2, 3000).steps)


def test_run_gives_what_from_audio_gives(runtime):
    model, samples = dw.load("wenet-conv2d4", "random", runtime=runtime), clips([9000])[0]
    [wanted] = model.from_audio(22050)([samples])
    assert_close(dw.run(model, (samples, 22050)), f64(wanted))
    assert_array_equal(dw.run(model.from_audio(22050), (samples, 22050)), wanted)
    assert_array_equal(dw.read_input(model.from_audio(22050), (samples, 22050)), samples)
    assert_features(dw.run(model.features(), (samples, 16000)), expected(model, samples))
