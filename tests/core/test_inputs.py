"""Audio and .npy files as a model's input."""

import numpy as np
import pytest
import soundfile

import dnnwrap as dw


@pytest.fixture(scope="module")
def wenet():
    return dw.load("wenet-conv2d4", "random", device="cpu")


def write_half_a_flac(path):
    soundfile.write(path, tone(64000), 16000)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def tone(rate):
    return 0.5 * np.sin(2 * np.pi * 1000 * np.arange(rate) / rate)


@pytest.mark.parametrize(
    ("name", "rate", "channels", "subtype"),
    [
        ("a.wav", 16000, 1, "PCM_16"),
        ("a.wav", 8000, 1, "FLOAT"),
        ("a.flac", 44100, 2, "PCM_24"),
        ("a.aiff", 22050, 3, "PCM_16"),
        ("a.ogg", 48000, 1, "VORBIS"),
    ],
)
def test_any_rate_channels_and_format_give_the_same_features(
    wenet, tmp_path, name, rate, channels, subtype
):
    soundfile.write(tmp_path / "plain.wav", tone(16000), 16000)
    gains = 1 + np.linspace(-0.5, 0.5, channels) * (channels > 1)  # their mean is one
    soundfile.write(tmp_path / name, np.outer(tone(rate), gains), rate, subtype)
    plain, found = (dw.read_input(wenet, tmp_path / each) for each in ("plain.wav", name))
    assert found.shape == (98, 80)  # 1 + (16000 - 400) // 160
    # 1000 Hz is 1000 mel, and bin 27 is centred on 31.7 + 28 * 34.67 = 1003.
    assert (found.argmax(axis=1) == 27).all()
    np.testing.assert_allclose(found[5:-5, 27], plain[5:-5, 27], atol=0.1)


@pytest.mark.parametrize("dtype", ["<f4", ">f4", "<f8", "<f2"])
@pytest.mark.parametrize("order", "CF")
def test_npy_files_of_any_float_type_and_order(wenet, tmp_path, dtype, order):
    x = np.random.default_rng(0).integers(-8, 8, (11, 80)).astype(np.float32)
    np.save(tmp_path / "x.npy", x.astype(dtype, order=order))
    np.testing.assert_allclose(
        wenet(dw.read_input(wenet, tmp_path / "x.npy")[None]), wenet(x[None]), atol=1e-4
    )


@pytest.mark.parametrize(
    ("name", "write", "words"),
    [
        ("absent.wav", lambda path: None, "No such file"),
        ("text.wav", lambda path: path.write_text("hello"), "nor audio that libsndfile reads"),
        ("empty.wav", lambda path: soundfile.write(path, [], 16000), "holds no samples"),
        ("cut.flac", write_half_a_flac, "cut short or damaged"),
        ("header.npy", lambda path: path.write_bytes(b"\x93NUMPY\1\0\2\0{\n"), "not a sound"),
        ("batch.npy", lambda path: np.save(path, np.ones((1, 80, 9))), "without a batch axis"),
        ("objects.npy", lambda path: np.save(path, np.array([{}])), "not a sound .npy file"),
    ],
)
def test_a_bad_file_is_named(tmp_path, name, write, words):
    write(tmp_path / name)
    with pytest.raises(dw.InputError, match=f"{name}: .*{words}"):
        dw.read_input(dw.load("whisper-tiny", "random", device="cpu"), tmp_path / name)
