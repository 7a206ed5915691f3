"""Arrays that are already on the GPU: their kinds, their addresses and their streams."""

import subprocess
import sys
from functools import partial

import numpy as np
import pytest

import dnnwrap as dw
from tests import reference
from tests.reference import DTYPES, assert_close, normal, weight_and_bias


@pytest.fixture
def torch():
    import torch

    return torch


@pytest.fixture(scope="module")
def runtime():
    with dw.Runtime("cuda") as shared:
        yield shared


@pytest.fixture(scope="module")
def wenet(runtime):
    state = reference.wenet_checkpoint("wenet-conv2d4", np.random.default_rng(0))
    model = dw.load("wenet-conv2d4", state, "float16", runtime)
    return model, lambda x: reference.wenet("wenet-conv2d4", state, host(x))


def host(tensor):
    return tensor.double().cpu().numpy()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("inputs", [1, 16])
@pytest.mark.parametrize("form", ["contiguous", "channels_last", "misaligned", "broadcast"])
def test_torch_tensors_of_any_strides(torch, runtime, dtype, inputs, form):
    def make(*shape):
        tensor = torch.randn(shape, device="cuda").to(getattr(torch, dtype))
        if form == "misaligned":
            buffer = tensor.new_empty(tensor.numel() + 1)[1:]
            return buffer.view(tensor.movedim(1, -1).shape).movedim(-1, 1).copy_(tensor)
        if form == "broadcast":
            return tensor[:1].expand(shape)
        return tensor.to(memory_format=getattr(torch, form.replace("uous", "uous_format")))

    torch.manual_seed(0)
    x, weight, residual = make(3, inputs, 13, 11), make(24, inputs, 3, 3), make(3, 24, 11, 9)
    out = None if form == "broadcast" else make(3, 24, 11, 9)
    y = dw.conv2d(x, weight, activation="relu", residual=residual, out=out, runtime=runtime)
    assert (y.dtype, y.device) == (x.dtype, x.device)
    expected = reference.conv2d(host(x), host(weight), activation="relu", residual=host(residual))
    assert_close(host(y), expected, dtype)


@pytest.mark.parametrize("target", ["residual", "x"])
def test_out_may_be_an_input_from_the_first_call(torch, target):
    torch.manual_seed(0)
    with dw.Runtime("cuda") as runtime:
        for _ in range(2):
            x, residual = torch.randn(2, 2, 40, 40, 32, device="cuda").permute(0, 1, 4, 2, 3)
            weight, out = torch.randn(32, 32, 3, 3, device="cuda"), x if target == "x" else residual
            expected = reference.conv2d(
                host(x), host(weight), padding=((1, 1), (1, 1)), residual=host(residual)
            )
            dw.conv2d(x, weight, padding=1, residual=residual, out=out, runtime=runtime)
            assert_close(host(out), expected)


@pytest.mark.parametrize("dtype", DTYPES)
def test_cupy_arrays_on_a_stream_of_their_own(runtime, dtype):
    import cupy

    rng = np.random.default_rng(0)
    arguments = normal(rng, (2, 8, 9, 10), dtype), *weight_and_bias(rng, (16, 8, 3, 3), dtype)
    with cupy.cuda.Stream(non_blocking=True):
        y = dw.conv2d(*map(cupy.asarray, arguments), runtime=runtime)
        assert isinstance(y, cupy.ndarray)
        assert_close(y.get(), reference.conv2d(*arguments), dtype)


def test_a_replay_follows_the_addresses_of_each_call(torch, runtime, wenet):
    model, expected = wenet
    inputs = [torch.randn(2, 31, 80, device="cuda") for _ in range(3)]
    inputs.append(torch.randn(2, 80, 62, device="cuda").transpose(1, 2)[:, ::2])
    for x, y in zip(inputs, [model(x) for x in inputs], strict=True):
        assert_close(host(y), expected(x), "float16")


def test_a_thousand_warm_calls_plan_and_allocate_nothing(torch, runtime, wenet):
    x = torch.randn(1, 67, 80, device="cuda").half()
    first, cold = wenet[0](x), runtime.stats()
    assert all(torch.equal(wenet[0](x), first) for _ in range(1000))
    warm = runtime.stats()
    assert (warm.plan_misses, warm.arena_allocations) == (cold.plan_misses, cold.arena_allocations)


def test_calls_follow_the_callers_streams_and_do_not_wait(torch, wenet):
    model, expected = wenet
    sources = torch.randn(6, 2, 31, 80, device="cuda")
    model(sources[0])
    streams, results = [torch.cuda.Stream(), torch.cuda.default_stream(), torch.cuda.Stream()], []
    for stream in streams:  # so that no later allocation has to wait for the device
        with torch.cuda.stream(stream):
            model(sources[0] * 1)
    torch.cuda.synchronize()
    for index, source in enumerate(sources):
        with torch.cuda.stream(streams[index % 3]):
            torch.cuda._sleep(500_000_000 if index < 2 else 1)
            results.append(model(source * 1))
    assert not streams[0].query()
    torch.cuda.synchronize()
    for source, y in zip(sources, results, strict=True):
        assert_close(host(y), expected(source), "float16")


def test_the_default_runtime_follows_its_input(torch):
    layer = dw.Conv1d(1, 1, 2)
    layer.load_state_dict({"weight": torch.ones(1, 1, 2, device="cuda"), "bias": torch.ones(1)})
    for device in ("cuda", "cpu"):
        y = layer(torch.tensor([[[1.0, 2, 4]]], device=device))
        assert (y.device.type, y.tolist()) == (device, [[[4, 7]]])
    assert layer.runtime.device == "cuda:0"


def test_a_gpu_input_is_never_moved_to_the_cpu(torch):
    ones = torch.ones(1, 1, 2, device="cuda")
    with pytest.raises(dw.InputError, match="the input is on cuda:0, but the runtime has"):
        dw.conv1d(ones, ones, runtime=dw.Runtime("cpu"))


def test_a_tensor_past_two_billion_elements_is_right_at_its_far_end(torch):
    torch.manual_seed(0)
    x = torch.randn(1, 1, 2**23 + 100, device="cuda").half()
    weight = torch.randn(256, 1, 3, device="cuda").half()
    with dw.Runtime("cuda") as runtime:
        y = dw.conv1d(x, weight, runtime=runtime)
        assert y.numel() > 2**31
        assert_close(
            host(y[..., -50:]), reference.conv1d(host(x[..., -52:]), host(weight)), "float16"
        )


@pytest.mark.parametrize("first", ["torch", "dnnwrap"])
def test_one_cudnn_serves_both_libraries_in_either_order(first):
    uses = {
        "torch": "import torch; t = torch.ones(1, 8, 3).cuda(); print(torch.conv1d(t, t).item())",
        "dnnwrap": "import dnnwrap, numpy; a = numpy.ones((1, 8, 3), 'f4')\n"
        "print(dnnwrap.conv1d(a, a, runtime=dnnwrap.Runtime('cuda', providers=['cudnn'])).item())",
    }
    program = "\n".join([uses.pop(first), *uses.values()])
    done = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    )
    assert done.stdout.split() == ["24.0", "24.0"]


@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_lengths_lists_and_streams_stay_on_the_gpu(torch, wenet, library):
    import cupy

    (model, expected), x = wenet, torch.randn(2, 50, 80, device="cuda")
    given = (lambda tensor: tensor) if library == "torch" else cupy.from_dlpack
    y, out_lengths = model(given(x), given(torch.tensor([50, 23], device="cuda").int()))
    stream = model.stream()
    results = [
        y,
        out_lengths,
        *model([given(x[1, :23])]),
        stream.push(given(x[1, :23])),
        stream.flush(),
    ]
    assert {type(each) for each in results} == {type(given(x))}
    y, out_lengths, listed, pushed, flushed = map(torch.from_dlpack, results)
    assert out_lengths.is_cuda
    assert (out_lengths.tolist(), out_lengths.dtype, flushed.shape) == (
        [11, 5],
        torch.int32,
        (0, 256),
    )
    for found in (y[1, :5], listed, pushed):
        assert_close(host(found), expected(x[1:, :23])[0], "float16")


def test_ragged_calls_in_flight_keep_their_own_tables(torch, wenet):
    (model, expected), x = wenet, torch.randn(40, 31, 80, device="cuda")
    model.warmup(batch=40, length=31)
    draws = np.random.default_rng(0).integers(0, 32, (20, 40))
    whole = expected(x)
    torch.cuda._sleep(500_000_000)
    results = [model(x, lengths) for lengths in draws]
    assert not torch.cuda.current_stream().query()
    for y, out_lengths in results:
        assert_close(host(y), whole * (np.arange(7) < out_lengths[:, None])[..., None], "float16")


def test_cudnn_sees_a_residual_that_was_just_written(torch):
    """In cuDNN 9.19, the engine that wins here reads it before it waits for our copy."""
    geometry, activation = ((2, 3), ((1, 2), (0, 0)), (2, 2), 1), "swoosh_l"
    options = {"layout": "NHWC", "out_layout": "NCHW", "activation": activation}
    random = partial(torch.randn, device="cuda", dtype=torch.bfloat16)
    weight = random(16, 24, 2, 4) / 16
    with dw.Runtime("cuda", providers=["cudnn"]) as own:
        layer = dw.Conv2d(
            24, 16, (2, 4), *geometry, False, **options, dtype="bfloat16", runtime=own
        )
        layer.load_state_dict({"weight": weight})
        for _ in range(5):
            x, residual = random(2, 9, 13, 24), random(2, 16, 5, 3)
            torch.cuda._sleep(50_000_000)  # only launches that are already queued can overlap
            y = layer(x, residual=residual)
            operands = host(x.permute(0, 3, 1, 2)), host(weight), None
            expected = reference.conv2d(*operands, *geometry, activation, host(residual))
            assert_close(host(y), expected, "bfloat16")


def test_a_result_is_an_ordinary_tensor_in_any_mode(torch, wenet):
    x = torch.randn(1, 31, 80, device="cuda")
    with torch.inference_mode():
        inferred = wenet[0](x)
    y = wenet[0](x)
    assert (inferred.is_inference(), y.is_inference(), y.requires_grad) == (True, False, False)
    assert torch.equal(y + 1, inferred + 1)


def test_tensors_that_only_look_like_a_known_batch(torch, wenet):
    model, expected = wenet
    flat = torch.randn(2 * 19 * 80 + 1, device="cuda", dtype=torch.float16)
    x, misaligned = flat[:-1].view(2, 19, 80), flat[1:].view(2, 19, 80)
    for other in (x, misaligned, x.mT.contiguous().mT, x._neg_view(), x.float(), x.cpu(), x):
        for _ in range(3):
            y = model(other)
            assert y.device == other.device
            assert_close(host(y), expected(other.resolve_neg()), "float16")
    with pytest.raises(dw.InputError, match="requires a gradient"):
        model(x.clone().requires_grad_())
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        late = torch.zeros_like(x)
        torch.cuda._sleep(50_000_000)
        y = model(late.copy_(x))
    side.synchronize()
    assert_close(host(y), expected(x), "float16")
