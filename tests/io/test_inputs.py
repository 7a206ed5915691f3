"""Audio and .npy files as a model's input."""

import io

import numpy as np
import pytest
import soundfile

import dnnwrap as dw
from tests.checkpoint_files import npy_claiming
from tests.recordings import samples_of


@pytest.fixture(scope="module")
def wenet():
    return dw.load("wenet-conv2d4", "random", device="cpu")


def write_half_a_flac(path):
    soundfile.write(path, tone(64000), 16000)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def encoded(kind):
    content = io.BytesIO()
    soundfile.write(content, tone(16000), 16000, format=kind)
    return content.getvalue()


def patched(kind, offset, patch):
    """What writes a second of audio with other bytes in its header."""
    whole = encoded(kind)
    return lambda path: path.write_bytes(whole[:offset] + patch + whole[offset + len(patch) :])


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
    gains = np.linspace(1, 0.5, channels)  # WeNet takes the first
    soundfile.write(tmp_path / name, np.outer(tone(rate), gains), rate, subtype)
    plain, found = (dw.read_input(wenet, tmp_path / each) for each in ("plain.wav", name))
    assert found.shape == (98, 80)  # 1 + (16000 - 400) // 160
    # 1000 Hz is 1000 mel, and bin 27 is centred on 31.7 + 28 * 34.67 = 1003.
    assert (found.argmax(axis=1) == 27).all()
    np.testing.assert_allclose(found[5:-5, 27], plain[5:-5, 27], atol=0.1)


@pytest.mark.parametrize("rate", [8000, 16000, 44100])
@pytest.mark.parametrize(
    ("subtype", "tolerance"), [("PCM_16", 1e-4), ("PCM_24", 1e-5), ("FLOAT", 1e-5)]
)
def test_stereo_at_any_rate_gives_the_signal_sampled_at_16_khz(tmp_path, rate, subtype, tolerance):
    def sine(hertz, rate):
        return 0.3 * np.sin(2 * np.pi * hertz * np.arange(rate) / rate)

    # 12 kHz cannot be kept, and must not fold down to 4 kHz.
    right = sine(2500, rate) + sine(12000, rate) * (rate > 24000)
    soundfile.write(tmp_path / "café 1.wav", np.stack([sine(440, rate), right], 1), rate, subtype)
    model = dw.load("wav2vec2-base", "random", params={"normalize": False, "width": 4})
    found = dw.read_input(model, tmp_path / "café 1.wav")
    expected = (sine(440, 16000) + sine(2500, 16000)) / 2
    np.testing.assert_allclose(found[400:-400], expected[400:-400], atol=tolerance)


@pytest.mark.parametrize("claimed", [0xFFFF_FFFF, 0x7FFF_F000, 32044], ids=["ffmpeg", "sox", "44"])
def test_a_wav_whose_writer_could_not_know_its_length(wenet, tmp_path, claimed):
    (tmp_path / "plain.wav").write_bytes(encoded("WAV"))
    patched("WAV", 40, claimed.to_bytes(4, "little"))(tmp_path / "piped.wav")
    np.testing.assert_array_equal(
        *(dw.run(wenet, tmp_path / f"{n}.wav") for n in ("plain", "piped"))
    )


@pytest.mark.parametrize("kind", ["NIST", "AU", "W64", "RF64"])
def test_other_uncompressed_files_that_are_cut_short(kind):
    assert len(samples_of(encoded(kind))) == 16000
    with pytest.raises(dw.InputError, match="cut short: its header gives"):
        samples_of(encoded(kind)[:9000])


@pytest.mark.parametrize("dtype", ["<f4", ">f4", "<f8", ">f8", "<f2"])
@pytest.mark.parametrize("order", "CF")
def test_npy_files_of_any_float_type_and_order(wenet, tmp_path, dtype, order):
    x = np.random.default_rng(0).integers(-8, 8, (11, 80)).astype(np.float32)
    np.save(tmp_path / "x.npy", x.astype(dtype, order=order))
    item = dw.read_input(wenet, tmp_path / "x.npy")
    assert item.dtype.isnative  # or PyTorch would refuse it
    np.testing.assert_allclose(wenet(item[None]), wenet(x[None]), atol=1e-4)


@pytest.mark.parametrize(
    ("name", "write", "words"),
    [
        ("absent.wav", lambda path: None, "No such file"),
        ("text.wav", lambda path: path.write_text("hello"), "nor audio that FFmpeg reads"),
        ("list.txt", lambda path: path.write_text("u a.wav"), "ends in .scp, .jsonl"),
        ("empty.wav", lambda path: soundfile.write(path, [], 16000), "holds no samples"),
        ("cut.flac", write_half_a_flac, "cut short or damaged"),
        ("cut.wav", lambda path: path.write_bytes(encoded("WAV")[:9044]), "32000 bytes.*9000"),
        ("cut.aiff", lambda path: path.write_bytes(encoded("AIFF")[:9000]), "cut short"),
        ("long.flac", patched("FLAC", 21, b"\xff"), "1118.5 hours.*limit of 2147483647"),
        ("slow.wav", patched("WAV", 24, b"\x10\0\0\0"), "rate is 16 Hz, outside the limits"),
        ("fast.wav", patched("WAV", 24, b"\0\0\0\x40"), "rate is 1073741824 Hz"),
        ("loud.wav", lambda path: soundfile.write(path, [-9e3], 8000, "FLOAT"), "by 32768"),
        ("lfs.wav", lambda path: path.write_text("version https://git-lfs"), "git lfs pull"),
        ("x.npz", lambda path: np.savez(path, np.ones((80, 9))), "Save one array"),
        ("huge.npy", lambda path: path.write_bytes(npy_claiming((80, 10**12))), "holds 64"),
        ("header.npy", lambda path: path.write_bytes(b"\x93NUMPY\1\0\2\0{\n"), "not a sound"),
        ("batch.npy", lambda path: np.save(path, np.ones((1, 80, 9))), "without a batch axis"),
        ("objects.npy", lambda path: np.save(path, np.array([{}])), "not a sound .npy file"),
    ],
)
def test_a_bad_file_is_named(tmp_path, name, write, words):
    write(tmp_path / name)
    with pytest.raises(dw.InputError, match=f"{name}: .*{words}"):
        dw.read_input(dw.load("whisper-tiny", "random", device="cpu"), tmp_path / name)
