"""For one workload, each contender as a call with no arguments, and the right answer."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch

import dnnwrap as dw
from benchmarks.peers import architectures, eager, fused, graph, inductor, xla
from benchmarks.peers.tensors import Forward, Tensor, channels_last, in_cuda_graph
from benchmarks.workloads import BareLayer, Precision, Workload

Call = Callable[[], Any]

OURS = "dnnwrap"
PEERS = ("eager", "graph", "fused", "compile", "xla", "classic")

_ITEMS_AT_ONCE = 4  # in float64, one item of wav2vec 2.0 has intermediates of 125 MiB


class Comparison(NamedTuple):
    contenders: dict[str, Callable[[], Call]]  # each is made only if it is wanted
    expected: Tensor


def of_model(
    owner: ExitStack, workload: Workload, precision: Precision, runtime: dw.Runtime
) -> Comparison:
    name, x = workload.model, _random(workload.shape, precision, runtime)
    model = dw.load(name, "random", precision.dtype, runtime)
    # Ours keeps norms in float32. Rounded as by `Module.half`, they are the same for everyone.
    rounded = {key: torch.from_numpy(each).to(x.dtype) for key, each in model.state_dict().items()}
    model.load_state_dict(rounded)
    state = {key: each.to(x.device) for key, each in rounded.items()}

    def classic() -> Call:
        from benchmarks.peers.classic import wenet

        return partial(wenet(owner, state, x, precision.allow_tf32), x)

    contenders: dict[str, Callable[[], Call]] = {
        OURS: lambda: partial(model, x),
        "eager": lambda: partial(eager.forward(name, state), x),
    }
    if x.is_cuda:
        contenders["graph"] = lambda: in_cuda_graph(graph.forward(name, state), x)
        if architectures.family(name) in fused.FAMILIES:
            contenders["fused"] = lambda: in_cuda_graph(fused.forward(name, state), x)
        if workload.meets_compilers:
            contenders["compile"] = lambda: in_cuda_graph(inductor.compiled(name, state), x)
            contenders["xla"] = lambda: xla.compiled(name, state, x, precision)
        if name == "wenet-conv2d4":
            contenders["classic"] = classic
    exact = {key: each.double() for key, each in state.items()}
    return Comparison(contenders, _exactly(eager.forward(name, exact), x))


def of_layer(layer: BareLayer, precision: Precision, runtime: dw.Runtime) -> Comparison:
    x = channels_last(_random(layer.shape, precision, runtime))
    sizes = (layer.shape[1], layer.out_channels, layer.kernel_size, layer.stride)
    theirs = torch.nn.Sequential(torch.nn.Conv2d(*sizes), torch.nn.ReLU(inplace=True))
    theirs.to(x.device, x.dtype, memory_format=torch.channels_last)
    ours = dw.Conv2d(*sizes, activation="relu", dtype=precision.dtype, runtime=runtime)
    ours.load_state_dict(theirs[0].state_dict())
    weight, bias = (each.double() for each in theirs.parameters())
    expected = _exactly(lambda x: torch.conv2d(x, weight, bias, layer.stride).relu(), x)
    return Comparison(
        {OURS: lambda: partial(ours, x), "eager": lambda: partial(theirs, x)}, expected
    )


def _random(shape: tuple[int, ...], precision: Precision, runtime: dw.Runtime) -> Tensor:
    torch.manual_seed(0)
    return torch.randn(shape, device=runtime.device).to(getattr(torch, precision.dtype))


def _exactly(forward: Forward, x: Tensor) -> Tensor:
    with torch.backends.cudnn.flags(enabled=True, benchmark=False):
        return torch.cat([forward(some.double()) for some in x.split(_ITEMS_AT_ONCE)])
