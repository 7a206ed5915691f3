"""Corpus runs: resuming, decoders and the command."""

import gc
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import dnnwrap as dw
from tests.corpora import assert_as_alone, noise, noises, saved, small

ROOT = Path(__file__).parents[2]
IN, OUT, RECORD = Path("in"), Path("out"), Path("out/.dnnwrap.jsonl")
ARGUMENTS = "run wenet-conv2d4 in -o out --weights random --param width=8 --device cpu"
# The tenth result is written in full, and the process dies just before it gets its name.
KILLED = """
import os, sys
from dnnwrap.cli import main
def hook(event, args):
    if event == "os.rename" and args[1].endswith("009.npy"):
        os.kill(os.getpid(), 9)
sys.addaudithook(hook)
main()
"""


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))


def command(*more, start=("-m", "dnnwrap")):
    line = [sys.executable, *start, *ARGUMENTS.split(), *more]
    return subprocess.run(line, capture_output=True, text=True, timeout=120)


def written(model, **options):
    outcomes = []
    dw.run_corpus(model, IN, OUT, progress=lambda each, *_: outcomes.append(each), **options)
    return [each.path.stem for each in outcomes if each.status == "written"]


def test_a_killed_run_resumes():
    sources = noises(IN, 14)
    # It returns only once the decoders, which share its stderr, have ended too.
    killed = command("--batch=4", "--decoders=2", start=("-c", KILLED))
    assert killed.returncode == -signal.SIGKILL and "Traceback" not in killed.stderr
    assert len(saved(OUT)) == 9 and len(list(OUT.glob(".*.partial"))) == 1
    before = (OUT / "008.npy").stat()
    with RECORD.open("a") as record:
        record.write('{"format": 1, "result": "009')
    (IN / "bad.wav").write_text("not audio")

    done = command()
    assert done.returncode == 1 and done.stdout.splitlines()[0] == "out/009.npy: (3, 8)"
    for words in ("5 written, 9 kept", "error: in/bad.wav: it is neither", "1 of 15 inputs failed"):
        assert words in done.stderr
    assert (OUT / "008.npy").stat() == before and not list(OUT.glob(".*.partial"))
    for source in sources:
        assert_as_alone(small(), source, OUT / f"{source.stem}.npy")
    assert written(small()) == []


def test_a_result_is_kept_only_while_its_input_and_its_file_are_unchanged():
    sources, model = noises(IN, 5), small()
    written(model)
    status = sources[0].stat()
    noise(sources[0], 0.1, seed=99)
    os.utime(sources[0], ns=(status.st_atime_ns, status.st_mtime_ns))
    assert sources[0].stat().st_size == status.st_size
    (OUT / "001.npy").unlink()
    np.save(OUT / "002.npy", np.zeros(3))
    assert written(model) == ["000", "001", "002"]
    assert_as_alone(model, sources[0], OUT / "000.npy")
    assert len(written(model, overwrite=True)) == 5
    sources[4].write_text("not audio")
    assert "out/004.npy is left from an earlier" in dw.run_corpus(model, IN, OUT).failures[0].error


def nudged():
    model = small()
    state = model.state_dict()
    state["out.0.bias"][-1] += 1e-6
    model.load_state_dict(state)
    return model


def with_other_features():
    text = "format: 1\nextends: wenet-conv2d4\nfeatures: {type: kaldi_fbank, window: hamming}"
    Path("wenet-conv2d4.yaml").write_text(text)
    return small("wenet-conv2d4.yaml")


@pytest.mark.parametrize("other", [nudged, with_other_features, lambda: small(dtype="float16")])
def test_another_models_results_are_replaced_or_else_pointed_out(other):
    sources = noises(IN, 3)
    written(small())
    assert written(small(runtime=dw.Runtime("cpu", max_plans=9))) == []
    sources[2].unlink()
    with pytest.warns(RuntimeWarning, match=r"holds 1 results of another model.*002\.npy"):
        assert written(other()) == ["000", "001"]


def test_the_record_is_in_format_1_and_a_later_one_is_refused():
    noises(IN, 1)
    written(small())
    line, status = json.loads(RECORD.read_text()), (OUT / "000.npy").stat()
    assert line | {"model": "", "input": ""} == {
        **{"format": 1, "result": "000.npy", "model": "", "input": ""},
        **{"size": status.st_size, "mtime_ns": status.st_mtime_ns},
    }
    RECORD.write_text('{"format": 2}\n')
    with pytest.raises(dw.InputError, match=r"has format 2.*Upgrade"):
        written(small())


def test_two_runs_share_a_folder_and_leave_each_others_partial_files():
    noises(IN, 2)
    noise(Path("more/x.wav"))
    partial = OUT / f".{'0' * 32}.partial"

    def start_another(outcome, done, total):
        partial.touch()
        assert dw.run_corpus(small(), "more", OUT).kept == done - 1 and partial.exists()

    dw.run_corpus(small(), IN, OUT, progress=start_another)
    assert dw.run_corpus(small(), [IN, "more"], OUT).kept == 3 and not partial.exists()


def test_a_file_that_crashes_its_decoder_fails_alone(tmp_path, monkeypatch):
    sources = noises(IN, 4)
    Path("sitecustomize.py").write_text(
        "import os, sys\n"
        "sys.addaudithook(lambda event, args: event == 'open' and "
        "str(args[0]).endswith('001.wav') and os.kill(os.getpid(), 9))"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    (failure,) = dw.run_corpus(small(), IN, OUT, decoders=1).failures
    assert failure.input == "in/001.wav" and "ended its decoder twice" in failure.error
    assert_as_alone(small(), sources[2], OUT / "002.npy")


def test_a_pipe_among_files():
    (source,) = noises(IN, 1)
    reader, writer = os.pipe()
    with os.fdopen(reader), os.fdopen(writer, "wb") as pipe:
        pipe.write(source.read_bytes())
        pipe.close()
        assert dw.run_corpus(small(), [source, f"/dev/fd/{reader}"], OUT, decoders=1).written == 2
    assert_as_alone(small(), source, OUT / f"{reader}.npy")


def test_memory_does_not_grow_with_the_corpus():
    np.save("x.npy", np.ones((7, 80), np.float32))
    model, peaks = small(width=1), []

    def measure(outcome, done, total):
        if done in (1, total):
            gc.collect()
            # Python 3.12 never frees an interned string, and pathlib interns each name.
            immortal = sys.getunicodeinternedsize() if sys.version_info[:2] == (3, 12) else 0
            peaks[-1] = max(peaks[-1], sys.getallocatedblocks() - immortal)

    for count in (100, 400, 1600):  # the first makes the plans
        Path("wav.scp").write_text("".join(f"u{index} x.npy\n" for index in range(count)))
        peaks.append(0)
        report = dw.run_corpus(model, "wav.scp", str(count), batch=8, decoders=0, progress=measure)
        assert report.written == count
    assert peaks[2] < peaks[1] + 1200  # less than one object for each further utterance


@pytest.mark.parametrize(
    ("redirection", "status", "words"),
    [
        (">/dev/full", 2, "cannot write to stdout: No space"),
        (">&-", 0, "1 written"),
        ("2>&-", 0, ""),
    ],
)
def test_a_full_or_closed_output(redirection, status, words):
    noises(IN, 1)
    line = ["sh", "-c", f'"$0" -m dnnwrap {ARGUMENTS} {redirection}', sys.executable]
    done = subprocess.run(line, capture_output=True, text=True, timeout=120)
    assert done.returncode == status and words in done.stderr and "Traceback" not in done.stderr
    assert done.stdout in ("", "out/000.npy: (1, 8)\n")


def test_dask_is_an_extra():
    noises(IN, 1)
    code = "import sys; sys.modules['distributed'] = None; from dnnwrap.cli import main; main()"
    done = command("--dask=tcp://127.0.0.1:0", start=("-c", code))
    assert done.returncode == 2 and "pip install 'dnnwrap[dask]'" in done.stderr
    assert not OUT.exists()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"inputs": []}, "inputs is empty"),
        ({"inputs": 3}, "an input must be a path"),
        ({"inputs": "absent.scp"}, "cannot read absent.scp"),
        ({"out": "in/000.wav"}, "cannot write to the folder"),
        ({"batch": 0}, "batch must be an integer"),
        ({"decoders": -1}, "decoders must be an integer"),
        ({"progress": True}, "progress must be a function"),
        ({"dask": ""}, "must be text"),
    ],
)
def test_bad_arguments(options, words):
    noises(IN, 1)
    with pytest.raises(dw.InputError, match=words):
        dw.run_corpus(small(), **{"inputs": IN, "out": OUT, **options})
