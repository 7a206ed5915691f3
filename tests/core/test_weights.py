"""Where weights come from, and how their keys are found."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from safetensors.numpy import save_file

import dnnwrap as dw
from tests.reference import wenet_checkpoint

NAME = "wenet-conv2d8"


@pytest.fixture
def state():
    return wenet_checkpoint(NAME, np.random.default_rng(0))


def load(weights, **options):
    return dw.load(NAME, weights, device="cpu", **options)


def assert_holds(model, state):
    expected = {k.removeprefix("encoder.").removeprefix("embed."): v for k, v in state.items()}
    assert model.state_dict().keys() == expected.keys()
    for key, values in model.state_dict().items():
        assert_array_equal(values, expected[key].astype(np.float32))


@pytest.mark.parametrize("form", ["mapping", "safetensors", "bfloat16", "npz", "folder"])
def test_a_whole_checkpoint_in_any_form(state, tmp_path, form):
    if form == "bfloat16":
        state = {key: values.astype(ml_dtypes.bfloat16) for key, values in state.items()}
    whole = state | {"decoder.conv.0.weight": np.ones(3), "steps": np.arange(2)}
    save_file(whole, tmp_path / "w.safetensors")
    source = {"mapping": whole, "folder": tmp_path}.get(form, str(tmp_path / "w.safetensors"))
    if form == "npz":
        np.savez(source := tmp_path / "w.npz", **whole)
    assert_holds(load(source), state)


def test_cmvn_is_optional_but_never_half_there_or_overlooked(state):
    assert_holds(load({k.removeprefix("encoder.embed."): v for k, v in state.items()}), state)
    del state["encoder.global_cmvn.mean"]
    with pytest.raises(dw.InputError, match=r"lack 'encoder\.global_cmvn\.mean'"):
        load(state)
    del state["encoder.global_cmvn.istd"]
    assert_holds(load(state), state)


def test_two_copies_need_a_prefix(state):
    both = {f"teacher.{key}": -values for key, values in state.items()}
    both |= {f"student.{key}": values for key, values in state.items()}
    with pytest.raises(dw.InputError, match=r"'student\.encoder\.embed\.', 'teacher\."):
        load(both)
    assert_holds(load(both, prefix="student.encoder.embed"), state)


def test_a_missing_or_misshapen_tensor_is_named(state):
    state["encoder.embed.linear.weights"] = state.pop("encoder.embed.linear.weight")
    with pytest.raises(dw.InputError, match=r"lack '\S+linear\.weight'.* '\S+linear\.weights'"):
        load(state)
    state["encoder.embed.linear.weight"] = np.ones((256, 9))
    with pytest.raises(dw.InputError, match=r"linear\.weight' has shape \(256, 9\).*\(256, 2304\)"):
        load(state)


def test_random_weights_are_seeded_and_never_a_default():
    assert_holds(load("random"), load("random").state_dict())
    with pytest.raises(dw.InputError, match="names no weights"):
        load(None)
