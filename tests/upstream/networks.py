"""Small upstream networks with seeded weights, and the checkpoints that upstream would write."""

import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import torch
import transformers

import dnnwrap as dw
from tests.reference import f64, normal
from tests.upstream import network_references as references
from tests.upstream.references import randomized


def seeded(module):
    """As `randomized`, with gains under which the input neither fades nor saturates a tanh."""
    generator = torch.Generator().manual_seed(1)
    for key, tensor in randomized(module).float().state_dict().items():
        if key.rpartition(".")[2] in ("alpha", "scale", "original0"):
            tensor.uniform_(0.5, 1.5, generator=generator)
        if tensor.ndim < 2 or not key.endswith(("weight", "original0")):
            continue
        if "res_unit" in key or "resblocks" in key:
            tensor.mul_(0.5)
        elif "conv_t1" in key or "upsampler" in key:  # an output meets only two of its taps
            tensor.mul_(tensor.shape[-1] ** 0.5 / 2)
        elif key == "decoder.conv2.weight":  # Snake's outputs are large, and mostly positive
            tensor.sub_(tensor.mean(dim=-1, keepdim=True)).mul_(0.2)
    return module.double()


def part_of(module, class_name):
    """Wherever this release of transformers keeps it."""
    return next(each for each in module.modules() if type(each).__name__ == class_name)


def whole(module):
    return module


def plainly(part, x):
    return part(x)


def encode(part, x):
    return part(x[:, None]).mT


def decode(part, x):
    return part(x.mT)[:, 0]


def save_pretrained(module, folder):
    copy.deepcopy(module).float().save_pretrained(folder)
    return folder


def saved_as(name, arrange=whole):
    """By torch.save, once `arrange` has made the file's contents from the state dict."""

    def save(module, folder):
        torch.save(arrange(copy.deepcopy(module).float().state_dict()), folder / name)
        return folder / name

    return save


def under(prefix, state):
    return {prefix + key: each for key, each in state.items()}


@dataclass(frozen=True)
class Network:
    model: str
    build: Callable[[], torch.nn.Module]  # all that its checkpoint holds
    channels: tuple[int, ...]  # the axes of an item after time
    lengths: tuple[int, ...]  # the longest first, and the shortest that there can be among them
    params: dict = field(default_factory=dict)
    save: Callable = save_pretrained
    find: Callable = whole  # the part that our model computes
    call: Callable = plainly  # that part, on dnnwrap's axes

    @functools.cached_property
    def module(self):
        return seeded(self.build())

    @functools.cached_property
    def part(self):
        return self.find(self.module)

    def load(self, folder, runtime):
        checkpoint = self.save(self.module, folder)
        return dw.load(self.model, checkpoint, "float32", runtime, params=self.params)

    def item(self, length, seed=0):
        return normal(np.random.default_rng([length, seed]), (length, *self.channels))

    def alone(self, item):
        return self.call(self.part, torch.from_numpy(f64(item))[None])[0].numpy()


def codec(name, build, part, width, samples):
    """Either half of one."""
    find = partial(part_of, class_name=name.title() + part.title())
    if part == "encoder":
        return Network(f"{name}-encoder", build, (), samples, find=find, call=encode)
    return Network(f"{name}-decoder", build, (width,), (13, 6, 1, 2), find=find, call=decode)


def dac(part, rate=24000, strides=(2, 4, 5, 8), shortest=312):
    def build():
        widths = {"encoder_hidden_size": 4, "decoder_hidden_size": 96}
        quantizer = {"n_codebooks": 2, "codebook_size": 16}
        fields = {"sampling_rate": rate, "downsampling_ratios": list(strides)}
        return transformers.DacModel(transformers.DacConfig(**widths, **quantizer, **fields))

    return codec("dac", build, part, 4 * 2 ** len(strides), (2560, 1591, shortest, 959))


def mimi(part, **fields):
    def build():
        widths = {"num_filters": 4, "hidden_size": 24, "upsample_groups": 24}
        transformer = {"num_hidden_layers": 1, "intermediate_size": 8, "head_dim": 2}
        quantizer = {"num_quantizers": 2, "codebook_size": 16, "codebook_dim": 8}
        quantizer["vector_quantization_hidden_dimension"] = 8
        config = transformers.MimiConfig(**widths, **transformer, **quantizer, **fields)
        return transformers.MimiModel(config)

    return codec("mimi", build, part, 24, (4801, 1920, 1, 1337))


def hifigan(mels=80, **fields):
    def build():
        widths = {"model_in_dim": mels, "upsample_initial_channel": 64}
        return transformers.SpeechT5HifiGan(transformers.SpeechT5HifiGanConfig(**widths, **fields))

    return Network("hifigan", build, (mels,), (13, 6, 1, 2))


def moonshine(width, class_name):
    def build():
        depths = {"encoder_num_hidden_layers": 1, "decoder_num_hidden_layers": 1}
        widths = {"hidden_size": width, "intermediate_size": 8, "vocab_size": 8}
        return getattr(transformers, class_name)(transformers.MoonshineConfig(**depths, **widths))

    def find(module):
        encoder = copy.deepcopy(part_of(module, "MoonshineEncoder"))
        encoder.layers, encoder.layer_norm = torch.nn.ModuleList(), torch.nn.Identity()
        return encoder

    def call(encoder, x):
        return encoder(x).last_hidden_state

    return Network("moonshine", build, (), (4000, 2046, 895, 1279), find=find, call=call)


def wespeaker(depths):
    widths = {"mels": 24, "width": 4, "embedding": 20}
    params = widths | {f"depth{stage}": depth for stage, depth in enumerate(depths, start=1)}
    build = partial(references.WeSpeakerEmbedding, depths=depths, **widths)
    save = saved_as("avg_model.pt", lambda state: state | {"projection.weight": torch.ones(7, 20)})
    return Network("wespeaker-resnet34-embedding", build, (24,), (70, 41, 9, 24), params, save)


def ecapa():
    params = {"mels": 20, "width": 48, "attention": 16, "squeeze": 12, "embedding": 10}
    build, save = partial(references.Ecapa, **params), saved_as("embedding_model.ckpt")
    return Network("ecapa-tdnn", build, (20,), (70, 41, 5, 24), params, save)


def hifigan_v1():
    params = {"mels": 20, "width": 64}
    build, save = partial(references.HifiGanV1, **params), saved_as("generator_v1", with_g_and_v)
    return Network("hifigan-v1", build, (20,), (13, 6, 1, 2), params, save)


def zipformer():
    build, save = partial(references.ZipformerSubsampling, 40), saved_as("epoch-1.pt", as_icefall)
    return Network("zipformer", build, (80,), (40, 27, 9, 10), {"width": 40}, save)


def as_pyannote(state):
    return {"state_dict": under("resnet.", state)}


def as_icefall(state):
    return {"model": under("encoder_embed.", state) | {"ctc_output.1.weight": torch.ones(7, 40)}}


def with_g_and_v(state):
    def older(key):
        key = key.replace("parametrizations.weight.original0", "weight_g")
        return key.replace("parametrizations.weight.original1", "weight_v")

    return {"generator": {older(key): each for key, each in state.items()}}


HALVES = ("encoder", "decoder")

# Each model with upstream's own strides and depths, under its name.
USUAL = {
    each.model: each
    for each in (
        wespeaker((3, 4, 6, 3)),
        ecapa(),
        *map(dac, HALVES),
        *map(mimi, HALVES),
        hifigan(),
        hifigan_v1(),
        zipformer(),
        moonshine(288, "MoonshineForConditionalGeneration"),
    )
}
OTHER_GEOMETRIES = {
    "wespeaker, other depths": wespeaker((1, 2, 1, 2)),
    **{f"dac-{half}, 44 kHz": dac(half, 44100, (2, 4, 8, 8), 512) for half in HALVES},
    **{f"dac-{half}, odd strides": dac(half, 8000, (3, 2, 7, 4), 161) for half in HALVES},
    **{
        f"mimi-{half}, other strides": mimi(half, upsampling_ratios=[5, 4, 3, 2]) for half in HALVES
    },
    "hifigan, other strides": hifigan(
        20, upsample_rates=[5, 4, 3, 2], upsample_kernel_sizes=[11, 8, 7, 4]
    ),
    "moonshine, narrower": moonshine(80, "MoonshineModel"),
}
OTHER_CHECKPOINTS = {
    "pyannote": replace(
        USUAL["wespeaker-resnet34-embedding"], save=saved_as("pytorch_model.bin", as_pyannote)
    ),
    "parametrizations": replace(
        USUAL["hifigan-v1"], save=saved_as("g_00001000", lambda state: {"generator": state})
    ),
    **{f"dac-{half}, 16 kHz": dac(half, 16000) for half in HALVES},
}
