"""`accelerate`, against the same PyTorch modules left alone."""

import copy
import inspect
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import dnnwrap as dw
from dnnwrap.torch import accelerate, report, restore
from tests.upstream.modules import MODELS, Subsampling, made

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")
FEW = ["wenet", "whisper", "wav2vec2", "parakeet", "chain2d"]
TOLERANCES = {torch.float32: 1e-5, torch.float16: 6e-3, torch.bfloat16: 5e-2}


@pytest.fixture(autouse=True)
def exact_inference():
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def calls(runtime):
    stats = runtime.stats()
    return stats.plan_hits + stats.plan_misses


def assert_same(found, expected, dtype=torch.float32):
    for ours, theirs in zip(tree_leaves(found), tree_leaves(expected), strict=True):
        assert (ours.shape, ours.dtype, ours.device) == (theirs.shape, theirs.dtype, theirs.device)
        error = (ours.double() - theirs.double()).norm()
        assert error <= TOLERANCES[dtype] * theirs.double().norm()


def pair(name, device, runtime=None):
    original, arguments = made(name, device)
    return accelerate(copy.deepcopy(original), runtime), original, arguments


@pytest.mark.parametrize("name", MODELS)
def test_the_same_results_keys_and_signature(name, device, runtime):
    (fast, original, arguments), before = pair(name, device, runtime), calls(runtime)
    assert_same(fast(*arguments), original(*arguments))
    assert calls(runtime) - before == (2 if "chain" in name else 1)
    named = inspect.signature(original.forward).bind(*arguments).arguments
    assert_same(fast(**named), original(*arguments))
    assert list(fast.state_dict()) == list(original.state_dict())
    for ours, theirs in zip(fast.modules(), original.modules(), strict=True):
        assert inspect.signature(ours.forward) == inspect.signature(theirs.forward)
    [description] = report(fast).replaced.values()
    assert ("Conv" in description) == ("chain" in name)


def test_parakeet_without_a_mask_and_without_padding(device, runtime):
    fast, original, (x, mask) = pair("parakeet", device, runtime)
    assert_same(fast(x), original(x))
    assert_same(fast(x[:1], mask[:1]), original(x[:1], mask[:1]))


def test_whisper_still_gives_its_hidden_states_and_refuses_other_lengths():
    fast, original, [x] = pair("whisper", "cpu")
    assert_same(fast(x, output_hidden_states=True), original(x, output_hidden_states=True))
    with pytest.raises(ValueError, match="Whisper expects"):
        fast(x[..., :30])


@pytest.mark.parametrize("name", [*FEW, "hubert"])
def test_it_follows_autocast(name, device, runtime):
    fast, original, arguments = pair(name, device, runtime)
    dtype = torch.float16 if device == "cuda" else torch.bfloat16
    if name in ("wav2vec2", "hubert"):
        fast, original = fast.feature_extractor, original.feature_extractor
    with torch.autocast(device, dtype):
        assert_same(fast(*arguments), original(*arguments), dtype)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_it_follows_its_weights(mode):
    with mode():
        fast, original, arguments = pair("chain2d", "cpu")
        changes = [
            lambda module: module.load_state_dict(made("chain2d", seed=1)[0].state_dict()),
            lambda module: module.load_state_dict(
                made("chain2d", seed=2)[0].state_dict(), assign=True
            ),
            lambda module: module.bfloat16().float(),
            lambda module: setattr(module[0], "weight", nn.Parameter(2 * module[0].weight)),
        ]
        if mode is torch.no_grad:
            changes.append(lambda module: module[1].running_mean.add_(1))
        for change in changes:
            fast(*arguments)
            change(fast), change(original)
            assert_same(fast(*arguments), original(*arguments))


def test_it_follows_to(device):
    fast, original, [x] = pair("chain1d", "cpu")
    for place, dtype in [(device, torch.float16), ("cpu", torch.float32), (device, torch.float64)]:
        found = fast.to(place, dtype)(x.to(place, dtype))
        expected = original.to(place, dtype)(x.to(place, dtype))
        assert_same(found, expected, torch.float16 if dtype is torch.float16 else torch.float32)


@pytest.mark.parametrize(("channels", "size"), [(4, 3), (1, 3), (4, 1)])
@pytest.mark.parametrize("last", [None, "input", "weights"])
def test_a_chain_keeps_pytorchs_memory_format(last, channels, size, device, runtime):
    torch.manual_seed(0)
    original = nn.Sequential(nn.Conv2d(channels, 8, size), nn.ReLU()).to(device).eval()
    x = torch.randn(2, channels, 6, 7, device=device)
    x = x.to(memory_format=torch.channels_last) if last == "input" else x
    original.to(memory_format=torch.channels_last) if last == "weights" else None
    fast = accelerate(copy.deepcopy(original), runtime)
    for given in (x, x[0], x[:0], x[:, :, 1:]):
        assert_same(fast(given), original(given))
    for given in (x, x[:, :, 1:]):
        assert fast(given).stride() == original(given).stride()


def test_a_pruned_convolution_goes_by_its_weight():
    fast, original, [x] = pair("chain2d", "cpu")
    for module in (fast, original):
        module[0].weight = nn.Parameter(module[0].weight[:, :1].clone())
    assert_same(fast(x[:, :1]), original(x[:, :1]))


@pytest.mark.parametrize(
    "detour",
    [torch.mul, torch.add, lambda x, gain: x * gain, lambda x, gain: torch.relu(gain - x)],
)
def test_a_forward_that_strays_for_some_arguments_is_left_to_pytorch_for_those(detour):
    class Gated(Subsampling):
        def forward(self, x, gain=None):
            x = self.conv(x.unsqueeze(1))
            x = x if gain is None else detour(x, gain)
            return self.out(x.transpose(1, 2).flatten(2))

    original, x, gain = Gated().eval(), torch.randn(1, 20, 80), torch.tensor(3.0)
    fast = accelerate(copy.deepcopy(original))
    assert report(fast).replaced == {"": "WeNet's subsampling"}
    assert_same(fast(x), original(x))
    torch.compiler.reset()
    assert_same(torch.compile(fast, backend="eager")(x, gain), original(x, gain))
    with pytest.warns(RuntimeWarning, match="in another way"):
        assert_same(fast(x, gain), original(x, gain))


@pytest.mark.parametrize("name", FEW)
def test_training_and_gradients_are_refused_until_it_is_restored(name):
    fast, original, (x, *rest) = pair(name, "cpu")
    with torch.enable_grad():
        assert_same(fast(x, *rest), original(x, *rest)) if name != "chain2d" else None
        with pytest.raises(dw.InputError, match="requires a gradient"):
            fast(x.clone().requires_grad_(), *rest)
        with pytest.raises(dw.InputError, match=r"training mode.*eval\(\)"):
            fast.train()(x, *rest)
        tree_leaves(restore(fast).eval()(x.requires_grad_(), *rest))[0].square().sum().backward()
    assert x.grad.any()
    assert not report(fast).replaced


@pytest.mark.parametrize("name", FEW)
def test_it_compiles_as_one_graph_for_any_size(name, device, runtime):
    torch.compiler.reset()
    fast, original, arguments = pair(name, device, runtime)
    if name == "wav2vec2":
        fast, original = fast.feature_extractor, original.feature_extractor
    backend = "inductor" if name in ("wenet", "chain2d") else "aot_eager"
    compiled = torch.compile(fast, fullgraph=True, backend=backend, dynamic=True)
    for given in (arguments, [torch.cat([x] * 2) if torch.is_tensor(x) else x for x in arguments]):
        before = calls(runtime)
        assert_same(compiled(*given), original(*given))
        assert calls(runtime) > before
    for module in (fast, original):
        next(module.parameters()).mul_(2)
    assert_same(compiled(*arguments), original(*arguments))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_traced_and_exported_programs_are_plain_pytorch():
    fast, original, [x] = pair("chain2d", "cpu")
    for program in (torch.jit.trace(fast, x), torch.export.export(fast, (x,)).module()):
        assert "dnnwrap" not in str(program.graph).replace(dw.__path__[0], "")
        assert_same(program(x + 1), original(x + 1))


@pytest.mark.parametrize("name", ["wenet", "whisper", "parakeet", "chain2d"])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_has_weights_of_its_own(name, duplicate):
    fast, original, arguments = pair(name, "cpu")
    fast(*arguments)
    twin = duplicate(fast)
    for parameter in fast.parameters():
        parameter.zero_()
    assert_same(twin(*arguments), original(*arguments))
    assert report(twin).replaced == report(fast).replaced != {}


@pytest.mark.parametrize(
    "change",
    [
        lambda module: module.append(nn.Sigmoid().eval()),
        lambda module: module.__setitem__(2, nn.ELU().eval()),
        lambda module: setattr(module[0], "dilation", (2, 1)),
        lambda module: setattr(module[1], "eps", 1.0),
        lambda module: module[0].register_forward_hook(lambda *given: -given[2]),
        lambda module: nn.utils.parametrize.register_parametrization(
            module[0], "weight", nn.Tanh()
        ).eval(),
    ],
)
def test_a_later_change_to_its_layers_is_never_missed(change):
    fast, original, [x] = pair("chain2d", "cpu")
    change(fast), change(original)
    with pytest.warns(RuntimeWarning, match="Call accelerate again"):
        assert_same(fast(x), original(x))
    assert not report(fast).replaced
    assert_same(accelerate(fast)(x), original(x))
    assert report(fast).replaced


def test_the_report_says_what_was_left_and_why():
    class Doubled(Subsampling):
        def forward(self, x, x_mask):
            return super().forward(2 * x, x_mask)

    class Reversed(nn.Sequential):
        def forward(self, x):
            return self[0](self[1](x))

    model = nn.ModuleDict(
        {
            "doubled": Doubled(),
            "reversed": Reversed(nn.Conv1d(1, 1, 1), nn.ReLU()),
            "others": nn.Sequential(
                nn.Conv1d(1, 1, 3, padding_mode="reflect"),
                nn.ConvTranspose1d(1, 1, 1),
                nn.utils.parametrizations.weight_norm(nn.Conv1d(1, 1, 1)),
            ),
        }
    )
    assert report(model).left["doubled.conv"] == "accelerate has not been called on it"
    assert str(report(accelerate(model))).splitlines() == [
        "replaced doubled.conv: Conv2d + ReLU + Conv2d + ReLU",
        "left doubled: its forward does not apply its layers in the way that dnnwrap knows",
        "left reversed: Reversed has a forward of its own",
        "left reversed.0: it is in no plain nn.Sequential, and in no known front-end",
        "left others.0: Conv1d has padding_mode='reflect'",
        "left others.1: ConvTranspose1d is not a plain nn.Conv1d or nn.Conv2d",
        "left others.2: ParametrizedConv1d is not a plain nn.Conv1d or nn.Conv2d",
    ]


def test_bad_input_is_named():
    fast, _, (x, mask, _) = pair("wenet", "cpu")
    with pytest.raises(dw.InputError, match=r"40 frequencies gives 144 features.* takes 304"):
        fast(x[..., :40], mask)
    with pytest.raises(dw.InputError, match="7"):
        fast(x[:, :6], mask)
    with pytest.raises(dw.InputError, match=r"torch\.nn\.Module, not str"):
        accelerate("whisper")


@pytest.mark.gpu
def test_it_follows_the_tf32_flag():
    torch.manual_seed(0)
    original = nn.Sequential(nn.Conv2d(256, 256, 3)).cuda().eval()
    fast, x = accelerate(copy.deepcopy(original)), torch.randn(8, 256, 40, 40, device="cuda")
    expected, errors = original.double()(x.double()), []
    for allowed in (False, True, False):
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=allowed):
            errors.append((fast(x) - expected).norm() / expected.norm())
    assert errors[0] == errors[2] < 1e-5 < errors[1] < 2e-3


@pytest.mark.gpu
@pytest.mark.parametrize("name", FEW)
def test_in_a_cuda_graph(name):
    fast, original, arguments = pair(name, "cuda")
    if name == "wav2vec2":
        fast, original = fast.feature_extractor, original.feature_extractor
    graph = torch.cuda.CUDAGraph()
    fast(*arguments), original(*arguments)
    with torch.cuda.graph(graph):
        found = fast(*arguments)
    arguments[0].normal_()
    graph.replay()
    assert_same(found, original(*arguments))


@pytest.mark.gpu
def test_in_the_graphs_of_torch_compile():
    torch.compiler.reset()
    fast, original, (x, mask, _) = pair("wenet", "cuda")
    compiled = torch.compile(fast, fullgraph=True, mode="reduce-overhead")
    for seed in range(2):
        for module in (fast, original):
            module.load_state_dict(made("wenet", seed=seed)[0].state_dict())
        for _ in range(4):
            assert_same(compiled(x.normal_(), mask), original(x, mask))


def test_pytorch_is_imported_only_on_demand():
    program = "import sys, dnnwrap; assert 'torch' not in sys.modules; dnnwrap.torch.accelerate"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_module_that_the_release_accelerated_and_pickled_still_runs():
    module = pickle.loads((Path(__file__).parents[1] / "stored/accelerated.pickle").read_bytes())
    x = torch.linspace(-3, 3, 20).reshape(1, 2, 10)
    with torch.no_grad():
        torch.testing.assert_close(module(x), module[0](x).relu())
    assert "Conv1d + ReLU" in str(dw.torch.report(module))
