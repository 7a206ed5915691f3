"""The models that name their weights, with those weights, against transformers and timm."""

import functools
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
import pytest
import soundfile
import torch

import dnnwrap as dw
from tests.reference import DTYPES, assert_close, f64
from tests.upstream.pretrained import RECOGNIZERS

SPEECH = Path(__file__).parents[2] / "examples" / "speech.wav"
SAMPLES = soundfile.read(SPEECH, dtype="float32")[0]
HALVES = ("float16", "bfloat16")
TOO_SENSITIVE = pytest.mark.xfail(
    reason="these weights magnify rounding past the tolerance, in PyTorch's halves too",
    raises=AssertionError,
)


@pytest.fixture(scope="module")
def upstream():
    return functools.cache(lambda name: RECOGNIZERS[name]())


@pytest.fixture(scope="module")
def timm_resnet(import_or_skip):
    with pytest.MonkeyPatch.context() as patch:
        # timm's ResNet runs none of torchvision, which does not import beside every PyTorch build.
        if not find_spec("torchvision"):
            for part in ("", ".datasets", ".ops.misc", ".transforms", ".transforms.functional"):
                patch.setitem(sys.modules, f"torchvision{part}", MagicMock())
        timm = import_or_skip("timm")
    model = timm.create_model("resnet18.a1_in1k", pretrained=True)
    return model.double().eval().requires_grad_(False)


@pytest.fixture(scope="module")
def smooth_image():
    coarse = torch.randn(1, 3, 7, 7, generator=torch.Generator().manual_seed(0))
    return torch.nn.functional.interpolate(coarse, size=224, mode="bicubic")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", RECOGNIZERS)
def test_output_for_the_same_features(runtime, upstream, name, dtype):
    x = upstream(name).features(SAMPLES)
    found = dw.load(name, dtype=dtype, runtime=runtime)(x)
    assert_close(found, upstream(name).front_end(x), dtype)


@pytest.mark.parametrize("name", RECOGNIZERS)
def test_the_rest_of_upstream_hears_the_same_words(runtime, upstream, name):
    theirs = upstream(name)
    expected = theirs.transcript(theirs.features(SAMPLES))
    assert len(expected.split()) > 5
    for dtype in ("float32", "float16"):
        found = dw.run(dw.load(name, dtype=dtype, runtime=runtime), SPEECH)
        assert theirs.transcript_after(found[None]) == expected


@pytest.mark.parametrize(
    "dtype", ["float32", *(pytest.param(half, marks=TOO_SENSITIVE) for half in HALVES)]
)
def test_resnet18(runtime, timm_resnet, smooth_image, dtype):
    found = dw.load("resnet18", dtype=dtype, runtime=runtime)(smooth_image.numpy())
    assert_close(found, timm_resnet.forward_features(smooth_image.double()).numpy(), dtype)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_timms_head_sees_the_same_top_classes(runtime, timm_resnet, smooth_image, dtype):
    found = dw.load("resnet18", dtype=dtype, runtime=runtime)(smooth_image.numpy())
    ours = timm_resnet.forward_head(torch.from_numpy(f64(found)))
    theirs = timm_resnet(smooth_image.double())
    assert ours.topk(5).indices.tolist() == theirs.topk(5).indices.tolist()


def test_whisper_runs_long_audio_in_pieces(runtime, upstream, tmp_path):
    soundfile.write(tmp_path / "long.wav", np.resize(SAMPLES, 35 * 16000), 16000, "FLOAT")
    model = dw.load("whisper-tiny", runtime=runtime)
    pieces = np.stack(np.hsplit(dw.read_input(model, tmp_path / "long.wav"), 2))
    expected = np.concatenate(upstream("whisper-tiny").front_end(pieces))
    assert_close(dw.run(model, tmp_path / "long.wav"), expected)


@pytest.mark.parametrize("name", RECOGNIZERS)
def test_the_command_from_audio_to_output(device, upstream, tmp_path, name):
    command = ["run", name, SPEECH, "-o", tmp_path / "y.npy", "--device", device]
    subprocess.run([sys.executable, "-m", "dnnwrap", *command], check=True)
    features = dw.read_input(dw.load(name, "random", device="cpu"), SPEECH)
    assert_close(np.load(tmp_path / "y.npy"), upstream(name).front_end(features[None])[0])


def test_a_repository_that_is_not_there_is_a_clear_error():
    with pytest.raises(dw.InputError, match=r"cannot get absent\.safetensors from hf:openai/"):
        dw.load("whisper-tiny", "hf:openai/whisper-tiny/absent.safetensors", device="cpu")


@pytest.mark.parametrize("name", RECOGNIZERS)
def test_accelerate_changes_no_word(upstream, name):
    recognizer, runtime = upstream(name), dw.Runtime("cpu")
    features = recognizer.features(SAMPLES)
    expected = recognizer.transcript(features)
    try:
        dw.torch.accelerate(recognizer.model, runtime)
        assert recognizer.transcript(features) == expected
        share = dw.torch.report(recognizer.model).share
    finally:
        dw.torch.restore(recognizer.model)
    assert len(expected.split()) > 3
    assert share == 1
