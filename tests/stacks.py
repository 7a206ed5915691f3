"""Models from lists of layers, each with what it should give."""

import itertools
import math

import numpy as np
import yaml

import dnnwrap as dw
from tests import reference
from tests.reference import DTYPES, assert_close, f64, normal

INPUTS = [  # the file's input, an item's shape with None for time
    ({"axes": ["time", "freq"], "freq": 23}, (None, 23)),
    ({"axes": ["channels", "time"], "channels": 6}, (6, None)),
    ({"axes": ["time", "channels"], "channels": 16}, (None, 16)),
    ({"axes": ["time"]}, (None,)),
]


def conv(name, channels, kernel, stride, padding=None, **more):
    layer = {"type": f"conv{len(kernel)}d", "name": name, "out_channels": channels}
    padding = padding or [[0, 0]] * len(kernel)
    return layer | {"kernel_size": kernel, "stride": stride, "padding": padding, **more}


class Stack:
    """A model, and what it should give for an item alone, as (time, values)."""

    def __init__(self, given, layers, dtype, folder, rng):
        source, self.item_shape = given
        self.layers, self.dtype, self.rng = layers, dtype, rng
        self.time_axis, self.rank = self.item_shape.index(None), 2 if "freq" in source else 1
        self.can_stream = "group_norm" not in str(layers)
        self.is_flat = self.rank == 1 or {"type": "flatten"} in layers
        self.path = folder / "stack.yaml"
        self.path.write_text(yaml.safe_dump({"format": 1, "input": source, "layers": layers}))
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
        x = self._through(self.layers, x)
        if not x.size:
            return np.zeros((0, 0))
        y = x[0].swapaxes(0, 1).reshape(x.shape[2], -1)
        return (
            y + f64(self.state["positions.weight"][: len(y)])
            if "positions.weight" in self.state
            else y
        )

    def _through(self, layers, x):
        for layer in layers:
            if x.size:
                x = reference.ACTIVATIONS[layer.get("activation")](self._applied(layer, x))
        return x

    def _applied(self, layer, x):
        start, kind = f"{layer.get('name')}.", layer["type"]
        own = {k.removeprefix(start): v for k, v in self.state.items() if k.startswith(start)}
        kernel, stride, dilation = (
            [*layer.get(key, [1]), 1][:2] for key in ("kernel_size", "stride", "dilation")
        )
        padding, eps = [*layer.get("padding", [[0, 0]]), [0, 0]][:2], layer.get("eps", 1e-5)
        if kind.startswith("avg_pool"):
            modes = {key: layer[key] for key in ("ceil_mode", "count_include_pad")}
            return reference.avg_pool2d(x, kernel, stride, padding, **modes)
        if x.shape[2] + sum(padding[0]) <= dilation[0] * (kernel[0] - 1):
            return np.zeros(0)
        if kind.startswith("conv"):
            weight = own["weight"].reshape(*own["weight"].shape[:3], -1)
            geometry = (stride, padding, dilation, layer.get("groups", 1))
            return reference.conv2d(x, weight, own.get("bias"), *geometry)
        if kind.startswith("max_pool"):
            return reference.max_pool2d(x, kernel, stride, padding)
        return {
            "residual": lambda: (
                self._through(layer["layers"], x) + self._through(layer.get("shortcut", []), x)
            ),
            "batch_norm": lambda: reference.batch_norm(x, eps=eps, **own),
            "layer_norm": lambda: reference.layer_norm(x, eps=eps, **own),
            "group_norm": lambda: reference.group_norm(x, layer["num_groups"], eps=eps, **own),
            "glu": lambda: reference.glu(x),
            "pad": lambda: np.pad(x, ((0, 0), (0, 0), *padding)),
        }.get(kind, lambda: x)()

    def check(self, found, item):
        expected = self.alone(item)
        assert len(found) == len(expected)
        if len(expected):
            assert_close(found, expected, self.dtype)

    def check_every_way_in(self, model, lengths):
        """As a padded batch, a list, a dense batch and a stream. The longest comes first."""
        items = [self.item(length) for length in lengths]
        y, out_lengths = model(self.padded(items), lengths)
        for item, listed, padded, length in zip(items, model(items), y, out_lengths, strict=True):
            self.check(self.by_time(listed), item)
            self.check(self.by_time(padded)[:length], item)
            assert not self.by_time(padded)[length:].any()
        pair = np.stack([items[0], -items[0]])
        for item, dense in zip(pair, model(pair), strict=True):
            self.check(self.by_time(dense), item)
        if self.can_stream:
            self.check(self.streamed(model, items[0], [0, 1, 7, 67, 200]), items[0])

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


class RandomStack(Stack):
    def __init__(self, seed, folder, has_blocks=False):
        rng = self.rng = np.random.default_rng(seed)
        source = INPUTS[seed % 4][0]
        self.rank = 2 if "freq" in source else 1
        self.layers = [{"type": "normalize", "name": "norm"}] * int(rng.integers(2))
        self._names = (f"n{index}" for index in itertools.count())
        self._channels = source.get("channels", 1)
        for _ in range(rng.integers(1, 3 if has_blocks else 4)):
            self.layers += [self._block() for _ in range(rng.integers(2) * has_blocks)]
            self.layers.append(self._conv())
            self.layers += [self._block() for _ in range(rng.integers(1, 3) * has_blocks)]
        is_flat = self.rank == 1 or bool(rng.integers(2))
        self.layers += [{"type": "flatten"}] * (is_flat and self.rank == 2)
        if is_flat and rng.integers(2):
            self.layers.append({"type": "positions", "name": "positions", "count": 2000})
        super().__init__(INPUTS[seed % 4], self.layers, list(DTYPES)[seed // 4 % 3], folder, rng)

    def _pick(self, *options):
        return options[self.rng.integers(len(options))]

    def _conv(self, **fixed):
        rng = self.rng
        layer = {"type": f"conv{self.rank}d", "name": next(self._names)}
        layer |= {
            "out_channels": self._pick(6, 8, 16),
            "activation": self._pick(None, "relu", "tanh"),
        }
        for key, top, columns in (("kernel_size", 6, 3), ("stride", 4, 2), ("dilation", 3, 1)):
            layer[key] = [int(rng.integers(1, top)), columns]
        layer["padding"] = [(rng.integers(0, 6, 2) * rng.integers(0, 2, 2)).tolist(), [1, 0]]
        self._channels = (layer | fixed)["out_channels"]
        return self._cut_to_rank(layer | fixed)

    def _cut_to_rank(self, layer):
        return {
            key: each[: self.rank] if type(each) is list else each for key, each in layer.items()
        }

    def _block(self):
        kind = self._pick(
            "residual", "residual", "group_norm", "norm", "pool", "pad", "glu", "depthwise"
        )
        channels, named = self._channels, {"name": next(self._names)}
        activation = {"activation": self._pick(None, "tanh", "silu")}
        centred = {"kernel_size": [3, 3], "dilation": [1, 1], "padding": [[1, 1], [1, 1]]}
        if kind == "residual":
            shape = self._pick(
                {"stride": [1, 1], "out_channels": channels}, {"stride": [2, 1], "out_channels": 8}
            )
            body = [self._conv(**centred, **shape), {"type": "batch_norm", **named}]
            body += [
                {"type": "group_norm", "name": next(self._names), "num_groups": 1, "eps": 0.5}
            ] * self._pick(0, 0, 1)
            skip = self._conv(kernel_size=[1, 1], padding=[[0, 0], [0, 0]], **shape)
            shortcut = {"shortcut": [skip]} if shape["stride"][0] == 2 else {}
            return {"type": "residual", "layers": body, **shortcut, **activation}
        if kind == "group_norm":
            # A large eps keeps the rounding of a nearly constant group from being magnified.
            groups = self._pick(1, channels, math.gcd(channels, 2))
            return {"type": kind, "num_groups": groups, "eps": 0.5, **named, **activation}
        if kind == "pool":
            pool = {"kernel_size": [3, 2], "stride": [self._pick(1, 2), 1]}
            padding = [self._pick([1, 1], [2, 0], [0, 0]), [1, 0]]
            return self._cut_to_rank({"type": f"max_pool{self.rank}d", "padding": padding, **pool})
        if kind == "pad":
            return self._cut_to_rank(
                {"type": kind, "padding": [self._pick([3, 0], [1, 2]), [0, 1]]}
            )
        if kind == "glu" and channels % 2 == 0:
            self._channels //= 2
            return {"type": kind}
        if kind == "depthwise":
            return self._conv(out_channels=channels, groups=channels, stride=[self._pick(1, 2), 1])
        return {"type": self._pick("batch_norm", "layer_norm"), "eps": 0.5, **named, **activation}
