"""A graph's errors, its workspace and raw addresses."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import dnnwrap as dw
from tests.graphs import with_statistics

X, W = np.ones((1, 2, 3, 3), np.float32), np.ones((4, 2, 2, 2), np.float32)


@pytest.fixture
def cpu():
    with dw.Runtime("cpu") as runtime:
        yield runtime


def test_a_graph_and_its_plan_print_readably(cpu):
    plan, x, _ = with_statistics(cpu, X, W, stride=2)
    assert str(x.graph) == (
        "Graph(\n"
        "  x: float32 (1, 2, 3, 3) strides (18, 9, 3, 1)\n"
        "  w: float32 (4, 2, 2, 2) strides (8, 4, 2, 1)\n"
        "  y = conv_fprop(x, w, padding=0, stride=2, dilation=1, groups=1): "
        "float32 (1, 4, 1, 1) strides (4, 1, 4, 4)\n"
        "  total, squares = genstats(y): float32 (1, 4, 1, 1) strides (4, 1, 4, 4)\n"
        ")"
    )
    assert "y: conv by numpy gemm\n  total: genstats by numpy statistics" in str(plan)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda g, x: g.tensor([1] * 5), "up to 4 integers"),
        (lambda g, x: g.tensor([0]), "at least 1"),
        (lambda g, x: g.tensor([2], "uint16"), "unknown dtype"),
        (lambda g, x: g.tensor([2], strides=[1, 1]), "must be 1 integers"),
        (lambda g, x: g.tensor([2], name="x"), "two tensors are named 'x'"),
        (lambda g, x: g.relu(x, name="a\nb"), "printable"),
        (lambda g, x: g.relu(x, strides=[18, 9, 3, 0]), "must be dense"),
        (lambda g, x: g.relu(X), "not ndarray"),
        (lambda g, x: g.relu(g.tensor([2], "int8")), "must hold float32"),
        (lambda g, x: g.add(x, dw.Graph().tensor([3])), "another graph"),
        (lambda g, x: g.add(x, g.tensor([2])), "cannot be broadcast"),
        (lambda g, x: g.mul(x, X), "not ndarray"),
        (lambda g, x: g.bias(x, g.tensor([3])), "one value for each channel"),
        (lambda g, x: g.genstats(g.tensor([3])), "channel axis"),
        (lambda g, x: g.genstats(x, name="one"), "2 names"),
        (lambda g, x: g.conv_fprop(x, g.tensor([4, 1, 2, 2])), "has 2 channels, but .* takes 1"),
        (lambda g, x: g.conv_fprop(x, g.tensor([4, 2, 4, 2])), "smaller than the kernel"),
        (lambda g, x: g.conv_fprop(x, g.tensor([4, 2, 2])), "both have 4 axes"),
        (lambda g, x: g.conv_fprop(x, g.tensor(W.shape, "half")), "one dtype"),
        (lambda g, x: g.elementwise(np.sin, x), "from dnnwrap.elementwise"),
        (lambda g, x: dw.Runtime("cpu").build(g, []), "must be a list"),
        (lambda g, x: dw.Runtime("cpu").build(dw.Graph(), [x]), "another graph"),
        (lambda g, x: dw.Runtime("cpu").build(dw.Graph, [x]), "expected a dnnwrap.Graph"),
    ],
)
def test_a_wrong_op_leaves_the_graph_usable(cpu, build, message):
    graph = dw.Graph()
    x = graph.tensor_like(X, "x")
    with pytest.raises(dw.InputError, match=message):
        build(graph, x)
    assert_array_equal(cpu.build(graph, [graph.add(x, 2)]).execute({x: X})[0], X + 2)


def test_a_wrong_call_writes_nothing(cpu):
    plan, x, w = with_statistics(cpu, X, W)
    y, total, squares = plan.outputs
    memory = np.full(plan.workspace_size, 7, np.float32)
    y0, sums = np.full(y.shape, 7, np.float32), memory[:4].reshape(total.shape)
    plan.execute({x: X, w: W})  # so that the checks are also met by a plan that is warm
    good, hidden = {x: X, w: W, y: y0}, x.graph.relu(y)
    for mapping, workspace, message in [
        ([X, W], None, "expected a mapping"),
        ({x: X, w: W[:2]}, None, "array for w is"),
        ({x: X, y: y0}, None, "no array for w"),
        (good | {"x": X}, None, "each key"),
        (good | {dw.Graph().tensor_like(X): X}, None, "another graph"),
        (good | {hidden: y0}, None, "neither an input nor an output"),
        (good | {x: X[:, :1]}, None, r"shape \(1, 1, 3, 3\), but"),
        (good | {x: X.astype(float)}, None, "is float64"),
        (good | {x: X.swapaxes(2, 3)}, None, "has strides"),
        (good | {x: None}, None, "x: expected a NumPy"),
        (good | {x: 0}, None, "cannot be the address"),
        (good | {total: np.broadcast_to(sums, total.shape)}, None, "read-only"),
        (good | {total: sums, squares: sums}, None, "total and squares overlap"),
        ({x: X.ctypes.data, w: W.ctypes.data}, None, "Map y too"),
        (good, np.empty(plan.workspace_size - 1, np.uint8), f"{plan.workspace_size} are needed"),
        (good, (memory.ctypes.data, 8), "has 8 bytes"),
        (good, memory.ctypes.data, r"\(address, bytes\)"),
        (good, memory[::2], "must be dense"),
        (good | {total: sums}, memory, "workspace overlaps total"),
        (good, np.empty(plan.workspace_size, np.uint8), "need copies"),
    ]:
        with pytest.raises(dw.InputError, match=message):
            plan.execute(mapping, workspace)
    assert (y0 == 7).all() and (memory == 7).all()
    assert plan.execute(good)[1].ravel().tolist() == [32] * 4 and (y0 == 8).all()


@pytest.mark.parametrize("start", [0, 1, 255])
def test_a_workspace_at_any_address_takes_the_arenas_place(cpu, start):
    plan, x, w = with_statistics(cpu, X, W)
    memory, built = np.full(plan.workspace_size + 512, 0xFF, np.uint8), cpu.stats()
    y, _, squares = plan.execute({x: X, w: W}, workspace=memory[start:][: plan.workspace_size])
    assert (y == 8).all() and (squares == 256).all()
    touched = np.flatnonzero(memory != 0xFF)
    assert start <= touched.min() and touched.max() < start + plan.workspace_size
    assert cpu.stats().arena_bytes == 0
    plan.execute({x: X, w: W})
    assert 0 < cpu.stats().arena_bytes <= plan.workspace_size
    assert cpu.stats().plan_misses == built.plan_misses


def test_raw_addresses(cpu):
    graph, y0 = dw.Graph(), np.empty((1, 4, 2, 2), np.float32)
    x, w = graph.tensor(X.shape), graph.tensor(W.shape)
    y = graph.conv_fprop(x, w, strides=(16, 4, 2, 1))
    plan, x0 = cpu.build(graph, [y]), np.arange(18, dtype=np.float32)
    memory = np.empty(plan.workspace_size, np.uint8)
    addresses = {x: x0.ctypes.data, w: W.ctypes.data, y: y0.ctypes.data}
    assert plan.execute(addresses, (memory.ctypes.data, memory.size)) == (y0.ctypes.data,)
    assert y0[0].tolist() == [[[52, 60], [76, 84]]] * 4


def test_the_store_and_the_limits_are_the_runtimes(tmp_path):
    for tunings in (1, 0):
        with dw.Runtime("cpu", cache_dir=tmp_path) as runtime:
            plan, x, w = with_statistics(runtime, X, W)
            assert runtime.stats().tunings == tunings
    with pytest.raises(dw.Error, match="closed"):
        plan.execute({x: X, w: W})
    with pytest.raises(dw.LimitError, match="the graph needs an arena of"):
        with_statistics(dw.Runtime("cpu", arena_limit=4096), np.ones((99, 2, 3, 3), np.float32), W)


def test_a_search_takes_a_graph(tmp_path):
    with dw.Runtime("cpu", tune="search", search_trials=2, cache_dir=tmp_path) as runtime:
        plan, x, w = with_statistics(runtime, X, W)
        assert (plan.execute({x: X, w: W})[2] == 256).all()
