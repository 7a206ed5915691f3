"""Modules at full size in float16, as their authors wrote them, with seeded weights."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from benchmarks.lengths import WrongResultError, random
from benchmarks.peers import modules
from benchmarks.peers.tensors import Tensor

TOLERANCE = 1e-2  # between two float16 runs
_SAME_CODES = 0.8  # of the first codebook. Rounding flips a few, and each flip changes later ones


def _same(x: Tensor) -> Tensor:
    return x


@dataclass(frozen=True)
class Twin:
    """The plain module of a shipped model."""

    build: Callable[[], Any]
    argument: Callable[[Tensor], Tensor] = _same  # from our model's input
    result: Callable[[Tensor], Tensor] = _same  # to our model's axes
    time_axis: int = 1
    must_convert: bool = False


@dataclass(frozen=True)
class Whole:
    """A model that is more than its convolutions."""

    build: Callable[[], Any]
    arguments: Callable[[int, int, str], tuple[Tensor, ...]]  # of a batch, a length and a device
    size: tuple[int, int]
    error: Callable[[Any, Any, Any], float]  # of the module, a result and the module's own result


def made(build: Callable[[], Any], device: str) -> Any:
    torch.manual_seed(0)
    with torch.device(device), torch.no_grad():
        module = build()
        for each in module.modules():
            if hasattr(each, "reset_parameters"):  # under transformers' own, the input fades
                each.reset_parameters()
            if torch.is_tensor(getattr(each, "bias", None)):
                each.bias /= 10  # or the biases drown the input, and a check sees little
            if hasattr(each, "embed_sum"):  # Mimi's codebooks start as zeros
                each.embed_sum.copy_(4 * torch.nn.functional.normalize(each.embed_sum.normal_()))
    return module.half().eval()


def relative_error(found: Tensor, expected: Tensor) -> float:
    if found.shape != expected.shape:
        raise WrongResultError(f"the result is {tuple(found.shape)}, not {tuple(expected.shape)}")
    return float((found.float() - expected.float()).norm() / expected.float().norm())


def _dac(name: str) -> Any:
    from transformers.models.dac import modeling_dac

    fields = {"sampling_rate": 24_000, "downsampling_ratios": [2, 4, 5, 8], "n_codebooks": 32}
    return getattr(modeling_dac, name)(modeling_dac.DacConfig(**fields))


def _mimi(name: str) -> Any:
    from transformers.models.mimi import modeling_mimi

    return getattr(modeling_mimi, name)(modeling_mimi.MimiConfig())


def _hifigan() -> Any:
    import transformers

    return transformers.SpeechT5HifiGan(transformers.SpeechT5HifiGanConfig())


def _conformer() -> Any:
    cmvn = modules.GlobalCmvn(torch.zeros(80), torch.ones(80))
    return modules.ConformerEncoder(80, num_blocks=12, global_cmvn=cmvn)


def _encoder(build: Callable[[], Any]) -> Twin:
    return Twin(build, lambda x: x[:, None], lambda y: y.mT, time_axis=-1)


def _decoder(build: Callable[[], Any], must_convert: bool = False) -> Twin:
    return Twin(build, lambda x: x.mT, lambda y: y[:, 0], -1, must_convert)


def _waves(batch: int, length: int, device: str) -> tuple[Tensor, ...]:
    return (random(batch, 1, length, device=device),)


def ragged_lengths(batch: int, length: int, device: str) -> Tensor:
    """From the whole length down to half of it."""
    return torch.linspace(length, length // 2, batch, device=device).long()


def _features(batch: int, length: int, device: str) -> tuple[Tensor, ...]:
    return random(batch, length, 80, device=device), ragged_lengths(batch, length, device)


def _codec_error(module: Any, found: Any, expected: Any) -> float:
    """The encoder is judged by its first codes, and the decoder on the codes that it was given."""
    codes = found.audio_codes
    if codes.shape != expected.audio_codes.shape:
        raise WrongResultError(f"the codes have shape {tuple(codes.shape)}")
    same = float((codes == expected.audio_codes)[:, 0].float().mean())
    if same < _SAME_CODES:
        raise WrongResultError(f"only {same:.0%} of the first codebook's codes are the module's")
    wave = module.decode(audio_codes=codes).audio_values
    return relative_error(found.audio_values, wave[..., : expected.audio_values.shape[-1]])


def _encoder_error(_: Any, found: Any, expected: Any) -> float:
    if not torch.equal(found[1], expected[1]):
        raise WrongResultError("the mask is not the module's")
    return relative_error(found[0], expected[0])


_ECAPA = partial(modules.EcapaTdnn, 80, channels=(1024, 1024, 1024, 1024, 3072))

TWINS = {  # by the shipped model's name
    "wespeaker-resnet34-embedding": Twin(partial(modules.ResNet34, 80, 256), must_convert=True),
    "ecapa-tdnn": Twin(_ECAPA, result=lambda y: y.squeeze(1)),
    "dac-encoder": _encoder(partial(_dac, "DacEncoder")),
    "dac-decoder": _decoder(partial(_dac, "DacDecoder"), must_convert=True),
    "mimi-encoder": _encoder(partial(_mimi, "MimiEncoder")),
    "mimi-decoder": _decoder(partial(_mimi, "MimiDecoder")),
    "hifigan": Twin(_hifigan, must_convert=True),
}
WHOLES = {
    "dac": Whole(partial(_dac, "DacModel"), _waves, (8, 240_000), _codec_error),
    "mimi": Whole(partial(_mimi, "MimiModel"), _waves, (16, 240_000), _codec_error),
    "conformer": Whole(_conformer, _features, (32, 1000), _encoder_error),
}
