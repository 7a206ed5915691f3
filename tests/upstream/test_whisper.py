"""whisper-tiny with its real weights, against transformers."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
import transformers

import dnnwrap as dw
from tests.reference import DTYPES, assert_close

SPEECH = Path(__file__).parents[2] / "examples" / "speech.wav"


@pytest.fixture(scope="module")
def upstream():
    """From features to what the first block of transformers' encoder receives."""
    encoder = transformers.WhisperModel.from_pretrained("openai/whisper-tiny").encoder.double()
    encoder.layers, encoder.layer_norm = torch.nn.ModuleList(), torch.nn.Identity()
    return lambda x: encoder(torch.from_numpy(x).double()).last_hidden_state.detach().numpy()


def upstream_features(mels):
    extractor = transformers.WhisperFeatureExtractor(feature_size=mels)
    return extractor(
        soundfile.read(SPEECH)[0], sampling_rate=16000, return_tensors="np"
    ).input_features


@pytest.mark.parametrize(("name", "mels"), [("whisper-tiny", 80), ("whisper-large-v3", 128)])
def test_features(name, mels):
    ours = dw.read_input(dw.load(name, "random", device="cpu"), SPEECH)
    np.testing.assert_allclose(ours, upstream_features(mels)[0], rtol=0, atol=1e-3)


@pytest.mark.parametrize("dtype", DTYPES)
def test_output_for_the_same_features(runtime, upstream, dtype):
    x = upstream_features(80)
    assert_close(dw.load("whisper-tiny", dtype=dtype, runtime=runtime)(x), upstream(x), dtype)


def test_the_command_from_audio_to_output(device, upstream, tmp_path):
    command = ["run", "whisper-tiny", SPEECH, "-o", tmp_path / "y.npy", "--device", device]
    subprocess.run([sys.executable, "-m", "dnnwrap", *command], check=True)
    features = dw.read_input(dw.load("whisper-tiny", device="cpu"), SPEECH)
    assert_close(np.load(tmp_path / "y.npy"), upstream(features[None])[0])


def test_a_repository_that_is_not_there_is_a_clear_error():
    with pytest.raises(dw.InputError, match=r"cannot get absent\.safetensors from hf:openai/"):
        dw.load("whisper-tiny", "hf:openai/whisper-tiny/absent.safetensors", device="cpu")
