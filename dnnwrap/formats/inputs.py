"""One item of a model's input, from an audio file or from saved features."""

import io
import os
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from dnnwrap import checks, settings
from dnnwrap.errors import InputError
from dnnwrap.formats import audio, features
from dnnwrap.nn.model import Interface, Model, checked


def read_input(model: Model, path: str | os.PathLike[str]) -> NDArray[Any]:
    """An item without a batch axis: a .npy file's array, or the model's features of audio."""
    interface, location = checked(model).interface, settings.parse_path("an input", path)
    with checks.blamed(str(location)):
        try:
            with location.open("rb") as opened:
                file: BinaryIO = opened if opened.seekable() else io.BytesIO(opened.read())
                is_npy = file.read(len(np.lib.format.MAGIC_PREFIX)) == np.lib.format.MAGIC_PREFIX
                file.seek(0)
                return _saved(file, interface) if is_npy else _from_audio(file, interface)
        except OSError as error:
            raise InputError(f"cannot read it: {error.strerror or error}.") from None


def _saved(file: BinaryIO, interface: Interface) -> NDArray[Any]:
    try:
        item = np.load(file, allow_pickle=False)
    except Exception as error:  # a damaged header can raise almost anything
        raise InputError(f"it is not a sound .npy file of numbers: {error}") from None
    names = interface.source.axis_names[1:]
    if item.ndim != len(names):
        raise InputError(
            f"its array has shape {item.shape}, but must be one item without a batch axis: "
            f"({', '.join(names)})."
        )
    return item


def _from_audio(file: BinaryIO, interface: Interface) -> NDArray[Any]:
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
