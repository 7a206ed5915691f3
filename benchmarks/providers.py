"""Our kernels against cuDNN on small convolutions, in GPU time, which the host would hide."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

import dnnwrap as dw
from benchmarks.contenders import Call
from benchmarks.lengths import Figure, WrongResultError
from benchmarks.peers.tensors import Tensor

_CALLS, _CHANNELS = 200, 128
_SUMS = (("float16", "float16"), ("float16", "float32"), ("bfloat16", "float32"))
_TOLERANCES = {torch.float16: 4e-3, torch.bfloat16: 3e-2, torch.int8: 0}


def halves() -> Iterator[Figure]:
    """The weights are HWIO, so each call's time includes repacking them."""
    for size, stride, (dtype, accumulate) in itertools.product((3, 1), (1, 2), _SUMS):
        x = torch.randn(1, 64, 64, _CHANNELS, device="cuda")
        weight = torch.randn(size, size, _CHANNELS, _CHANNELS, device="cuda")
        x, weight = (each.to(getattr(torch, dtype)) for each in (x, weight / size / _CHANNELS**0.5))
        options = {"stride": stride, "weight_layout": "HWIO", "accumulate": accumulate}
        name = f"{size}x{size}/{stride} {dtype} in {accumulate}"
        yield from _by_provider(name, x, weight, weight.permute(3, 2, 0, 1), None, options)


def int8() -> Iterator[Figure]:
    shapes = (1, 16, 16, _CHANNELS), (_CHANNELS, 3, 3, _CHANNELS)
    x, weight = (torch.randint(-128, 128, s, dtype=torch.int8, device="cuda") for s in shapes)
    bias = torch.randint(-(2**20), 2**20, (_CHANNELS,), dtype=torch.int32, device="cuda")
    options = {"stride": 1, "weight_layout": "OHWI"}
    yield from _by_provider("3x3 with bias", x, weight, weight.permute(0, 3, 1, 2), bias, options)


def _by_provider(
    name: str, x: Tensor, weight: Tensor, oihw: Tensor, bias: Tensor | None, options: dict[str, Any]
) -> Iterator[Figure]:
    padding = oihw.shape[-1] // 2
    operands = (x.permute(0, 3, 1, 2), oihw, bias)
    exact = [each if each is None else each.cpu().double() for each in operands]
    expected = torch.conv2d(*exact, options["stride"], padding).permute(0, 2, 3, 1)
    for provider in ("kernels", "cudnn"):
        # A search is offered all of cuDNN's engines, even those that `measure` passes over.
        tune = "search" if provider == "cudnn" else None
        with dw.Runtime("cuda", providers=[provider], tune=tune, search_trials=0) as runtime:
            shared = {"padding": padding, "layout": "NHWC", "runtime": runtime}
            call = partial(dw.conv2d, x, weight, bias, **shared, **options)
            error = float((call().cpu().double() - expected).norm() / expected.norm())
            if not error <= _TOLERANCES[x.dtype]:
                raise WrongResultError(f"{name} by {provider} has an error of {error:.1e}")
            yield Figure(f"{name}, {provider}: GPU µs", _gpu_microseconds(call))


def _gpu_microseconds(call: Call) -> float:
    """The mean of a call's kernels' times together."""
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as profiled:
        for _ in range(_CALLS):
            call()
        torch.cuda.synchronize()
    total = sum(event.self_device_time_total for event in profiled.key_averages())
    if not total:
        raise RuntimeError("the profiler saw no kernel. Does CUPTI work on this machine?")
    return total / _CALLS
