"""Corpora as Kaldi, lhotse, WeNet and NeMo write them, and folders of any format."""

import gzip
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
import soxr

import dnnwrap as dw
from tests.corpora import noise, saved, small
from tests.recordings import encoded, video
from tests.reference import assert_close, f64

pytestmark = pytest.mark.filterwarnings("error")

MODEL, OUT = small(), Path("out")
PCM = np.random.default_rng(0).integers(-9000, 9000, (16000, 2), np.int16)  # 2 s at 8 kHz
LEFT, RIGHT, MIX = PCM[:, 0], PCM[:, 1], PCM.mean(axis=1) / 32768


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("two.wav", "two.flac", "my (two).sph"):
        soundfile.write(name, PCM, 8000, format="NIST" if name.endswith("sph") else None)
    soundfile.write("left.wav", LEFT, 8000)
    soundfile.write("right.flac", RIGHT, 8000)


def write(name, *lines):
    text = "".join(f"{each if isinstance(each, str) else json.dumps(each)}\n" for each in lines)
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())
    return name


def assert_gives(given, expected, model=MODEL, rate=8000, **options):
    """`expected` has the samples of each result."""
    assert dw.run_corpus(model, given, OUT, **options).failures == []
    assert saved(OUT) == sorted(expected)
    for name, samples in expected.items():
        assert_close(np.load(OUT / f"{name}.npy"), f64(dw.run(model, (samples, rate))))


def failure_of(given):
    (failure,) = dw.run_corpus(MODEL, given, OUT).failures
    return f"{failure.input}: {failure.error}"


@pytest.mark.parametrize("gz", ["", ".gz"])
@pytest.mark.parametrize("given", ["data", "data/segments"])
def test_a_kaldi_folder_gives_segments(given, gz):
    write(f"data/wav.scp{gz}", "A two.wav", "B flac -c -d -s right.flac |", "unused absent.wav")
    write("data/text", "u1 hello")
    # 1.001 * 8000 is just under 8008 in floats, and Kaldi rounds.
    write(f"data/segments{gz}", "u1 A 0 .5", "u2\tB\t1.001\t1.5", "u3 A 1.5 -1 1", "u4 B 1e-1 2.3")
    expected = {"u1": LEFT[:4000], "u2": RIGHT[8008:12000], "u3": RIGHT[12000:], "u4": RIGHT[800:]}
    assert_gives(given + gz * given.endswith("segments"), expected)


def test_a_kaldi_folder_without_segments_gives_recordings():
    write("data/wav.scp", "A left.wav")
    assert_gives("data", {"A": LEFT})


@pytest.mark.parametrize(("given", "name"), [("data", "x"), ("data/wav.scp", "A")])
def test_audio_in_the_folder_or_a_named_wav_scp_give_whole_recordings(given, name):
    write("data/wav.scp", "A left.wav")
    write("data/segments", "u1 A 0 0.5")
    soundfile.write("data/x.wav", LEFT, 8000)
    with pytest.warns(RuntimeWarning, match="segments is not read"):
        assert_gives(given, {name: LEFT})


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("u A 0", "expected an id, a recording"),
        ("u A 0 1 B", "expected an id, a recording"),
        ("u A 0,5 1", "the start must be a number of seconds such as 1.5, not '0,5'"),
        ("u A 1 1", "not after its start"),
        ("u A 0 nan", "the end must be"),
        ("u A 5 6", "lasts only 2 s"),
        ("u A 0 1 2", "no channel 2: it has 2"),
        ("u absent 0 1", "has no recording 'absent'"),
        ("u twice 0 1", "twice is both data/wav.scp, line"),
        ("u run 0 1", "data/wav.scp, line 4: 'touch ran |' is a command"),
        ("u picked 0 1 1", "its command gives only one"),
        ("../u A 0 1", "cannot name a file within"),
    ],
)
def test_a_bad_segment_fails_alone(line, words):
    recordings = ("A two.flac", "twice a", "twice b", "run touch ran |", "A two.flac")
    write("data/wav.scp", *recordings, "picked sph2pipe -c 1 two.wav |")
    write("data/segments", "ok A 0 1", line)
    found = failure_of("data")
    assert found.startswith("data/segments, line 2") and words in found and saved(OUT) == ["ok"]


def test_segments_need_their_wav_scp():
    with pytest.raises(dw.InputError, match=r"no wav\.scp beside it"):
        dw.run_corpus(MODEL, write("data/segments", "u A 0 1"), OUT)


def test_a_segment_far_past_the_end_is_a_warning():
    write("data/wav.scp", "A two.flac")
    with pytest.warns(RuntimeWarning, match="ends at 9 s, but the recording at 2 s"):
        assert_gives(write("data/segments", "u A 1 9"), {"u": LEFT[8000:]})


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("flac -c -d -s two.flac |", LEFT),
        ("/usr/bin/flac -cds two.flac|", LEFT),
        ("flac --decode --stdout --silent two.flac 2>/dev/null |", LEFT),
        ("$KALDI_ROOT/tools/sph2pipe -f wav -p -c 2 'my (two).sph' |", RIGHT),
        (r"sph2pipe my\ \(two\).sph -f wav -c1 |", LEFT),
        ("sox two.wav -t wav - remix 2 |", RIGHT),
        ("sox two.wav -c 1 -t wav - remix 2 |", RIGHT),
        ("sox two.wav -t wav - channels 1 remix 1 |", MIX),
        ("sox -t flac two.flac -c 1 -b 16 -e signed-integer -r 8k -t wav - |", MIX),
        ("sox -c 1 -t wavpcm -e signed-integer left.wav -t wavpcm - |", LEFT),
        ("sph2pipe -f wav -c 2 two.wav | sox -t wav - -c 1 -t wav - |", RIGHT),
        ("ffmpeg -v 8 -i two.flac -f wav -acodec pcm_s16le -ac 1 - |", MIX),
        ("ffmpeg -nostdin -i two.wav -map_channel 0.0.1 -f wav pipe:1 |", RIGHT),
        ('ffmpeg -i two.wav -af "pan=mono|c0=c1" -ar 8000 -f wav - < /dev/null |', RIGHT),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_pipes_that_only_decode(monkeypatch, command, expected):
    monkeypatch.setenv("PATH", "")
    assert_gives(write("wav.scp", f"u {command}"), {"u": expected})


def test_a_pipe_that_resamples_does_so_before_the_cut_and_the_models_resampler():
    write(
        "data/wav.scp",
        "A sox two.wav -r 16000 -t wav - remix 2 |",
        "B sox left.wav -t wav - rate -v 4000 |",
    )
    write("data/segments", "a A 0.5 1.5", "b B 0.5 1.5")
    assert not dw.run_corpus(MODEL, "data", OUT).failed
    for name, samples, rate in (("a", RIGHT, 16000), ("b", LEFT, 4000)):
        converted = soxr.resample(np.float32(samples / 32768), 8000, rate)
        piped = np.int16(np.round(converted * 32768))[rate // 2 : 3 * rate // 2]
        assert_close(np.load(OUT / f"{name}.npy"), f64(dw.run(MODEL, (piped, rate))))


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("sox two.wav -t wav - speed 0.9 |", "sox has 'speed'"),
        ("sox two.wav -t wav - trim 0 1 |", "sox has 'trim'"),
        ("sox two.wav -t wav - remix 1 2 |", "sox has '2'"),
        ("sox --vol 0.5 two.wav -t wav - |", "sox has '--vol 0.5'"),
        ("sox -r 9000 two.wav -t wav - |", "told the input's rate"),
        ("sox two.wav -b 8 -t wav - |", "sox has '-b 8'"),
        ("sox two.wav left.wav -t wav - |", "sox has 'left.wav'"),
        ("sox two.wav ran |", "sox has 'ran'"),
        ("sox two.wav -r 4000 -t wav - | sox - -r 8000 -t wav - |", "resampled twice"),
        ("sox two.wav -b 32 -r 4000 -t wav - |", "more than 16 bits"),
        ("sox --ignore-length two.wav -t wav - |", "sox has '--ignore-length"),
        ("sox two.wav -r 5 -t wav - |", "the rate is 5 Hz"),
        ("sph2pipe -c 1 two.wav | sox - -t wav - remix 2 |", "a second channel"),
        ("sph2pipe -t 0:1 two.wav |", "sph2pipe has '-t 0:1'"),
        ("flac -cd --skip=100 two.flac |", "flac has '--skip=100"),
        ("flac -cd two.flac | flac -cd right.flac |", "does not read the pipe"),
        ("flac -cd - |", "does not read a file"),
        ("flac -cd two.flac; touch ran |", "flac has '; touch'"),
        ("flac -cd two.flac > ran |", "flac has '> ran'"),
        ("flac -cd 'two.flac |", "a quote is not closed"),
        ("flac -cd two.flac | wav-reverberate - - |", "the program is 'wav-reverberate'"),
        ("ffmpeg -ss 1 -i two.wav -f wav - |", "ffmpeg has '-ss 1'"),
        ("ffmpeg -i two.wav -af volume=2 -f wav - |", "ffmpeg has '-af volume=2'"),
    ],
)
def test_any_other_pipe_is_refused(command, words):
    found = failure_of(write("wav.scp", f"u {command}"))
    assert "dnnwrap runs none" in found and words in found and not Path("ran").exists()


def test_ffmpegs_weighted_mix_of_many_channels_is_refused():
    soundfile.write("six.wav", np.tile(PCM, 3), 8000)
    lines = ("a ffmpeg -i six.wav -ac 1 -f wav - |", "b sox six.wav -c 1 -t wav - |")
    assert "mixes 6 channels by weights" in failure_of(write("wav.scp", *lines))
    assert saved(OUT) == ["b"]


def recording(*sources, **more):
    described = [
        {"type": "command" if " " in path else "file", "channels": channels, "source": path}
        for path, channels in sources
    ]
    return {"id": "r", "sources": described, "sampling_rate": 8000, "duration": 2.0, **more}


TWO, APART = recording(("two.flac", [0, 1])), recording(("left.wav", [0]), ("right.flac", [1]))


def cut(name, whole, channel, **more):
    kind = "MultiCut" if isinstance(channel, list) else "MonoCut"
    times = {"start": 1.001, "duration": 0.5, "supervisions": [{"start": 0.1, "channel": 0}]}
    return {"id": name, **times, "channel": channel, "recording": whole, "type": kind, **more}


def test_lhotse_recordings():
    lines = [
        TWO | {"id": "a"},
        APART | {"id": "b"},
        recording(("two.wav", [0, 1]), channel_ids=[1], transforms=[]),
        recording(("sph2pipe -f wav -c 2 two.wav", [1]), id="d"),
    ]
    expected = {"a": LEFT, "b": LEFT, "r": RIGHT, "d": RIGHT}
    assert_gives(write("recordings.jsonl.gz", *lines), expected)
    failures = dw.run_corpus(MODEL, "recordings.jsonl.gz", OUT, channel=1).failures
    assert ["no channel 1" in each.error for each in failures] == [True, True]
    for name in "ab":
        assert_close(np.load(OUT / f"{name}.npy"), f64(dw.run(MODEL, (RIGHT, 8000))))


def test_lhotse_cuts():
    lines = [cut("a", TWO, 1), cut("b", APART, 1), cut("c", TWO, [0, 1]), cut("d", APART, [0])]
    expected = {"a": RIGHT, "b": RIGHT, "c": MIX, "d": LEFT}
    cuts = {name: samples[8008:12008] for name, samples in expected.items()}
    assert_gives(write("cuts.jsonl.gz", *lines), cuts, small("wespeaker-resnet34", width=2))


def test_a_wenet_list():
    lines = [
        {"key": "a", "wav": "two.wav", "txt": "你好"},
        {"key": "s/b", "wav": "right.flac", "txt": "", "start": 1.001, "end": 1.5},
        {"key": "c", "wav": "sox two.wav -t wav - remix 2 |", "spk": "x"},
    ]
    assert_gives(write("data.list", *lines), {"a": LEFT, "s/b": RIGHT[8007:12000], "c": RIGHT})


@pytest.mark.parametrize("name", ["files.txt", "files.LST", "files.list.gz"])
def test_a_plain_list(name):
    lines = ("left.wav", "", '"my (two).sph"', str(Path("right.flac").absolute()))
    assert_gives(write(name, *lines), {"left": LEFT, "my (two)": LEFT, "right": RIGHT})


def test_nemos_channel_selector():
    lines = [
        {"audio_filepath": "two.wav", "channel_selector": each} for each in (0, [1], "average")
    ]
    lines += [{"audio_filepath": "right.flac", "channel_selector": 0, "trim": False}]
    lines += [{"audio_filepath": "two.flac", "channel_selector": 1, "offset": 1}]
    expected = {"two_ch0": LEFT, "two_ch1": RIGHT, "two": MIX, "right": RIGHT}
    assert_gives(write("m.json", *lines), expected | {"two_00001000-end_ch1": RIGHT[8000:]})


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ({"audio_filepath": "two.wav", "channel_selector": [0, 1]}, "channel_selector is [0"),
        ({"audio_filepath": "two.wav", "channel_selector": 0.5}, "must be a channel's number"),
        ({"audio_filepath": "left.wav", "channel_selector": 1}, "no channel 1"),
        ({"audio_filepath": "two.wav", "normalize_db": 0}, "normalize_db is 0"),
        ({"key": "u", "wav": "two.wav", "vad": [[0, 1]]}, "vad is"),
        ({"key": "u", "wav": "two.wav", "start": 1}, "the end must be"),
        ({"wav": "two.wav"}, "key is missing"),
        (TWO | {"transforms": [{"name": "Speed", "kwargs": {"factor": 0.9}}]}, "'Speed'"),
        (cut("u", TWO | {"transforms": [{"name": "Volume"}]}, 0), "'Volume'"),
        (cut("u", TWO, 2), "no one source has just the channels [2]"),
        (cut("u", None, 0), "has no recording"),
        (cut("u", TWO, 0, start=None), "start must be a number"),
        ({"id": "u", "tracks": [], "type": "MixedCut"}, "it is a MixedCut"),
        (TWO | {"sources": [{"type": "url", "channels": [0], "source": "s3://a"}]}, "type 'url'"),
        (TWO | {"sources": ["two.wav"]}, "a list of objects"),
        (recording(("touch ran", [0])), "dnnwrap runs none"),
        ({"id": "u", "recording_id": "r", "start": 0}, "names the audio"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_key_that_is_not_followed_fails_its_line(line, words):
    assert words in failure_of(write("m.jsonl", {"key": "ok", "wav": "left.wav"}, line))
    assert saved(OUT) == ["ok"]


def test_a_gzipped_manifest_that_is_cut_short_runs_nothing():
    path = Path(write("wav.scp.gz", *(f"u{index} left.wav" for index in range(500))))
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(dw.InputError, match="is truncated"):
        dw.run_corpus(MODEL, path, OUT)
    assert not OUT.exists()


def command(*arguments):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    line = ["run", "wenet-conv2d4", "--weights=random", "--param=width=8", "--device=cpu"]
    line = [sys.executable, "-m", "dnnwrap", *line, *arguments]
    return subprocess.run(line, capture_output=True, text=True, env=environment, timeout=120)


def test_a_folder_of_any_formats_counts_what_it_passes_over():
    noise(Path("in/a.wav"))
    sound = encoded(np.float32(MIX), 8000, "webm", "libopus")
    for name in ("a.mp4", "a.m4a", "b.webm", "b.mkv"):
        Path("in", name).write_bytes(sound)
    Path("in/silent.mkv").write_bytes(video(1, with_sound=False))
    soundfile.write("in/c.WV1", LEFT, 8000, format="NIST")
    for name in ("notes.txt", "more.TXT", "README", ".hidden"):
        Path("in", name).touch()
    done = command("in", "-o", "out")
    assert done.returncode == 0 and saved(OUT) == ["a", "b", "c"]
    assert "3/3: 3 written" in done.stderr and "7 files were passed over: 2 .mkv, 2 " in done.stderr
    assert_close(np.load(OUT / "a.npy"), f64(dw.run(MODEL, "in/a.wav")))
    counts = {".txt": 2, "": 1, ".mp4": 1, ".m4a": 1, ".mkv": 2}
    assert dw.run_corpus(MODEL, "in", OUT).passed_over == counts


def test_a_folder_with_nothing_to_run_says_what_it_holds():
    write("data/train.scp", "u left.wav")
    with pytest.raises(dw.InputError, match=r"holds no audio and no \.npy file, only 1 \.scp"):
        dw.run_corpus(MODEL, "data", OUT)


def test_the_channel_flag():
    write("wav.scp", "a two.wav", "b sox two.wav -t wav - remix 1 |")
    for given, out in (("two.wav", "y.npy"), ("wav.scp", "out")):
        assert command(given, "-o", out, "--channel", "1").returncode == 0
    for path, samples in (("y.npy", RIGHT), ("out/a.npy", RIGHT), ("out/b.npy", LEFT)):
        assert_close(np.load(path), f64(dw.run(MODEL, (samples, 8000))))
    done = command("two.wav", "-o", "y.npy", "--channel", "left")
    assert done.returncode == 2 and "--channel must be a channel's number" in done.stderr


def test_a_warning_reaches_the_caller_from_a_decoders_process():
    soundfile.write("opposed.wav", np.stack([LEFT, -LEFT], axis=1), 8000)
    with pytest.warns(RuntimeWarning, match=r"opposed\.wav: its channels are out of phase"):
        dw.run_corpus(MODEL, "opposed.wav", OUT, channel="average", decoders=1)
