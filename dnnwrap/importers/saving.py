"""From a Model to a folder with its model file and its weights."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dnnwrap.base import checks, files, settings, strict_yaml
from dnnwrap.base.errors import InputError
from dnnwrap.importers.yaml import model_file
from dnnwrap.importers.yaml.assembly import assemble
from dnnwrap.importers.yaml.writer import Writer
from dnnwrap.io.faults import within_memory
from dnnwrap.ir.graph import Constant, no_weights_error
from dnnwrap.nn.layer import Layer, Weight
from dnnwrap.nn.model import Model

_MARK = "Saved by dnnwrap."  # near the start of both files
_MARK_WITHIN = 128  # bytes


def save(model: Model, folder: object) -> None:
    import safetensors.numpy

    root = settings.parse_path("the folder", folder)
    description, weights = root / model_file.SAVED_NAME, root / "model.safetensors"
    with checks.blamed(f"cannot save {model.name}"), within_memory(model.name):
        writer = Writer(model, weights.name)
        text = f"# {_MARK}\n{writer.text}".encode()
        # Reading it back meets every limit now, and gives the keys and the layouts that it wants.
        with checks.blamed("its file would not load"):
            file = model_file.of(strict_yaml.parse(text, description), trust_source=True)
            layers = assemble(file, model.dtype).layers
        tensors = safetensors.numpy.save(_state(layers, writer.layers), {"about": _MARK})
        try:
            for path in (description, weights):
                _check_replaceable(path)
            root.mkdir(parents=True, exist_ok=True)
            files.write_together({weights: [tensors], description: [text]})
        except OSError as error:
            raise InputError(f"cannot write to {root}: {error.strerror}.") from None


def _check_replaceable(path: Path) -> None:
    """A checkpoint's own folder has a model.safetensors too."""
    with suppress(FileNotFoundError):
        path.lstat()
        if not (path.is_file() and _MARK.encode() in files.read_start(path, _MARK_WITHIN)):
            raise InputError(
                f"{path} exists, and is not from an earlier save. Choose another folder, or "
                "remove it."
            )


def _state(layers: Mapping[str, Layer], own: Iterable[Layer]) -> dict[str, NDArray[Any]]:
    state = {}
    for (name, layer), source in zip(layers.items(), own, strict=True):
        for key, weight in layer.weights().items():
            if (constant := source.weights()[key].constant) is None:
                raise no_weights_error(name)
            state[layer.key_under(name, key)] = _tensor(weight, constant)
    return state


def _tensor(weight: Weight, constant: Constant) -> NDArray[Any]:
    """Unrounded where the model has that, since a batch norm is folded into those values."""
    values, rounded = constant.precise, constant.data
    if constant.unrounded is not None:
        # One that came as float64 may now lie on a tie, and round the other way.
        nearer = np.nextafter(values, rounded.astype(np.float32))
        values = np.where(values.astype(rounded.dtype) == rounded, values, nearer)
    if values.size == 1:  # which may serve every channel
        return np.full(weight.shape, values.item(), values.dtype)
    return weight.as_given(Constant(values))


Model._saver = save  # from here, since a Model lies below the file's format
