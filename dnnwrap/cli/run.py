"""dnnwrap run"""

import os
import uuid
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from numpy.typing import NDArray

import dnnwrap
from dnnwrap import checks, dtypes
from dnnwrap.cli import options, output


@options.with_runtime
def run(
    runtime: dnnwrap.Runtime,
    model: options.ModelName,
    inputs: Annotated[
        list[Path],
        typer.Argument(metavar="INPUT...", help="Audio, or one item's features as .npy."),
    ],
    out: Annotated[
        str, typer.Option("--out", "-o", help="A .npy file for one input, or else a folder.")
    ],
    weights: options.Weights = None,
    prefix: options.Prefix = None,
    dtype: options.DType = "float32",
) -> None:
    """Run a model on audio or on features, and save each result as .npy."""
    targets = _targets(inputs, out)
    loaded = dnnwrap.load(model, weights, dtype, runtime, prefix=prefix)
    is_random = loaded.weights_source == "random"
    source = "random weights" if is_random else f"weights from {loaded.weights_source}"
    output.note(f"{loaded.name} with {source}, in {loaded.dtype} on {runtime.device_description}")

    failures = 0
    for path, target in zip(inputs, targets, strict=True):
        try:
            item = dnnwrap.read_input(loaded, path)
            with checks.blamed(str(path)):
                [result] = loaded(item[np.newaxis])
            _save(target, result)
        except dnnwrap.Error as error:
            if len(inputs) == 1:
                raise
            output.note(f"error: {error}")
            failures += 1
        else:
            print(f"{target}: {result.shape}")
    if failures:
        output.note(f"{failures} of {len(inputs)} inputs failed.")
        raise typer.Exit(output.FAILED)


def _targets(inputs: list[Path], out: str) -> list[Path]:
    is_folder = len(inputs) > 1 or not out or out.endswith(os.sep) or os.path.isdir(out)  # noqa: PTH112 (Path.is_dir can raise)
    if is_folder and (out.endswith(".npy") or os.path.isfile(out)):  # noqa: PTH113
        raise dnnwrap.InputError(f"with many inputs, -o must be a folder, not the file {out}.")
    targets = [Path(out, f"{path.stem}.npy") for path in inputs] if is_folder else [Path(out)]
    sources = {os.path.realpath(path) for path in inputs}
    written: dict[Path, Path] = {}
    for path, target in zip(inputs, targets, strict=True):
        if os.path.realpath(target) in sources:
            raise dnnwrap.InputError(f"{target} is an input, and would be overwritten. Change -o.")
        if target in written:
            raise dnnwrap.InputError(
                f"{written[target]} and {path} would both be saved as {target}. Rename one."
            )
        written[target] = path
    return targets


def _save(target: Path, result: NDArray[Any]) -> None:
    """Whole or not at all. A .npy file has no bfloat16, so that is widened."""
    dtype = dtypes.FLOAT32 if result.dtype == dtypes.BFLOAT16 else result.dtype
    try:
        # A link is written through, and a device such as /dev/null is never replaced.
        real = Path(os.path.realpath(target))
        real.parent.mkdir(parents=True, exist_ok=True)
        is_special = real.exists() and not real.is_file()
        partial = real if is_special else real.with_name(f".{uuid.uuid4().hex}.partial")
        try:
            with partial.open("wb") as file:
                np.save(file, np.ascontiguousarray(result, dtype))
            partial.replace(real)
        finally:
            if not is_special:
                partial.unlink(missing_ok=True)
    except OSError as error:
        raise dnnwrap.InputError(f"cannot write {target}: {error.strerror or error}.") from None
