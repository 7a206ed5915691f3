"""Modules, most of them transformers' encoders, in float16, with and without `accelerate`."""

import copy
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from operator import attrgetter
from typing import Any

import torch

import dnnwrap as dw
from benchmarks.lengths import Figure, WrongResultError, random
from benchmarks.measuring import medians
from benchmarks.plain_modules import ragged_lengths
from dnnwrap.torch import accelerate

_BATCHES = (1, 16)
_TOLERANCE = 1e-2  # between two float16 runs of a whole encoder
_WHISPERS = {"tiny": (80, 384, 4, 6), "large-v3": (128, 1280, 32, 20)}


def whisper(size: str) -> Iterator[Figure]:
    from transformers.models.whisper import modeling_whisper

    mels, width, layers, heads = _WHISPERS[size]
    config = modeling_whisper.WhisperConfig(
        num_mel_bins=mels,
        d_model=width,
        encoder_layers=layers,
        encoder_attention_heads=heads,
        encoder_ffn_dim=4 * width,
    )

    def front_end(encoder: Any) -> Any:
        """Its own forward, with nothing after the front-end."""
        bare = copy.deepcopy(encoder)
        bare.layers, bare.layer_norm = torch.nn.ModuleList(), torch.nn.Identity()
        return bare

    def with_a_copy(encoder: Any) -> Any:
        """Its own front-end leaves a transposed tensor, which slows every layer after it."""
        twin = copy.deepcopy(encoder)
        twin.layers[0].register_forward_pre_hook(lambda _, x: (x[0].contiguous(), *x[1:]))
        return twin

    parts = {"front-end": front_end, "encoder": _whole, "encoder, contiguous": with_a_copy}
    return _compared(lambda: modeling_whisper.WhisperEncoder(config), parts, (mels, 3000))


def wav2vec2() -> Iterator[Figure]:
    import transformers

    build = partial(transformers.Wav2Vec2Model, transformers.Wav2Vec2Config())
    parts = {"front-end": attrgetter("feature_extractor"), "encoder": _whole}
    return _compared(build, parts, (160_000,))


def parakeet(device: str = "cuda", frames: int = 1000) -> Iterator[Figure]:
    import transformers

    config = transformers.ParakeetEncoderConfig(num_hidden_layers=4)
    parts = {"front-end": attrgetter("subsampling"), "encoder": _whole}
    build = partial(transformers.ParakeetEncoder, config)
    return _compared(build, parts, (frames, config.num_mel_bins), device, is_ragged=True)


def lone_convolution() -> Iterator[Figure]:
    """What is left of a module whose own forward cannot be traced."""
    build = partial(torch.nn.Conv1d, 256, 256, 3, padding=1)
    return _compared(build, {"layer": _whole}, (256, 1000))


def _whole(encoder: Any) -> Any:
    return encoder


def _compared(
    build: Callable[[], Any],
    parts: Mapping[str, Any],
    item: tuple[int, ...],
    device: str = "cuda",
    is_ragged: bool = False,
) -> Iterator[Figure]:
    torch.manual_seed(0)
    with torch.device(device):
        encoder = build().half().eval()
    with dw.Runtime(device) as runtime, torch.backends.cudnn.flags(enabled=True, benchmark=True):
        for part, of_encoder in parts.items():
            theirs = of_encoder(encoder)
            ours = accelerate(copy.deepcopy(theirs), runtime)
            for batch in _BATCHES:
                given = [random(batch, *item, device=device)]
                if is_ragged:
                    lengths = ragged_lengths(batch, item[0], device)
                    given.append((torch.arange(item[0], device=device) < lengths[:, None]).long())
                found, expected = (_first(each(*given)).double() for each in (ours, theirs))
                error = float((found - expected).norm() / expected.norm())
                if not error < _TOLERANCE:
                    raise WrongResultError(f"{part}: the two differ by {error:.1e}")
                calls: Any = {"dnnwrap": partial(ours, *given), "pytorch": partial(theirs, *given)}
                times = medians(calls, torch.cuda.synchronize).values()
                yield Figure(f"{part}, batch {batch}, us", *times)
            yield Figure(f"{part}, difference in thousandths", 1000 * error)


def _first(output: Any) -> Any:
    return output if torch.is_tensor(output) else output[0]
