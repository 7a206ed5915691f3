"""Calls within a caller's own CUDA graph."""

import gc
import time

import numpy as np
import pytest

import dnnwrap as dw
from tests import sources
from tests.graphs import with_statistics

torch = pytest.importorskip("torch")  # it is collected on machines with no GPU too


@pytest.fixture
def runtime():
    with dw.Runtime("cuda", tune="heuristic") as own:
        yield own


def random(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.float16)


def wenet(runtime):
    return dw.load("wenet-conv2d4", "random", "float16", runtime, params={"width": 64})


def captured(call):
    graph = torch.cuda.CUDAGraph()
    call()
    with torch.cuda.graph(graph):
        results = call()
    return graph, results


def assert_replays(call, *inputs):
    """An ordinary call has the same plan, and so the same bits."""
    graph, results = captured(call)
    for _ in range(2):
        for each in inputs:
            each.normal_()
        graph.replay()
        for found, expected in zip(results, call(), strict=True):
            assert expected.float().norm() > 0
            assert torch.equal(found, expected)


@pytest.mark.parametrize("providers", [["cudnn"], ["kernels"]])
def test_every_way_to_call_a_model(providers):
    with dw.Runtime("cuda", tune="heuristic", providers=providers) as runtime:
        model, x = wenet(runtime), random(40, 50, 80)

        def call():
            stream = model.stream()
            pushed = [stream.push(chunk) for chunk in x[0].split(17)]
            ragged, _ = model(x, list(range(10, 50)))
            return model(x), ragged, *model([x[0], x[1, :9]]), torch.cat([*pushed, stream.flush()])

        assert_replays(call, x)


def test_layers_functions_and_graphs(runtime):
    x, w = (
        each.to(memory_format=torch.channels_last)
        for each in (random(4, 64, 16, 16), random(32, 64, 3, 3))
    )
    layer = dw.Conv2d(64, 32, 3, bias=False, activation="relu", dtype="float16", runtime=runtime)
    layer.load_state_dict({"weight": w})
    axpby = dw.elementwise(sources.AXPBY, a=1, b=2, runtime=runtime)
    plan, *tensors = with_statistics(runtime, x, w, padding=1)
    given = dict(zip(tensors, (x, w), strict=True))
    workspace = torch.empty(plan.workspace_size, dtype=torch.uint8, device="cuda")

    def call():
        function = dw.conv2d(x.contiguous(), w, activation="gelu", runtime=runtime)
        graphs = (*plan.execute(given), *plan.execute(given, workspace))
        return layer(x), function, axpby(x, x, a=3), *graphs

    assert_replays(call, x, w)


def test_work_that_is_split_and_its_statistics():
    with dw.Runtime("cuda", tune="heuristic", arena_limit="2MiB") as runtime:
        model = dw.load("wav2vec2-base", "random", "float16", runtime, params={"width": 64})
        x = random(2, 100_000)
        assert_replays(lambda: [model(x)], x)


def test_each_replay_of_a_push_is_one_more_push(runtime):
    model, x = wenet(runtime), random(128, 80)
    stream, chunk, graph = model.stream(), random(16, 80), torch.cuda.CUDAGraph()
    outputs = [stream.push(each) for each in x[:48].split(16)]
    with torch.cuda.graph(graph):
        pushed = stream.push(chunk)
    for index, each in enumerate(x[48:].split(16)):
        chunk.copy_(each)
        outputs.append(stream.push(chunk) if index == 2 else graph.replay() or pushed.clone())
    found = torch.cat([*outputs, stream.flush()])
    torch.testing.assert_close(found, model(x[None])[0], atol=5e-3, rtol=5e-3)


@pytest.mark.parametrize("providers", [["cudnn"], ["kernels"]])
def test_a_graph_outlives_all_that_the_runtime_does(providers):
    runtime = dw.Runtime("cuda", tune="heuristic", max_plans=1, providers=providers)
    models, x = [wenet(runtime)], random(8, 300, 80)
    expected, side = models[0](x), torch.cuda.Stream()
    graph, y = captured(lambda: models[0](x))

    def at_the_same_time():
        other = random(8, 300, 80)
        torch.cuda.synchronize()
        for _ in range(200):
            graph.replay()
            with torch.cuda.stream(side):
                models[0](other)
            assert torch.equal(y, expected)

    def other_weights():
        models[0].load_state_dict({k: 0 * v for k, v in models[0].state_dict().items()})
        assert not models[0](x).any()

    def a_larger_size():
        models[0](random(8, 3000, 80))

    def another_model():
        models[0] = wenet(runtime)
        models[0](x[:1])

    for change in (at_the_same_time, a_larger_size, other_weights, another_model, runtime.close):
        change()
        gc.collect()
        torch.cuda.synchronize()
        y.zero_()
        graph.replay()
        assert torch.equal(y, expected), change


def test_a_dead_graphs_memory_comes_back(device_memory):
    x = random(32, 1000, 80)
    with device_memory() as blocks:
        with dw.Runtime("cuda", tune="heuristic") as runtime:
            model = wenet(runtime)
            graph, _ = captured(lambda: model(x))
        graph.replay()
        torch.cuda.synchronize()
        time.sleep(0.3)
        assert sum(blocks.values()) > 1 << 20
        del graph
        for _ in range(1000):
            time.sleep(0.01 * bool(blocks))
        assert not blocks


def test_what_cannot_be_captured_is_refused_and_spoils_nothing(runtime):
    model, x, graph = wenet(runtime), random(2, 50, 80), torch.cuda.CUDAGraph()
    stream, lengths, expected = model.stream(), torch.tensor([50, 20], device="cuda"), model(x)
    stream.push(x[0])
    calls = {
        "no plan yet": lambda: model(x.repeat(9, 1, 1)),
        "lengths on the host": lambda: model(x, lengths),
        "on the host cannot be copied": lambda: dw.conv1d(
            x, np.ones((1, 50, 1), np.float16), runtime=runtime
        ),
        "a multiple of 4": lambda: stream.push(x[0, :3]),
    }
    with torch.cuda.graph(graph):
        for words, call in calls.items():
            with pytest.raises(dw.InputError, match=words):
                call()
        y = model(x)
    graph.replay()
    assert torch.equal(y, expected)


def test_cupys_capture(runtime):
    import cupy

    model, x = wenet(runtime), cupy.ones((2, 50, 80), cupy.float16)
    y, expected = model(x), model(2 * x)
    lengths = cupy.array([50, 20])
    with cupy.cuda.Stream() as stream:
        stream.begin_capture()
        with pytest.raises(dw.InputError, match="lengths on the host"):
            model(x, lengths)
        model(x, out=y)
        graph = stream.end_capture()
        x *= 2
        graph.launch()
        assert (y == expected).all()


def test_a_shape_that_skips_the_checks_is_captured_too(runtime):
    model, x = wenet(runtime), random(2, 50, 80)
    model(x), model(x)
    assert_replays(lambda: [model(x)], x)
