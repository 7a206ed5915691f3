"""The command line, in a process of its own."""

import json
import os
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from dnnwrap import cli
from dnnwrap.base import settings
from tests import onnx_files, reference

ROOT = Path(__file__).parents[2]


@pytest.fixture
def dnnwrap(tmp_path):
    shutil.copy(ROOT / "examples" / "speech.wav", tmp_path)
    paths = os.pathsep.join([str(ROOT), *sys.path])
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": paths}

    def run(arguments, status=0):
        command = [sys.executable, "-m", "dnnwrap", *arguments.split()]
        done = subprocess.run(
            command, capture_output=True, text=True, cwd=tmp_path, env=environment
        )
        assert done.returncode == status, done.stderr
        assert "Traceback" not in done.stderr
        return done

    return run


def test_run_on_audio_says_that_the_weights_are_random_and_where_it_ran(dnnwrap, tmp_path):
    done = dnnwrap("run wenet-conv2d4 speech.wav -o y.npy --weights random")
    assert "random weights and no global_cmvn" in done.stderr
    assert "on cpu" in done.stderr
    assert done.stdout == "y.npy: (78, 256)\n"
    assert np.load(tmp_path / "y.npy").shape == (78, 256)


@pytest.mark.parametrize(("dtype", "saved"), [("float16", "float16"), ("bfloat16", "float32")])
def test_run_on_many_inputs_goes_on_past_a_bad_one(dnnwrap, tmp_path, dtype, saved):
    rng = np.random.default_rng(0)
    state, x = reference.wenet_checkpoint("wenet-conv2d4", rng), reference.normal(rng, (20, 80))
    np.savez(tmp_path / "w.npz", **state)
    np.save(tmp_path / "short.npy", x[:6])
    np.save(tmp_path / "[bold]x.npy", x)
    done = dnnwrap(
        f"run wenet-conv2d4 short.npy [bold]x.npy -o out --weights w.npz --dtype {dtype}", 1
    )
    assert "short.npy: layer 'conv.2': an input of 6 frames" in done.stderr
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["[bold]x.npy"]
    y = np.load(tmp_path / "out" / "[bold]x.npy")
    assert y.dtype == saved
    reference.assert_close(y, reference.wenet("wenet-conv2d4", state, x[None])[0], dtype)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("run wenet-conv2d4 speech.wav -o y.npy", "names no weights"),
        ("run wenet-conv2d4 speech.wav -o y.npy --weights random --device cuda", "needs a GPU"),
        ("run wenet-conv2d4 x.npy -o x.npy --weights random", "would be overwritten"),
        ("run wenet-conv2d4 speech.wav -o speech.wav/y.npy --weights random", "cannot write"),
        ("run wenet-conv2d4 a/x.wav b/x.wav -o out --weights random", "would both be saved"),
        ("run wenet-conv2d4 a.wav b.wav -o y.npy --weights random", "must be a folder"),
        ("run wenet-conv2d4 typo/ -o out --weights random", "typo does not exist"),
        ("run wenet-conv2d4 -o speech.wav b.wav --weights random", "must name a .npy file"),
        ("explain wenet-conv2d4 --config absent.yaml", "cannot read absent.yaml"),
        ("explain wenet-conv2d4 --arena-limit 1KiB", "arena_limit is 1 KiB"),
        ("tune wenet-conv2d4 --tune heuristic", "nothing to save"),
        ("tune wenet-conv2d4 --search --tune measure", "--search contradicts --tune measure"),
        ("tune wenet-conv2d4 --trials 2 --search-trials 3", "contradicts --search-trials 3"),
        ("tune wenet-conv2d4 --trials -1", "search_trials must be an integer of at least 0"),
        ("tune wenet-conv2d4 --log speech.wav", "is not a log of trials"),
        ("tune wav2vec2-base --length 3", "length must be an integer of at least 400"),
        ("bench wenet-conv2d4 --batch 1,x", "--batch must be integers"),
    ],
)
def test_bad_input_exits_2_and_writes_nothing(dnnwrap, tmp_path, arguments, words):
    done = dnnwrap(arguments, status=2)
    assert words in done.stderr
    assert done.stdout == ""
    assert [path.name for path in tmp_path.iterdir()] == ["speech.wav"]


def test_explain(dnnwrap):
    arguments = "explain wenet-conv2d4 --length 31 --tune heuristic --cache-dir empty"
    steps = json.loads(dnnwrap(arguments + " --json").stdout)["steps"]
    assert [(step["layer"], step["fused"], step["engine"]) for step in steps[1:-1]] == [
        ("conv.0", ["conv", "bias", "relu"], "gemm"),
        ("conv.2", ["conv", "bias", "relu"], "gemm"),
        ("out.0", ["flatten", "conv", "bias"], "gemm"),
    ]
    assert "flatten + conv + bias" in dnnwrap(arguments).stdout


def test_bench(dnnwrap):
    rows = json.loads(
        dnnwrap("bench whisper-tiny --batch 1,2 --length 20 --repeats 2 --json").stdout
    )
    assert [(row["batch"], row["length"]) for row in rows] == [(1, 20), (2, 20)]
    assert rows[1]["frames_per_second"] == pytest.approx(40 / rows[1]["seconds"])
    assert "frames/s" in dnnwrap("bench whisper-tiny --length 20").stdout


def test_a_sample_rate_makes_the_default_length_seconds_of_audio(dnnwrap):
    common = "wenet-conv2d4 --param width=8 --sample-rate 8000 --cache-dir cache --json"

    def result(command):
        return json.loads(dnnwrap(f"{command} {common}").stdout)

    assert result("bench --repeats 1")[0]["length"] == 80_000
    assert result("explain")["arena_bytes"] == result("explain --length 80000")["arena_bytes"]
    result("tune")
    worst = result("audit --profile cpu")["worst"]
    assert (worst["length"], worst["exact"]) == (80_000, True)
    assert result("tune --length 240000")["tunings"] == 0


def test_models(dnnwrap):
    assert "(batch, 128, time)" in dnnwrap("models").stdout
    assert json.loads(dnnwrap("models --json").stdout)[0]["name"] == "conformer-conv"


def test_doctor_passes_on_a_machine_without_a_gpu(dnnwrap):
    status = {each["check"]: each["status"] for each in json.loads(dnnwrap("doctor --json").stdout)}
    assert (status["cpu"], status["audio"], status["driver"]) == ("ok", "ok", "absent")


def test_help_lists_each_command_with_its_whole_description(dnnwrap):
    text = " ".join(dnnwrap("--help").stdout.split())
    assert all(each.callback.__doc__ in text for each in cli.app.registered_commands)


def test_every_setting_has_a_flag(dnnwrap):
    text = dnnwrap("run --help").stdout
    assert all(f"--{name.replace('_', '-')}" in text for name in settings.NAMES)


def test_tune_fills_the_store_for_a_later_process_and_store_shows_and_clears_it(dnnwrap):
    command = "tune whisper-tiny --batch 2 --length 20 --cache-dir cache --json"
    first, second = dnnwrap(command), dnnwrap(command)
    plans, tunings = (json.loads(first.stdout)[key] for key in ("plans", "tunings"))
    assert f"{plans}/{plans}" in first.stderr
    assert tunings > json.loads(second.stdout)["tunings"] == 0
    groups = json.loads(dnnwrap("store --cache-dir cache --json").stdout)
    counts = {group["kind"]: group["entries"] for group in groups}
    assert counts == {"choices": tunings, "workspaces": plans}
    assert "whisper-tiny in float32" in dnnwrap("store --cache-dir cache").stdout
    assert json.loads(dnnwrap("store --cache-dir cache --clear --json").stdout) == []


def test_audit_gates_on_a_budget_and_is_exact_with_a_saved_profile(dnnwrap, tmp_path):
    audit = "audit whisper-tiny --batch 1,2 --length 10:20"
    done = dnnwrap(f"{audit} --profile cpu --cache-dir cache --budget 1MiB --plot a.png", status=1)
    assert "upper bound" in done.stdout and "conv2" in done.stdout
    assert "batch 1 at length 10" in done.stderr and "step 1" in done.stderr
    assert "Left out" in done.stderr and (tmp_path / "a.png").exists()

    dnnwrap("tune whisper-tiny --batch 2 --length 20 --cache-dir cache")
    dnnwrap("doctor --save-profile p.yaml --device cpu --cache-dir cache")
    report = json.loads(dnnwrap(f"{audit} --profile p.yaml --budget 1GiB --json").stdout)
    assert report["worst"] in report["rows"] and all(row["exact"] for row in report["rows"])
    assert "largest batch" in dnnwrap(f"{audit} --profile p.yaml --fit 20MiB").stdout
    assert "with the GPU" in dnnwrap("doctor --save-profile gpu.yaml", status=2).stderr
    assert not (tmp_path / "gpu.yaml").exists()


def test_tune_with_random_weights_serves_a_checkpoint_with_or_without_cmvn(dnnwrap, tmp_path):
    common = "wenet-conv2d4 --param width=8 --length 31 --cache-dir cache --json"
    dnnwrap(f"tune {common}")
    statistics = {"mean_stat": [0] * 80, "var_stat": [1] * 80, "frame_num": 1}
    (tmp_path / "cmvn.json").write_text(json.dumps(statistics))
    for form in ("", "--weights random", "--cmvn cmvn.json"):
        assert json.loads(dnnwrap(f"audit {common} --profile cpu {form}").stdout)["worst"]["exact"]


def test_tune_searches_and_explain_shows_what_it_found(dnnwrap, tmp_path):
    common = "wenet-conv2d4 --param width=8 --length 31 --cache-dir cache"
    assert "trials.jsonl" in dnnwrap(f"tune {common} --search --trials 2 --log trials.jsonl").stderr
    logged = (tmp_path / "trials.jsonl").read_text()
    assert max(Counter(json.loads(line)["digest"] for line in logged.splitlines()).values()) == 3
    step = json.loads(dnnwrap(f"explain {common} --json").stdout)["steps"][1]
    assert step["floor_seconds"] > 0
    assert [*step["runners_up"][0]] == ["provider", "engine", "times_slower"]
    table = dnnwrap(f"explain {common}").stdout
    assert all(words in table for words in ("x floor", "winner", step["runners_up"][0]["engine"]))
    dnnwrap("store --clear --cache-dir cache")
    assert (tmp_path / "trials.jsonl").read_text() == logged


def test_tune_fails_where_it_cannot_save(dnnwrap):
    done = dnnwrap("tune wenet-conv2d4 --length 7 --cache-dir speech.wav", status=1)
    assert "cannot save to" in done.stderr


def test_parameters_and_a_cmvn_file(dnnwrap, tmp_path):
    (tmp_path / "cmvn").write_text(f"[ {'8 ' * 40} 4\n {'32 ' * 40} 0 ]")
    command = "run wenet-conv2d4 speech.wav -o y.npy --weights random --cmvn cmvn"
    done = dnnwrap(f"{command} --param width=8 --param mels=40")
    assert (done.stdout, "no global_cmvn" in done.stderr) == ("y.npy: (78, 8)\n", False)
    assert "NAME=VALUE" in dnnwrap(f"{command} --param width", status=2).stderr
    assert "not a YAML value" in dnnwrap(f"{command} --param width=[1", status=2).stderr


@pytest.mark.parametrize(
    ("name", "shape"),  # of 51221 samples
    [
        ("nemo-dw-striding", (40, 8)),
        ("nemo-dw-striding-causal", (41, 8)),
        ("wav2vec2-large", (159, 8)),
        ("wespeaker-resnet34", (64, 40, 10)),
    ],
)
def test_each_kind_of_features_runs_from_audio(dnnwrap, tmp_path, name, shape):
    dnnwrap(f"run {name} speech.wav -o y.npy --weights random --param width=8")
    assert np.load(tmp_path / "y.npy").shape == shape


def test_every_command_takes_a_part_of_an_onnx_file_without_pytorch(dnnwrap, tmp_path):
    text = "a = CumSum(x, 2); b = Conv(a, k); y = Relu(b)"
    path, x = onnx_files.written(tmp_path, text), onnx_files.normal(6, 9)
    np.save(tmp_path / "x.npy", x.cumsum(1))
    (tmp_path / "torch.py").write_text("raise ImportError")
    flags = dnnwrap("bench g.onnx", status=2).stderr.splitlines()[-1].partition("#")[0]
    dnnwrap(f"run g.onnx x.npy -o y.npy {flags}")
    reference.assert_close(np.load(tmp_path / "y.npy"), onnx_files.alone(path, [x])[0])
    for command in ("audit", "explain", "bench", "tune"):
        assert json.loads(
            dnnwrap(f"{command} g.onnx {flags} --time-axis 2 --length 9 --json").stdout
        )
