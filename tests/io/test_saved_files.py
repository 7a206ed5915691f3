"""Files and flags as people save and type them give the result of clean ones."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import dnnwrap as dw

CLEAN = """\
format: 1
input: {axes: [time, channels], channels: 2}
layers:
  - {type: normalize, name: cmvn}
  - type: conv1d
    name: entrée
    out_channels: 3
    kernel_size: 2
    activation: relu
  - {type: layer_norm, name: norm, eps: 0.02}
"""
CMVN = '{"mean_stat": [8, -12], "var_stat": [20, 100], "frame_num": 4}'
X = np.random.default_rng(0).standard_normal((1, 6, 2), np.float32)


def written(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def result(path, weights="random", **options):
    return dw.load(path, weights, device="cpu", **options)(X)


@pytest.fixture
def clean(tmp_path):
    return written(tmp_path / "clean.yaml", CLEAN)


SAVED = {
    **{
        encoding: CLEAN.replace("\n", "\r\n").encode(encoding)
        for encoding in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32")
    },
    "blank lines": "\n" + CLEAN.replace("\n", "\r\n\t\r\n \xa0\n\n"),
    "tabs between words": CLEAN.replace(": ", ":\t").replace("\n", "\t# why\n"),
    "a comment in Windows-1252": "# modèle\n".encode("cp1252") + CLEAN.encode(),
    "capitals": CLEAN.replace("relu", "ReLU").replace("conv1d", "Conv1d").replace("time", "Time"),
    "an exponent": CLEAN.replace("0.02", "2e-2"),
}


@pytest.mark.parametrize("kind", SAVED)
def test_a_model_file_and_one_that_it_extends(tmp_path, clean, kind):
    saved = written(tmp_path / "mes modèles" / "base 1.yaml", SAVED[kind])
    variant = written(tmp_path / "v.yaml", "format: 1\nextends: mes modèles/base 1.yaml")
    assert_array_equal(result(saved), result(clean))
    assert_array_equal(result(variant), result(clean))


def test_a_value_in_an_unknown_encoding_is_not_guessed(tmp_path):
    with pytest.raises(dw.InputError, match=r"line 6: 'entr.e' is not in UTF-8"):
        result(written(tmp_path / "m.yaml", CLEAN.encode("cp1252")))


def test_a_model_file_from_a_pipe(clean):
    reader, writer = os.pipe()
    with os.fdopen(reader):
        with os.fdopen(writer, "wb") as file:
            file.write(CLEAN.encode())
        assert_array_equal(result(f"/dev/fd/{reader}"), result(clean))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_index_of_big_endian_float64_shards_in_fortran_order(tmp_path, clean, encoding):
    state = dw.load(clean, "random", device="cpu").state_dict()
    np.savez(tmp_path / "pièce 1.npz", **{k: v.astype(">f8", order="F") for k, v in state.items()})
    index = {"weight_map": dict.fromkeys(state, "pièce 1.npz")}
    text = json.dumps(index, indent=1, ensure_ascii=False).replace("\n", "\r\n\r\n")
    weights = written(tmp_path / "w.index.json", text.encode(encoding))
    assert_array_equal(result(clean, weights), result(clean))


@pytest.mark.parametrize(
    ("name", "meant"),
    [("fp16", "float16"), ("Half", "float16"), ("BF16 ", "bfloat16"), ("fp32", "float32")],
)
def test_other_names_for_a_dtype(clean, name, meant):
    assert dw.load(clean, "random", name, device="cpu").dtype.name == meant


@pytest.fixture
def command(tmp_path):
    def run(*arguments, **variables):
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | variables
        line = [sys.executable, "-m", "dnnwrap", *arguments]
        return subprocess.run(line, capture_output=True, text=True, cwd=tmp_path, env=environment)

    return run


def test_the_command_line_with_files_from_windows(tmp_path, clean, command):
    written(tmp_path / "my model.yaml", SAVED["utf-16"])
    written(tmp_path / "my cmvn", f"\r\n{CMVN}\r\n".encode("utf-16"))
    written(tmp_path / "réglages 1.yaml", "device: CPU\r\narena_limit: 0.5GiB\r\n".encode("utf-16"))
    written(tmp_path / "my cpu.yaml", "format: 1\r\n\r\ndevice: cpu".encode("utf-8-sig"))
    np.save(tmp_path / "my x.npy", X[0].astype(">f8", order="F"))
    given = ("my model.yaml", "--config", "réglages 1.yaml", "--dtype", "half")

    files = ("my x.npy", "-o", "my y.npy", "--weights", "random", "--cmvn", "my cmvn")
    done = command("run", *given, *files)
    assert done.returncode == 0, done.stderr
    expected = result(clean, dtype="float16", cmvn=written(tmp_path / "cmvn", CMVN))
    assert_array_equal(np.load(tmp_path / "my y.npy"), expected[0], strict=True)

    done = command("audit", *given, "--profile", "my cpu.yaml", "--budget", "512 MiB", "--json")
    report = json.loads(done.stdout)
    assert (report["dtype"], report["budget_bytes"]) == ("float16", 2**29)


def test_a_path_that_the_locale_cannot_spell(tmp_path, command):
    written(tmp_path / "v.yaml", "format: 1\nextends: café.yaml")
    done = command("explain", "v.yaml", LC_ALL="C", PYTHONUTF8="0", PYTHONCOERCECLOCALE="0")
    assert done.returncode == 2 and "Set PYTHONUTF8=1" in done.stderr
