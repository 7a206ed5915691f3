"""An accelerated module under PyTorch's other tools: compilers, CUDA graphs, threads, pickles."""

import copy
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional

import dnnwrap as dw
from dnnwrap.torch import accelerate, report, restore
from tests.upstream.comparing import FEW, assert_same, exact_inference, left_to_pytorch, ours, pair  # noqa: F401
from tests.upstream.modules import made

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'", "ignore:dnnwrap ran no")


@pytest.mark.parametrize("name", FEW)
def test_it_compiles_as_one_graph_for_any_size(name, device, runtime):
    torch.compiler.reset()
    fast, original, arguments = pair(name, device, runtime)
    if name == "wav2vec2":
        fast, original = fast.feature_extractor, original.feature_extractor
    backend = "inductor" if name in ("wenet", "wav2vec2") else "aot_eager"
    compiled = torch.compile(fast, fullgraph=True, backend=backend, dynamic=True)
    for given in (arguments, [torch.cat([x] * 2) if torch.is_tensor(x) else x for x in arguments]):
        found = ours(compiled, *given) if backend == "inductor" else compiled(*given)
        assert_same(found, original(*given))
        assert report(fast).share == 1
    for module in (fast, original):
        next(module.parameters()).data.mul_(2)
    assert_same(compiled(*arguments), original(*arguments))


def test_equal_blocks_share_one_compile(cpu):
    torch.compiler.reset()
    graphs, x = [], torch.randn(2, 4, 9)

    def backend(graph, examples):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, examples)

    for _ in range(12):
        original = nn.Sequential(nn.Conv1d(4, 4, 3), nn.ReLU()).eval()
        block = accelerate(copy.deepcopy(original), cpu)
        block.compile(fullgraph=True, backend=backend)
        assert_same(ours(block, x), original(x))
    assert len(graphs) == 1


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_other_tools_get_plain_pytorch(cpu):
    fast, original, [x] = pair("chain2d", "cpu", cpu)
    fast(x)
    assert_same(torch.vmap(fast)(x[None]), original(x)[None])
    assert "forward" not in vars(fast._replicate_for_data_parallel())
    exported = (torch.export.export(fast, (x,), strict=s).module() for s in (False, True))
    for program in (torch.jit.trace(fast, x), *exported, torch.jit.script(fast)):
        assert "dnnwrap" not in str(program.graph).replace(dw.__path__[0], "")
        assert_same(program(x + 1), original(x + 1))


def test_threads_may_share_a_module(device, runtime):
    fast, original, [x] = pair("chain1d", device, runtime)
    inputs = [torch.cat([x] * n, -1) for n in range(1, 13)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(torch.no_grad()(fast), inputs))
    assert_same(found, [*map(original, inputs)])
    assert report(fast).share == 1


def test_threads_that_start_together_share_one_trace(device, runtime, traces):
    fast, original, [x] = pair("chain1d", device, runtime)
    start = threading.Barrier(20, timeout=60)

    def first_call(scale):
        start.wait()
        return fast(scale * x)

    with ThreadPoolExecutor(start.parties) as pool:
        found = list(pool.map(torch.no_grad()(first_call), range(start.parties)))
    assert_same(found, [original(scale * x) for scale in range(start.parties)])
    assert traces == [fast]


def test_a_trace_leaves_pytorchs_device_guard_alone(cpu, monkeypatch):
    """Without a GPU, a CUDA build of 2.11 sets one that dies with its thread, and then crashes."""
    calls = []
    monkeypatch.setattr(torch._C, "_ensureCUDADeviceGuardSet", lambda: calls.append(1))
    fast, original, [x] = pair("chain1d", "cpu", cpu)
    assert_same(ours(fast, x), original(x))
    assert not calls


@pytest.mark.parametrize("name", ["wenet", "whisper", "chain2d"])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_has_weights_of_its_own(name, duplicate, cpu):
    fast, original, arguments = pair(name, "cpu", cpu)
    fast(*arguments)
    twin = duplicate(fast)
    for parameter in fast.parameters():
        parameter.zero_()
    assert_same(ours(twin, *arguments), original(*arguments))
    assert left_to_pytorch(restore(twin), *arguments) > 0


@pytest.mark.gpu
def test_it_follows_the_tf32_flag():
    torch.manual_seed(0)
    original = nn.Sequential(nn.Conv2d(256, 256, 3)).cuda().eval()
    fast, x = accelerate(copy.deepcopy(original)), torch.randn(8, 256, 40, 40, device="cuda")
    expected, errors = original.double()(x.double()), []
    for allowed in (False, True, False):
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=allowed):
            errors.append((ours(fast, x) - expected).norm() / expected.norm())
    assert errors[0] == errors[2] < 1e-5 < errors[1] < 2e-3


@pytest.mark.gpu
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("name", FEW)
def test_in_a_cuda_graph(name, frozen):
    fast, original, arguments = pair(name, "cuda", None, frozen=frozen)
    if name == "wav2vec2":
        fast, original = fast.feature_extractor, original.feature_extractor
    graph = torch.cuda.CUDAGraph()
    fast(*arguments), original(*arguments)
    with torch.cuda.graph(graph):
        found = fast(*arguments)
    assert report(fast).share == frozen
    arguments[0].normal_()
    graph.replay()
    assert_same(found, original(*arguments))


@pytest.mark.gpu
def test_in_the_graphs_of_torch_compile():
    torch.compiler.reset()
    fast, original, (x, mask, _) = pair("wenet", "cuda", None)
    compiled = torch.compile(fast, fullgraph=True, mode="reduce-overhead")
    for seed in range(2):
        for module in (fast, original):
            module.load_state_dict(made("wenet", seed=seed)[0].state_dict())
        for _ in range(4):
            assert_same(compiled(x.normal_(), mask), original(x, mask))
    assert report(fast).share == 1


def test_pytorch_is_imported_only_on_demand():
    program = "import sys, dnnwrap; assert 'torch' not in sys.modules; dnnwrap.torch.accelerate"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_module_that_the_release_accelerated_and_pickled_still_runs(device):
    module = pickle.loads((Path(__file__).parents[1] / "stored/accelerated.pickle").read_bytes())
    x = torch.linspace(-3, 3, 20, device=device).reshape(1, 2, 10)
    module.load_state_dict(module.to(device).state_dict())
    assert "Conv1d + ReLU" in str(report(module))
    assert_same(module(x), functional.conv1d(x, module[0].weight, module[0].bias).relu())
    assert report(module).share == (device == "cuda")
    assert "forward" not in vars(restore(pickle.loads(pickle.dumps(module))))
