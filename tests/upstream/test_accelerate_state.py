"""`accelerate` on forwards that branch, read Python's state, or have side effects."""

import copy
import functools
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

from dnnwrap.torch import accelerate, report
from tests.upstream.comparing import assert_same, exact_inference, ours  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore:dnnwrap ran no")


GAIN = 1.0


class Settings(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.scales, self.options = nn.Conv1d(2, 3, 3), [1.0], {"act": torch.relu}
        self.shift, self.array = torch.zeros(1), np.ones(1)

    def forward(self, x, gain=None):
        y = self.options["act"](self.conv(x)) * self.scales[-1] * GAIN + self.shift
        y = y * float(self.array[0] if gain is None else gain)
        return y + 1 if x.shape[-1] > 20 else y


@pytest.mark.parametrize("dtype", [torch.int64, torch.float32])
def test_an_unused_attribute_on_the_meta_device_changes_nothing(cpu, dtype):
    original, x = Settings().eval(), torch.randn(2, 2, 9)
    original.unused = torch.zeros((), dtype=dtype, device="meta")
    fast = accelerate(copy.deepcopy(original), cpu)
    assert_same(ours(fast, x), original(x))
    assert not report(fast).left


def test_each_path_through_a_forward_has_its_own_trace(cpu, traces):
    original = Settings().eval()
    fast = accelerate(copy.deepcopy(original), cpu)
    for length, gain in [(9, None), (30, None), (12, 2), (12, 3), (40, None), (20, None), (9, 2)]:
        x = torch.randn(2, 2, length)
        assert_same(ours(fast, x, gain), original(x, gain))
    assert len(traces) == 4


@pytest.mark.parametrize(
    "change",
    [
        lambda module: module.scales.append(2.0),
        lambda module: module.options.update(act=torch.tanh),
        lambda module: setattr(module, "shift", torch.ones(1)),
        lambda module: module.shift.add_(1),
        lambda module: module.array.fill(2),
        lambda module: setattr(module, "conv", nn.Sequential(module.conv, nn.Tanh()).eval()),
        lambda module: setattr(module.conv, "dilation", (2,)),
        lambda module: setattr(module.conv, "bias", None),
        lambda module: globals().update(GAIN=3.0),
        lambda module: setattr(Settings, "forward", lambda self, x: -self.conv(x)),
        lambda module: nn.utils.parametrize.register_parametrization(
            module.conv, "weight", nn.Tanh()
        ).eval(),
    ],
)
def test_a_later_change_is_never_missed(change, cpu, monkeypatch):
    monkeypatch.setitem(globals(), "GAIN", 1.0)
    monkeypatch.setattr(Settings, "forward", Settings.forward)
    original, x = Settings().eval(), torch.randn(2, 2, 9)
    fast = accelerate(copy.deepcopy(original), cpu)
    before = fast(x)
    change(fast), change(original)
    assert_same(ours(fast, x), original(x))
    assert before.shape != fast(x).shape or not torch.allclose(before, fast(x))


class Effect(nn.Module):
    def __init__(self, effect):
        super().__init__()
        self.conv, self.effect, self.count, self.seen = nn.Conv1d(2, 2, 3), effect, 0, []
        self.gru, self.rng = nn.GRU(2, 2), np.random.default_rng(0)
        self.register_buffer("state", torch.zeros(2, 2, 1))

    def forward(self, x, cache=None):
        return self.effect(self, self.conv(x), x, cache)


def counts(module, y, x, cache):
    module.count += 1
    return y * module.count


def reads_values(module, y, x, cache):
    try:
        return y if y.sum() > 0 else -y
    except Exception:
        return 0 * y


def writes_a_part(module, y, x, cache):
    y.view(2, -1)[:, :3] = 0
    return y.relu()


window, WINDOWS = functools.cache(torch.hann_window), {}
EFFECTS = {
    "counts": counts,
    "keeps": lambda module, y, x, cache: module.seen.append(y) or sum(module.seen),
    "fills an argument": lambda module, y, x, cache: cache.append(y) or y,
    "draws": lambda module, y, x, cache: y * random.random(),
    "draws from its own": lambda module, y, x, cache: y * module.rng.uniform(),
    "reads values": reads_values,
    "reads a weight": lambda module, y, x, cache: y * module.state.tolist()[0][0][0],
    "writes a buffer": lambda module, y, x, cache: y + module.state.add_(y[..., :1]),
    "writes its input": lambda module, y, x, cache: x.neg_()[..., 2:] + module.conv(x) * y,
    "writes a part": writes_a_part,
    "writes an alias": lambda module, y, x, cache: (y.mT.relu_(), y.tanh())[1],
    "reads a number": lambda module, y, x, cache: y * module.state[0, 0, 0].item(),
    "reads data": lambda module, y, x, cache: y * module.state.data,
    "sets data": lambda module, y, x, cache: setattr(module.state, "data", -module.state.data) or y,
    "counts in a buffer": lambda module, y, x, cache: y * module.state.mul_(2),
    "caches": lambda module, y, x, cache: y * window(7) + WINDOWS.setdefault(7, torch.ones(7)),
    "seeds": lambda module, y, x, cache: torch.manual_seed(9) and y + torch.randn_like(y),
    "adds noise": lambda module, y, x, cache: y + torch.randn(y.shape),
    "adds noise in its layout": lambda module, y, x, cache: y + torch.randn_like(y),
    "recurs": lambda module, y, x, cache: module.gru(y.mT)[0],
    "sees strides": lambda module, y, x, cache: y.as_strided((3,), (2,)),
}


@pytest.mark.parametrize("name", EFFECTS)
def test_side_effects_happen_once_a_call(name, cpu):
    original = Effect(EFFECTS[name]).eval()
    fast = accelerate(copy.deepcopy(original), cpu)
    for seed in range(4):
        outcomes = []
        for module, call in ((fast, ours), (original, lambda m, *given: m(*given))):
            random.seed(seed), torch.manual_seed(seed)
            x, cache = torch.randn(2, 2, 9), []
            module.conv.bias.data.add_(0.5)
            outcomes.append([call(module, x, cache), x, cache, module.seen, module.state])
            module.state.add_(1)
        assert_same(*outcomes)
    assert fast.count == original.count


@pytest.mark.parametrize("finish", [lambda x: x.view(-1), lambda x: x.neg_()])
def test_an_input_with_holes_is_still_made_contiguous(finish, cpu):
    original = Effect(lambda module, y, x, cache: (y, finish(x.contiguous()))).eval()
    fast, x = accelerate(copy.deepcopy(original), cpu), torch.randn(2, 2, 20)
    fast(x.clone())
    before = x.clone()
    assert_same([ours(fast, x[..., :9]), x], [original(before[..., :9]), before])


class Sharing(nn.Conv1d):
    def forward(self, x, part):
        kept = part.contiguous()
        return super().forward(x.relu_()), kept + 1


def test_a_copy_of_one_input_misses_a_later_write_to_another(cpu):
    original, x = Sharing(2, 3, 3).eval(), torch.randn(2, 2, 20)
    fast, own = accelerate(copy.deepcopy(original), cpu), x.clone()
    assert_same(fast(own, own[..., :9]), original(x, x[..., :9]))


def test_an_input_that_is_returned_is_still_made_contiguous(cpu):
    original = Effect(lambda module, y, x, cache: (y, x.contiguous())).eval()
    assert ours(accelerate(original, cpu), torch.randn(2, 2, 20)[..., :9])[1].is_contiguous()


def test_attention_keeps_its_fast_path(cpu):
    def attended(module, y, x, cache):
        y = x.mT
        return module.attention(y, y, y, need_weights=False)[0]

    original, x = Effect(lambda *given: (given[1], attended(*given))), torch.randn(2, 2, 9)
    original.attention = nn.MultiheadAttention(2, 2, batch_first=True)
    fast = accelerate(copy.deepcopy(original.eval()), cpu)
    assert ours(fast, x)[1].stride() == original(x)[1].stride()


def test_a_forward_that_fixes_the_length_is_traced_once(cpu, traces):
    original = Effect(lambda module, y, x, cache: y * len(range(x.shape[-1]))).eval()
    fast = accelerate(copy.deepcopy(original), cpu)
    for length in range(9, 14):
        x = torch.randn(2, 2, length)
        assert_same(ours(fast, x), original(x))
    assert traces == [fast, fast.conv]


def test_what_autocast_widens_keeps_its_range(device, runtime):
    original = Effect(lambda module, y, x, cache: y * (module.state + 1e6)[0]).to(device).eval()
    fast, x = accelerate(copy.deepcopy(original), runtime), torch.randn(2, 2, 9, device=device)
    with torch.autocast(device, torch.float16):
        assert_same(ours(fast, x), original(x), torch.float16)
        normed = nn.Sequential(nn.GroupNorm(1, 2), original.conv).to(device).eval()
        expected = normed(1e5 * x)
        assert_same(ours(accelerate(normed, runtime), 1e5 * x), expected, torch.float16)


def test_a_trace_holds_no_object_that_another_thread_is_building(cpu):
    """Python refuses to grow a tuple to which there is a second reference."""
    is_done = threading.Event()

    def items():
        for number in range(12):
            is_done.wait(1e-5)
            yield number

    def build():
        while not is_done.is_set():
            tuple(items())

    with ThreadPoolExecutor(1) as pool:
        building = pool.submit(build)
        try:
            for _ in range(4):
                ours(accelerate(nn.Conv1d(2, 2, 1).eval(), cpu), torch.ones(2, 2, 3))
        finally:
            is_done.set()
        building.result()
