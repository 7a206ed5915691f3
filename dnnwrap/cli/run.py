"""dnnwrap run"""

import os
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

import dnnwrap
from dnnwrap import runtime as runtimes
from dnnwrap.base import files, strict_yaml
from dnnwrap.base.settings import Settings, merged
from dnnwrap.cli import options, output
from dnnwrap.io import manifests, results
from dnnwrap.io.audio import channels
from dnnwrap.nn.model import Model
from dnnwrap.tools.corpus.jobs import Outcome
from dnnwrap.tools.corpus.listing import by_suffix
from dnnwrap.tools.corpus.run import BATCH

_SECONDS_BETWEEN_LINES = 10  # of progress, where stderr is not a terminal
_FAILURES_REPEATED = 20
_SUFFIXES = (".npy", ".npz", ".wav")


@options.with_settings
@options.with_model(default_weights=None)
def run(
    settings: dict[str, Any],
    load: options.Load,
    inputs: Annotated[
        list[Path],
        typer.Argument(
            metavar="INPUT...",
            help="Audio, one item's features as .npy, a folder, or a manifest or list.",
        ),
    ],
    out: Annotated[
        str,
        typer.Option("--out", "-o", help="A .npy, .npz or .wav file for one input, or a folder."),
    ],
    channel: Annotated[
        str | None,
        typer.Option(metavar="N", help="A channel, from 0, or average; by default, the model's."),
    ] = None,
    batch: Annotated[int, typer.Option(help="The most utterances in a batch.")] = BATCH,
    decoders: Annotated[
        int | None, typer.Option(help="Processes that decode audio. The default follows the cores.")
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Keep no result of an earlier run.")
    ] = False,
    dask: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Run on the Dask cluster there.")
    ] = None,
) -> None:
    """Run a model on audio or on features, and save each result."""
    is_corpus = len(inputs) > 1 or dask is not None or _is_list(inputs[0])
    is_folder = _is_folder(inputs[0], out, is_corpus)
    wanted = None
    if channel is not None:
        wanted = channels.parse("--channel", strict_yaml.value(channel, "--channel"))
    config = settings.pop("config")
    chosen = Settings.parse(settings if config is None else merged(config, settings))
    with runtimes.unopened(chosen) as runtime:  # with --dask, this machine needs no GPU
        place = runtime.device_description if dask is None else f"the Dask cluster at {dask}"
        model = load(runtime=runtime)
        is_random = model.origin.source == "random"
        source = "random weights" if is_random else f"weights from {model.origin.source}"
        source += "".join(f" and no {name}" for name in model.origin.left_out)
        output.note(f"{model.name} with {source}, in {model.dtype} on {place}")
        if not is_corpus:
            _run_one(model, inputs[0], _target(model, inputs[0], out, is_folder), wanted)
            return
        with _Display() as display:
            report = dnnwrap.run_corpus(
                model,
                inputs,
                Path(out),
                channel=wanted,
                batch=batch,
                decoders=decoders,
                overwrite=overwrite,
                dask=dask,
                progress=display.show,
            )
    total = report.written + report.kept + report.failed
    output.note(f"{total}/{total}: {report.written} written, {report.kept} kept from earlier runs.")
    if count := sum(report.passed_over.values()):
        files_were = "file was" if count == 1 else "files were"
        output.note(f"{count} {files_were} passed over: {by_suffix(report.passed_over)}.")
    if report.failed:
        output.note(f"{report.failed} of {total} inputs failed.")
        if total > _FAILURES_REPEATED:  # their errors have scrolled away
            for failure in report.failures[:_FAILURES_REPEATED]:
                output.note(f"  {failure.input}")
            if report.failed > _FAILURES_REPEATED:
                output.note("  and the others that are named above")
        raise typer.Exit(output.FAILED)


def _run_one(model: Model, source: Path, target: Path, channel: channels.Channel | None) -> None:
    result, spec = dnnwrap.run(model, source, channel=channel), model.interface.results[0]
    is_audio = spec.sample_rate and target.suffix.lower() == ".wav"
    parts = [results.as_wav(result, spec)] if is_audio else results.as_arrays(result)
    _save(target, parts)
    (output.note if _is_special(target) else output.result)(f"{target}: {results.shape(result)}")


class _Display(ExitStack):
    """Each result on stdout. On stderr each failure, and a bar or now and then a count."""

    def __init__(self) -> None:
        super().__init__()
        columns = (BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
        console = Console(stderr=True, soft_wrap=True)
        self._bar = Progress(
            *columns, console=console, transient=True, redirect_stdout=sys.stdout.isatty()
        )
        self._has_bar, self._last_line = sys.stderr.isatty(), time.monotonic()

    def show(self, outcome: Outcome, done: int, total: int) -> None:
        if outcome.status == "failed":
            output.note(f"error: {outcome.input}: {outcome.error}")
        elif outcome.status == "written":
            # A name that is not valid text must not end the run.
            name = os.fsencode(outcome.path or "").decode(errors="backslashreplace")
            output.result(f"{name}: {outcome.shape}")
        if self._has_bar:
            if not self._bar.task_ids:
                self.enter_context(self._bar).add_task("", total=total)
            self._bar.update(self._bar.task_ids[0], completed=done)
        elif time.monotonic() - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            output.note(f"{done}/{total}")


def _is_list(path: Path) -> bool:
    return os.path.isdir(path) or manifests.is_manifest(path)  # noqa: PTH112 (Path.is_dir can raise)


def _is_folder(first: Path, out: str, is_corpus: bool) -> bool:
    is_folder = is_corpus or not out or out.endswith(os.sep) or os.path.isdir(out)  # noqa: PTH112
    is_result = out.lower().endswith(_SUFFIXES)
    if is_folder and (os.path.isfile(out) or (is_result and not os.path.isdir(out))):  # noqa: PTH112, PTH113
        raise dnnwrap.InputError(
            "with several inputs, a folder, a manifest or --dask, -o must be a folder, not the "
            f"file {out}."
        )
    if not (is_folder or is_result or _is_special(Path(out))):
        absent = "" if os.path.lexists(first) else f"{first} does not exist. For one file, "
        raise dnnwrap.InputError(
            f"{absent}-o must name a .npy file (or .npz or .wav) or end in {os.sep}, not {out}."
        )
    return is_folder


def _target(model: Model, first: Path, out: str, is_folder: bool) -> Path:
    """The one input's file."""
    suffixes = results.suffixes(model.interface)
    target = Path(out, first.stem + suffixes[0]) if is_folder else Path(out)
    if not (target.name.lower().endswith(tuple(suffixes)) or _is_special(target)):
        why = "has several outputs" if ".npz" in suffixes else "has one output"
        why += " with no sample rate" * (suffixes == [".npy"] and out.lower().endswith(".wav"))
        raise dnnwrap.InputError(
            f"{model.name} {why}, so -o must name a {' or '.join(suffixes)} file, not {out}."
        )
    if os.path.realpath(target) == os.path.realpath(first):
        raise dnnwrap.InputError(f"{target} is an input, and would be overwritten. Change -o.")
    return target


def _is_special(path: Path) -> bool:
    """Whether it is a device or a pipe, which can be written but not replaced."""
    return os.path.exists(path) and not os.path.isfile(path)  # noqa: PTH110, PTH113


def _save(target: Path, parts: list[memoryview]) -> None:
    """Whole or not at all."""
    try:
        if _is_special(target):
            target.write_bytes(b"".join(parts))
        else:
            target.parent.mkdir(parents=True, exist_ok=True)
            files.write_whole(target.resolve(), *parts)
    except (OSError, RuntimeError) as error:  # the latter for a loop of links
        cause = getattr(error, "strerror", error)
        raise dnnwrap.InputError(f"cannot write {target}: {cause}.") from None
