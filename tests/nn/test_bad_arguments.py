"""Bad arguments and arrays get an error that names the cause."""

import re

import numpy as np
import pytest

import dnnwrap as dw


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


@pytest.fixture
def conv():
    layer = dw.Conv2d(2, 4, 3, device="cpu")
    layer.load_state_dict({"weight": ones(4, 2, 3, 3), "bias": ones(4)})
    return layer


def refused(words):
    return pytest.raises(dw.InputError, match=re.escape(words))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"kernel_size": 0}, "kernel_size must be an integer of at least 1, not 0"),
        ({"stride": (1, 2, 3)}, "stride must be an integer or 2 of them"),
        ({"dilation": 1.5}, "dilation must be an integer"),
        ({"padding": -1}, "padding must be an integer of at least 0"),
        ({"padding": (1, 1, 1, 1)}, "(before, after) pair for each of 2 axes"),
        ({"padding": "same", "stride": 2}, "padding='same' needs stride 1"),
        ({"padding": 2**40}, "padding is 1099511627776, over the limit"),
        ({"groups": 3}, "in_channels (4) must be a multiple of groups (3)"),
        ({"activation": "rellu"}, "Did you mean 'relu'?"),
        ({"layout": "NHCW"}, "unknown layout 'NHCW'"),
        ({"dtype": "float64"}, "'float64' is not supported. The widest is float32"),
        ({"bias": "no"}, "bias must be true or false"),
        ({"padding_mode": "circular"}, "padding_mode='circular' is not supported"),
        ({"runtime": "cpu"}, "runtime must be a dnnwrap.Runtime"),
    ],
)
def test_a_layers_arguments(options, words):
    with refused(words) as raised:
        dw.Conv2d(**{"in_channels": 4, "out_channels": 6, "kernel_size": 3} | options)
    assert str(raised.value).startswith("Conv2d: ")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"x": ones(5, 5)}, "must have 4 axes: (batch, channels, height, width)"),
        ({"x": ones(1, 3, 5, 5)}, "its channels axis is 3, but it must be 2"),
        ({"x": ones(1, 2, 5, 5, dtype=np.int32)}, "has dtype int32, but it must hold floats"),
        ({"x": ones(1, 2, 5, 2)}, "an input of 2 columns is shorter than the kernel; at least 3"),
        ({"x": [[1.0]]}, "expected a NumPy, PyTorch, CuPy or JAX array, not list"),
        ({"residual": ones(1, 4, 3, 1)}, "residual has shape (1, 4, 3, 1), but the result has"),
        ({"out": ones(1, 4, 3, 3, dtype=np.float16)}, "out has dtype float16"),
        ({"out": ones(1, 4, 9)}, "out has shape (1, 4, 9)"),
        ({"out": np.broadcast_to(ones(1), (1, 4, 3, 3))}, "out is read-only"),
    ],
)
def test_a_calls_arrays(conv, arguments, words):
    with refused(words):
        conv(**{"x": ones(1, 2, 5, 5)} | arguments)
    assert (conv(ones(1, 2, 5, 5)) == 19).all()


@pytest.mark.parametrize(
    ("state", "words"),
    [
        ({"weight": ones(4, 2, 3, 3)}, "'bias' is missing"),
        ({"weight": ones(4, 2, 3, 3), "bias": ones(4), "gain": ones(4)}, "'gain' is unexpected"),
        (
            {"weight": 2 * ones(4, 2, 3, 3), "bias": ones(5)},
            "'bias' has shape (5,), but the layer needs (4,)",
        ),
        ({"weight": ones(4, 2, 3, 3, dtype=np.int8), "bias": ones(4)}, "'weight' is int8"),
        ({"weight": ones(4, 2, 3, 3), "bias": np.full(4, 1e300)}, "past the largest float32"),
    ],
)
def test_a_bad_state_dict_leaves_the_old_weights(conv, state, words):
    with refused(words):
        conv.load_state_dict(state)
    assert (conv.state_dict()["weight"] == 1).all()


def test_a_layer_without_weights():
    with refused("has no weights yet. Call load_state_dict"):
        dw.Linear(2, 2)(ones(2))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((ones(1, 2, 5, dtype=float), ones(3, 2, 1, dtype=float)), "has dtype float64, but must"),
        ((ones(1, 2, 5), ones(3, 2, 1, dtype=np.float16)), "the weight has dtype float16"),
        ((ones(1, 2, 5), ones(3, 2)), "the weight has shape (3, 2), but it must have 3 axes"),
        ((ones(1, 2, 5), ones(3, 2, 1), ones(2)), "out_channels axis is 2, but it must be 3"),
        ((ones(1, 2, 5), ones(3, 2, 1), None, {}), "stride must be an integer"),
    ],
)
def test_a_functions_arguments(arguments, words):
    with refused(words):
        dw.conv1d(*arguments)


@pytest.mark.parametrize(
    ("second", "words"),
    [
        (lambda: dw.Conv2d(5, 4, 1), "it receives 4 channels, but takes 5"),
        (lambda: dw.Conv2d(4, 4, 1, dtype="half"), "but the next in float16"),
        (lambda: dw.Conv2d(4, 4, 1, layout="NHWC"), "Set layout or out_layout"),
        (lambda: dw.Linear(4, 4), "the next takes (*, *, *, channels)"),
        (lambda: dw.Conv2d(4, 4, 1, runtime=dw.Runtime("cpu")), "different runtimes"),
        (lambda: np.tanh, "expected a dnnwrap layer"),
    ],
)
def test_layers_that_do_not_chain(conv, second, words):
    with refused(words):
        dw.Sequential(conv, second())


def test_more_frames_than_positions():
    with refused("the input has 3001 frames, but the 1500 positions allow at most 3000"):
        dw.load("whisper-tiny", "random", device="cpu")(ones(1, 80, 3001))


def test_a_layer_cannot_be_changed_behind_its_plans(conv):
    with pytest.raises(AttributeError, match="activation cannot be changed"):
        conv.activation = "relu"


def four_axes(channels):
    return np.ones((1, channels, 3, 3), np.float32)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: dw.BatchNorm2d(2, track_running_stats=False), "the rest of its batch"),
        (lambda: dw.BatchNorm2d(2)(four_axes(2)), "has no weights yet"),
        (lambda: dw.GroupNorm(1, 2, affine=False)(four_axes(3)), "is 3, but it must be 2"),
        (lambda: dw.GroupNorm(3, 4), "must be a multiple of num_groups (3)"),
        (lambda: dw.LayerNorm([4, 4]), "only that one axis"),
        (lambda: dw.LayerNorm(4, eps="1e-5"), "eps must be a number"),
        (lambda: dw.GLU(2)(four_axes(2)), "it must be the channels"),
        (lambda: dw.GLU(1)(four_axes(3)), "a GLU needs an even number"),
        (lambda: dw.GLU(1)(four_axes(0)), "has no channels"),
        (lambda: dw.MaxPool2d(2, padding=2), "nothing but padding"),
        (lambda: dw.MaxPool2d(4)(four_axes(1)), "at least 4 are needed"),
        (lambda: dw.ZeroPad2d((1, 2)), "an integer or 4 of them"),
        (lambda: dw.ZeroPad1d(-1), "at least 0"),
        (lambda: dw.Residual(dw.Conv2d(2, 3, 1)), "give 3 channels, but its shortcut gives 2"),
        (lambda: dw.Residual(dw.Conv2d(2, 2, 3, 2)), "(n - 1) // 2, but its shortcut gives n."),
        (lambda: dw.Residual(dw.GLU(1))(four_axes(2)), "1 channels, but its shortcut gives 2"),
        (lambda: dw.Residual(dw.Conv1d(2, 2, 1, out_layout="NLC")), "the shortcut gives"),
        (lambda: dw.Sequential(dw.Conv1d(2, 2, 1), dw.LayerNorm(2)), "Set layout"),
        (lambda: dw.Sequential(dw.Conv1d(2, 2, 1), dw.GLU(1, dtype="half")), "one dtype"),
        (
            lambda: dw.Sequential(dw.GLU(1), dw.GroupNorm(1, 2, affine=False))(four_axes(2)),
            "receives 1 channels, but takes 2",
        ),
        (
            lambda: dw.BatchNorm1d(1, affine=False).load_state_dict(
                {"running_mean": np.ones(1), "running_var": -np.ones(1)}
            ),
            "a variance is not negative",
        ),
    ],
)
def test_the_other_layers(call, words):
    with refused(words):
        call()
