"""The command line. Results go to stdout, and everything else to stderr."""

import io
import os
import sys
import warnings
from typing import Annotated

import typer

import dnnwrap
from dnnwrap.cli import audit, bench, doctor, explain, models, output, run, store, tune
from dnnwrap.io.faults import within_memory

app = typer.Typer(
    help="Fast inference of convolutional speech and audio networks on NVIDIA GPUs.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    run.run,
    audit.audit,
    explain.explain,
    bench.bench,
    tune.tune,
    store.store,
    models.models,
    doctor.doctor,
):
    app.command(short_help=command.__doc__)(command)  # or else the list would cut it off


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"dnnwrap {dnnwrap.__version__}")
        raise typer.Exit


@app.callback()
def _global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    for name in ("stdin", "stdout", "stderr"):
        if getattr(sys, name) is None:  # it was closed, and a file of ours must not take its number
            setattr(sys, name, os.fdopen(os.open(os.devnull, os.O_RDWR), "r+"))
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding.lower() != "utf-8":
        sys.stdout.reconfigure(errors="backslashreplace")  # a name that the locale cannot spell
    warnings.formatwarning = lambda message, *rest, **others: f"warning: {message}\n"
    try:
        with within_memory("the work"):
            app(prog_name="dnnwrap")
    except dnnwrap.Error as error:
        output.note(f"error: {error}")
        sys.exit(output.BAD_INPUT)
