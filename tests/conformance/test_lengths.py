"""Batched equals alone equals streamed equals windowed."""

import itertools
import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import dnnwrap as dw
from tests import reference
from tests.reference import DTYPES, assert_close, f64, normal
from tests.stacks import RandomStack


def least_arena(device, run):
    """The limit that the error asks for."""
    with dw.Runtime(device, arena_limit=1) as runtime, pytest.raises(dw.LimitError) as raised:
        run(runtime)
    return re.search(r"needs an arena of (.*?),", str(raised.value)).group(1)


@pytest.mark.parametrize("seed", range(36))
@pytest.mark.parametrize("has_blocks", [False, True])
def test_random_stacks(device, tmp_path, seed, has_blocks):
    stack = RandomStack(seed, tmp_path, has_blocks)
    lengths = [
        400,
        0,
        1,
        *stack.rng.integers(2, 12, 2).tolist(),
        *stack.rng.integers(12, 150, 3).tolist(),
    ]
    items = [stack.item(length) for length in lengths]
    needed = least_arena(device, lambda runtime: stack.load(runtime)(items))
    for limit in ("1GiB", needed, 3 * dw.Runtime(arena_limit=needed).settings.arena_limit):
        with dw.Runtime(device, arena_limit=limit, tune="heuristic") as runtime:
            model = stack.load(runtime)
            # The least arena gives one row in each window, so a shorter item has plenty.
            longest = max(150, model.dense_call().packed.shortest) if limit == needed else 400
            stack.check_every_way_in(model, [longest, *lengths[1:]])
            for item in items[1:6] if stack.can_stream else ():
                stack.check(stack.streamed(model, item, [0, 1, 1, 2]), item)
            assert runtime.stats().arena_bytes <= runtime.settings.arena_limit


@pytest.fixture(scope="module")
def wenet(runtime):
    state = reference.wenet_checkpoint("wenet-conv2d4", np.random.default_rng(0))
    model = dw.load("wenet-conv2d4", state, runtime=runtime)
    return model, lambda item: reference.wenet("wenet-conv2d4", state, item[None])[0]


@pytest.mark.parametrize("kind", [list, tuple, np.int32, np.uint8])
def test_lengths_come_from_each_item_and_keep_their_kind(wenet, kind):
    (model, alone), x = wenet, normal(np.random.default_rng(0), (3, 100, 80))
    lengths = kind([100, 50, 6])
    y, out_lengths = model(x, lengths)
    assert list(out_lengths) == [24, 11, 0]
    assert type(out_lengths) is type(lengths)
    assert np.asarray(out_lengths).dtype == np.asarray(lengths).dtype
    assert y.shape == (3, 24, 256)
    assert_close(y[1, :11], alone(x[1, :50]))


def test_out_may_have_any_strides_and_its_padding_is_cleared(wenet):
    (model, alone), x = wenet, normal(np.random.default_rng(0), (2, 31, 80))
    out = np.full((256, 7, 2), np.nan, np.float32).T
    assert model(x, [15, 31], out=out)[0] is out
    assert_close(out[0, :3], alone(x[0, :15]))
    assert_close(out[1], alone(x[1]))
    assert not out[0, 3:].any()


def test_nothing_to_do_gives_empty_results(wenet):
    model, x = wenet[0], np.ones((2, 20, 80), np.float32)
    assert model([]) == []
    assert model(x[:0], [])[0].shape == (0, 4, 256)
    assert (model(x[:, :3], [3, 1])[0].shape, model(x[:, :3], [3, 1])[1]) == ((2, 0, 256), [0, 0])
    assert_array_equal(model(x, [0, 0])[0], np.zeros((2, 4, 256)))
    assert model.stream().flush().shape == (0, 256)


def test_items_of_any_float_type_and_strides_share_a_round(wenet):
    (model, alone), x = wenet, np.random.default_rng(0).integers(-4, 4, (19, 80))
    items = [x.astype(dtype, order=order) for dtype in (*DTYPES.values(), float) for order in "CF"]
    for y in model([*items, items[0][::-1].copy()[::-1]]):
        assert_close(y, alone(x))


def test_more_items_than_one_table_holds(runtime, tmp_path):
    stack = RandomStack(2, tmp_path)
    items = [stack.item(30 + index % 7) for index in range(1251)]
    results = stack.load(runtime)(items)
    for index in (0, 33, 34, 1023, 1024, 1250):
        stack.check(results[index], items[index])


def test_a_stream_gives_each_frame_as_soon_as_it_is_final(runtime, wenet):
    stream, x = wenet[0].stream(), np.ones((67, 80), np.float32)
    counts = [len(stream.push(x[:size])) for size in (6, 1, 3, 1, 0, 64)]
    assert [*counts, len(stream.flush())] == [0, 1, 0, 1, 0, 16, 0]
    with pytest.raises(dw.InputError, match="flushed"):
        stream.push(x)
    # Whisper's frame j reads up to frame 2j + 2, and its last one reads padding.
    stream = dw.load("whisper-tiny", "random", runtime=runtime).stream()
    assert [len(stream.push(x.T[:, :size])) for size in (2, 1, 1, 2)] == [0, 1, 0, 1]
    assert len(stream.flush()) == 1


@pytest.mark.parametrize("sizes", [[1], [7], [67], [1, 7, 0, 67]])
def test_chunks_of_any_size_give_the_result_of_the_whole_input(wenet, sizes):
    (model, alone), x = wenet, normal(np.random.default_rng(0), (83, 80))
    cuts, stream = np.cumsum(sizes * len(x)), model.stream()
    results = [stream.push(chunk) for chunk in np.split(x, cuts[cuts < len(x)])]
    assert_close(np.concatenate([*results, stream.flush()]), alone(x))


def test_open_streams_stay_apart_and_outlive_a_bad_chunk(wenet):
    (model, alone), items = wenet, normal(np.random.default_rng(0), (5, 40, 80))
    streams, results = [model.stream() for _ in items], [[] for _ in items]
    for start, index in itertools.product(range(0, 40, 5), range(5)):
        chunk = items[index, start : start + 5].copy()
        results[index].append(streams[index].push(chunk))
        chunk[...] = np.nan
        with pytest.raises(dw.InputError, match="the chunk has shape"):
            streams[index].push(chunk[None])
    for item, stream, pushed in zip(items, streams, results, strict=True):
        assert_close(np.concatenate([*pushed, stream.flush()]), alone(item))


@pytest.mark.parametrize("seed", range(12))
def test_layers_past_the_arena_limit_run_in_windows(device, seed):
    rng, dtype = np.random.default_rng(seed), list(DTYPES)[seed % 3]
    x = expected = normal(rng, (3, 8, 47, 12), dtype)
    layers = []
    for _ in range(2):
        stride, pad = (int(rng.integers(1, 3)), 1), (rng.integers(0, 5, 2).tolist(), (1, 1))
        weight, bias = reference.weight_and_bias(rng, (8, 8, 3, 3), dtype)
        layers.append(dw.Conv2d(8, 8, 3, stride, pad, dtype=dtype))
        layers[-1].load_state_dict({"weight": weight, "bias": bias})
        expected = reference.conv2d(expected, weight, bias, stride, pad)
    residual = normal(rng, expected.shape, dtype)
    expected += f64(residual)

    def run(runtime):
        out = residual.copy()
        return dw.Sequential(*layers, runtime=runtime)(x, out, out=out if seed % 2 else None)

    for limit in (least_arena(device, run), "48KiB"):
        with dw.Runtime(device, arena_limit=limit, tune="heuristic") as runtime:
            assert_close(run(runtime), expected, dtype)
            assert runtime.stats().arena_bytes <= runtime.settings.arena_limit


def test_a_norm_over_time_sees_neither_padding_nor_windows(device):
    rng, runs = np.random.default_rng(0), []
    x = normal(rng, (2, 22000)) + np.linspace(-1, 3, 22000, dtype=np.float32)
    x[0, 11000:] = np.nan
    for limit in ("1GiB", "128KiB"):
        with dw.Runtime(device, arena_limit=limit, tune="heuristic") as runtime:
            model = dw.load("wav2vec2-base", "random", runtime=runtime, params={"width": 16})
            model.warmup(batch=2, length=22000)
            warm = runtime.stats()
            runs.append(model(x, [11000, 22000]))
            assert model(x, [399, 400])[1] == [0, 1]
            assert runtime.stats().plan_misses == warm.plan_misses
            assert runtime.stats().arena_bytes == warm.arena_bytes <= runtime.settings.arena_limit
            with pytest.raises(dw.InputError, match=r"399 samples .* at least 400"):
                model(x[:, :399])
    state = model.state_dict()
    for item, length in enumerate((11000, 22000)):
        y = x[None, None, item, :length]
        for index, stride in enumerate((5, 2, 2, 2, 2, 2, 2)):
            y = reference.conv1d(y, state[f"conv_layers.{index}.conv.weight"], stride=stride)
            if index == 0:
                affine = (state[f"conv_layers.0.layer_norm.{key}"] for key in ("weight", "bias"))
                y = reference.group_norm(y[..., None], 16, *affine)[..., 0]
            y = reference.ACTIVATIONS["gelu"](y)
        for found, lengths in runs:
            assert_close(found[item, : lengths[item]], y[0].T)
