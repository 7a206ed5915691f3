"""Batched equals alone equals streamed equals windowed."""

import itertools
import re

import numpy as np
import pytest
import yaml
from numpy.testing import assert_array_equal

import dnnwrap as dw
from tests import reference
from tests.reference import DTYPES, assert_close, f64, normal

INPUTS = [  # the file's input, an item's shape with None for time
    ({"axes": ["time", "freq"], "freq": 23}, (None, 23)),
    ({"axes": ["channels", "time"], "channels": 6}, (6, None)),
    ({"axes": ["time", "channels"], "channels": 16}, (None, 16)),
    ({"axes": ["time"]}, (None,)),
]


class RandomStack:
    """A random model, and what it should give for an item alone, as (time, values)."""

    def __init__(self, seed, folder):
        rng = self.rng = np.random.default_rng(seed)
        source, self.item_shape = INPUTS[seed % 4]
        self.dtype = list(DTYPES)[seed // 4 % 3]
        self.time_axis, self.rank = self.item_shape.index(None), 2 if "freq" in source else 1
        self.layers = [{"type": "normalize", "name": "norm"}] * int(rng.integers(2))
        for index in range(rng.integers(1, 4)):
            layer = {"type": f"conv{self.rank}d", "name": f"c{index}"}
            layer |= {"out_channels": int(rng.choice([3, 8, 16]))}
            layer |= {"activation": [None, "relu", "tanh"][rng.integers(3)]}
            for key, top, columns in (("kernel_size", 6, 3), ("stride", 4, 2), ("dilation", 3, 1)):
                layer[key] = [int(rng.integers(1, top)), columns][: self.rank]
            padding = rng.integers(0, 6, 2) * rng.integers(0, 2, 2)
            self.layers.append(layer | {"padding": [padding.tolist(), [1, 0]][: self.rank]})
        self.is_flat = self.rank == 1 or bool(rng.integers(2))
        self.layers += [{"type": "flatten"}] * (self.is_flat and self.rank == 2)
        if self.is_flat and rng.integers(2):
            self.layers.append({"type": "positions", "name": "positions", "count": 2000})
        self.path = folder / "stack.yaml"
        self.path.write_text(yaml.safe_dump({"format": 1, "input": source, "layers": self.layers}))
        self.state = self.load(dw.Runtime("cpu")).state_dict()

    def load(self, runtime):
        return dw.load(self.path, "random", self.dtype, runtime)

    def item(self, length):
        return normal(self.rng, [length if n is None else n for n in self.item_shape], self.dtype)

    def by_time(self, y):
        y = y if self.is_flat else y.swapaxes(0, 1)
        return y.reshape(len(y), y[:1].size)

    def alone(self, item):
        x = f64(item).swapaxes(0, self.time_axis)
        if "norm.mean" in self.state:
            x = (x - self.state["norm.mean"]) * self.state["norm.istd"]
        x = x[None, None] if self.rank == 2 else x.reshape(len(x), x[:1].size).T[None, :, :, None]
        for layer in self.layers:
            if "kernel_size" in layer:
                weight, bias = (self.state[f"{layer['name']}.{key}"] for key in ("weight", "bias"))
                stride, dilation = ([*layer[key], 1][:2] for key in ("stride", "dilation"))
                padding = [*layer["padding"], [0, 0]][:2]
                if not x.shape[2] or x.shape[2] + sum(padding[0]) <= dilation[0] * (
                    weight.shape[2] - 1
                ):
                    return np.zeros((0, 0))
                weight = weight.reshape(*weight.shape[:3], -1)
                x = reference.conv2d(
                    x, weight, bias, stride, padding, dilation, 1, layer["activation"]
                )
        y = x[0].swapaxes(0, 1).reshape(x.shape[2], -1)
        return (
            y + f64(self.state["positions.weight"][: len(y)])
            if "positions.weight" in self.state
            else y
        )

    def check(self, found, item):
        expected = self.alone(item)
        assert len(found) == len(expected)
        if len(expected):
            assert_close(found, expected, self.dtype)

    def padded(self, items):
        longest = max(item.shape[self.time_axis] for item in items)
        batch = np.full((len(items), *self.item(longest + 3).shape), np.nan, DTYPES[self.dtype])
        for row, item in zip(batch, items, strict=True):
            row[tuple(map(slice, item.shape))] = item
        return batch

    def streamed(self, model, item, sizes):
        cuts = np.cumsum(self.rng.choice(sizes, item.shape[self.time_axis] + 1))
        chunks = np.split(item, cuts[cuts < item.shape[self.time_axis]], self.time_axis)
        stream = model.stream()
        results = [*map(stream.push, chunks), stream.flush()]
        return np.concatenate(
            [self.by_time(each) for each in results if each.size] or [np.zeros(0)]
        )


def least_arena(device, run):
    """The limit that the error asks for."""
    with dw.Runtime(device, arena_limit=1) as runtime, pytest.raises(dw.LimitError) as raised:
        run(runtime)
    return re.search(r"needs an arena of (.*?),", str(raised.value)).group(1)


@pytest.mark.parametrize("seed", range(48))
def test_random_stacks(device, tmp_path, seed):
    stack = RandomStack(seed, tmp_path)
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
            y, out_lengths = model(stack.padded(items), lengths)
            for item, listed, padded, length in zip(
                items, model(items), y, out_lengths, strict=True
            ):
                stack.check(stack.by_time(listed), item)
                stack.check(stack.by_time(padded)[:length], item)
                assert not stack.by_time(padded)[length:].any()
            pair = np.stack([items[0], -items[0]])
            for item, dense in zip(pair, model(pair), strict=True):
                stack.check(stack.by_time(dense), item)
            stack.check(stack.streamed(model, items[0], [0, 1, 7, 67, 200]), items[0])
            for item in items[1:6]:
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
