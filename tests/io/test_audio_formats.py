"""Recordings are read whole, whatever their format."""

import io
import socket
import tarfile
from pathlib import Path

import av
import numpy as np
import pytest
import soundfile
import soxr
from numpy.testing import assert_allclose, assert_array_equal

import dnnwrap as dw
from dnnwrap.io.audio import decoders
from tests.recordings import SPEECH, assert_holds, by_libsndfile, encoded, samples_of, speech, video

pytestmark = pytest.mark.filterwarnings("error")

PCM = np.round(SPEECH * 32768).astype(np.int16)
STEREO = np.stack([SPEECH, SPEECH[::-1]], axis=1)


@pytest.mark.parametrize(
    ("container", "codec", "rate"),
    [
        ("mp3", "libmp3lame", 44100),
        ("adts", "aac", 22050),
        ("ipod", "aac", 44100),
        ("mp4", "aac", 16000),
        ("ogg", "libopus", 48000),
        ("webm", "libopus", 48000),
        ("asf", "wmav2", 44100),
        ("ac3", "ac3", 48000),
        ("wav", "libmp3lame", 16000),
        ("wav", "g722", 16000),
        ("caf", "libmp3lame", 16000),
        ("w64", "libmp3lame", 16000),
        ("wav", "ac3", 48000),
        ("wav", "adpcm_ms", 96000),
    ],
)
def test_lossy_formats(container, codec, rate):
    assert_holds(samples_of(encoded(speech(rate), rate, container, codec)), SPEECH)


@pytest.mark.parametrize(
    ("container", "codec", "piped"),
    [
        ("flac", "flac", False),
        ("flac", "flac", True),
        ("ipod", "alac", False),
        ("caf", "alac", False),
        ("caf", "pcm_s16le", True),
        ("wv", "wavpack", False),
        ("matroska", "flac", True),
        ("ogg", "flac", False),
    ],
)
def test_lossless_formats(container, codec, piped):
    content = encoded(SPEECH, 16000, container, codec, piped=piped)
    if container == "flac":
        assert (int.from_bytes(content[22:26]) == 0) == piped  # its count of samples
    assert_array_equal(samples_of(content), SPEECH)


def test_an_mp3_with_no_length_header_whose_first_frame_misleads():
    loud = np.random.default_rng(0).uniform(-0.9, 0.9, 4410).astype(np.float32)
    samples = np.concatenate([loud, speech(44100, repeats=2)])
    settings = {"flags": "qscale", "global_quality": "472"}  # -q:a 4
    content = encoded(samples, 44100, "mp3", "libmp3lame", piped=True, **settings)
    assert soundfile.info(io.BytesIO(content)).frames < 0.7 * len(samples)
    assert_holds(samples_of(content)[1600:], np.tile(SPEECH, 2))


def test_joined_ogg_files_of_any_codec_rate_and_channels():
    parts = [
        by_libsndfile(SPEECH, 16000, "OGG", "VORBIS"),
        by_libsndfile(SPEECH, 16000, "OGG", "VORBIS"),
        by_libsndfile(STEREO, 22050, "OGG", "VORBIS"),
        encoded(speech(48000), 48000, "ogg", "libopus"),
    ]
    assert_array_equal(samples_of(b"".join(parts)), np.concatenate([*map(samples_of, parts)]))
    assert_allclose(samples_of(parts[0]), soundfile.read(io.BytesIO(parts[0]))[0], atol=1e-5)


def test_joined_mp3_files_with_tags():
    first, second = (encoded(speech(rate), rate, "mp3", "libmp3lame") for rate in (16000, 44100))
    found = samples_of(first + b"TAG".ljust(128) + second + bytes(3000))
    assert_holds(found, np.tile(SPEECH, 2), padding=0.3)


FORMATS = [
    (kind, subtype)
    for kind in sorted(set(soundfile.available_formats()) - {"RAW", "SD2", "MP3", "OGG"})
    for subtype in soundfile.available_subtypes(kind)
    if not subtype.startswith(("MPEG", "DWVW"))  # which libsndfile cannot write, or read back
]


@pytest.mark.parametrize("endian", ["FILE", "LITTLE", "BIG"])
def test_every_format_that_libsndfile_writes(endian):
    for kind, subtype in FORMATS:
        if soundfile.check_format(kind, subtype, endian):
            file = io.BytesIO()
            soundfile.write(file, SPEECH[8000:12000], 16000, subtype, endian, kind)
            expected, rate = soundfile.read(io.BytesIO(file.getvalue()), 9000, dtype="float32")
            expected = expected if rate == 16000 else soxr.resample(expected, rate, 16000)
            assert_allclose(
                samples_of(file.getvalue()), expected, atol=1e-6, err_msg=kind + subtype
            )


def test_a_wav_whose_header_falls_short():
    whole = by_libsndfile(PCM, 16000, "WAV")
    assert_array_equal(samples_of(b"RIFF$\0\0\0" + whole[8:40] + bytes(4) + whole[44:]), SPEECH)
    assert_array_equal(samples_of(whole + b"ID3".ljust(5000)), SPEECH)
    with pytest.warns(RuntimeWarning, match=f"{PCM.nbytes} bytes follow the end"):
        assert_array_equal(samples_of(whole + PCM.tobytes()), SPEECH)
    with pytest.warns(RuntimeWarning, match="bytes follow the end"):
        stale = whole[:40] + (32000).to_bytes(4, "little") + whole[44:]
        assert_array_equal(samples_of(stale), SPEECH[:16000])
    with pytest.raises(dw.InputError, match="another WAV file starts"):
        samples_of(whole + whole)


@pytest.mark.parametrize("container", ["WAV", "AIFF", "FLAC"])
def test_an_id3_tag_in_front(container):
    tag = b"ID3\3\0\0\0\0\x40\1" + bytes(0x40 * 128 + 1)
    assert_array_equal(samples_of(tag + by_libsndfile(PCM, 16000, container)), SPEECH)


@pytest.mark.parametrize("rate", [16000, 44100])
def test_short_vorbis_files_keep_their_length(rate):
    for length in range(300, 20000, 1100):
        content = by_libsndfile(SPEECH[:length], rate, "OGG")
        expected = samples_of(soundfile.read(io.BytesIO(content)))
        assert_allclose(samples_of(content), expected, atol=1e-5)


def test_a_sphere_file_compressed_with_shorten():
    def rice(value, bits):
        return "0" * (value >> bits) + "1" + (f"{value % (1 << bits):0{bits}b}" if bits else "")

    def long(value):
        return rice(value.bit_length(), 2) + rice(value, value.bit_length())

    # Little-endian 16 bits, one channel, blocks of 256, and no prediction.
    samples, bits = PCM[8192:12288], "".join(map(long, (5, 1, 256, 0, 0, 0)))
    for block in samples.reshape(-1, 256).tolist():
        bits += rice(0, 2) + rice(11, 3)
        bits += "".join(rice(2 * each if each >= 0 else -2 * each - 1, 12) for each in block)
    bits += rice(4, 2)
    bits += "0" * (-len(bits) % 32)
    header = (
        "NIST_1A\n   1024\nsample_count -i 4096\nsample_rate -i 16000\nchannel_count -i 1\n"
        "sample_n_bytes -i 2\nsample_byte_format -s2 01\n"
        "sample_coding -s26 pcm,embedded-shorten-v2.00\nend_head\n"
    )
    content = header.encode().ljust(1024) + b"ajkg\2" + int(bits, 2).to_bytes(len(bits) // 8)
    assert_array_equal(samples_of(content), samples / 32768)


def test_a_video_that_outlasts_its_sound_and_one_with_none():
    assert_array_equal(samples_of(video(9, with_sound=True)), SPEECH)
    with pytest.raises(dw.InputError, match="no audio track"):
        samples_of(video(1, with_sound=False))


@pytest.mark.parametrize("container", ["matroska", "ogg"])
def test_further_tracks_are_not_left_out_in_silence(container):
    with pytest.warns(RuntimeWarning, match="2 audio tracks"):
        assert_array_equal(samples_of(encoded(SPEECH, 16000, container, "flac", tracks=2)), SPEECH)


@pytest.mark.parametrize(
    ("container", "codec", "piped"),
    [
        ("flac", "flac", False),
        ("flac", "flac", True),
        ("webm", "libopus", False),
        ("wv", "wavpack", False),
    ],
)
def test_a_file_that_is_cut_short(container, codec, piped):
    content = encoded(SPEECH, 16000, container, codec, piped=piped)
    with pytest.raises(dw.InputError, match="cut short or damaged"):
        samples_of(content[: len(content) // 2])


def test_an_mp4_that_is_cut_short(tmp_path):
    with av.open(tmp_path / "a.m4a", "w", options={"movflags": "faststart"}) as muxer:
        stream = muxer.add_stream("aac", 16000, layout="mono")
        frame = av.AudioFrame.from_ndarray(PCM[None], "s16", "mono")
        frame.rate, frame.pts = 16000, 0
        muxer.mux(stream.encode(frame) + stream.encode(None))
    with pytest.raises(dw.InputError, match=r"cut short or damaged: its header gives 3\.2"):
        samples_of((tmp_path / "a.m4a").read_bytes()[:12000])


@pytest.mark.parametrize(("container", "codec"), [("flac", "flac"), ("wv", "wavpack")])
def test_one_wrong_bit_in_a_lossless_file(container, codec):
    content = bytearray(encoded(SPEECH, 16000, container, codec))
    content[len(content) // 2] ^= 1
    with pytest.raises(dw.InputError, match="cut short or damaged"):
        samples_of(content)


@pytest.mark.parametrize(("container", "codec"), [("mp3", "libmp3lame"), ("ogg", "libopus")])
def test_damage_that_ffmpeg_plays_through_is_a_warning(container, codec):
    content = bytearray(encoded(speech(repeats=2), 16000, container, codec))
    content[20000:21000] = np.random.default_rng(0).bytes(1000)
    with pytest.warns(RuntimeWarning, match="it is damaged: at [12]") as caught:
        assert len(SPEECH) < len(samples_of(content)) < 2 * len(SPEECH)
    assert len(caught) == 1 and caught[0].filename.endswith("recordings.py")


@pytest.mark.parametrize(
    "text",
    [
        "ffconcat version 1.0\nfile a.wav\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:4\n#EXTINF:4,\nURL/a.wav\n#EXT-X-ENDLIST\n",
    ],
)
@pytest.mark.parametrize("is_known", [True, False])
def test_a_playlist_opens_nothing(tmp_path, monkeypatch, text, is_known):
    if not is_known:  # so that it reaches FFmpeg
        monkeypatch.setattr(decoders, "_READERS", {b"": decoders.FFmpeg})
    monkeypatch.chdir(tmp_path)
    soundfile.write("a.wav", SPEECH, 16000)
    with socket.create_server(("127.0.0.1", 0)) as server:
        Path("a.m3u8").write_text(text.replace("URL", "http://{}:{}".format(*server.getsockname())))
        with pytest.raises(dw.InputError, match="is a playlist" if is_known else "FFmpeg reads"):
            samples_of("a.m3u8")
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_a_shard_is_named(tmp_path):
    with tarfile.open(tmp_path / "0.tar", "w") as archive:
        archive.add(__file__, "a.wav")
    with pytest.raises(dw.InputError, match=r"0\.tar: it is a tar archive"):
        samples_of(tmp_path / "0.tar")
