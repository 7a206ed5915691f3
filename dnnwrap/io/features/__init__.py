"""A model file's `features`: a toolkit's recipe, with any of its keys changed."""

from collections.abc import Callable
from dataclasses import asdict, fields, replace
from functools import partial
from typing import Any

from dnnwrap.base import checks
from dnnwrap.base.errors import InputError
from dnnwrap.base.samples import LOWEST_RATE
from dnnwrap.base.strict_yaml import Section
from dnnwrap.io.audio import channels
from dnnwrap.io.audio.recording import DEFAULT_READING
from dnnwrap.io.features.presets import PRESETS
from dnnwrap.io.features.recipe import EDGES, LOGS, Recipe, Refused, Spectrogram
from dnnwrap.ops.audio.filters import MEL_SCALES, WINDOWS
from dnnwrap.ops.audio.log_mel import PADDING_MODES
from dnnwrap.ops.audio.resample import FILTERS

__all__ = ["READING", "Recipe", "Refused", "described", "from_description", "in_a_file", "parse"]

# The keys that say how a recording becomes the samples that a recipe takes, with their defaults.
READING = dict(zip(("channel", "resampler"), DEFAULT_READING, strict=True))

_HIGHEST_RATE, _LARGEST_FFT, _LARGEST_MULTIPLE, _LARGEST_CHUNK = 192_000, 1 << 13, 1 << 16, 1 << 24
_MOST_OVERLAP = 32  # FFTs over one sample, which bounds the work and the result's size
_SIZES = ("window_size", "hop", "fft_size")

_STORED = {**PRESETS, "refused": Refused("refused")}
# Pickles and fingerprints hold these at any value, and other keys only where they were changed.
_ALWAYS_STORED = {
    "kaldi_fbank": ("window", "subtract_mean"),
    "nemo": ("normalize",),
    "waveform": ("normalize",),
}


def parse(section: Section) -> Recipe:
    if "type" not in section:
        raise section.error(f"features needs a type. The choices are: {', '.join(PRESETS)}.")
    with section.blamed("type"):
        preset = PRESETS[checks.choice("feature type", section["type"], PRESETS)]
    section.check_keys([field.name for field in fields(preset)])
    recipe = replace(preset, **{key: _option(section, key) for key in section if key != "type"})
    if isinstance(recipe, Spectrogram):
        _check(recipe, section)
    return recipe


def described(recipe: Any) -> dict[str, Any]:
    """As a model file's `features` mapping, without keys that an older reader need not know."""
    usual, kept = asdict(_STORED[recipe.type]), ("type", *_ALWAYS_STORED.get(recipe.type, ()))
    return {k: v for k, v in asdict(recipe).items() if k in kept or v != usual[k]}


def in_a_file(recipe: Any) -> dict[str, Any]:
    """What `parse` makes it from. A file refuses audio by having no features."""
    if recipe is None or isinstance(recipe, Refused):
        return {}
    keys = described(recipe)
    needs_sizes = isinstance(recipe, Spectrogram) and "sample_rate" in keys
    return keys | {key: getattr(recipe, key) for key in _SIZES if needs_sizes}


def from_description(type: str, **options: Any) -> Recipe:
    return replace(_STORED[checks.choice("feature type", type, _STORED)], **options)


def _check(recipe: Spectrogram, section: Section) -> None:
    """That the keys agree with each other."""
    window, hop, size = recipe.window_size, recipe.hop, recipe.fft_size
    rate, usual_rate = recipe.sample_rate, PRESETS[recipe.type].sample_rate
    least_hop = -(size // -_MOST_OVERLAP)
    faults = {
        "sample_rate": (
            recipe.type != "mel" and rate != usual_rate and not all(k in section for k in _SIZES),
            f"sample_rate is {rate}, but the sizes of {recipe.type} are for {usual_rate} Hz. "
            f"Remove the key, or give {checks.listing(_SIZES)} too.",
        ),
        "window_size": (
            window > size,
            f"window_size is {window}, over the fft_size of {size}. Lower window_size, or raise "
            "fft_size.",
        ),
        "hop": (
            not least_hop <= hop <= window,
            f"hop is {hop}, so the window_size of {window} would skip samples. Lower hop, or raise "
            "window_size."
            if hop > window
            else f"hop is {hop}, under the limit of {least_hop} for an fft_size of {size}. Raise "
            "hop, which counts samples, or lower fft_size.",
        ),
        "high": (
            recipe.highest > rate / 2,
            f"high is {recipe.highest:g} Hz, over half the sample_rate, {rate / 2:g}. Lower high, "
            "or write null for half the rate.",
        ),
        "low": (
            recipe.low + 1 > recipe.highest,
            f"low is {recipe.low:g} Hz, but high is only {recipe.highest:g}. Lower low, or raise "
            "high.",
        ),
        "chunk_size": (
            recipe.chunk_size is not None and recipe.chunk_size < size + hop,
            f"chunk_size is {recipe.chunk_size}, under fft_size + hop, {size + hop}. Give it in "
            "samples.",
        ),
        "eps": (
            recipe.eps > 0 and recipe.power != 1,
            "eps goes under the root of power: 1, but power is 2. Use log_offset or floor.",
        ),
    }
    for key, (is_at_fault, message) in faults.items():
        if is_at_fault:
            raise section.error(message, key)


def _option(section: Section, key: str) -> Any:
    with section.blamed(key):
        return _OPTIONS[key](key, section[key])


def _count(name: str, value: object, least: int, most: int, cure: str = "in samples") -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= most:
        raise InputError(
            f"{name} must be an integer from {least} to {most}, not {checks.shown(value)}. "
            f"Give it {cure}."
        )
    return value


def _number(name: str, value: object, least: float, most: float, cure: str = "") -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not least <= value <= most:
        raise InputError(
            f"{name} must be a number from {least:g} to {most:g}, not {checks.shown(value)}.{cure}"
        )
    return float(value)


def _floor(name: str, value: object) -> float:
    if floor := checks.fraction(name, value):
        return floor
    raise InputError(f"{name} is 0, so the log of silence would be infinite. Raise it, to 1e-10.")


def _or_null(parse: Callable[[str, object], object]) -> Callable[[str, object], object]:
    return lambda name, value: None if value is None else parse(name, value)


_frequency = partial(_number, least=0, most=_HIGHEST_RATE // 2, cure=" Give it in Hz.")

_OPTIONS: dict[str, Callable[[str, object], object]] = {
    "channel": channels.parse,
    "resampler": partial(checks.choice, options=FILTERS),
    "sample_rate": partial(_count, least=LOWEST_RATE, most=_HIGHEST_RATE, cure="in Hz"),
    "multiple": partial(_count, least=1, most=_LARGEST_MULTIPLE),
    "chunk_size": _or_null(partial(_count, least=1, most=_LARGEST_CHUNK)),
    "gain": partial(_number, least=2**-15, most=2**15),
    "window_size": partial(_count, least=2, most=_LARGEST_FFT),
    "hop": partial(_count, least=1, most=_LARGEST_FFT),
    "edges": partial(checks.choice, options=EDGES),
    "padding_mode": partial(checks.choice, options=PADDING_MODES),
    "window": partial(checks.choice, options=WINDOWS),
    "fft_size": partial(_count, least=2, most=_LARGEST_FFT),
    "power": partial(_count, least=1, most=2, cure="as 1 for magnitudes, or 2 for their squares"),
    "mel_scale": partial(checks.choice, options=MEL_SCALES),
    "low": _frequency,
    "high": _or_null(_frequency),
    "floor": _floor,
    "log": partial(checks.choice, options=LOGS),
    "dynamic_range": _or_null(partial(_number, least=0, most=1000)),
    "shift": partial(_number, least=-1000, most=1000),
    "scale": partial(_number, least=0.001, most=1000),
    **dict.fromkeys(("preemphasis", "eps", "log_offset"), checks.fraction),
    **dict.fromkeys(("drop_last", "remove_dc", "subtract_mean", "normalize"), checks.boolean),
}
