"""Mimi's two stacks with its published weights, on speech, against transformers."""

import copy
from pathlib import Path

import pytest
import soundfile
import soxr
import torch
import transformers

import dnnwrap as dw
from tests.reference import assert_close, f64
from tests.upstream.networks import decode, encode, part_of

SOURCE = "kyutai/mimi"
SPEECH = Path(__file__).parents[2] / "examples" / "speech.wav"
RATE = 24000
SAMPLES = 3 * RATE + 123  # so that the last frame is not full


@pytest.fixture(scope="module")
def mimi():
    return transformers.MimiModel.from_pretrained(SOURCE).requires_grad_(False)


@pytest.fixture(scope="module")
def speech():
    samples, rate = soundfile.read(SPEECH, dtype="float32")
    return torch.from_numpy(soxr.resample(samples, rate, RATE))[None, :SAMPLES]


@pytest.fixture(scope="module")
def codes(mimi, speech):
    return mimi.encode(speech[:, None]).audio_codes


@pytest.fixture(scope="module")
def encoded(runtime, speech):
    """By our encoder."""
    return dw.load("mimi-encoder", f"hf:{SOURCE}", "float32", runtime)(speech.numpy())


def exactly(call, stack, x):
    return call(copy.deepcopy(stack).double(), x.double()).numpy()


def test_the_encoder(mimi, speech, encoded):
    assert_close(encoded, exactly(encode, part_of(mimi, "MimiEncoder"), speech))


def test_the_rest_of_upstream_makes_the_same_codes(mimi, speech, codes, encoded):
    def replace(*_):
        return torch.from_numpy(f64(encoded)).float().mT

    with part_of(mimi, "MimiEncoder").register_forward_hook(replace):
        found = mimi.encode(torch.zeros_like(speech)[:, None]).audio_codes
    assert found.shape == codes.shape
    assert len(codes.unique()) > 100
    assert (found == codes).double().mean() >= 0.99


def test_the_decoder(runtime, mimi, codes):
    stack, inputs = part_of(mimi, "MimiDecoder"), []
    with stack.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0])):
        mimi.decode(codes)
    x = inputs[0].mT.contiguous()
    found = dw.load("mimi-decoder", f"hf:{SOURCE}", "float32", runtime)(x.numpy())
    assert_close(found, exactly(decode, stack, x))
