"""One item of a model's input, from an audio file or from saved features."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dnnwrap import checks, settings
from dnnwrap.errors import InputError
from dnnwrap.formats import audio, features
from dnnwrap.nn.model import Interface, Model


def read_input(model: Model, path: str | os.PathLike[str]) -> NDArray[Any]:
    """An item without a batch axis: a .npy file's array, or the model's features of audio."""
    file, interface = settings.parse_path("an input", path), model.interface
    with checks.blamed(str(file)):
        try:
            with file.open("rb") as opened:
                is_npy = opened.read(len(np.lib.format.MAGIC_PREFIX)) == np.lib.format.MAGIC_PREFIX
            return _saved(file, interface) if is_npy else _from_audio(file, interface)
        except OSError as error:
            raise InputError(f"cannot read it: {error.strerror or error}.") from None


def _saved(file: Path, interface: Interface) -> NDArray[Any]:
    try:
        # Mapped first, so that a damaged header cannot ask for more memory than the file has.
        item = np.array(np.load(file, mmap_mode="r", allow_pickle=False))
    except (ValueError, EOFError) as error:
        raise InputError(f"it is not a sound .npy file of numbers: {error}") from None
    names = interface.source.axis_names[1:]
    if item.ndim != len(names):
        raise InputError(
            f"its array has shape {item.shape}, but must be one item without a batch axis: "
            f"({', '.join(names)})."
        )
    return item


def _from_audio(file: Path, interface: Interface) -> NDArray[Any]:
    if interface.features is None:
        raise InputError(
            "it is not a .npy file, and the model's file names no audio features. Save the "
            "features as .npy, or add a `features` key."
        )
    source = interface.source
    bins = source.columns or source.channels
    assert bins is not None
    frames = features.RECIPES[interface.features](audio.read(file), bins)
    return frames if source.axes[1] == "H" else frames.T
