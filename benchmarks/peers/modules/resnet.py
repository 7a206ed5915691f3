# mypy: allow-subclassing-any
"""WeSpeaker's ResNet34, from (batch, time, mels) to its embedding."""

from collections.abc import Sequence

import torch
from torch import nn
from torch.nn.functional import relu

from benchmarks.peers.tensors import Tensor


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int = 1) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.shortcut = nn.Sequential()
        if stride > 1:
            self.shortcut.append(nn.Conv2d(inputs, outputs, 1, stride, bias=False))
            self.shortcut.append(nn.BatchNorm2d(outputs))

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn2(self.conv2(relu(self.bn1(self.conv1(x)))))
        y += self.shortcut(x)
        return relu(y)


class _StatisticsPooling(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        mean, deviation = x.mean(-1), (x.var(-1) + 1e-7).sqrt()
        return torch.cat([mean.flatten(1), deviation.flatten(1)], 1)


class ResNet34(nn.Module):
    def __init__(
        self,
        feat_dim: int,
        embed_dim: int,
        m_channels: int = 32,
        num_blocks: Sequence[int] = (3, 4, 6, 3),
    ) -> None:
        super().__init__()
        width = m_channels
        self.conv1, self.bn1 = nn.Conv2d(1, width, 3, 1, 1, bias=False), nn.BatchNorm2d(width)
        for stage, depth in enumerate(num_blocks, start=1):
            growth = 1 if stage == 1 else 2
            first = _Block(width, growth * width, stride=growth)
            width *= growth
            later = (_Block(width, width) for _ in range(depth - 1))
            self.add_module(f"layer{stage}", nn.Sequential(first, *later))
        self.pool = _StatisticsPooling()
        self.seg_1 = nn.Linear(2 * width * (feat_dim // 8), embed_dim)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The first result holds the place of a second embedding, which this form lacks."""
        image = x.permute(0, 2, 1).unsqueeze_(1)
        y = relu(self.bn1(self.conv1(image)))
        y = self.layer4(self.layer3(self.layer2(self.layer1(y))))
        embedding = self.seg_1(self.pool(y))
        return torch.tensor(0.0), embedding
