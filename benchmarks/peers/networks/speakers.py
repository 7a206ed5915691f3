"""Speaker embeddings: WeSpeaker's ResNet-34 and SpeechBrain's ECAPA-TDNN."""

import torch
from torch.nn import functional

from benchmarks.peers import eager, fused, graph
from benchmarks.peers.networks.layers import conv, from_frames, taps
from benchmarks.peers.tensors import Forward, State, Tensor, batch_norm, pair

_TRUNK = "wespeaker-resnet34"
_RES2NET_PARTS = 8


def resnet(state: State, x: Tensor) -> Tensor:
    return _embedding(state, eager.forward(_TRUNK, state)(x))


def channels_last_resnet(state: State, x: Tensor) -> Tensor:
    return _embedding(state, graph.run(_TRUNK, state, x))


def fused_resnet(state: State) -> Forward:
    trunk = fused.forward(_TRUNK, state)
    return lambda x: _embedding(state, trunk(x))


def _embedding(state: State, x: Tensor) -> Tensor:
    """Of the trunk's (batch, channels, time, freq)."""
    variance, mean = torch.var_mean(x, dim=2)
    statistics = torch.cat([mean, (variance + 1e-7).sqrt()], dim=1)
    return functional.linear(statistics.flatten(1), *pair(state, "seg_1"))


def ecapa(state: State, x: Tensor, repeats_context: bool = True) -> Tensor:
    x, outputs = _unit(state, "blocks.0", from_frames(state, "blocks.0.conv.conv", x)), []
    for index in (1, 2, 3):
        x = x + _se_res2net(state, f"blocks.{index}", x, dilation=index + 1)
        outputs.append(x)
    x = _unit(state, "mfa", torch.cat(outputs, dim=1))
    hidden = _attention_unit(state, x, repeats_context)
    weights = conv(state, "asp.conv.conv", hidden.tanh()).softmax(dim=-1)
    pooled = batch_norm(state, "asp_bn.norm", _statistics(x, weights))
    return conv(state, "fc.conv", pooled).flatten(1)


def _unit(state: State, name: str, x: Tensor, dilation: int = 1) -> Tensor:
    layer = f"{name}.conv.conv"
    if reach := dilation * (taps(state, layer) // 2):
        x = functional.pad(x, (reach, reach, 0, 0) if x.ndim == 4 else (reach, reach), "reflect")
    return batch_norm(state, f"{name}.norm.norm", conv(state, layer, x, dilation=dilation).relu())


def _se_res2net(state: State, block: str, x: Tensor, dilation: int) -> Tensor:
    first, *parts = _unit(state, f"{block}.tdnn1", x).chunk(_RES2NET_PARTS, dim=1)
    results = [first]
    for index, part in enumerate(parts):
        unit = f"{block}.res2net_block.blocks.{index}"
        results.append(_unit(state, unit, part + results[-1] if index else part, dilation))
    x = _unit(state, f"{block}.tdnn2", torch.cat(results, dim=1))
    squeezed = conv(state, f"{block}.se_block.conv1.conv", x.mean(dim=-1, keepdim=True)).relu()
    return x * conv(state, f"{block}.se_block.conv2.conv", squeezed).sigmoid()


def _attention_unit(state: State, x: Tensor, repeats_context: bool) -> Tensor:
    """Upstream appends an item's statistics to each frame. Their product is the same in all."""
    context = _statistics(x, 1 / x.shape[-1])
    if repeats_context:
        repeated = context.expand(*context.shape[:-1], x.shape[-1])
        return _unit(state, "asp.tdnn", torch.cat([x, repeated], dim=1))
    weight, bias = pair(state, "asp.tdnn.conv.conv")
    of_frames, of_context = weight[:, : x.shape[1]], weight[:, x.shape[1] :]
    y = torch.conv2d(x, of_frames) + torch.conv2d(context, of_context, bias)
    return batch_norm(state, "asp.tdnn.norm.norm", y.relu())


def _statistics(x: Tensor, weights: Tensor | float) -> Tensor:
    """The means, then the deviations, as one frame."""
    mean = (weights * x).sum(dim=-1, keepdim=True)
    variance = (weights * (x - mean).square()).sum(dim=-1, keepdim=True)
    return torch.cat([mean, variance.clamp(min=1e-12).sqrt()], dim=1)
