# mypy: allow-subclassing-any
"""speechbrain's ECAPA-TDNN, from (batch, time, mels) to (batch, 1, embedding).

`lengths` are fractions of the padded length.
"""

import math
from collections.abc import Sequence

import torch
from torch import nn
from torch.nn import functional

from benchmarks.peers.tensors import Tensor


class _Conv(nn.Module):
    def __init__(self, inputs: int, outputs: int, kernel: int = 1, dilation: int = 1) -> None:
        super().__init__()
        self.halo = dilation * (kernel - 1) // 2
        self.conv = nn.Conv1d(inputs, outputs, kernel, dilation=dilation)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(functional.pad(x, [self.halo, self.halo], "reflect"))  # even by nothing


class _Norm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.BatchNorm1d(width)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(x)


class _Tdnn(nn.Module):
    def __init__(self, inputs: int, outputs: int, kernel: int = 1, dilation: int = 1) -> None:
        super().__init__()
        self.conv, self.activation = _Conv(inputs, outputs, kernel, dilation), nn.ReLU()
        self.norm, self.dropout = _Norm(outputs), nn.Dropout1d(0.0)

    def forward(self, x: Tensor) -> Tensor:
        x = self.activation(self.conv(x))
        return self.dropout(self.norm(x))


class _Res2Net(nn.Module):
    def __init__(self, width: int, scale: int, kernel: int, dilation: int) -> None:
        super().__init__()
        part = width // scale
        self.blocks = nn.ModuleList(_Tdnn(part, part, kernel, dilation) for _ in range(scale - 1))

    def forward(self, x: Tensor) -> Tensor:
        first, *parts = x.chunk(len(self.blocks) + 1, 1)
        results = [first]
        for block, part in zip(self.blocks, parts, strict=True):
            results.append(block(part + results[-1] if len(results) > 1 else part))
        return torch.cat(results, 1)


def _mask(lengths: Tensor, x: Tensor) -> Tensor:
    """Of (batch, 1, time), in the dtype of the lengths."""
    time = x.shape[-1]
    ends = lengths * time
    frames = torch.arange(time, dtype=ends.dtype, device=ends.device).expand(len(ends), time)
    is_valid = frames < ends.unsqueeze(1)
    return torch.as_tensor(is_valid, dtype=ends.dtype, device=x.device).unsqueeze(1)


class _SqueezeExcite(nn.Module):
    def __init__(self, width: int, squeezed: int) -> None:
        super().__init__()
        self.conv1, self.relu = _Conv(width, squeezed), nn.ReLU(inplace=True)
        self.conv2, self.sigmoid = _Conv(squeezed, width), nn.Sigmoid()

    def forward(self, x: Tensor, lengths: Tensor | None = None) -> Tensor:
        if lengths is None:
            mean = x.mean(2, keepdim=True)
        else:
            mask = _mask(lengths, x)
            count = mask.sum(2, keepdim=True)
            mean = ((x * mask).sum(2, keepdim=True) / count).to(x.dtype)  # the cast is ours
        return self.sigmoid(self.conv2(self.relu(self.conv1(mean)))) * x


class _SeRes2Net(nn.Module):
    def __init__(
        self, inputs: int, width: int, scale: int, squeezed: int, kernel: int, dilation: int
    ) -> None:
        super().__init__()
        self.tdnn1 = _Tdnn(inputs, width)
        self.res2net_block = _Res2Net(width, scale, kernel, dilation)
        self.tdnn2 = _Tdnn(width, width)
        self.se_block = _SqueezeExcite(width, squeezed)
        self.shortcut = None if inputs == width else _Conv(inputs, width)

    def forward(self, x: Tensor, lengths: Tensor | None = None) -> Tensor:
        skipped = self.shortcut(x) if self.shortcut else x
        y = self.tdnn2(self.res2net_block(self.tdnn1(x)))
        return self.se_block(y, lengths) + skipped


def _statistics(x: Tensor, weights: Tensor) -> list[Tensor]:
    mean = (weights * x).sum(2)
    variance = (weights * (x - mean.unsqueeze(2)).pow(2)).sum(2)
    return [mean, variance.clamp(1e-12).sqrt()]


class _AttentivePooling(nn.Module):
    def __init__(self, width: int, hidden: int, global_context: bool) -> None:
        super().__init__()
        self.global_context = global_context
        self.tdnn = _Tdnn(3 * width if global_context else width, hidden)
        self.tanh, self.conv = nn.Tanh(), _Conv(hidden, width)

    def forward(self, x: Tensor, lengths: Tensor | None = None) -> Tensor:
        mask = _mask(torch.ones(x.shape[0], device=x.device) if lengths is None else lengths, x)
        context = x
        if self.global_context:
            uniform = (mask / mask.sum(2, keepdim=True).float()).to(x.dtype)  # the cast is ours
            rows = [each.unsqueeze(2).repeat(1, 1, x.shape[-1]) for each in _statistics(x, uniform)]
            context = torch.cat([x, *rows], 1)
        logits = self.conv(self.tanh(self.tdnn(context))).masked_fill(mask == 0, -math.inf)
        return torch.cat(_statistics(x, functional.softmax(logits, 2)), 1).unsqueeze(2)


class EcapaTdnn(nn.Module):
    def __init__(
        self,
        input_size: int,
        lin_neurons: int = 192,
        channels: Sequence[int] = (512, 512, 512, 512, 1536),
        kernel_sizes: Sequence[int] = (5, 3, 3, 3, 1),
        dilations: Sequence[int] = (1, 2, 3, 4, 1),
        attention_channels: int = 128,
        res2net_scale: int = 8,
        se_channels: int = 128,
        global_context: bool = True,
    ) -> None:
        super().__init__()
        first, *middle, last = zip(channels, kernel_sizes, dilations, strict=True)
        self.blocks = nn.ModuleList([_Tdnn(input_size, *first)])
        for inputs, (width, *window) in zip(channels, middle, strict=False):
            self.blocks.append(_SeRes2Net(inputs, width, res2net_scale, se_channels, *window))
        self.mfa = _Tdnn(sum(channels[1:-1]), *last)
        self.asp = _AttentivePooling(channels[-1], attention_channels, global_context)
        self.asp_bn, self.fc = _Norm(2 * channels[-1]), _Conv(2 * channels[-1], lin_neurons)

    def forward(self, x: Tensor, lengths: Tensor | None = None) -> Tensor:
        x, results = x.transpose(1, 2), []
        for block in self.blocks:
            x = block(x) if isinstance(block, _Tdnn) else block(x, lengths=lengths)
            results.append(x)
        pooled = self.asp(self.mfa(torch.cat(results[1:], 1)), lengths=lengths)
        return self.fc(self.asp_bn(pooled)).transpose(1, 2)
