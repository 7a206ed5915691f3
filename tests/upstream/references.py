"""Front-ends as PyTorch modules whose keys are upstream's, written from their descriptions.

They share no code with dnnwrap or its benchmarks. Each takes and gives dnnwrap's axes.
"""

import torch
from torch import nn
from torch.nn import functional
from transformers import ParakeetEncoderConfig, Wav2Vec2Config
from transformers.models.parakeet.modeling_parakeet import ParakeetEncoderSubsamplingConv2D
from transformers.models.wav2vec2.modeling_wav2vec2 import Wav2Vec2FeatureEncoder


def flatten(x):
    return x.transpose(1, 2).flatten(2)


class NemoSubsampling(nn.Module):
    def __init__(self, causal=False):
        super().__init__()
        self.padding = (2, 1, 2, 1) if causal else (1, 1, 1, 1)
        self.conv = nn.ModuleList([nn.Conv2d(1, 256, 3, 2), nn.ReLU()])
        for _ in range(2):
            self.conv += [nn.Conv2d(256, 256, 3, 2, groups=256), nn.Conv2d(256, 256, 1), nn.ReLU()]
        self.out = nn.Linear(256 * (11 if causal else 10), 512)

    def forward(self, x):
        x = x[:, None]
        for index, layer in enumerate(self.conv):
            x = layer(functional.pad(x, self.padding) if index in (0, 2, 5) else x)
        return self.out(flatten(x))


def parakeet_subsampling():
    return ParakeetEncoderSubsamplingConv2D(ParakeetEncoderConfig(hidden_size=512))


class Wav2Vec2Convolutions(Wav2Vec2FeatureEncoder):
    def __init__(self, norm):
        super().__init__(Wav2Vec2Config(feat_extract_norm=norm, conv_bias=norm == "layer"))

    def forward(self, x):
        return super().forward(x).transpose(1, 2)


class ConformerConvolution(nn.Module):
    def __init__(self, causal=False):
        super().__init__()
        self.causal = causal
        self.pointwise_conv1 = nn.Conv1d(256, 512, 1)
        self.depthwise_conv = nn.Conv1d(256, 256, 15, padding=0 if causal else 7, groups=256)
        self.norm = nn.LayerNorm(256) if causal else nn.BatchNorm1d(256)
        self.pointwise_conv2 = nn.Conv1d(256, 256, 1)

    def forward(self, x):
        x = functional.pad(x.mT, (14 if self.causal else 0, 0))
        values, gates = self.pointwise_conv1(x).chunk(2, dim=1)
        x = self.depthwise_conv(values * gates.sigmoid())
        x = self.norm(x.mT).mT if self.causal else self.norm(x)
        return self.pointwise_conv2(x * x.sigmoid()).mT


class BasicBlock(nn.Module):
    def __init__(self, inputs, outputs, skip_name):
        super().__init__()
        stride, self.skip_name = 1 if inputs == outputs else 2, skip_name
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        projection = [nn.Conv2d(inputs, outputs, 1, 2, bias=False), nn.BatchNorm2d(outputs)]
        self.add_module(skip_name, nn.Sequential(*projection if stride == 2 else []))

    def forward(self, x):
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))
        return (y + self.get_submodule(self.skip_name)(x)).relu()


class ResNet(nn.Sequential):
    def __init__(self, stem, pool, counts, skip_name):
        super().__init__()
        width = stem.out_channels
        self.conv1, self.bn1, self.relu, self.pool = stem, nn.BatchNorm2d(width), nn.ReLU(), pool
        for stage, count in enumerate(counts, start=1):
            inputs, width = width, width if stage == 1 else 2 * width
            blocks = (BasicBlock(width if n else inputs, width, skip_name) for n in range(count))
            self.add_module(f"layer{stage}", nn.Sequential(*blocks))


class WeSpeakerResNet34(ResNet):
    def __init__(self):
        stem = nn.Conv2d(1, 32, 3, 1, 1, bias=False)
        super().__init__(stem, nn.Identity(), (3, 4, 6, 3), "shortcut")

    def forward(self, x):
        return super().forward(x.mT[:, None]).mT  # its image is (freq, time)


def resnet18():
    stem = nn.Conv2d(3, 64, 7, 2, 3, bias=False)
    return ResNet(stem, nn.MaxPool2d(3, 2, 1), (2, 2, 2, 2), "downsample")


class EspnetSubsampling(nn.Module):
    """With the global statistics, so its keys are those of a whole checkpoint."""

    def __init__(self, rate):
        super().__init__()
        later, bins = {4: ([(3, 2)], 19), 6: ([(5, 3)], 12), 8: ([(3, 2), (3, 2)], 9)}[rate]
        self.normalize, self.encoder = nn.Module(), nn.Module()
        self.normalize.register_buffer("mean", torch.zeros(80))
        self.normalize.register_buffer("std", torch.ones(80))
        embed = self.encoder.embed = nn.Module()
        embed.conv = nn.Sequential(nn.Conv2d(1, 256, 3, 2), nn.ReLU())
        for kernel, stride in later:
            embed.conv.extend([nn.Conv2d(256, 256, kernel, stride), nn.ReLU()])
        linear = nn.Linear(256 * bins, 256)
        embed.out = linear if rate == 8 else nn.Sequential(linear)

    def forward(self, x):
        x = (x - self.normalize.mean) / self.normalize.std
        return self.encoder.embed.out(flatten(self.encoder.embed.conv(x[:, None])))


class OpenAiWhisper(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1 = nn.Conv1d(80, 384, 3, padding=1)
        self.conv2 = nn.Conv1d(384, 384, 3, stride=2, padding=1)
        self.register_buffer("positional_embedding", torch.zeros(1500, 384))

    def forward(self, x):
        x = functional.gelu(self.conv2(functional.gelu(self.conv1(x)))).mT
        return x + self.positional_embedding[: x.shape[1]]


def randomized(module, seed=0):
    """In float64, with values of float32 so chosen that leaving any tensor out would show."""
    generator = torch.Generator().manual_seed(seed)
    for key, tensor in module.state_dict().items():
        if not tensor.is_floating_point():
            continue
        if tensor.ndim > 1:
            tensor.normal_(std=tensor[0].numel() ** -0.5, generator=generator)
        elif key.endswith(("running_var", "std")):
            tensor.uniform_(0.5, 2, generator=generator)
        elif key.endswith("weight"):
            tensor.uniform_(0.7, 1.5, generator=generator)[::5] *= -1
        else:
            tensor.normal_(std=0.2, generator=generator)
    return module.double().eval().requires_grad_(False)
