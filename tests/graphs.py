"""Users' graphs, with what they should give."""

import numpy as np

import dnnwrap as dw
from dnnwrap.base.arrays import to_numpy
from tests import reference
from tests.reference import ACTIVATIONS, TOLERANCES, f64, normal


def channels_last(array):
    return np.moveaxis(np.ascontiguousarray(np.moveaxis(array, 1, -1)), -1, 1)


def with_statistics(runtime, x0, w0, **geometry):
    graph = dw.Graph()
    x, w = graph.tensor_like(x0, "x"), graph.tensor_like(w0, "w")
    y = graph.conv_fprop(x, w, **geometry, name="y")
    return runtime.build(graph, [y, *graph.genstats(y, name=["total", "squares"])]), x, w


class RandomGraph:
    """Each op takes any earlier tensors of one shape, and any of them may be an output."""

    def __init__(self, seed, dtype):
        self.rng, self.dtype, self.graph = np.random.default_rng(seed), dtype, dw.Graph()
        self.arrays, self.expected = {}, {}
        self.shape = (2, [3, 8, 16][seed % 3], 5, 4)
        self.pool, self.sums = [self._input(self.shape)], []
        for _ in range(self.rng.integers(3, 10)):
            self._grow()

    def _input(self, shape, scale=1.0):
        array = normal(self.rng, shape, self.dtype, scale)
        array = channels_last(array) if len(shape) > 1 and self.rng.integers(2) else array
        tensor = self.graph.tensor_like(array)
        self.arrays[tensor], self.expected[tensor] = array, f64(array)
        return tensor

    def _any(self):
        return self.pool[-1 if self.rng.integers(2) else self.rng.integers(len(self.pool))]

    def _grow(self):
        graph, known, x, channels = self.graph, self.expected, self._any(), self.shape[1]
        kind = self.rng.choice(["conv", "conv", "bias", "add", "mul", "relu", "tanh", "genstats"])
        if kind == "genstats":
            for power, tensor in enumerate(graph.genstats(x), start=1):
                known[tensor] = (known[x] ** power).sum((0, 2, 3), keepdims=True)
                self.sums.append(tensor)
            return
        if kind == "conv":
            w = self._input((channels, channels, 3, 1), (3 * channels) ** -0.5)
            y = graph.conv_fprop(x, w, "same")
            value = reference.conv2d(known[x], known[w], padding=((1, 1), (0, 0)))
        elif kind == "bias":
            b = self._input([(channels,), (1, channels, 1, 1)][self.rng.integers(2)])
            y, value = graph.bias(x, b), known[x] + known[b].reshape(-1, 1, 1)
        elif kind in ("add", "mul"):
            shape = [None, None, self.shape, (4,), (channels, 1, 1)][self.rng.integers(5)]
            other = self._input(shape) if shape else self._any()
            y = getattr(graph, kind)(*[x, other][:: self.rng.choice([1, -1])])
            value = known[x] + known[other] if kind == "add" else known[x] * known[other]
        else:
            y, value = getattr(graph, kind)(x), ACTIVATIONS[kind](known[x])
        known[y] = value
        self.pool.append(y)

    def check(self, runtime, placed):
        """With new results, and then with some given in a layout of their own."""
        outputs = [each for each in self.pool[1:-1] + self.sums if self.rng.integers(3) == 0]
        plan = runtime.build(self.graph, [*outputs, self.pool[-1]])
        given = {tensor: placed(array) for tensor, array in self.arrays.items()}
        some = [each for each in plan.outputs if self.rng.integers(3) and each not in given]
        targets = {each: placed(np.full(each.shape, np.nan, each.dtype)) for each in some}
        for mapping in (given, given | targets):
            for tensor, found in zip(plan.outputs, plan.execute(mapping), strict=True):
                right = self.expected[tensor]
                scale = np.linalg.norm(right) + np.sqrt(right.size)
                assert np.linalg.norm(f64(to_numpy(found)) - right) < TOLERANCES[self.dtype] * scale
        for tensor, array in self.arrays.items():
            assert to_numpy(given[tensor]).tobytes() == array.tobytes()
        return plan, given
