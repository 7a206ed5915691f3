"""torch.compile(backend="dnnwrap"), against the same modules run eagerly."""

import copy
import subprocess
import sys

import pytest
import torch
from torch import nn

import dnnwrap as dw
from tests.upstream.comparing import assert_same, exact_inference, left_to_pytorch, ours  # noqa: F401
from tests.upstream.modules import made
from tests.upstream.zoo import ZOO


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def compiled(module, runtime, dynamic=None, **options):
    options |= {"runtime": runtime}
    return torch.compile(module, backend="dnnwrap", dynamic=dynamic, options=options)


@pytest.mark.parametrize("name", sorted(set(ZOO) - {"mimi"}))
def test_it_takes_the_convolutions_of_any_model(name, device, runtime):
    module, arguments, lengths = ZOO[name]()
    given = [x.to(device) for x in arguments(2, lengths[0])]
    assert_same(ours(compiled(module.to(device), runtime), *given), module(*given))


@pytest.mark.filterwarnings("error:dnnwrap takes no")
def test_it_takes_each_convolution_of_mimi_that_dynamo_hands_it(device, runtime):
    from tests.upstream.networks import USUAL

    block = copy.deepcopy(USUAL["mimi-decoder"].part.layers[2:4]).float().to(device)
    module, x = nn.Sequential(*block), torch.randn(2, 64, 9, device=device)
    assert_same(ours(compiled(module, runtime), x), module(x))


def test_a_new_length_compiles_nothing(device, runtime):
    module, arguments, _ = ZOO["wespeaker"]()
    fast = compiled(module.to(device), runtime, dynamic=True)
    fast(*[x.to(device) for x in arguments(2, 70)])
    with torch.compiler.set_stance("fail_on_recompile"):
        for batch, length in [(3, 41), (2, 131)]:
            given = [x.to(device) for x in arguments(batch, length)]
            assert_same(ours(fast, *given), module(*given))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_modules_that_share_a_graph_keep_their_own_weights_and_changes(device, runtime):
    modules = [made("chain1d", device, seed)[0] for seed in range(3)]
    fast, x = [compiled(each, runtime) for each in modules], torch.randn(2, 3, 13, device=device)
    fast[0](x)
    with torch.compiler.set_stance("fail_on_recompile"):
        for _ in range(2):
            for own, module in zip(fast, modules, strict=True):
                assert_same(ours(own, x), module(x))
                module[0].weight.data.mul_(-1), module[1].running_mean.data.add_(1)


def test_a_frozen_front_end_is_taken_while_the_rest_is_trained(device, runtime):
    torch.manual_seed(0)
    front, head = nn.Conv1d(3, 8, 3).requires_grad_(False), nn.Conv1d(8, 2, 1)
    module = nn.Sequential(front, nn.ReLU(), nn.BatchNorm1d(8), head).to(device)
    twin, x = copy.deepcopy(module), torch.randn(2, 3, 10, device=device)
    with torch.enable_grad():
        fast = compiled(module, runtime)
        fast(x).square().sum().backward(), twin(x).square().sum().backward()
        assert_same(module.state_dict(), twin.state_dict())
        assert left_to_pytorch(fast, x) == 2 * 8 * 2 * 8  # items, frames, and the head's weights
    assert_same(*([each.grad for each in m.parameters()] for m in (module, twin)), tolerance=1e-4)


@pytest.mark.parametrize("mode", ["freezing", "reduce-overhead"])
def test_it_goes_with_inductors_own_settings(mode, device, runtime):
    module, [x] = made("whisper", device)
    options = torch._inductor.list_mode_options().get(mode, {})
    with torch._inductor.config.patch(freezing=mode == "freezing"):
        fast = compiled(module, runtime, **options)
        for _ in range(4):
            module.conv1.weight.data.neg_()
            assert_same(ours(fast, x), module(x))


def test_it_follows_autocast(device, runtime):
    module, (x, mask, _) = made("wenet", device)
    dtype = torch.float16 if device == "cuda" else torch.bfloat16
    with torch.autocast(device, dtype):
        assert_same(ours(compiled(module, runtime), x, mask), module(x, mask), dtype)


def test_without_a_runtime_the_cpu_is_left_to_inductor_with_a_warning():
    module, x = nn.Conv1d(2, 2, 3), torch.randn(2, 2, 9)
    with pytest.warns(RuntimeWarning, match="on the CPU, and no runtime was given"):
        assert_same(torch.compile(module, backend="dnnwrap")(x), module(x))


def test_a_bad_option_is_named():
    with pytest.raises(
        torch._dynamo.exc.BackendCompilerFailed, match=r"must be a dnnwrap\.Runtime"
    ):
        compiled(nn.Conv1d(2, 2, 3), "cpu")(torch.ones(2, 2, 9))


def test_its_name_is_known_before_dnnwrap_is_imported():
    program = "import torch; print(torch._dynamo.lookup_backend('dnnwrap').__module__)"
    done = subprocess.run([sys.executable, "-c", program], check=True, capture_output=True)
    assert done.stdout.decode().startswith(dw.__name__)
