"""Random graphs of named tensors, each with what it should give for an item alone."""

import functools
import itertools
from typing import NamedTuple

import numpy as np
import yaml

import dnnwrap as dw
from tests import reference
from tests.reference import DTYPES, by_channel, f64, normal

_RESNET = {"width": 4, **{f"depth{stage}": 1 for stage in (1, 2, 3, 4)}}
_HIFIGAN = {"width": 16, "branch_kernels": [3, 7], "dilations": [[1, 3], [2]]}
NARROW = {  # the shipped networks' parameters, for tests that are about their shape alone
    "wespeaker-resnet34-embedding": _RESNET | {"mels": 16},
    "ecapa-tdnn": {"width": 32, "scale": 4, "squeeze": 8, "attention": 8},
    "dac-encoder": {"width": 2, "latent": 8, "strides": [2, 5]},
    "dac-decoder": {"width": 16, "latent": 8, "strides": [5, 2]},
    "mimi-encoder": {"width": 4, "latent": 8, "strides": [5, 4]},
    "mimi-decoder": {"width": 4, "latent": 8, "strides": [5, 4]},
    "hifigan": _HIFIGAN | {"strides": [4, 2], "kernels": [8, 4]},
    "hifigan-v1": _HIFIGAN | {"strides": [8], "kernels": [16]},
    "zipformer": {"mels": 16, "width": 8},
    "moonshine": {"width": 8},
}
MODES = {"zeros": "constant", "reflect": "reflect", "replicate": "edge"}


class TooShort(Exception):
    pass


class Tensor(NamedTuple):
    name: str
    channels: int
    grid: object  # equal where rows and columns agree; None for one vector for each item


class Network:
    """Each layer names its inputs and its output. The input is (time, channels) or (time, freq)."""

    def __init__(self, layers, outputs, size, dtype, folder, rng, rank=1):
        self.layers, self.outputs, self.dtype, self.rng = layers, outputs, dtype, rng
        self.size, self.rank = size, rank
        axis = "channels" if rank == 1 else "freq"
        file = {"format": 1, "input": {"axes": ["time", axis], axis: size}, "layers": layers}
        self.path = folder / "network.yaml"
        self.path.write_text(yaml.safe_dump(file | {"outputs": outputs}))
        self.state = self.load(dw.Runtime("cpu")).state_dict()

    def load(self, runtime):
        return dw.load(self.path, "random", self.dtype, runtime)

    def item(self, length):
        return normal(self.rng, (length, self.size), self.dtype)

    def alone(self, item):
        """Each output as (time, values), or None for an item that is too short."""
        writers = {layer["output"]: layer for layer in self.layers}

        @functools.cache
        def value(name):
            if name == "input":
                y = f64(item).T[None, :, :, None] if self.rank == 1 else f64(item)[None, None]
            else:
                layer = writers[name]
                names = [*layer.get("inputs", [layer.get("input")]), layer.get("logits")]
                y = self._applied(layer, *map(value, filter(None, names)))
                y = reference.ACTIVATIONS[layer.get("activation")](y)
            if not y.size:
                raise TooShort
            return y

        try:
            found = {name: value(name)[0].swapaxes(0, 1) for name in self.outputs}
        except TooShort:
            return None
        return {name: y.reshape(len(y), -1) for name, y in found.items()}

    def _applied(self, layer, x, *others):
        start, kind = f"{layer.get('name')}.", layer["type"]
        own = {k.removeprefix(start): f64(v) for k, v in self.state.items() if k.startswith(start)}
        kernel, stride, dilation, multiple = (
            [*layer.get(key, [1]), 1][:2]
            for key in ("kernel_size", "stride", "dilation", "multiple")
        )
        sides = [*layer.get("padding", layer.get("crop", [[0, 0]])), [0, 0]][:2]
        if kind.startswith("conv"):
            weight = own["weight"].reshape(*own["weight"].shape[:3], -1)
            groups = layer.get("groups", 1)
            if "transpose" in kind:
                extra = [*layer.get("output_padding", [0]), 0][:2]
                geometry = stride, sides, extra, dilation, groups
                return reference.conv_transpose2d(x, weight, own["bias"], *geometry)
            x = _padded(x, sides, layer.get("padding_mode", "zeros"))
            if x.shape[2] <= dilation[0] * (kernel[0] - 1):
                raise TooShort
            return reference.conv2d(x, weight, own["bias"], stride, [(0, 0)] * 2, dilation, groups)
        if kind == "pad":
            mode, (before, after) = layer.get("mode", "zeros"), sides[0]
            longer = range(x.shape[2], x.shape[2] + multiple[0])
            needs = (n <= after + -(n + before + after) % multiple[0] for n in longer)
            if mode == "reflect" and any(needs):
                raise TooShort  # as a longer item would be
            after += -(x.shape[2] + before + after) % multiple[0]
            return _padded(x, [(before, after), sides[1]], mode)
        if kind in ("mean_pool", "std_pool", "stats_pool"):
            return _statistics(layer, x, *others)
        vector = {key: by_channel(each.ravel()) for key, each in own.items()}
        return {
            "crop": lambda: reference.crop(x, sides),
            "slice": lambda: x[:, slice(*layer["channels"])],
            "concat": lambda: np.concatenate(_stretched([x, *others]), 1),
            "add": lambda: sum(others, x),
            "average": lambda: sum(others, x) / (1 + len(others)),
            "multiply": lambda: functools.reduce(np.multiply, others, x),
            "activation": lambda: x,
            "leaky_relu": lambda: np.where(x > 0, x, x * layer["negative_slope"]),
            "prelu": lambda: np.where(x > 0, x, x * vector["weight"]),
            "scale": lambda: x * vector["weight"],
            "snake": lambda: x + np.sin(vector["alpha"] * x) ** 2 / (vector["alpha"] + 1e-9),
            "snake_beta": lambda: (
                x + np.sin(np.exp(vector["alpha"]) * x) ** 2 / (np.exp(vector["beta"]) + 1e-9)
            ),
            "rms_norm": lambda: x / np.sqrt((x**2).mean(1, keepdims=True) + 0.5) * vector["weight"],
            "layer_norm": lambda: reference.layer_norm(x, **own),
            "glu": lambda: reference.glu(x),
            "batch_norm": lambda: reference.batch_norm(x, **own),
            "group_norm": lambda: reference.group_norm(x, 1, eps=0.5, **own),
            f"max_pool{self.rank}d": lambda: reference.max_pool2d(x, kernel, stride, sides),
        }[kind]()

    def by_time(self, y):
        if y.ndim == 1:  # a vector, which is empty for an item that is too short
            return y.reshape(min(y.size, 1), y.size)
        y = y.swapaxes(0, 1) if y.ndim == 3 else y
        return y.reshape(len(y), y[:1].size)

    def named(self, results):
        return results if len(self.outputs) > 1 else {self.outputs[0]: results}

    def check(self, found, item):
        """`found` has each output as (time, values)."""
        expected = self.alone(item)
        for name in self.outputs:
            if expected:
                # A mean, or a product of two, can be far smaller than what was rounded for it.
                size = max(np.linalg.norm(expected[name]), 0.1 * expected[name].size ** 0.5)
                assert found[name].shape == expected[name].shape
                error = np.linalg.norm(f64(found[name]) - expected[name])
                assert error <= reference.TOLERANCES[self.dtype] * size
            else:
                assert not len(found[name])

    def check_batches(self, model, lengths):
        """As a list, a padded batch and a dense batch. The longest comes first."""
        items = [self.item(length) for length in lengths]
        for item, listed in zip(items, model(items), strict=True):
            self.check({k: self.by_time(y) for k, y in self.named(listed).items()}, item)
        padded = np.full((len(items), lengths[0] + 3, self.size), np.nan, DTYPES[self.dtype])
        for row, item in zip(padded, items, strict=True):
            row[: len(item)] = item
        results, counts = map(self.named, model(padded, lengths))
        for n, item in enumerate(items):
            rows = {name: self.by_time(y[n]) for name, y in results.items()}
            self.check({name: y[: counts[name][n]] for name, y in rows.items()}, item)
            assert not any(y[counts[name][n] :].any() for name, y in rows.items())
        pair = np.stack([items[0], -items[0]])
        results = self.named(model(pair))
        for n, item in enumerate(pair):
            self.check({name: self.by_time(y[n]) for name, y in results.items()}, item)

    def check_stream(self, model, length, sizes):
        item, stream = self.item(length), model.stream()
        cuts = np.cumsum(self.rng.choice(sizes, length + 1))
        parts = [*map(stream.push, np.split(item, cuts[cuts < length])), stream.flush()]
        found = {name: [self.by_time(self.named(p)[name]) for p in parts] for name in self.outputs}
        self.check({k: np.concatenate([*filter(len, y)] or y) for k, y in found.items()}, item)


def _padded(x, sides, mode):
    if mode == "reflect" and x.shape[2] <= max(sides[0]):
        raise TooShort
    return np.pad(x, ((0, 0), (0, 0), *sides), MODES[mode])


def _stretched(parts):
    grid = np.broadcast_shapes(*(each.shape[2:] for each in parts))
    return [np.broadcast_to(each, (*each.shape[:2], *grid)) for each in parts]


def _statistics(layer, x, logits=None):
    x, correction = x.reshape(*x.shape[:2], -1, 1), layer.get("correction", 0)
    weights = np.ones_like(x) if logits is None else np.exp(logits.reshape(x.shape))
    total = weights.sum(2, keepdims=True)
    mean = (weights * x).sum(2, keepdims=True) / total
    if layer["type"] == "mean_pool":
        return mean
    if correction and x.shape[2] <= correction:
        raise TooShort
    variance = (weights * (x - mean) ** 2).sum(2, keepdims=True) / (total - correction)
    deviation = np.sqrt(variance + layer["eps"])
    return deviation if layer["type"] == "std_pool" else np.concatenate([mean, deviation], 1)


class RandomNetwork(Network):
    def __init__(self, seed, folder, reduces, dtype="float32", widths=(3, 8, 16)):
        rng = self.rng = np.random.default_rng(seed)
        self.rank, self.layers, self._widths = 1 + (seed % 4 == 3), [], widths
        self._names, size = (f"t{index}" for index in itertools.count()), self._pick(*widths, 1)
        self._tensors = [Tensor("input", size if self.rank == 1 else 1, "input")]
        steps = [self._conv, self._conv, self._resample, self._pointwise, self._pointwise]
        steps += [self._join, self._join, self._slice, self._resize, self._down_and_up]
        steps += [self._pool] * 3 * reduces
        self._conv(self._tensors[0])
        for _ in range(rng.integers(4, 11)):
            frames = [each for each in self._tensors if each.grid]
            self._pick(*steps)(self._pick(*frames[-2:], frames[-1]))
        outputs = [self._tensors[-1].name]
        outputs += [self._pick(*self._tensors).name for _ in range(self._pick(0, 0, 1, 2))]
        size = size if self.rank == 1 else 9
        super().__init__(
            self.layers, [*dict.fromkeys(outputs)], size, dtype, folder, rng, self.rank
        )

    def _pick(self, *options):
        return options[self.rng.integers(len(options))]

    def _numbers(self, least, most, count=2):
        return self.rng.integers(least, most + 1, count).tolist()

    def _add(self, kind, x, like=None, **options):
        """`like` has the fields in which its result differs from x."""
        name = next(self._names)
        wiring = {} if "inputs" in options else {"input": x.name}
        by_axis = {k: v[: self.rank] for k, v in options.items() if k in _BY_AXIS}
        kind = kind.format(self.rank if x.grid else 1)
        self.layers.append(
            {"type": kind, "name": name, "output": name} | wiring | options | by_axis
        )
        self._tensors.append(x._replace(name=name, **(like or {})))
        return self._tensors[-1]

    def _conv(self, x, channels=None):
        """It keeps the grid."""
        channels = channels or self._pick(*self._widths)
        [size], [dilation] = self._numbers(1, 4, 1), self._numbers(1, 2, 1)
        [before] = self._numbers(0, reach := (size - 1) * dilation, 1)
        options = {"out_channels": channels, "activation": self._pick(None, None, "tanh", "elu")}
        if not x.grid:
            return self._add("conv{}d", x, {"channels": channels}, kernel_size=[1], **options)
        options |= {"kernel_size": [size, 3], "dilation": [dilation, 1]}
        options |= {"padding": [[before, reach - before], [1, 1]]}
        options["padding_mode"] = self._pick("zeros", "zeros", *MODES)
        return self._add("conv{}d", x, {"channels": channels}, **options)

    def _resample(self, x):
        channels, stride = self._pick(*self._widths), self._pick(1, 2, 2, 3)
        options = {"out_channels": channels, "stride": [stride, 1]}
        options["padding"] = [self._numbers(0, 3), [1, 1]]
        options["kernel_size"] = [self._pick(stride, 2 * stride, 3), 3]
        like, kind = {"channels": channels, "grid": object()}, "conv{}d"
        if sum("transpose" in layer["type"] for layer in self.layers) < 2 and self._pick(0, 1, 1):
            kind, options["output_padding"] = "conv_transpose{}d", [self._pick(0, stride - 1), 0]
            options["dilation"] = [self._pick(1, 1, 1, 2), 1]
            options["groups"] = self._pick(1, 1, int(np.gcd(channels, x.channels)))
        return self._add(kind, x, like, **options)

    def _down_and_up(self, x):
        """As in a U-Net."""
        stride, channels = self._pick(2, 3), x.channels
        mode = self._pick(*MODES)
        x = self._add("pad", x, {"grid": object()}, multiple=[stride, 1], mode=mode)
        sizes = {"kernel_size": [2 * stride, 1], "stride": [stride, 1], "out_channels": channels}
        low = self._add("conv{}d", x, {"grid": object()}, padding=[[stride, 0], [0, 0]], **sizes)
        crops = [self._pick([0, stride], [1, stride - 1]), [0, 0]]
        high = self._add("conv_transpose{}d", low, {"grid": x.grid}, padding=crops, **sizes)
        return self._add("add", x, inputs=[x.name, high.name])

    def _resize(self, x):
        like, sides = {"grid": object()}, [self._numbers(0, 3), [0, 0]]
        if self._pick(0, 1):
            return self._add("crop", x, like, crop=sides)
        return self._add("pad", x, like, padding=sides, mode=self._pick(*MODES))

    def _pointwise(self, x):
        kind, options = self._pick(*_POINTWISE)
        if kind.startswith("max_pool") and not x.grid:
            return x
        return self._add(kind, x, **options)

    def _slice(self, x):
        x = self._conv(x, 2 * self._widths[-1])
        start, width = self._pick(0, self._widths[-1]), self._pick(*self._widths)
        return self._add("slice", x, {"channels": width}, channels=[start, start + width])

    def _join(self, x, other=None):
        kind = self._pick("add", "average", "multiply", "concat", "concat")
        fitting = [each for each in self._tensors if each.grid in (x.grid, None)]
        parts = [x, other or self._pick(*fitting), self._pick(*fitting)][: self._pick(2, 2, 3)]
        if kind != "concat":
            parts = [p if p.channels == x.channels else self._conv(p, x.channels) for p in parts]
        channels = sum(p.channels for p in parts) if kind == "concat" else x.channels
        names = [p.name for p in parts][:: self._pick(1, -1)]
        return self._add(kind, x, {"channels": channels}, inputs=names)

    def _pool(self, x):
        kind = self._pick("mean_pool", "mean_pool", "std_pool", "stats_pool", "group_norm")
        if kind == "group_norm":
            return self._add(kind, x, num_groups=1, eps=0.5)
        # A large eps keeps the rounding of a nearly constant channel from being magnified.
        options = {} if kind == "mean_pool" else {"eps": 0.25}
        if self._pick(0, 0, 1):
            options["logits"] = self._conv(x, x.channels).name
        elif options and self.rank == 1:
            options["correction"] = self._pick(0, 1)
        like = {"grid": None, "channels": x.channels * (1 + (kind == "stats_pool"))}
        vector = self._add(kind, x, like, **options)
        vector = self._pick(self._conv, self._pointwise, lambda same: same)(vector)
        return self._join(x, vector) if self._pick(0, 1, 1) else vector


_BY_AXIS = ("kernel_size", "stride", "padding", "dilation", "output_padding", "multiple", "crop")
_POINTWISE = [
    *((kind, {}) for kind in ("snake", "prelu", "scale", "batch_norm")),
    *(("activation", {"activation": name}) for name in ("elu", "sigmoid", "swoosh_l", "swoosh_r")),
    ("snake_beta", {"log_scale": True}),
    ("leaky_relu", {"negative_slope": 0.1}),
    ("rms_norm", {"eps": 0.5}),
    ("max_pool{}d", {"kernel_size": [3, 1], "stride": [1, 1], "padding": [[1, 1], [0, 0]]}),
]
