"""`accelerate`, against the same PyTorch modules left alone."""

import copy
import gc
import inspect
import weakref

import pytest
import torch
from torch import nn

import dnnwrap as dw
from benchmarks.peers.modules import ConformerEncoder
from dnnwrap.torch import accelerate, report, restore
from tests.upstream.comparing import FEW, assert_same, exact_inference, left_to_pytorch, ours, pair  # noqa: F401
from tests.upstream.modules import MODELS, Subsampling, made
from tests.upstream.networks import USUAL
from tests.upstream.zoo import ZOO

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'", "ignore:dnnwrap ran no")


@pytest.mark.parametrize("name", ZOO)
def test_it_takes_the_convolutions_of_any_model(name, device, runtime, traces):
    original, arguments, lengths = ZOO[name]()
    fast = accelerate(copy.deepcopy(original.to(device)), runtime)
    # A first call may set up state, as WeNet's positions on a GPU.
    for length in (lengths[0], *lengths):
        given, before = [x.to(device) for x in arguments(2, length)], len(traces)
        assert_same(ours(fast, *given), original(*given))
    assert report(fast).share == 1
    assert len(traces) == before or name == "mimi"  # which branches to trim its result


def test_mimis_integer_buffers_are_folded_and_followed(device, runtime, traces):
    original = copy.deepcopy(USUAL["mimi-encoder"].part).float().to(device)
    fast = accelerate(copy.deepcopy(original), runtime)
    for length in (4801, 3840, 2500):
        x = torch.randn(2, 1, length, device=device)
        assert_same(ours(fast, x), original(x))
    assert traces == [fast]
    for module in (fast, original):
        module.layers[0].padding_total.data.add_(960)
    assert_same(ours(fast, x), original(x))


@pytest.mark.parametrize("name", MODELS)
def test_the_same_results_keys_and_signature(name, device, runtime):
    fast, original, arguments = pair(name, device, runtime)
    assert_same(ours(fast, *arguments), original(*arguments))
    named = inspect.signature(original.forward).bind(*arguments).arguments
    assert_same(ours(fast, **named), original(*arguments))
    assert list(fast.state_dict()) == list(original.state_dict())
    for own, theirs in zip(fast.modules(), original.modules(), strict=True):
        assert inspect.signature(own.forward) == inspect.signature(theirs.forward)


def test_whisper_still_gives_its_hidden_states_and_refuses_other_lengths(cpu):
    fast, original, [x] = pair("whisper", "cpu", cpu)
    for _ in range(3):
        with pytest.raises(ValueError, match="Whisper expects"):
            fast(x[..., :30])
    assert_same(ours(fast, x), original(x))
    assert list(report(fast).replaced) == [""]
    assert_same(ours(fast, x, output_hidden_states=True), original(x, output_hidden_states=True))


@pytest.mark.parametrize("name", [*FEW, "hubert"])
def test_it_follows_autocast(name, device, runtime):
    fast, original, arguments = pair(name, device, runtime)
    dtype = torch.float16 if device == "cuda" else torch.bfloat16
    if name in ("wav2vec2", "hubert"):
        fast, original = fast.feature_extractor, original.feature_extractor
    with torch.autocast(device, dtype):
        assert_same(ours(fast, *arguments), original(*arguments), dtype)
    assert_same(ours(fast, *arguments), original(*arguments))


def swap(module):
    weight = module[0].weight.data.view(-1)
    weight[[0, 1]] = weight[[1, 0]]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_it_follows_its_weights(mode, device, runtime):
    def other(seed):
        return made("chain2d", device, seed)[0].state_dict()

    changes = [
        lambda module: module.load_state_dict(other(1)),
        lambda module: module.load_state_dict(other(2), assign=True),
        lambda module: module.bfloat16().float(),
        lambda module: setattr(module[0], "weight", nn.Parameter(2 * module[0].weight)),
        lambda module: module[1].running_mean.add_(1),
        lambda module: module[4].weight.data.mul_(-1),
        lambda module: setattr(module[8].weight, "data", module[8].weight.data + 1),
        lambda module: setattr(module[4].weight, "data", module[4].weight.data.mT),
        swap,
    ]
    with mode():
        fast, original, arguments = pair("chain2d", device, runtime)
        for change in changes:
            fast(*arguments)
            change(fast), change(original)
            assert_same(ours(fast, *arguments), original(*arguments))


def test_frozen_misses_only_what_pytorch_does_not_record(device, runtime):
    fast, original, [x] = pair("chain1d", device, runtime, frozen=True)
    before = fast(x)
    for module in (fast, original):
        module[0].weight.data.neg_()
    assert torch.equal(fast(x), before)
    for module in (fast, original):
        module[4].bias.add_(1)
    assert_same(ours(fast, x), original(x))


def test_weights_that_change_in_every_call_go_back_to_pytorch(cpu):
    original, x = nn.Conv1d(2, 2, 3).eval(), torch.randn(2, 2, 9)
    fast = accelerate(copy.deepcopy(original), cpu)
    for _ in range(20):
        for module in (fast, original):
            module.weight.data.add_(0.1)
        assert_same(fast(x), original(x))
    assert "keep changing" in report(fast).left[""]
    for _ in range(64):
        fast(x)
    for _ in range(20):  # changes that are far enough apart are never held against it
        for _ in range(40):
            fast(x)
        for module in (fast, original):
            module.weight.data.add_(0.1)
        assert_same(ours(fast, x), original(x))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("normed", [nn.utils.weight_norm, nn.utils.parametrizations.weight_norm])
@pytest.mark.parametrize("is_alone", [False, True])
def test_weight_norm_is_folded_and_followed(normed, is_alone, cpu, traces):
    def build():
        torch.manual_seed(0)
        conv = normed(nn.Conv1d(3, 4, 3))
        return (conv if is_alone else nn.Sequential(conv, nn.ELU())).eval()

    fast, original, x = accelerate(build(), cpu), build(), torch.randn(2, 3, 9)
    for _ in range(3):
        assert_same(ours(fast, x), original(x))
        for module in (fast, original):
            [*module.parameters()][1].data.mul_(2)
    assert len(traces) == 1


def test_it_follows_to(device, runtime):
    fast, original, [x] = pair("chain1d", "cpu", None if device == "cuda" else runtime)
    for place, dtype in [(device, torch.float16), ("cpu", torch.float32), (device, torch.float64)]:
        found = fast.to(place, dtype)(x.to(place, dtype))
        expected = original.to(place, dtype)(x.to(place, dtype))
        assert_same(found, expected, torch.float16 if dtype is torch.float16 else torch.float32)
        assert report(fast).share == (place == device and dtype != torch.float64)


@pytest.mark.parametrize(("channels", "size"), [(4, 3), (1, 3), (4, 1)])
@pytest.mark.parametrize("last", [None, "input", "weights"])
def test_a_result_has_pytorchs_memory_format(last, channels, size, device, runtime):
    torch.manual_seed(0)
    original = nn.Sequential(nn.Conv2d(channels, 8, size), nn.ReLU()).to(device).eval()
    x = torch.randn(2, channels, 6, 7, device=device)
    x = x.to(memory_format=torch.channels_last) if last == "input" else x
    original.to(memory_format=torch.channels_last) if last == "weights" else None
    fast = accelerate(copy.deepcopy(original), runtime)
    for given in (x, x[0], x[:0], x[:, :, 1:]):
        assert_same(fast(given), original(given))
    for given in (x, x[:, :, 1:]):
        assert ours(fast, given).stride() == original(given).stride()


@pytest.mark.parametrize("name", ["wav2vec2", "chain2d"])
def test_pytorch_does_not_copy_a_result_into_that_format(name, device, runtime):
    fast, original, arguments = pair(name, device, runtime)
    fast(*arguments)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        found = fast(*arguments)
    assert_same(found, original(*arguments))
    assert not [each for each in profile.events() if each.name == "aten::contiguous"]


def test_a_mask_with_holes_splits_no_block(device, runtime):
    """WeNet subsamples it by slicing, and its blocks write in place."""
    encoder, _, _ = ZOO["conformer"]()
    original = encoder.encoders[0].conv_module.to(device)
    fast = accelerate(copy.deepcopy(original), runtime)
    x, mask = torch.randn(2, 9, 32, device=device), torch.randn(2, 1, 18, device=device) > 0
    assert_same(ours(fast, x.clone(), mask[..., ::2]), original(x.clone(), mask[..., ::2]))
    assert list(report(fast).replaced) == [""]


@pytest.mark.parametrize(("blocks", "expected"), [(2, 3), (3, 1)])
def test_many_small_parts_are_one_trace(blocks, expected, device, runtime):
    torch.manual_seed(0)
    original = ConformerEncoder(16, 8, 2, 256, blocks).to(device).eval()
    fast = accelerate(copy.deepcopy(original), runtime)
    given = torch.randn(2, 30, 16, device=device), torch.tensor([30, 21], device=device)
    for _ in range(2):
        assert_same(ours(fast, *given), original(*given))
    assert len(report(fast).replaced) == expected


def test_layers_without_weights_may_be_in_training_mode(cpu):
    original = nn.Sequential(nn.Conv1d(2, 3, 3), nn.ReLU(), nn.Conv1d(3, 2, 1)).eval()
    original.extend([nn.Identity(), nn.Dropout()])
    fast, x = accelerate(copy.deepcopy(original), cpu), torch.randn(2, 2, 9)
    for seed in range(3):
        found = torch.manual_seed(seed) and ours(fast, x)
        assert_same(found, torch.manual_seed(seed) and original(x))
    assert list(report(fast).replaced) == [""]
    assert_same(ours(fast.eval(), x), original.eval()(x))


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "global"])
def test_a_hook_sees_every_call(kind, cpu, traces):
    (fast, original, [x]), seen = pair("chain2d", "cpu", cpu), []
    fast(x)
    register = getattr(
        fast[4], f"register_{kind}_hook", nn.modules.module.register_module_forward_hook
    )
    with register(lambda module, *_: seen.append(module)):
        assert_same(fast(x), fast(x))
        assert seen.count(fast[4]) == 2
        assert "hook" in report(fast).left["4"]
    assert_same(ours(fast, x), original(x))
    assert traces.count(fast) == 1


@pytest.mark.parametrize("name", FEW)
def test_pytorch_runs_what_needs_gradients_or_is_training(name, cpu):
    fast, original, arguments = pair(name, "cpu", cpu)
    with torch.enable_grad():
        for module in (fast, original):
            torch.utils._pytree.tree_leaves(module(*arguments))[0].square().sum().backward()
    assert_same(*([each.grad for each in m.parameters()] for m in (fast, original)))
    assert report(fast).share == 0
    assert all("gradients" in why for why in report(fast).left.values())
    fast = fast.feature_extractor if name == "wav2vec2" else fast  # the rest masks spans
    assert left_to_pytorch(fast.train(), *arguments) > 0
    assert set(report(fast).left.values()) == {"it is in training mode"}


def test_a_frozen_front_end_is_taken_while_the_rest_is_trained(device, runtime):
    fast, original, [x] = pair("wav2vec2", device, runtime)
    with torch.enable_grad():
        for module in (fast, original):
            module.feature_extractor.requires_grad_(False)
            module(x)[0][..., 0].sum().backward()
    grads = ([m.feature_projection.projection.weight.grad] for m in (fast, original))
    assert_same(*grads, tolerance=1e-3)
    assert list(report(fast).replaced) == ["feature_extractor"]


@pytest.mark.filterwarnings("error:dnnwrap ran no")
def test_it_warns_once_where_it_takes_nothing():
    fast, original, [x] = pair("chain1d", "cpu", None)
    with pytest.warns(RuntimeWarning, match="Sequential: .* on the CPU, and no runtime was given"):
        assert left_to_pytorch(fast, x) == left_to_pytorch(original, x)
    assert torch.equal(fast(x), original(x))
    assert report(fast).share == 0
    with pytest.warns(RuntimeWarning, match="no convolution of Linear"):
        accelerate(nn.Linear(15, 2).eval())(torch.ones(15))


def test_what_the_runtime_refuses_goes_to_pytorch(device):
    with dw.Runtime(device, arena_limit=256, workspace_limit=0) as runtime:
        fast, original, [x] = pair("chain2d", device, runtime)
        assert_same(fast(x), original(x))
        assert "arena_limit" in report(fast).left["0"]
    assert_same(fast(x), original(x))


def test_the_report_says_what_was_left_and_why(cpu):
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.plain = nn.Sequential(nn.Conv1d(1, 3, 3), nn.ReLU())
            self.cube, self.other = nn.Conv3d(1, 1, 1), nn.Conv1d(1, 1, 1)

        def forward(self, x):
            return self.cube(self.plain(x)[:, None, None])

    model = nn.ModuleDict({"mixed": Mixed(), "wrapped": Subsampling().conv[0]}).eval()
    model.wrapped.forward = print
    assert report(model).left["mixed.other"] == "accelerate has not been called on it"
    assert list(report(accelerate(model, cpu)).replaced) == ["mixed"]
    assert report(model).share is None
    model.mixed(torch.ones(2, 1, 10))
    assert str(report(model)).splitlines() == [
        "replaced mixed: 1 of 2 convolutions, in a module of 2 Conv1d + ReLU + Conv3d",
        "left mixed.cube: it is not on a batch in one or two dimensions",
        "left wrapped: something else has replaced its forward",
        "dnnwrap ran 75.0% of the convolutions' arithmetic.",  # 3 taps an output, against 1
    ]


@pytest.mark.parametrize("has_runtime", [True, False])
@pytest.mark.parametrize("shape", [(2, 4, 2), (2, 5, 9), (2, 4, 10)])
def test_bad_input_is_both_our_error_and_pytorchs(cpu, has_runtime, shape):
    original = nn.Sequential(nn.Conv1d(4, 4, 3), nn.Flatten(), nn.Linear(28, 2)).eval()
    fast, good = accelerate(copy.deepcopy(original), cpu if has_runtime else None), (2, 4, 9)
    with pytest.raises(RuntimeError) as theirs:
        original(torch.ones(shape))
    for _ in range(2):  # before it has a trace, and after
        with pytest.raises(dw.InputError) as caught:
            fast(torch.ones(shape))
        assert isinstance(caught.value, RuntimeError)
        assert str(caught.value) == str(theirs.value)
        assert_same(fast(torch.ones(good)), original(torch.ones(good)))


class Catching(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(4, 4, 3)

    def forward(self, x):
        try:
            return self.conv(x)
        except ValueError:
            return x
        except RuntimeError as error:
            error.frames = x.shape[-1]
            raise


def test_a_forward_meets_pytorchs_own_error_which_then_keeps_no_tensor():
    fast, x = accelerate(Catching().eval()), torch.ones(1, 4, 2)
    alive, frames = weakref.ref(x), None
    gc.disable()
    try:
        fast(x)
    except dw.InputError as error:
        frames = error.frames
    finally:
        del x
        is_freed = alive() is None
        gc.enable()
    assert frames == 2 and is_freed


def test_a_full_host_is_not_bad_input(cpu):
    fast = accelerate(nn.Sequential(nn.Conv1d(4, 4, 3), nn.Upsample(2**50)).eval(), cpu)
    with pytest.raises(RuntimeError, match="allocate") as caught:
        fast(torch.ones(1, 4, 9))
    assert not isinstance(caught.value, dw.InputError)


def test_bad_arguments_are_named():
    with pytest.raises(dw.InputError, match=r"torch\.nn\.Module, not str"):
        accelerate("whisper")
    with pytest.raises(dw.InputError, match="frozen"):
        accelerate(nn.ReLU(), frozen="no")


def test_restore_undoes_it_even_under_another_wrapper(cpu):
    fast, original, [x] = pair("chain1d", "cpu", cpu)
    fast.forward = torch.compile(fast.forward, backend="aot_eager")
    assert_same(fast(x), original(x))
    assert report(fast).share == 1
    assert left_to_pytorch(restore(fast), x) == left_to_pytorch(original, x)
    assert not report(fast).replaced
    assert [[*vars(each)] for each in fast] == [[*vars(each)] for each in original]
