"""A model's input from a recording or from saved features, and its result for one."""

import io
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from dnnwrap.base import checks, settings
from dnnwrap.base.errors import InputError
from dnnwrap.base.samples import as_floats
from dnnwrap.io import faults, results
from dnnwrap.io.audio import channels
from dnnwrap.io.audio.channels import Channel
from dnnwrap.io.audio.reader import Item, Reader, Source
from dnnwrap.io.audio.recording import Segment
from dnnwrap.io.audio.samples import Samples
from dnnwrap.io.results import Result
from dnnwrap.lowering.io_spec import rearranged
from dnnwrap.nn.interface import Interface
from dnnwrap.nn.model import Model, checked

Given = str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes] | tuple[Any, int]


def read_input(model: Model, path: Given, *, channel: Channel | None = None) -> NDArray[Any]:
    """An item without a batch axis: a .npy file's array, or the model's features of audio.

    `path` may also be a file's bytes, a binary file, or (samples, rate). See docs/audio.md.
    """
    interface = checked(model).interface
    with _reading(interface, path, channel) as item:
        if not (item.is_audio and interface.features):
            return item.array
        if interface.source.sample_rate:
            return as_floats(item.array)
        # On the host and with no runtime, so that a data loader's forked workers can call it.
        frames = interface.features(as_floats(item.array), interface.bins)
        axes = interface.source.axes[1:]
        return rearranged(frames, ("HW" if "W" in axes else "HC")[: frames.ndim], axes)


def run(model: Model, path: Given, *, channel: Channel | None = None) -> Any:
    """The model's result for what `read_input` takes, without a batch axis."""
    with _reading(checked(model).interface, path, channel) as item:
        return run_alone(model, item)


@contextmanager
def _reading(interface: Interface, given: Given, channel: object) -> Iterator[Item]:
    """Errors of the block name the input too."""
    chosen = None if channel is None else channels.parse("channel", channel)
    name, source = _named(given)
    with checks.blamed(name), faults.within_memory(name):
        with Reader(source) as reader:
            item = reader.read(interface, Segment(), chosen)
        for message in item.warnings:
            warnings.warn(f"{name}: {message}", RuntimeWarning, stacklevel=4)
        yield item


def _named(given: Any) -> tuple[str, Source | IO[bytes] | Samples]:
    if isinstance(given, str | os.PathLike):
        path = str(settings.parse_path("an input", given))
        return path, Source(path)
    if isinstance(given, bytes | bytearray | memoryview):
        return "the input", io.BytesIO(given)
    if isinstance(given, tuple | list) and len(given) == 2:
        with checks.blamed("the input"):
            return "the input", Samples(*given)
    if hasattr(given, "read") and not isinstance(given, io.TextIOBase):
        name = getattr(given, "name", None)
        return name if isinstance(name, str) else "the input", given
    raise InputError(
        "an input must be a path, bytes, a file opened with 'rb' or (samples, rate), not "
        f"{checks.shown(given)}."
    )


def taking(model: Model, item: Item) -> Model:
    return model.from_audio(model.interface.sample_rate) if item.is_audio else model


def run_alone(model: Model, item: Item) -> Result:
    return results.of_each(model.interface, taking(model, item)(item.array[np.newaxis]))[0]
