"""Audio features as each toolkit trains on them, from samples within ±1 at the recipe's rate."""

from collections.abc import Callable
from dataclasses import asdict, fields
from functools import partial
from typing import Any

from dnnwrap.base import checks
from dnnwrap.base.errors import InputError
from dnnwrap.base.strict_yaml import Section
from dnnwrap.io.audio import channels
from dnnwrap.io.audio.blocks import DEFAULT_RATE, LOWEST_RATE
from dnnwrap.io.audio.recording import DEFAULT_READING
from dnnwrap.io.audio.resampling import RESAMPLERS
from dnnwrap.io.features import fbank, mel, waveform
from dnnwrap.io.features.recipe import Recipe, Refused

__all__ = ["READING", "Recipe", "Refused", "described", "from_description", "parse"]

# The keys that say how a recording becomes the samples that a recipe takes, with their defaults.
READING = dict(zip(("channel", "resampler"), DEFAULT_READING, strict=True))
# Pickles and fingerprints are older than these keys, so they hold them only at other values.
_IMPLIED = {**READING, "sample_rate": DEFAULT_RATE, "multiple": 1}

_HIGHEST_RATE, _LARGEST_FFT, _LARGEST_MULTIPLE = 192_000, 1 << 13, 1 << 16

_RECIPES: dict[str, type[Recipe]] = {
    "kaldi_fbank": fbank.KaldiFbank,
    "nemo": fbank.Nemo,
    "whisper": fbank.Whisper,
    "icefall": mel.Icefall,
    "speechbrain": mel.SpeechBrain,
    "mel": mel.Mel,
    "waveform": waveform.Waveform,
}
_STORED: dict[str, type[Recipe]] = {**_RECIPES, "refused": Refused}


def parse(section: Section) -> Recipe:
    """The recipe that a model file's `features` mapping names."""
    if "type" not in section:
        raise section.error(f"features needs a type. The choices are: {', '.join(_RECIPES)}.")
    with section.blamed("type"):
        kind = _RECIPES[checks.choice("feature type", section["type"], _RECIPES)]
    section.check_keys(["type", *(field.name for field in fields(kind))])
    recipe = kind(**{key: _option(section, key) for key in section if key != "type"})
    recipe.check(section)
    return recipe


def described(recipe: Any) -> dict[str, Any]:
    """As a model file's `features` mapping, without keys that an older reader need not know."""
    kind = next(name for name, each in _STORED.items() if each is type(recipe))
    given = {k: v for k, v in asdict(recipe).items() if (k, v) not in _IMPLIED.items()}
    return {"type": kind, **given}


def from_description(type: str, **options: Any) -> Recipe:
    return _STORED[checks.choice("feature type", type, _STORED)](**options)


def _option(section: Section, key: str) -> Any:
    with section.blamed(key):
        return _OPTIONS[key](key, section[key])


def _count(name: str, value: object, least: int, most: int, unit: str = "samples") -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= most:
        raise InputError(
            f"{name} must be an integer from {least} to {most}, not {checks.shown(value)}. "
            f"Give it in {unit}."
        )
    return value


def _frequency(name: str, value: object) -> float:
    most = _HIGHEST_RATE // 2
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= most:
        raise InputError(
            f"{name} must be a number from 0 to half the sample_rate, not {checks.shown(value)}. "
            "Give it in Hz."
        )
    return float(value)


def _floor(name: str, value: object) -> float:
    if floor := checks.fraction(name, value):
        return floor
    raise InputError(f"{name} is 0, so the log of silence would be infinite. Raise it, to 1e-10.")


_OPTIONS: dict[str, Callable[[str, object], object]] = {
    "channel": channels.parse,
    "resampler": partial(checks.choice, options=RESAMPLERS),
    "sample_rate": partial(_count, least=LOWEST_RATE, most=_HIGHEST_RATE, unit="Hz"),
    "window": partial(checks.choice, options=fbank.WINDOWS),
    "subtract_mean": checks.boolean,
    "normalize": checks.boolean,
    "multiple": partial(_count, least=1, most=_LARGEST_MULTIPLE),
    "fft_size": partial(_count, least=2, most=_LARGEST_FFT),
    "window_size": partial(_count, least=2, most=_LARGEST_FFT),
    "hop": partial(_count, least=1, most=_LARGEST_FFT),
    "low": _frequency,
    "high": lambda name, value: None if value is None else _frequency(name, value),
    "edges": partial(checks.choice, options=mel.EDGES),
    "log": partial(checks.choice, options=mel.LOGS),
    "floor": _floor,
    "eps": checks.fraction,
}
