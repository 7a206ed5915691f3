"""Lengths, lists and streams that cannot be run."""

import gc
import re
import sys

import numpy as np
import pytest

import dnnwrap as dw

X = np.ones((2, 20, 80), np.float32)


@pytest.fixture(scope="module")
def wenet():
    return dw.load("wenet-conv2d4", "random", device="cpu")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((X, [20]), "there are 1 lengths for a batch of 2"),
        ((X, [20, 21]), "lengths[1] is 21, but must be from 0 to 20"),
        ((X, [-1, 20]), "lengths[0] is -1"),
        ((X, [1.0, 0.5]), "lengths must be integers, not 1.0"),
        ((X, np.float32([1, 0.5])), "not float32 of shape (2,)"),
        ((X, np.ones((2, 20), bool)), "not bool of shape (2, 20)"),
        ((X, 20), "lengths must be a list or an array, not int"),
        (([X[0], X[1, :, :40]],), "the item at index 1 has shape (20, 40)"),
        (([X[0], None],), "the item at index 1: expected a NumPy"),
        (([X],), "must have 2 axes: (time, freq)"),
        (([X[0]], [20]), "a list of items takes neither lengths nor out"),
    ],
)
def test_a_bad_call(wenet, arguments, words):
    with pytest.raises(dw.InputError, match=re.escape(words)):
        wenet(*arguments)


def test_positions_limit_each_item_and_each_stream_but_not_the_padding():
    model = dw.load("whisper-tiny", "random", device="cpu")
    x, stream = np.ones((1, 80, 3100), np.float32), model.stream()
    assert model(x, [10])[0].shape == (1, 1550, 384)
    stream.push(x[0, :, :10])
    for call in (
        lambda: model(x, [3001]),
        lambda: model(list(x)),
        lambda: stream.push(x[0, :, :2991]),
    ):
        with pytest.raises(dw.InputError, match="positions allow at most 3000"):
            call()
    assert len(stream.flush()) == 1


def test_a_model_of_images_has_no_lengths(tmp_path):
    (tmp_path / "m.yaml").write_text(
        "format: 1\ninput: {axes: [channels, height, width], channels: 3}\n"
        "layers: [{type: conv2d, name: c, out_channels: 4, kernel_size: 3}]"
    )
    with pytest.raises(dw.InputError, match="has no time axis, so it cannot stream"):
        dw.load(tmp_path / "m.yaml", "random").stream()


def test_a_norm_over_all_of_time_is_named_as_the_reason_against_streaming():
    with pytest.raises(dw.InputError, match=r"0\.layer_norm' is a group norm over all of time"):
        dw.load("wav2vec2-base", "random", params={"width": 4}).stream()


def test_a_result_too_large_for_memory_is_a_limit_error(wenet):
    with pytest.raises(dw.LimitError, match="cannot allocate a result"):
        wenet(np.broadcast_to(np.float32(1), (10**6, 10**8, 80)))


def test_split_work_refuses_an_out_that_overlaps_its_input():
    x, weight = np.ones((4, 8, 500), np.float32), np.ones((8, 8, 3), np.float32)
    with pytest.raises(dw.LimitError, match="out overlaps the input"):
        dw.conv1d(x, weight, padding=1, out=x, runtime=dw.Runtime("cpu", arena_limit="8KiB"))
    assert (x == 1).all()


def test_memory_grows_with_neither_shapes_nor_pushes_nor_streams(tmp_path):
    (tmp_path / "m.yaml").write_text(
        "format: 1\ninput: {axes: [time]}\n"
        "layers: [{type: conv1d, name: c, out_channels: 2, kernel_size: 3}]"
    )
    model, rng = dw.load(tmp_path / "m.yaml", "random", device="cpu"), np.random.default_rng(0)
    model.warmup(batch=4, length=300)
    x, stream, sizes = np.ones((4, 300), np.float32), model.stream(), []
    for _ in range(2):
        for batch, length in rng.integers(1, (5, 300), (300, 2)):
            model(x[:batch, :length], [length] * batch)
            stream.push(x[0, :length])
            model.stream().push(x[0, :length])
        gc.collect()
        sizes.append(sys.getallocatedblocks())
    assert sizes[1] - sizes[0] < 300  # fewer objects than there were turns
