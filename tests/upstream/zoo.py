"""Small seeded models of other people's structure, and a count of PyTorch's convolutions.

`ZOO[name]()` gives a module in eval mode, a function from (batch, length) to its arguments, and
two lengths that it takes.
"""

import math
from functools import partial

import torch
import transformers
from torch._subclasses.fake_tensor import is_fake
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.models.moonshine.modeling_moonshine import MoonshineEncoder

from benchmarks.peers import modules
from tests.upstream.networks import USUAL, seeded

_EITHER_WAY = {"convolution", "_convolution"}
_CONVOLUTIONS = {
    *_EITHER_WAY,
    # Under inference_mode these arrive whole.
    *(f"{kind}{rank}d" for kind in ("conv", "conv_transpose") for rank in (1, 2, 3)),
    *("_convolution_mode", "mkldnn_convolution", "cudnn_convolution"),
    "cudnn_convolution_transpose",
}


class Convolutions(TorchDispatchMode):
    """Counts in `multiply_adds` the convolutions that PyTorch runs on real tensors."""

    def __init__(self):
        super().__init__()
        self.multiply_adds = 0

    @classmethod
    def ignore_compile_internals(cls):
        return True  # or Dynamo would give up under this mode, and run everything eagerly

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        name = op.name().partition("::")[2].partition(".")[0]
        if name in _CONVOLUTIONS and not (is_fake(result) or result.is_meta):
            x, weight = args[:2]
            is_transposed = "transpose" in name or (name in _EITHER_WAY and args[6])
            positions = (x if is_transposed else result).numel()
            self.multiply_adds += positions * math.prod(weight.shape[1:])
        return result


def _normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(math.prod(shape)))


def _ragged(batch, length):
    """The first item is whole, and the last has a little over half."""
    return length - torch.arange(batch) * (length // 2 - 1) // max(batch - 1, 1)


def _waves(batch, length):
    return (_normal(batch, length),)


def _mono(batch, length):
    return (_normal(batch, 1, length),)


def _frames(mels, batch, length):
    return (_normal(batch, length, mels),)


def _with_lengths(batch, length):
    return _normal(batch, length, 80), _ragged(batch, length)


def _with_mask(batch, length):
    x, lengths = _with_lengths(batch, length)
    return x, (torch.arange(length) < lengths[:, None]).long()


def _transformer(width=32):
    sizes = {"num_hidden_layers": 2, "num_attention_heads": 2}
    return sizes | {"hidden_size": width, "intermediate_size": 2 * width}


def dac():
    return USUAL["dac-encoder"].build(), _mono, (2560, 1600)


def mimi():
    return USUAL["mimi-encoder"].build(), _mono, (7680, 4801)


def hifigan():
    return USUAL["hifigan"].build(), partial(_frames, 80), (13, 6)


def moonshine():
    depth = {"encoder_num_hidden_layers": 1, "encoder_num_attention_heads": 2}
    config = transformers.MoonshineConfig(hidden_size=32, intermediate_size=32, **depth)
    return MoonshineEncoder(config), _waves, (4000, 2046)


def parakeet():
    config = transformers.ParakeetEncoderConfig(**_transformer(), subsampling_conv_channels=16)
    return transformers.ParakeetEncoder(config), _with_mask, (97, 64)


def wavlm():
    positions = {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 4}
    config = transformers.WavLMConfig(**_transformer(), conv_dim=[32] * 7, **positions)
    return transformers.WavLMModel(config), _waves, (4000, 2777)


def qwen2_audio():
    depth = {"encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 32}
    config = transformers.Qwen2AudioEncoderConfig(
        num_mel_bins=24, d_model=32, max_source_positions=20, **depth
    )
    return transformers.Qwen2AudioEncoder(config), lambda b, t: (_normal(b, 24, t),), (40, 40)


def resnet50():
    widths = {"embedding_size": 8, "hidden_sizes": [16, 32, 64, 128]}
    config = transformers.ResNetConfig(**widths, depths=[2, 1, 2, 1], layer_type="bottleneck")
    return transformers.ResNetModel(config), lambda b, t: (_normal(b, 3, 48, t),), (64, 75)


def wespeaker():
    return modules.ResNet34(24, 20, m_channels=4), partial(_frames, 24), (70, 41)


def ecapa():
    widths = {"channels": (48, 48, 48, 48, 144), "attention_channels": 16, "se_channels": 12}
    return modules.EcapaTdnn(20, 10, **widths), partial(_frames, 20), (70, 41)


def conformer(**options):
    cmvn = modules.GlobalCmvn(torch.zeros(80), torch.ones(80))
    encoder = modules.ConformerEncoder(80, 32, 2, 48, 2, cmvn, **options)
    return encoder, _with_lengths, (97, 64)


def made(build, **options):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        module, arguments, lengths = build(**options)
    module = seeded(module).float()
    for key, tensor in module.state_dict().items():
        if key.endswith("cluster_usage"):  # Mimi divides its codebooks by these
            tensor.fill_(1)
    return module.requires_grad_(), arguments, lengths


_MODELS = (dac, mimi, hifigan, moonshine, parakeet, wavlm, qwen2_audio, resnet50)
ZOO = {each.__name__: partial(made, each) for each in (*_MODELS, wespeaker, ecapa, conformer)}
