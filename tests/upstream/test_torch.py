"""PyTorch's tensors, state dicts and meanings of arguments."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import dnnwrap as dw
from tests.reference import DTYPES, assert_close


@pytest.fixture(autouse=True)
def seeded_inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("kind", "arguments", "shape"),
    [
        ("Conv2d", (6, 8, (3, 2), (2, 1), (1, 2), (1, 2), 2, False), (2, 6, 11, 9)),
        ("Conv2d", (3, 8, (4, 2), 1, "same", (1, 3)), (1, 3, 7, 8)),
        ("Conv1d", (4, 8, 5, 3, 2, 2, 4), (3, 4, 30)),
        ("Linear", (12, 5), (2, 3, 12)),
        ("BatchNorm1d", (6, 0.1, 0.3, False), (4, 6)),
        ("BatchNorm2d", (6,), (2, 6, 3, 5)),
        ("GroupNorm", (2, 6, 0.1), (3, 6, 9)),
        ("LayerNorm", ((12,), 0.1, True, False), (2, 3, 12)),
        ("GLU", (-2,), (2, 6, 5)),
        ("MaxPool1d", (3, 2, 1, 2), (2, 3, 12)),
        ("MaxPool2d", ((3, 2), None, 1, 1, False, True), (2, 3, 12, 9)),
        ("AvgPool1d", (3, 2, 1, True, False), (2, 3, 12)),
        ("AvgPool1d", (2, 2, 1, True), (2, 3, 5)),
        ("AvgPool2d", ((3, 2), None, 1, True), (2, 3, 12, 9)),
        ("AvgPool2d", (3, (2, 1), (0, 1), True, True, 5), (2, 8, 10, 9)),
        ("ZeroPad1d", ((2, 1),), (2, 3, 4)),
        ("ZeroPad2d", ((1, 2, 3, 0),), (2, 3, 4, 5)),
    ],
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_the_same_arguments_and_state_dict_give_the_same_result(
    runtime, dtype, kind, arguments, shape
):
    theirs, x = getattr(torch.nn, kind)(*arguments), torch.randn(shape)
    ours = getattr(dw, kind)(*arguments, dtype=getattr(torch, dtype), runtime=runtime)
    for tensor in (*theirs.parameters(), *theirs.buffers()):
        tensor *= 1 + torch.rand(tensor.shape).to(tensor.dtype)  # or a norm would do nothing
    ours.load_state_dict(theirs.eval().state_dict(keep_vars=True))
    y = ours(x)
    assert y.dtype == getattr(torch, dtype)
    assert_close(y.double().numpy(), theirs.double()(x.double()).numpy(), dtype)


@pytest.mark.parametrize("name", ["leaky_relu", "elu", "hardswish", "mish"])
def test_an_activation_is_pytorchs(runtime, name):
    x = torch.tensor([[[-1e4, -90, -20, -3, -1, -1e-4, 0, 1e-4, 2.5, 3, 30, 1e4, torch.nan]]])
    y = dw.conv1d(x, torch.ones(1, 1, 1), activation=name, runtime=runtime)
    expected = getattr(torch.nn.functional, name)(x.double()).float()
    torch.testing.assert_close(y, expected, rtol=2e-6, atol=1e-30, equal_nan=True)


def test_bfloat16_tensors_serve_as_input_weight_and_out(runtime):
    x, weight = torch.randn(2, 4, 9).bfloat16(), torch.randn(6, 4, 3).bfloat16()
    out = torch.empty(2, 6, 7, dtype=torch.bfloat16)
    assert dw.conv1d(x, weight, out=out, runtime=runtime) is out
    assert_close(
        out.double().numpy(), torch.conv1d(x.double(), weight.double()).numpy(), "bfloat16"
    )


def test_an_input_that_needs_a_gradient_is_refused(runtime):
    x = torch.ones(1, 1, 3, requires_grad=True)
    with torch.enable_grad(), pytest.raises(dw.InputError, match=r"torch\.no_grad"):
        dw.conv1d(x, x, runtime=runtime)


def test_writing_out_is_seen_by_autograd():
    out, ones = torch.ones(1, 1, 1), torch.ones(1, 1, 3)
    with torch.enable_grad():
        loss = (torch.ones(1, requires_grad=True) * out).sum()
        dw.conv1d(ones, ones, out=out)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_lengths_and_chunks_as_tensors(runtime):
    model, x = dw.load("wenet-conv2d4", "random", runtime=runtime), torch.randn(2, 30, 80)
    y, out_lengths = model(x, torch.tensor([30, 12]))
    assert torch.equal(out_lengths, torch.tensor([6, 2]))
    assert model(x, list(torch.tensor([30, 12])))[1] == [6, 2]
    stream = model.stream()
    stream.push(x[0, :0])
    assert torch.is_tensor(stream.flush())
    stream = model.stream()
    torch.testing.assert_close(torch.cat([stream.push(x[0]), stream.flush()]), y[0])


def conv_layer(inputs, outputs, runtime):
    layer = dw.Conv1d(inputs, outputs, 1, runtime=runtime)
    layer.load_state_dict(torch.nn.Conv1d(inputs, outputs, 1).state_dict())
    return layer


def streamed(model):
    def call(x):
        stream = model.stream()
        return torch.cat([stream.push(x[0, :20]), stream.push(x[0, 20:]), stream.flush()])

    return call


def planned(runtime):
    graph = dw.Graph()
    source = graph.tensor((2, 30, 80))
    plan = runtime.build(graph, [graph.relu(source)])
    return lambda x: plan.execute({source: x})[0]


@pytest.fixture(params=["function", "layer", "model", "lengths", "stream", "elementwise", "plan"])
def direct_call(request):
    """A function of (2, 30, 80) with PyTorch's own work on both sides of ours."""
    runtime, weight = dw.Runtime("cpu"), torch.randn(4, 30, 3)
    model = dw.load("wenet-conv2d4", "random", runtime=runtime)
    call = {
        "function": lambda x: dw.conv1d(x, weight, padding=1, runtime=runtime),
        "layer": conv_layer(30, 4, runtime),
        "model": model,
        "lengths": lambda x: model(x, torch.tensor([30, 12]))[0],
        "stream": streamed(model),
        "elementwise": dw.elementwise("template <typename T> T f(T x) { return x * x; }"),
        "plan": planned(runtime),
    }[request.param]
    torch.compiler.reset()
    with runtime:
        yield lambda x: call(x + 1) * 2


def test_torch_compile_breaks_its_graph_around_a_direct_call(direct_call):
    graphs = []
    compiled = torch.compile(direct_call, backend=lambda graph, _: graphs.append(graph) or graph)
    for x in torch.randn(3, 2, 30, 80):
        assert torch.equal(compiled(x), direct_call(x))
    targets = {getattr(node.target, "__name__", "") for each in graphs for node in each.graph.nodes}
    assert {"add", "mul"} <= targets
    package = Path(dw.__file__).parent
    entered = {Path(code().co_filename) for code in torch._dynamo.convert_frame.input_codes.seen}
    assert {each.name for each in entered if package in each.parents} <= {"tracers.py"}


def test_many_direct_calls_do_not_reach_the_recompile_limit():
    layers = [conv_layer(width, width + 1, None) for width in range(1, 13)]

    def forward(x):
        for layer in layers:
            x = layer(x)
        return x

    torch.compiler.reset()
    stats, x = torch._dynamo.utils.counters["frames"], torch.randn(1, 1, 5)
    before = stats["total"]
    assert torch.equal(torch.compile(forward, backend="eager")(x), forward(x))
    assert stats["total"] - before < 8


def test_the_first_call_with_pytorch_loaded_may_be_a_compiled_one():
    script = """
import sys, numpy, dnnwrap as dw
ones = numpy.ones((1, 1, 3), "float32")
assert dw.conv1d(ones, ones, runtime=dw.Runtime("cpu")) == 3 and "torch" not in sys.modules
import torch
runtime = dw.Runtime("cpu")
compiled = torch.compile(lambda x: dw.conv1d(x + 1, x, runtime=runtime) * 2, backend="eager")
assert compiled(torch.ones(1, 1, 3)) == 12
"""
    subprocess.run([sys.executable, "-W", "error::UserWarning", "-c", script], check=True)


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("tracer", [torch.jit.trace, torch.export.export])
def test_a_tracer_that_cannot_break_its_graph_is_refused(direct_call, tracer):
    x = torch.randn(2, 30, 80)
    expected = direct_call(x)
    with pytest.raises(dw.InputError, match=rf"{tracer.__name__}, .* outside the traced code"):
        tracer(Calling(direct_call), (x,))
    assert torch.equal(direct_call(x), expected)


def test_dynamo_gives_the_cure_where_it_may_not_break_its_graph():
    module, x = Calling(lambda x: dw.conv1d(x, x)), torch.ones(1, 1, 3)
    with pytest.raises(torch._dynamo.exc.Unsupported, match="outside the traced code"):
        torch.compile(module, backend="eager", fullgraph=True)(x)
    with pytest.raises(torch._dynamo.exc.Unsupported, match="outside the traced code"):
        torch.export.export(module, (x,), strict=True)
