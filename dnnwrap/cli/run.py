"""dnnwrap run"""

import io
import os
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from numpy.typing import NDArray

import dnnwrap
from dnnwrap import dtypes, files
from dnnwrap.cli import options, output


@options.with_runtime
@options.with_model(default_weights=None)
def run(
    runtime: dnnwrap.Runtime,
    load: options.Load,
    inputs: Annotated[
        list[Path],
        typer.Argument(metavar="INPUT...", help="Audio, or one item's features as .npy."),
    ],
    out: Annotated[
        str, typer.Option("--out", "-o", help="A .npy file for one input, or else a folder.")
    ],
) -> None:
    """Run a model on audio or on features, and save each result as .npy."""
    targets = _targets(inputs, out)
    loaded = load(runtime=runtime)
    is_random = loaded.origin.source == "random"
    source = "random weights" if is_random else f"weights from {loaded.origin.source}"
    source += "".join(f" and no {name}" for name in loaded.origin.left_out)
    output.note(f"{loaded.name} with {source}, in {loaded.dtype} on {runtime.device_description}")

    failures = 0
    for path, target in zip(inputs, targets, strict=True):
        try:
            result = dnnwrap.run(loaded, path)
            _save(target, result)
        except dnnwrap.Error as error:
            if len(inputs) == 1:
                raise
            output.note(f"error: {error}")
            failures += 1
        else:
            (output.note if _is_special(target) else print)(f"{target}: {result.shape}")
    if failures:
        output.note(f"{failures} of {len(inputs)} inputs failed.")
        raise typer.Exit(output.FAILED)


def _targets(inputs: list[Path], out: str) -> list[Path]:
    is_folder = len(inputs) > 1 or not out or out.endswith(os.sep) or os.path.isdir(out)  # noqa: PTH112 (Path.is_dir can raise)
    if is_folder and (out.endswith(".npy") or os.path.isfile(out)):  # noqa: PTH113
        raise dnnwrap.InputError(f"with many inputs, -o must be a folder, not the file {out}.")
    if not is_folder and not out.endswith(".npy") and not _is_special(Path(out)):
        raise dnnwrap.InputError(f"-o must name a .npy file or end in {os.sep}, not {out}.")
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


def _is_special(path: Path) -> bool:
    """Whether it is a device or a pipe, which can be written but not replaced."""
    return os.path.exists(path) and not os.path.isfile(path)  # noqa: PTH110, PTH113


def _save(target: Path, result: NDArray[Any]) -> None:
    """Whole or not at all. A .npy file has no bfloat16, so that is widened."""
    dtype = dtypes.FLOAT32 if result.dtype == dtypes.BFLOAT16 else result.dtype
    content = io.BytesIO()
    np.save(content, np.ascontiguousarray(result, dtype))
    try:
        if _is_special(target):
            target.write_bytes(content.getbuffer())
        else:
            target.parent.mkdir(parents=True, exist_ok=True)
            files.write_whole(target.resolve(), content.getbuffer())
    except (OSError, RuntimeError) as error:  # the latter for a loop of links
        cause = getattr(error, "strerror", error)
        raise dnnwrap.InputError(f"cannot write {target}: {cause}.") from None
