"""The elementwise and statistics kernels at odd sizes, and a user's activation in each family."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import dnnwrap as dw
from dnnwrap.base.arrays import to_numpy
from dnnwrap.base.promotion import ELEMENTS
from tests import reference, sources
from tests.graphs import RandomGraph, channels_last
from tests.reference import DTYPES, assert_close, f64, normal, weight_and_bias

AXPBY = dw.elementwise(sources.AXPBY, a=1, b=1)
SWOOSH = dw.elementwise(sources.SWOOSH, slope=0.08)
VIEWS = {
    "dense, with a tail": (lambda x: x.ravel()[:1003], lambda y: y.ravel()[:1003]),
    "off its alignment": (lambda x: x.ravel()[1:40], lambda y: y.ravel()[:39]),
    "rows with a tail": (lambda x: x[..., :21], lambda y: y[0, 0, :21]),
    "repeats along the last axis": (lambda x: x, lambda y: y[:, :, 3:4]),
    "transposed": (lambda x: x.transpose(2, 0, 1), lambda y: y.transpose(2, 0, 1)[:, :1]),
    "crossed and reversed": (lambda x: x[0, :, :7], lambda y: y[1, ::-1, 6::-1].T),
    "one value": (lambda x: x[:1, 0, 0], lambda y: y[1:2, 1, 1]),
}
PAIRS = list(itertools.product(ELEMENTS.values(), repeat=2))


@pytest.fixture(scope="module")
def kernels(gpu):
    with dw.Runtime("cuda", providers=["kernels"], tune="heuristic") as runtime:
        yield runtime


@pytest.mark.parametrize("case", range(42))
def test_any_strides_and_dtypes_give_what_the_cpu_gives(kernels, on_gpu, host_compiler, case):
    rng, views = np.random.default_rng(case), list(VIEWS.values())[case % len(VIEWS)]
    dtypes = PAIRS[case * 13 % 144] if case < 12 else PAIRS[rng.integers(len(PAIRS))]
    values = rng.integers(0, 3, (2, 5, 7, 32)) * rng.integers(0, 40, (2, 5, 7, 32))
    whole = [
        (each + 1j * each[::-1] if dtype.kind == "c" else each).astype(dtype)
        for each, dtype in zip(values, dtypes, strict=True)
    ]
    expected = AXPBY(
        *(v(each) for v, each in zip(views, whole, strict=True)), a=3, runtime=dw.Runtime("cpu")
    )
    found = AXPBY(
        *(v(on_gpu(each)) for v, each in zip(views, whole, strict=True)), a=3, runtime=kernels
    )
    assert_array_equal(to_numpy(found), expected, strict=True)


def test_several_outputs_in_place_and_from_the_host(kernels, on_gpu):
    both = dw.elementwise(sources.of_each(["x + 1", "-x"]), 2, runtime=kernels)
    x0 = np.arange(3 * 24, dtype=np.float16).reshape(3, 24)
    x = on_gpu(x0)
    both(x[:, :9], out=(x[:, :9], x[:, 15:]))
    assert_array_equal(to_numpy(x), np.hstack([x0[:, :9] + 1, x0[:, 9:15], -x0[:, :9]]))
    assert_array_equal(to_numpy(AXPBY(x0[0], x, b=0, runtime=kernels)), x0[[0, 0, 0]])
    both(x0[:, 0], out=(x0[:, 1], x0[::-1, 2]))
    assert x0[:, :4].tolist() == [[0, 1, -48, 3], [24, 25, -24, 27], [48, 49, 0, 51]]


@pytest.mark.parametrize(
    ("shape", "dtype", "limit"),
    [
        ((1, 1, 1, 1), "float32", None),
        ((3, 3, 50, 41), "float16", None),
        ((2, 24, 51, 31), "bfloat16", None),
        ((2, 24, 51, 31), "bfloat16", 0),
        ((1, 203, 900, 11), "float32", None),
        ((7, 136, 3, 5), "float16", None),
    ],
)
def test_statistics(gpu, on_gpu, shape, dtype, limit):
    x0, graph = (
        channels_last(normal(np.random.default_rng(0), shape, dtype) + DTYPES[dtype](1)),
        dw.Graph(),
    )
    x = graph.tensor_like(x0)
    with dw.Runtime("cuda", providers=["kernels"], workspace_limit=limit) as runtime:
        found = runtime.build(graph, graph.genstats(x)).execute({x: on_gpu(x0)})
        for power, sums in enumerate(found, start=1):
            assert_close(to_numpy(sums), (f64(x0) ** power).sum((0, 2, 3), keepdims=True))


@pytest.mark.parametrize("seed", range(8))
def test_statistics_within_a_product(forced, on_gpu, seed):
    rng, dtype = np.random.default_rng(seed), ["float16", "bfloat16"][seed % 2]
    batch, rows, channels = [(1, 3, 32), (3, 37, 96), (2, 21, 288), (5, 30, 64)][seed // 2]
    weight, bias = weight_and_bias(rng, (channels, 8, 3, 1), dtype)
    given = [channels_last(normal(rng, (batch, 8, rows, 7), dtype)), channels_last(weight), bias]
    graph = dw.Graph()
    x, w, b = tensors = [graph.tensor_like(each) for each in given]
    y = graph.relu(graph.bias(graph.conv_fprop(x, w), b))
    with forced.runtime("hopper_gemm", rng) as runtime:
        plan = runtime.build(graph, [y, *graph.genstats(y)])
        assert [step.fused for step in plan.steps] == [("conv", "bias", "relu", "genstats")]
        arrays = dict(zip(tensors, map(on_gpu, given), strict=True))
        first, again = ([to_numpy(each) for each in plan.execute(arrays)] for _ in range(2))
    assert_close(first[0], np.maximum(reference.conv2d(*given), 0), dtype)
    for power in (1, 2):
        assert_close(first[power], (f64(first[0]) ** power).sum((0, 2, 3), keepdims=True))
        assert_array_equal(first[power], again[power])


@pytest.mark.parametrize("seed", range(8))
def test_graphs_in_the_arena_and_in_a_workspace(kernels, on_gpu, seed):
    plan, given = RandomGraph(seed, ["float16", "float32"][seed % 2]).check(kernels, on_gpu)
    expected = [to_numpy(each).tobytes() for each in plan.execute(given)]
    for start in (0, 77):
        workspace = on_gpu(np.full(plan.workspace_size + start, 0xFF, np.uint8))[start:]
        assert [to_numpy(each).tobytes() for each in plan.execute(given, workspace)] == expected


@pytest.mark.parametrize(
    ("family", "groups"), [("tensor_gemm", 1), ("hopper_gemm", 1), ("depthwise", 64)]
)
def test_an_activation_in_a_familys_epilogue(forced, family, groups):
    rng = np.random.default_rng(0)
    x = normal(rng, (2, 64, 9, 7), "float16")
    weight, bias = weight_and_bias(rng, (64, 64 // groups, 3, 3), "float16")
    graph = dw.Graph()
    given = {graph.tensor_like(each): each for each in (x, weight, bias)}
    image, w, b = given
    with forced.runtime(family, rng) as runtime:
        y = SWOOSH(graph.bias(graph.conv_fprop(image, w, groups=groups), b))
        plan = runtime.build(graph, [y])
        expected = sources.swoosh(reference.conv2d(x, weight, bias, groups=groups))
        assert_close(plan.execute(given)[0], expected, "float16")
    assert plan.steps[-1].engine.startswith(family)
    assert plan.steps[-1].fused == ("conv", "bias", "swoosh")
