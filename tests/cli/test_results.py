"""What `run` writes for embeddings, for audio and for several outputs."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
from typer.testing import CliRunner

import dnnwrap as dw
from dnnwrap.cli import app
from tests.networks import NARROW
from tests.reference import assert_close

SPEECH = Path(__file__).parents[2] / "examples" / "speech.wav"
TWO = """format: 1
input: {axes: [time, channels], channels: 1}
layers: [{type: crop, crop: [1, 0], output: file}, {type: mean_pool, output: mean}]
outputs: [file, mean]
"""


def run(model, *arguments):
    params = [f"--param={key}={value}" for key, value in NARROW.get(model, {}).items()]
    command = ["run", model, *arguments, *params, "--weights=random", "--device=cpu"]
    return CliRunner().invoke(app, list(map(str, command)), catch_exceptions=False)


def loaded(name):
    return dw.load(name, "random", device="cpu", params=NARROW[name])


def test_an_embedding_for_each_file(tmp_path):
    (tmp_path / "in").mkdir()
    shutil.copy(SPEECH, tmp_path / "in" / "long.wav")
    samples, rate = soundfile.read(SPEECH)
    soundfile.write(tmp_path / "in" / "short.wav", samples[: rate // 2], rate)
    soundfile.write(tmp_path / "in" / "tiny.wav", samples[: rate // 50], rate)
    done = run("ecapa-tdnn", tmp_path / "in", "-o", tmp_path / "out")
    assert done.exit_code == 1 and "too short for its reflection" in done.output
    for name in ("long", "short"):
        expected = dw.run(loaded("ecapa-tdnn"), tmp_path / "in" / f"{name}.wav")
        assert expected.shape == (192,)
        assert_close(np.load(tmp_path / "out" / f"{name}.npy"), expected)


def test_audio_is_written_at_the_models_rate(tmp_path):
    run("hifigan-v1", SPEECH, "-o", tmp_path / "y.WAV")
    samples, rate = soundfile.read(tmp_path / "y.WAV")
    assert rate == 22050
    assert_close(samples, dw.run(loaded("hifigan-v1"), SPEECH))
    with pytest.raises(dw.InputError, match=r"no sample rate, so -o must name a \.npy file"):
        run("zipformer", SPEECH, "-o", tmp_path / "z.wav")


def test_several_outputs_go_to_one_archive(tmp_path):
    (model := tmp_path / "two.yaml").write_text(TWO)
    inputs = [tmp_path / "a.npy", tmp_path / "b.npy"]
    np.save(inputs[0], np.float32([[1], [2], [4]]))
    np.save(inputs[1], np.float32([[1], [7]]))
    run(model, inputs[0], "-o", tmp_path / "y.npz")
    run(model, *inputs, "-o", tmp_path / "out")
    for name, rows in (("y", [[2], [4]]), ("out/a", [[2], [4]]), ("out/b", [[7]])):
        with np.load(tmp_path / f"{name}.npz") as archive:
            found = {key: each.tolist() for key, each in archive.items()}
        assert found == {"file": rows, "mean": [np.mean(rows)]}
    with pytest.raises(dw.InputError, match=r"several outputs, so -o must name a \.npz"):
        run(model, inputs[0], "-o", tmp_path / "y.npy")
