"""Elementwise functions against PyTorch's values and result types."""

import itertools
import random

import pytest
import torch

import dnnwrap as dw
from dnnwrap.base import promotion
from tests import sources

DTYPES = [getattr(torch, name) for name in promotion.ELEMENTS]
PAIRS = list(itertools.product(DTYPES, repeat=2))
SOURCE = "template <typename T> T f(T x, T y) { return x * y + x; }"
FUNCTION = dw.elementwise(SOURCE)


def values(dtype, device, seed):
    generator = torch.Generator().manual_seed(seed)
    real, imaginary = torch.rand(2, 6, 40, generator=generator, dtype=torch.float64) * 30 - 10
    real = real * (imaginary > 0)
    x = torch.complex(real, imaginary) if dtype.is_complex else real
    return (x if dtype.is_floating_point or dtype.is_complex else x.long()).to(device, dtype)


def expected_for(x, y):
    dtype = torch.result_type(x, y)
    wide = torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype
    x, y = (each.to(dtype).to(wide) for each in (x, y))
    return (x * y + x).to(dtype)


def check_pair(runtime, device, first, second):
    x, y = values(first, device, 0), values(second, device, 1)
    for pair in ((x, y), (x.T[1::2], y[:1, :20].T), (x[:, :6], y[:, 3:9].T)):
        torch.testing.assert_close(FUNCTION(*pair, runtime=runtime), expected_for(*pair))


@pytest.mark.parametrize(("first", "second"), random.Random(0).sample(PAIRS, 48), ids=str)
def test_a_sample_of_the_pairs_on_the_cpu(host_compiler, first, second):
    check_pair(dw.Runtime("cpu"), "cpu", first, second)


@pytest.mark.gpu
@pytest.mark.parametrize(("first", "second"), PAIRS, ids=str)
def test_every_pair_on_a_gpu(first, second):
    check_pair(None, "cuda", first, second)


def test_the_result_type_of_every_three_with_and_without_axes():
    for dtypes in itertools.product(promotion.ELEMENTS, repeat=3):
        for ranks in itertools.product((0, 1), repeat=3):
            tensors = [
                torch.ones((1,) * rank, dtype=getattr(torch, name), device="meta")
                for name, rank in zip(dtypes, ranks, strict=True)
            ]
            # Within each group PyTorch promotes in pairs, and it joins the groups last.
            groups = [[t for t in tensors if t.dim() == rank] for rank in (0, 1)]
            joined = [torch.stack(group)[0] for group in groups if group]
            theirs = str(torch.result_type(joined[0], joined[-1])).replace("complex32", "complex64")
            ours = promotion.result_type(zip(map(promotion.parse, dtypes), ranks, strict=True))
            assert f"torch.{ours}" == theirs, (dtypes, ranks)


def test_a_graphs_result_has_its_first_inputs_kind_in_every_call():
    graph, x = dw.Graph(), torch.ones(3)
    a, b = graph.tensor_like(x), graph.tensor_like(x)
    plan = dw.Runtime("cpu").build(graph, [graph.add(a, b)])
    assert {type(plan.execute({b: x.numpy(), a: x})[0]) for _ in range(2)} == {torch.Tensor}


def test_lazy_tensors_and_gradients(runtime, device, compiler):
    x = values(torch.complex64, device, 0)
    for lazy in (x.conj(), x.conj().imag):
        torch.testing.assert_close(FUNCTION(lazy, x, runtime=runtime), lazy * x + lazy)
    with pytest.raises(dw.InputError, match="cannot be written in place"):
        FUNCTION(x, x, out=x.clone().conj(), runtime=runtime)
    lone = torch.tensor(2.0, dtype=torch.float64)  # on the host
    torch.testing.assert_close(FUNCTION(lone, x, runtime=runtime), 2 * x + 2)
    with pytest.raises(dw.InputError, match="input at index 1 requires a gradient"):
        FUNCTION(x, lone.requires_grad_(), runtime=runtime)


def test_a_warm_call_sees_every_change_in_its_tensors(runtime, device, compiler):
    wide = values(torch.complex64, device, 0)
    x, flat = wide[:, :6].contiguous(), wide.flatten()
    shifted, weight = flat[1:37].view(6, 6), x.clone().requires_grad_()
    for other in (x.conj(), x.T, x.real, x[:1], shifted, x.cpu(), x._neg_view()):
        for _ in range(2):
            torch.testing.assert_close(FUNCTION(x, x, runtime=runtime), x * x + x)
        torch.testing.assert_close(FUNCTION(x, other, runtime=runtime), x * other.to(device) + x)
    with pytest.raises(dw.InputError, match="requires a gradient"):
        FUNCTION(x, weight, runtime=runtime)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.int32, torch.float16, torch.complex64], ids=str)
def test_the_same_source_in_pytorchs_jiterator(dtype):
    x, y = values(dtype, "cuda", 0), values(torch.uint8, "cuda", 1)
    theirs = torch.cuda.jiterator._create_jit_fn(sources.AXPBY, alpha=1, beta=True)
    ours = dw.elementwise(sources.AXPBY, alpha=1, beta=True)
    torch.testing.assert_close(ours(x, y, alpha=-2.5), theirs(x, y, alpha=-2.5))


@pytest.mark.gpu
def test_past_32_bit_offsets():
    x = torch.ones(2**31 + 21, dtype=torch.int8, device="cuda")
    x[-1] = 3
    assert FUNCTION(x, x)[-2:].tolist() == FUNCTION(x[2::2], x[2::2])[-2:].tolist() == [2, 12]
