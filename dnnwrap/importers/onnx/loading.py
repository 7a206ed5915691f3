"""From an ONNX file, and the names of the tensors at which to cut it, to a Model."""

import warnings
from collections.abc import Sequence
from pathlib import Path

from dnnwrap.base import checks
from dnnwrap.base.dtypes import DType
from dnnwrap.base.errors import InputError
from dnnwrap.importers.building.builder import in_order
from dnnwrap.importers.onnx import cutting, parts
from dnnwrap.importers.onnx.file import File
from dnnwrap.importers.onnx.importer import Evaluator
from dnnwrap.importers.yaml import limits
from dnnwrap.io import faults
from dnnwrap.nn.model import Model
from dnnwrap.runtime import Runtime

_MOST_COMPARED = 10_000  # names, for a suggestion


def load(
    path: Path,
    dtype: DType | None,
    runtime: Runtime,
    inputs: object,
    outputs: object,
    time_axis: object,
) -> Model:
    with faults.reading(path), checks.blamed(str(path)):
        axis = None if time_axis is None else checks.integer("time_axis", time_axis, least=-4)
        file = File(path)
        constants = Evaluator(file)
        cuts, wanted = _names(file, "inputs", inputs), _names(file, "outputs", outputs)
        if len(cuts) > 1:
            raise InputError(f"inputs names {len(cuts)} tensors, but a model has one input.")
        ends = _outputs(file, cuts, wanted)
        nodes = file.between(cuts or file.inputs, ends)
        read = {*ends, *(name for node in nodes for name in node.reads)}
        roots = cuts or [name for name in file.inputs if name in read]
        try:
            if len(roots) != 1:
                names = checks.listing([*map(checks.shown, roots)])
                raise InputError(f"it needs {len(roots)} inputs ({names}), and a model has one")
            builder, results = cutting.imported(constants, roots[0], ends, axis, dtype)
        except InputError as error:
            reason = str(error).removesuffix(".")
            raise InputError(f"{reason}.{parts.advice(constants, nodes)}") from None
        limits.check_layers(
            [step.layer for step in in_order([y for y, _ in results]) if step.layer]
        )
        model = builder.model(path.stem, results, None, runtime, str(path))
    shape = file.described(roots[0]).shape
    if shape and axis is not None and isinstance(length := shape[axis], int):
        warnings.warn(
            f"{path} was exported for a length of {length} alone. At any other, its padding and "
            "its statistics may still be those of that length. Export it with a dynamic axis.",
            stacklevel=4,
        )
    return model


def _names(file: File, what: str, given: object) -> list[str]:
    names = [given] if isinstance(given, str) else [] if given is None else given
    if not isinstance(names, list | tuple) or not all(isinstance(n, str) for n in names):
        raise InputError(f"{what} must be a list of tensors' names, not {checks.shown(given)}.")
    for name in names:
        if name in file.constants:
            raise InputError(f"{what} names {checks.shown(name)}, which is a constant.")
        if name not in file.producers and name not in file.inputs:
            known = [n for n in (*file.inputs, *file.producers) if n not in file.constants]
            guesses = checks.nearest(name, known[:_MOST_COMPARED], cutoff=0.8)
            guess = "".join(f" Did you mean {checks.shown(each)}?" for each in guesses)
            raise InputError(
                f"{what} names {checks.shown(name)}, but it has no such tensor.{guess}"
            )
    return list(dict.fromkeys(names))


def _outputs(file: File, cuts: Sequence[str], wanted: Sequence[str]) -> list[str]:
    """By default, each of the file's that depends on the input."""
    later = file.descendants(cuts or file.inputs)
    found = [name for name in dict.fromkeys(wanted or file.outputs) if name in later]
    if len(found) < max(len(wanted), 1):
        [name, *_] = [name for name in wanted or file.outputs if name not in later]
        source = checks.shown(cuts[0]) if cuts else "an input"
        raise InputError(f"the output {checks.shown(name)} does not depend on {source}.")
    return found
