"""For one workload, each contender as a call with no arguments, and the right answer."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch

import dnnwrap as dw
from benchmarks import pytorch, xla
from benchmarks.pytorch import Tensor
from benchmarks.workloads import BareLayer, Precision, Workload

Call = Callable[[], Any]

OURS = "dnnwrap"
PEERS = ("eager", "fused", "compile", "xla", "classic")


class Contest(NamedTuple):
    contenders: dict[str, Callable[[], Call]]  # each is made only if it is wanted
    expected: Tensor


def of_model(
    owner: ExitStack, workload: Workload, precision: Precision, runtime: dw.Runtime
) -> Contest:
    model, family = dw.load(workload.model, "random", precision.dtype, runtime), workload.family
    x = _random(workload.shape, precision, runtime)
    state = {key: torch.from_numpy(value).to(x.device) for key, value in model.state_dict().items()}

    def classic() -> Call:
        from benchmarks.classic import wenet

        return partial(wenet(owner, state, x, precision.allow_tf32), x)

    contenders: dict[str, Callable[[], Call]] = {
        OURS: lambda: partial(model, x),
        "eager": lambda: partial(pytorch.plain(family, state), x),
    }
    if x.is_cuda:
        contenders["fused"] = lambda: pytorch.in_cuda_graph(pytorch.hand_fused(family, state), x)
        contenders["compile"] = lambda: pytorch.in_cuda_graph(pytorch.compiled(family, state), x)
        contenders["xla"] = lambda: xla.compiled(family, state, x, precision)
        if family == "wenet":
            contenders["classic"] = classic
    exact = {key: value.double() for key, value in state.items()}
    return Contest(contenders, _exactly(pytorch.plain(family, exact), x))


def of_layer(layer: BareLayer, precision: Precision, runtime: dw.Runtime) -> Contest:
    x = pytorch.channels_last(_random(layer.shape, precision, runtime))
    sizes = (layer.shape[1], layer.out_channels, layer.kernel_size, layer.stride)
    theirs = torch.nn.Sequential(torch.nn.Conv2d(*sizes), torch.nn.ReLU(inplace=True))
    theirs.to(x.device, x.dtype, memory_format=torch.channels_last)
    ours = dw.Conv2d(*sizes, activation="relu", dtype=precision.dtype, runtime=runtime)
    ours.load_state_dict(theirs[0].state_dict())
    weight, bias = (each.double() for each in theirs.parameters())
    expected = _exactly(lambda x: torch.conv2d(x, weight, bias, layer.stride).relu(), x)
    return Contest({OURS: lambda: partial(ours, x), "eager": lambda: partial(theirs, x)}, expected)


def _random(shape: tuple[int, ...], precision: Precision, runtime: dw.Runtime) -> Tensor:
    torch.manual_seed(0)
    return torch.randn(shape, device=runtime.device).to(getattr(torch, precision.dtype))


def _exactly(forward: pytorch.Forward, x: Tensor) -> Tensor:
    with torch.backends.cudnn.flags(enabled=True, benchmark=False):
        return forward(x.double())
