"""The audio kernels, alone and with the launches around them."""

import numpy as np
import pytest

import dnnwrap as dw
from dnnwrap.backends.cuda.kernels import provider
from tests import audio
from tests.audio import STREAMED, WITH_STATS, assert_features, clips, expected, model_with
from tests.reference import assert_close, f64


@pytest.fixture
def runtime(gpu):
    with dw.Runtime("cuda", providers=["kernels"], tune="heuristic") as own:
        yield own


def on_host(array):
    return array.get() if hasattr(array, "get") else np.asarray(array)


@pytest.mark.parametrize("features", STREAMED + WITH_STATS)
def test_each_recipe(runtime, tmp_path, features):
    model = model_with(tmp_path, features, runtime=runtime)
    audio.check_batches(model, [9000, 0, 1, 80, 201, 400, 513, 2561])
    if features in STREAMED:
        [samples] = clips([4000])
        assert_features(
            audio.streamed(model.features(), samples, [1, 900]), expected(model, samples)
        )


@pytest.mark.parametrize(
    ("fft", "window", "hop", "bins"),
    [
        (2048, 1200, 300, 100),
        (420, 333, 77, 23),
        (450, 449, 160, 10),  # two odd radices
        (60, 50, 20, 3),  # an odd radix last
        (36, 36, 2, 1),
        (303, 300, 300, 6),
        (8192, 8192, 999, 512),
    ],
)
def test_other_sizes(runtime, tmp_path, fft, window, hop, bins):
    sizes = f"fft_size: {fft}, window_size: {window}, hop: {hop}"
    features = f"type: kaldi_fbank, window: hamming, edges: centered, padding_mode: zeros, {sizes}"
    model, items = model_with(tmp_path, features, bins, runtime=runtime), clips([20 * hop, 5])
    for found, samples in zip(model.features()(items), items, strict=True):
        assert_features(found, expected(model, samples))


@pytest.mark.parametrize(
    ("rate", "resampler"),
    [(8000, "soxr"), (44100, "torchaudio"), (16001, "torchaudio"), (192000, "soxr")],
)
def test_resampling(runtime, tmp_path, rate, resampler):
    features = f"type: waveform, normalize: false, resampler: {resampler}"
    on_cpu, model = (
        model_with(tmp_path, features, **where).features(rate)
        for where in ({"device": "cpu"}, {"runtime": runtime})
    )
    items = clips([rate // 3, 0, 30])
    for found, wanted in zip(model(items), on_cpu(items), strict=True):
        assert_close(found, f64(wanted))
    assert_close(audio.streamed(model, items[0], [rate // 7]), f64(on_cpu(items)[0]))


def test_resampling_reads_across_chunks(runtime, on_gpu, tmp_path):
    audio.check_resampled_chunks(tmp_path, 44100, "soxr", runtime)
    model = model_with(tmp_path, "type: whisper, chunk_size: 4800", runtime=runtime).features(44100)
    batch = np.stack(clips([3000] * 2))
    wanted, given = model(list(batch)), on_gpu(batch)
    for _ in range(3):  # the last takes the fast path
        assert_features(on_host(model(given)), np.stack(wanted))


@pytest.mark.parametrize("is_fused", [True, False])
@pytest.mark.parametrize(
    ("features", "rate", "dtype"),
    [("type: kaldi_fbank", None, "float16"), ("type: whisper, chunk_size: 9600", 8000, "bfloat16")],
)
def test_before_a_model(gpu, forced, monkeypatch, tmp_path, features, rate, dtype, is_fused):
    if not is_fused:
        offers = provider.offers
        monkeypatch.setattr(provider, "offers", lambda p, on: offers(p, on) * (len(p) == 1))
    layers = (
        "[{type: normalize, name: cmvn}, "
        "{type: conv2d, name: conv, out_channels: 3, kernel_size: 3, padding: 1}]"
    )
    items = clips([5000, 0, 400, 2000])

    def run(runtime):
        options = {"dtype": dtype, "runtime": runtime}
        return model_with(tmp_path, features, 20, "time, freq", layers, **options).from_audio(rate)(
            items
        )

    with dw.Runtime("cuda", providers=["kernels"], tune="heuristic") as runtime:
        for found, wanted in zip(run(runtime), run(dw.Runtime("cpu")), strict=True):
            assert_close(found, f64(wanted), dtype)
        steps = forced.fused(runtime, "log_mel") | forced.fused(runtime, "apply_stats")
    assert any(each.endswith("normalize, cast, fill gaps") for each in steps) == is_fused


@pytest.mark.parametrize("features", ["type: speechbrain", "type: nemo", "type: waveform"])
def test_statistics_of_an_item_in_windows(gpu, tmp_path, features):
    items = clips([40000])

    def run(runtime):
        return model_with(tmp_path, features, runtime=runtime).features()(items)[0]

    limit = "20KiB"
    with dw.Runtime("cuda", providers=["kernels"], tune="heuristic", arena_limit=limit) as runtime:
        assert_features(run(runtime), run(dw.Runtime("cpu")))
        assert runtime.stats().plan_hits > 10


@pytest.mark.parametrize("features", ["type: icefall", "type: speechbrain"])
def test_nan_on_the_gpu_stays_in_its_item(runtime, on_gpu, tmp_path, features):
    model, batch = model_with(tmp_path, features, runtime=runtime), np.stack(clips([1600] * 3))
    batch[1, -1] = np.nan
    y = on_host(model.features()(on_gpu(batch)))
    assert np.isnan(y[1, -1]).all()
    for index in (0, 2):
        assert_features(y[index], expected(model, batch[index]))
