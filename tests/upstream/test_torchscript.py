"""Modules that call TorchScript functions, as descript's DAC and VITS do."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import dnnwrap as dw
from dnnwrap.torch import accelerate, convert, report
from dnnwrap.torch.aten import tracing
from dnnwrap.torch.aten.snapshot import Snapshot
from tests.upstream.comparing import assert_same, exact_inference, ours  # noqa: F401


@torch.jit.script
def squared_sine(x):
    return torch.sin(x).pow(2)


@torch.jit.script
def snake(x, alpha):
    rows = x.reshape(x.shape[0], x.shape[1], -1)
    return (rows + (alpha + 1e-9).reciprocal() * squared_sine(alpha * rows)).reshape(x.shape)


GAIN = 1.0


def with_gain(x):
    return x * GAIN


@torch.jit.script
def gelu(x, scale: float = 2):
    return nn.functional.gelu(x) * scale


@torch.jit.script
def branching(x):
    return x + 1 if x.shape[-1] > 12 else x


@torch.jit.script
def knowing(x):
    return x + 1 if torch.jit.is_scripting() else x


recorded = torch.jit.trace(with_gain, torch.ones(1))


class Several(nn.Conv1d):
    def forward(self, x):
        return recorded(knowing(gelu(super().forward(x)))) * GAIN


class Changing(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = Several(4, 4, 3)

    def forward(self, x):
        globals()["GAIN"] = 3.0
        y = self.inner(x)
        globals()["GAIN"] = 1.0
        return y


class Branching(nn.Conv1d):
    def forward(self, x):
        return branching(super().forward(x))


class Snake(nn.Module):
    def __init__(self):
        super().__init__()
        self.alpha = nn.Parameter(torch.rand(1, 4, 1) + 0.5)

    def forward(self, x):
        return snake(x, self.alpha)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.snake, self.last = nn.Conv1d(4, 4, 3), Snake(), nn.Conv1d(4, 4, 3)

    def forward(self, x):
        return squared_sine(self.last(self.snake(self.first(x))))


class Indirect(Block):
    def __init__(self):
        super().__init__()

        def gate(x):
            return torch.tanh(x) * torch.sigmoid(x)

        self.gate = torch.jit.script(gate)

    def forward(self, x):
        return self.last(self.gate(self.first(x)))


@pytest.fixture(autouse=True)
def fuser():
    """On the CPU as it is on a GPU."""
    before = torch._C._jit_can_fuse_on_cpu(), torch._C._jit_get_te_must_use_llvm_cpu()
    torch._C._jit_override_can_fuse_on_cpu(True)
    torch._C._jit_set_te_must_use_llvm_cpu(False)
    yield
    torch._C._jit_override_can_fuse_on_cpu(before[0])
    torch._C._jit_set_te_must_use_llvm_cpu(before[1])


def fused(kind, device):
    module, x = kind().to(device).eval(), torch.randn(2, 4, 20, device=device)
    for _ in range(4):
        module(x)
    return module, x


def test_accelerate_traces_them_once(device, runtime, traces):
    original, x = fused(Block, device)
    fast = accelerate(copy.deepcopy(original), runtime)
    for given in (x, x[..., :11].contiguous()):
        assert_same(ours(fast, given), original(given))
    assert traces == [fast]
    assert "forward" not in vars(fast.snake)


def test_convert_finds_the_snake_in_one(device, runtime):
    original, x = fused(Block, device)
    model = convert(original, x, runtime=runtime)
    assert "snake" in repr(model)
    assert_same(model(x[..., :11]), original(x[..., :11]))


def test_what_was_compiled_counts_and_not_its_source(cpu):
    original, x = fused(Changing, "cpu")
    fast = accelerate(copy.deepcopy(original), cpu)
    assert_same(ours(fast, x), original(x))
    assert list(report(fast).replaced) == [""]
    assert_same(convert(original, x, runtime=cpu)(x), original(x))


def test_a_branch_is_named():
    with pytest.raises(dw.InputError, match="TorchScript function that has a"):
        convert(Branching(4, 4, 3).eval(), torch.ones(1, 4, 20))


def test_first_calls_in_threads_leave_the_module_as_it_was(cpu):
    original, x = fused(Block, "cpu")
    fast = accelerate(copy.deepcopy(original), cpu)
    forward = fast.forward
    with ThreadPoolExecutor(4) as pool:
        for found in pool.map(torch.no_grad()(fast.__call__), [x] * 4):
            assert_same(found, original(x))
    assert fast.forward is forward
    assert "forward" not in vars(fast.snake)


def during_each_trace(monkeypatch, action):
    aten_graph = tracing.aten_graph
    monkeypatch.setattr(tracing, "aten_graph", lambda *args: (action(), aten_graph(*args))[1])


def test_another_thread_runs_the_modules_own_forward_during_a_trace(monkeypatch):
    module, x, calls = Branching(4, 4, 3).eval(), torch.ones(1, 4, 20), []

    def call_in_a_thread():
        with ThreadPoolExecutor(1) as pool:
            calls.append(pool.submit(module, x))

    during_each_trace(monkeypatch, call_in_a_thread)
    with pytest.raises(dw.InputError):
        convert(module, x)
    assert_same(calls[0].result(), module(x))


def test_a_trace_in_one_thread_costs_another_none_of_its_own(cpu, traces, monkeypatch):
    original, x = fused(Block, "cpu")
    fast = accelerate(copy.deepcopy(original), cpu)
    fast(x)
    has_changed, is_seen, calls = Snapshot.has_changed, threading.Event(), []
    monkeypatch.setattr(Snapshot, "has_changed", lambda s: (has_changed(s), is_seen.set())[0])

    def call_in_a_thread():
        calls.append(pool.submit(torch.no_grad()(ours), fast, x))
        is_seen.wait(30)

    during_each_trace(monkeypatch, call_in_a_thread)
    with ThreadPoolExecutor(1) as pool:
        assert_same(ours(fast, x[:1]), original(x[:1]))
        assert_same(calls[0].result(), original(x))
    assert traces == [fast, fast]


def test_a_fused_kernel_is_never_launched_on_fake_tensors(device, runtime, recwarn):
    module, x = fused(Indirect, device)
    expected = module(x)
    assert_same(ours(accelerate(module, runtime), x), expected)
    assert "TorchScript" in report(module).left[""]
    assert not [each for each in recwarn if "data pointer" in str(each.message)]
