"""Segments equal slices of the whole recording, and cost one pass over it."""

import io
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import dnnwrap as dw
from dnnwrap.base.samples import as_floats
from dnnwrap.io.audio import recording
from dnnwrap.io.audio.reader import Reader
from dnnwrap.io.audio.recording import Segment
from tests.corpora import small
from tests.recordings import WAVEFORM, by_libsndfile, encoded, samples_of, speech
from tests.reference import assert_close, f64

LONG = speech(repeats=20)  # 64 s
MP3 = encoded(LONG, 16000, "mp3", "libmp3lame")


class Counted(io.BytesIO):
    count = 0

    def read(self, size=-1):
        content = super().read(size)
        self.count += len(content)
        return content


def read(reader, start, stop):
    segment = Segment(start / 16000, end=stop / 16000, is_rounded=True)
    return as_floats(reader.read(WAVEFORM.interface, segment, None, is_last=False).array)


@pytest.mark.parametrize("kind", [("MP3",), ("OGG",), ("WAV", "GSM610"), ("FLAC",), ("WAV",)])
@pytest.mark.parametrize("most_kept", [0, 1 << 26])
def test_segments_in_any_order(monkeypatch, kind, most_kept):
    monkeypatch.setattr(recording, "_MOST_KEPT", most_kept)
    content, rng = by_libsndfile(LONG[:300_000], 16000, *kind), np.random.default_rng(0)
    whole = samples_of(content)
    edges = [(0, 65536), (65536, 65537), (65535, 131072), (299_999, 300_000)]
    drawn = [sorted(rng.choice(300_000, 2, replace=False)) for _ in range(10)]
    with Reader(io.BytesIO(content)) as reader:
        for start, stop in (*edges, *sorted(drawn), *drawn):
            assert_array_equal(read(reader, start, stop), whole[start:stop])


def test_overlapping_segments_read_the_file_once():
    file = Counted(MP3)
    with Reader(file) as reader:
        for start in range(0, 900_000, 10_000):
            read(reader, start, start + 100_000)
    assert len(MP3) * 0.9 < file.count < len(MP3) * 1.2


def test_segments_before_the_damage_are_read_and_those_after_it_fail_at_once():
    content = by_libsndfile(LONG, 16000, "FLAC")
    file = Counted(content[: len(content) // 2])
    with Reader(file) as reader:
        assert_array_equal(read(reader, 100, 200_000), LONG[100:200_000])
        for start in range(600_000, 900_000, 10_000):
            with pytest.raises(dw.InputError, match="cut short"):
                read(reader, start, start + 10_000)
    assert file.count < len(content)


def test_a_wrong_bit_fails_only_the_segment_that_it_lies_in():
    content, failures = bytearray(by_libsndfile(LONG, 16000, "FLAC")), 0
    content[len(content) // 3] ^= 1
    with Reader(io.BytesIO(content)) as reader:
        for start in range(0, 1_000_000, 16384):  # whole frames of FLAC
            try:
                assert_array_equal(read(reader, start, start + 16384), LONG[start:][:16384])
            except dw.InputError:
                failures += 1
    assert failures == 1


# Each decoder notes the recordings that it opens.
NOTING = """
import sys
def hook(event, args):
    if event == "open" and str(args[0]).endswith(".mp3"):
        print(args[0], file=open("opened", "a"), flush=True)
sys.addaudithook(hook)
"""


def test_a_corpus_decodes_each_recording_once_whatever_its_order(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    Path("sitecustomize.py").write_text(NOTING)
    for name in "abc":
        Path(f"{name}.mp3").write_bytes(MP3)
    Path("wav.scp").write_text("".join(f"{name} {name}.mp3\n" for name in "abc"))
    starts = np.random.default_rng(0).permutation(60)
    lines = (f"u{n} {'abc'[n % 3]} {start} {start + 0.5}\n" for n, start in enumerate(starts))
    Path("segments").write_text("".join(lines))
    model, whole = small(), samples_of(MP3)
    assert dw.run_corpus(model, "segments", "out", decoders=2, batch=8).written == 60
    assert len(Path("opened").read_text().splitlines()) == 3
    for number, start in enumerate(starts):
        expected = dw.run(model, (whole[start * 16000 :][:8000], 16000))
        assert_close(np.load(f"out/u{number}.npy"), f64(expected))
