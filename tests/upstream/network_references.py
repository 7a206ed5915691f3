"""Networks that transformers lacks, as PyTorch modules whose keys are upstream's.

They share no code with dnnwrap or its benchmarks. Each takes and gives dnnwrap's axes.
"""

import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.parametrizations import weight_norm

from tests.upstream.references import ResNet, flatten


def named(**modules):
    """These in order, under these keys."""
    sequence = nn.Sequential()
    for name, module in modules.items():
        sequence.add_module(name, module)
    return sequence


class WeSpeakerEmbedding(ResNet):
    def __init__(self, mels, width, depths, embedding):
        stem = nn.Conv2d(1, width, 3, 1, 1, bias=False)
        super().__init__(stem, nn.Identity(), depths, "shortcut")
        self.seg_1 = nn.Linear(2 * 8 * width * (mels // 8), embedding)

    def forward(self, x):
        *trunk, project = self
        x = x.mT[:, None]  # its image is (freq, time)
        for layer in trunk:
            x = layer(x)
        x = x.flatten(1, 2)
        return project(torch.hstack([x.mean(-1), torch.sqrt(x.var(-1, correction=1) + 1e-7)]))


def reflecting(inputs, outputs, kernel=1, dilation=1):
    geometry = {"padding": "same", "dilation": dilation, "padding_mode": "reflect"}
    return named(conv=nn.Conv1d(inputs, outputs, kernel, **geometry))


def tdnn(inputs, outputs, kernel=1, dilation=1):
    conv, norm = reflecting(inputs, outputs, kernel, dilation), named(norm=nn.BatchNorm1d(outputs))
    return named(conv=conv, relu=nn.ReLU(), norm=norm)


class Res2Net(nn.Module):
    def __init__(self, width, dilation):
        super().__init__()
        self.blocks = nn.ModuleList(tdnn(width // 8, width // 8, 3, dilation) for _ in range(7))

    def forward(self, x):
        y, carried = x.clone().unflatten(1, (8, -1)), 0
        for part, block in enumerate(self.blocks, start=1):
            y[:, part] = carried = block(y[:, part] + carried)
        return y.flatten(1, 2)


class SeRes2Net(nn.Module):
    def __init__(self, width, squeeze, dilation):
        super().__init__()
        self.tdnn1, self.tdnn2 = tdnn(width, width), tdnn(width, width)
        self.res2net_block = Res2Net(width, dilation)
        self.se_block = named(
            mean=nn.AdaptiveAvgPool1d(1),
            conv1=reflecting(width, squeeze),
            relu=nn.ReLU(),
            conv2=reflecting(squeeze, width),
            gate=nn.Sigmoid(),
        )

    def forward(self, x):
        y = self.tdnn2(self.res2net_block(self.tdnn1(x)))
        return x + y * self.se_block(y)


def weighted_statistics(x, logits):
    weights = logits.softmax(-1)
    mean = torch.linalg.vecdot(weights, x)[..., None]
    variance = torch.linalg.vecdot(weights, (x - mean) ** 2)[..., None]
    return torch.hstack([mean, variance.clamp_min(1e-12) ** 0.5])


class Ecapa(nn.Module):
    def __init__(self, mels, width, attention, squeeze, embedding):
        super().__init__()
        later = (SeRes2Net(width, squeeze, dilation) for dilation in (2, 3, 4))
        self.blocks = nn.ModuleList([tdnn(mels, width, 5), *later])
        self.mfa = tdnn(3 * width, 3 * width)
        self.asp = named(
            tdnn=tdnn(9 * width, attention), tanh=nn.Tanh(), conv=reflecting(attention, 3 * width)
        )
        self.asp_bn = named(norm=nn.BatchNorm1d(6 * width))
        self.fc = reflecting(6 * width, embedding)

    def forward(self, x):
        values = [x.mT]
        for block in self.blocks:
            values.append(block(values[-1]))
        x = self.mfa(torch.hstack(values[-3:]))
        context = weighted_statistics(x, torch.zeros_like(x)).expand(-1, -1, x.shape[-1])
        pooled = weighted_statistics(x, self.asp(torch.hstack([x, context])))
        return self.fc(self.asp_bn(pooled))[..., 0]


class Swoosh(nn.Module):
    def __init__(self, side):
        super().__init__()
        self.shift, self.offset = {"left": (4, 0.035), "right": (1, 0.313261687)}[side]

    def forward(self, x):
        return torch.log1p(torch.exp(x - self.shift)) - 0.08 * x - self.offset


class BiasNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.log_scale, self.bias = nn.Parameter(torch.zeros(())), nn.Parameter(torch.zeros(width))

    def forward(self, x):
        return x * self.log_scale.exp() / ((x - self.bias) ** 2).mean(-1, keepdim=True).sqrt()


class ZipformerSubsampling(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv = named(
            **{"0": nn.Conv2d(1, 8, 3, padding=(0, 1)), "3": Swoosh("right")},
            **{"4": nn.Conv2d(8, 32, 3, stride=2), "6": Swoosh("right")},
            **{"7": nn.Conv2d(32, 128, 3, stride=(1, 2)), "9": Swoosh("right")},
        )
        self.convnext = named(
            depthwise_conv=nn.Conv2d(128, 128, 7, padding=3, groups=128),
            pointwise_conv1=nn.Conv2d(128, 384, 1),
            activation=Swoosh("left"),
            pointwise_conv2=nn.Conv2d(384, 128, 1),
        )
        self.out, self.out_norm = nn.Linear(128 * 19, width), BiasNorm(width)

    def forward(self, x):
        x = self.conv(x[:, None])
        return self.out_norm(self.out(flatten(x + self.convnext(x))))


def normed_conv(inputs, outputs, kernel, dilation=1):
    return weight_norm(nn.Conv1d(inputs, outputs, kernel, padding="same", dilation=dilation))


class HifiGanBranch(nn.Module):
    def __init__(self, width, kernel):
        super().__init__()
        self.convs1 = nn.ModuleList(normed_conv(width, width, kernel, d) for d in (1, 3, 5))
        self.convs2 = nn.ModuleList(normed_conv(width, width, kernel) for _ in range(3))
        self.leak = nn.LeakyReLU(0.1)

    def forward(self, x):
        for dilated, dense in zip(self.convs1, self.convs2, strict=True):
            x = x + dense(self.leak(dilated(self.leak(x))))
        return x


class HifiGanV1(nn.Module):
    def __init__(self, mels, width):
        super().__init__()
        self.conv_pre = normed_conv(mels, width, 7)
        self.ups, self.resblocks = nn.ModuleList(), nn.ModuleList()
        for stride in (8, 8, 2, 2):
            width //= 2
            upsampler = nn.ConvTranspose1d(2 * width, width, 2 * stride, stride, stride // 2)
            self.ups.append(weight_norm(upsampler))
            self.resblocks.extend(HifiGanBranch(width, kernel) for kernel in (3, 7, 11))
        self.conv_post = normed_conv(width, 1, 7)

    def forward(self, x):
        x = self.conv_pre(x.mT)
        for stage, upsampler in enumerate(self.ups):
            x = upsampler(functional.leaky_relu(x, 0.1))
            branches = self.resblocks[3 * stage : 3 * stage + 3]
            x = torch.stack([branch(x) for branch in branches]).mean(0)
        return self.conv_post(functional.leaky_relu(x, 0.01)).tanh()[:, 0]
