"""Model files that define their own activations."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import dnnwrap as dw
from tests import reference, sources
from tests.reference import assert_close, f64, normal

EXAMPLES = Path(__file__).parents[2] / "examples"
ZIPFORMER = Path(__file__).parents[1] / "stored" / "zipformer.yaml"
LEAKY = """format: 1
params: {slope: 0.5}
input: {axes: [time, channels], channels: 1}
activations:
  leaky:
    source: "template <typename T> T f(T x, T a) { return x > 0 ? x : a * x; }"
    scalars: {a: $slope}
layers:
  - {type: residual, activation: leaky, layers: [{type: activation, activation: leaky}]}
"""


def zipformer(state, x):
    y = x[None, None]
    for name, stride, padding in (("0", (1, 1), 1), ("4", (2, 2), 0), ("7", (1, 2), 0)):
        tensors = (state[f"conv.{name}.{key}"] for key in ("weight", "bias"))
        y = sources.swoosh(reference.conv2d(y, *tensors, stride, ((0, 0), (padding, padding))))
    frames = y[0].transpose(1, 0, 2).reshape(y.shape[2], -1)
    return frames @ f64(state["out.weight"]).T + f64(state["out.bias"])


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_files_own_activation_in_a_padded_batch_and_in_a_stream(runtime, compiler, dtype):
    model = dw.load(ZIPFORMER, "random", dtype, runtime, trust_source=True)
    x = normal(np.random.default_rng(0), (2, 31, 80), dtype)
    y, lengths = model(x, [31, 18])
    assert list(lengths) == [12, 5] and not y[1, 5:].any()
    assert_close(y[0], zipformer(model.state_dict(), x[0]), dtype)
    assert_close(y[1, :5], zipformer(model.state_dict(), x[1, :18]), dtype)
    stream = model.stream()
    pushed = [stream.push(x[0, :20]), stream.push(x[0, 20:]), stream.flush()]
    assert_close(np.concatenate(pushed), f64(y[0]), dtype)
    assert dw.audit(model, 2, 31).worst.arena_bytes > 0


def test_scalars_take_parameters_and_a_variant_inherits_the_code(runtime, compiler, tmp_path):
    (tmp_path / "base.yaml").write_text(LEAKY)
    (tmp_path / "more.yaml").write_text("format: 1\nextends: base.yaml\nparams: {slope: 0.25}")
    model = dw.load(tmp_path / "more.yaml", "random", runtime=runtime, trust_source=True)
    assert model(np.float32([[[-16], [3]]])).ravel().tolist() == [-5, 6]
    for opening in (dw.load, dw.audit):
        with pytest.raises(dw.InputError, match=r"base\.yaml, line 4: .*trust_source=True"):
            opening(tmp_path / "more.yaml")


@pytest.mark.parametrize(
    ("old", "new", "trust", "message"),
    [
        ("", "", "no", "trust_source must be true or false"),
        ("activation: leaky}", "activation: leeky}", True, "Did you mean 'leaky'"),
        ("activation: leaky}", "activation: {source: x}}", True, "under the key activations"),
        ("  leaky:", "  ReLU:", True, "line 5: 'ReLU' is built in"),
        ("scalars:", "scalar:", True, "line 7: unknown key 'scalar'"),
        ("{a: $slope}", "{}", True, "line 6: an activation has one input"),
        ("T f(", "f(", True, "line 6: cannot read the last function's signature"),
    ],
)
def test_a_wrong_definition(tmp_path, old, new, trust, message):
    (tmp_path / "m.yaml").write_text(LEAKY.replace(old, new))
    with pytest.raises(dw.InputError, match=message):
        dw.load(tmp_path / "m.yaml", "random", trust_source=trust)


def test_the_command_needs_the_flag(device, compiler, tmp_path):
    command = [sys.executable, "-m", "dnnwrap", "run", ZIPFORMER, EXAMPLES / "speech.wav"]
    command += ["-o", tmp_path / "y.npy", "--weights", "random", "--device", device]
    refused = subprocess.run(command, capture_output=True, text=True)
    assert refused.returncode == 2 and "--trust-source" in refused.stderr
    assert not (tmp_path / "y.npy").exists()
    subprocess.run([*command, "--trust-source"], check=True)
    model = dw.load(ZIPFORMER, "random", device="cpu", trust_source=True)
    features = dw.read_input(model, EXAMPLES / "speech.wav")
    assert_close(np.load(tmp_path / "y.npy"), zipformer(model.state_dict(), features))
