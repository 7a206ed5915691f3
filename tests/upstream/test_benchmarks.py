"""The benchmarks' peers, on the CPU and at small sizes, so that a GPU run finds no surprise."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import dnnwrap as dw
from benchmarks.peers import architectures, eager, fused, graph, inductor, xla
from benchmarks.workloads import FLOAT32, WORKLOADS
from tests.reference import assert_close

SHAPES = {workload.model: workload.shape for workload in WORKLOADS}
COMPILED = sorted({workload.model for workload in WORKLOADS if workload.meets_compilers})
FUSED = [name for name in SHAPES if architectures.family(name) in fused.FAMILIES]


def small_case(name):
    """Our model, its weights, a small input, and the right answer."""
    model = dw.load(name, "random", device="cpu")
    state = {key: torch.from_numpy(each) for key, each in model.state_dict().items()}
    shorter = {160_000: 1500, 3000: 37, 1000: 37, 250: 37, 224: 40}
    shape = (2, *(shorter.get(size, size) for size in SHAPES[name][1:]))
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    exact = {key: each.double() for key, each in state.items()}
    return model, state, x, eager.forward(name, exact)(x.double()).numpy()


@pytest.fixture
def fused_calls_on_the_cpu():
    """Registered as the operators themselves, so that PyTorch still checks their arguments."""

    def conv_add_relu(x, weight, z, alpha, *rest):
        return (torch.conv2d(x, weight, *rest) + alpha * z).relu()

    library = torch.library.Library("aten", "IMPL", "CPU")
    library.impl("cudnn_convolution_relu", lambda *arguments: torch.conv2d(*arguments).relu())
    library.impl("cudnn_convolution_add_relu", conv_add_relu)
    yield
    del library  # which takes them out again


def test_every_shipped_model_has_a_row():
    assert set(SHAPES) == {model.name for model in dw.list_models()}


@pytest.mark.parametrize("name", SHAPES)
def test_ours_and_the_channels_last_form_equal_the_plain_one(name):
    model, state, x, expected = small_case(name)
    assert_close(model(x), expected)
    assert_close(graph.forward(name, state)(x), expected)


@pytest.mark.parametrize("name", FUSED)
def test_the_fused_form(name, fused_calls_on_the_cpu):
    _, state, x, expected = small_case(name)
    assert_close(fused.forward(name, state)(x), expected)


@pytest.mark.parametrize("name", COMPILED)
def test_torch_compile_sees_one_graph(name, monkeypatch):
    def only_traced(module, mode, dynamic, real=torch.compile):  # Inductor would take minutes
        return real(module, dynamic=dynamic, backend="eager", fullgraph=True)

    monkeypatch.setattr(torch, "compile", only_traced)
    _, state, x, expected = small_case(name)
    with torch.no_grad():
        assert_close(inductor.compiled(name, state)(x), expected)


@pytest.mark.parametrize("name", COMPILED)
def test_the_jax_form(name, import_or_skip):
    import_or_skip("jax")
    _, state, x, expected = small_case(name)
    assert_close(np.array(xla.compiled(name, state, x, FLOAT32)()), expected)


@pytest.mark.parametrize(
    ("choice", "contenders"), [([], ["dnnwrap", "eager"]), (["--peers", "graph"], ["dnnwrap"])]
)
def test_the_benchmarks_run_and_check_their_results(tmp_path, choice, contenders):
    saved = tmp_path / "rows.json"
    options = ["wenet.chunk", "layer.linear.b1", "--device", "cpu", "--precision", "float32"]
    command = [sys.executable, "-m", "benchmarks", *options, *choice, "--json", saved]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[2])
    rows = json.loads(saved.read_text())["contests"]
    assert [list(row["microseconds"]) for row in rows] == [contenders] * 2
    assert all(0 < error < 1e-5 for row in rows for error in row["errors"].values())
