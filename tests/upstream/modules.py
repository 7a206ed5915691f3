"""Small PyTorch front-ends, and their arguments."""

import torch
import transformers
from torch import nn


class Subsampling(nn.Module):
    """Of WeNet's form, written from its description."""

    def __init__(self, width=16, kernels=((3, 2), (3, 2)), key="out", bins=80):
        super().__init__()
        self.conv, self.kernels = nn.Sequential(), kernels
        for index, (size, stride) in enumerate(kernels):
            self.conv.extend([nn.Conv2d(width if index else 1, width, size, stride), nn.ReLU()])
            bins = (bins - size) // stride + 1
        linear = nn.Linear(width * bins, width)
        self.add_module(key, nn.Sequential(linear) if key == "out" else linear)

    def forward(self, x, x_mask, offset=0):
        x = self.conv(x.unsqueeze(1))
        batch, channels, time, bins = x.size()
        x = x.transpose(1, 2).contiguous().view(batch, time, channels * bins)
        x = self.out(x) if hasattr(self, "out") else self.linear(x)
        for size, stride in self.kernels:
            x_mask = x_mask[:, :, size - 1 :: stride]
        return 4 * x, torch.arange(offset, offset + x.size(1), device=x.device), x_mask


def _mask(lengths, time):
    return torch.arange(time) < torch.tensor(lengths)[:, None]


def wenet(**options):
    return Subsampling(**options), (torch.randn(2, 41, 80), _mask([41, 20], 41)[:, None], 3)


def whisper():
    sizes = {"d_model": 32, "encoder_layers": 1, "encoder_attention_heads": 2}
    config = transformers.WhisperConfig(**sizes, encoder_ffn_dim=32, max_source_positions=20)
    encoder = transformers.models.whisper.modeling_whisper.WhisperEncoder(config)
    return encoder, (torch.randn(2, 80, 40),)


def wav2vec2(family="Wav2Vec2", **options):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = getattr(transformers, f"{family}Config")(
        **sizes, intermediate_size=32, conv_dim=[32] * 7, num_conv_pos_embeddings=8, **options
    )
    return getattr(transformers, f"{family}Model")(config), (torch.randn(2, 2000),)


def parakeet():
    """Its padding is not zero, and the module reads one frame of it after an odd length."""
    config = transformers.ParakeetEncoderConfig(hidden_size=32, subsampling_conv_channels=16)
    kind = transformers.models.parakeet.modeling_parakeet.ParakeetEncoderSubsamplingConv2D
    return kind(config), (torch.randn(6, 41, 80), _mask([41, 40, 17, 16, 1, 0], 41))


def chain(rank=2):
    conv, norm = getattr(nn, f"Conv{rank}d"), getattr(nn, f"BatchNorm{rank}d")
    layers = [conv(3, 8, 3, 2, 1, bias=False), norm(8), nn.ReLU(inplace=True), nn.Dropout()]
    layers += [conv(8, 8, 4, padding="same", groups=2), nn.GELU("tanh"), norm(8, affine=False)]
    layers += [nn.Softplus(), conv(8, 5, 3, dilation=2, padding="valid"), nn.SiLU(), nn.Tanh()]
    return nn.Sequential(*layers), (torch.randn(2, 3, *[13, 15][:rank]),)


MODELS = {
    "wenet": wenet,
    "wenet6": lambda: wenet(kernels=((3, 2), (5, 3)), key="linear"),
    "whisper": whisper,
    "wav2vec2": wav2vec2,
    "hubert": lambda: wav2vec2("Hubert", feat_extract_norm="layer", conv_bias=True),
    "parakeet": parakeet,
    "chain2d": chain,
    "chain1d": lambda: chain(1),
}


def made(name, device="cpu", seed=0):
    torch.manual_seed(seed)
    module, arguments = MODELS[name]()
    for each in module.modules():
        if isinstance(each, nn.BatchNorm1d | nn.BatchNorm2d):
            each.running_mean.normal_(std=0.1), each.running_var.uniform_(0.5, 2)
    return module.to(device).eval(), [x.to(device) if torch.is_tensor(x) else x for x in arguments]
