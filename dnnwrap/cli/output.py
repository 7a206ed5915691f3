"""Printing. Nothing here reads markup, so a user's text stays text."""

import dataclasses
import json
import os
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table

from dnnwrap.base.errors import InputError

FAILED, BAD_INPUT = 1, 2  # exit statuses

_WIDTH_IN_A_PIPE = 400


def note(message: str) -> None:
    print(message, file=sys.stderr)


def result(line: str) -> None:
    try:
        print(line, flush=True)
    except BrokenPipeError:  # which Typer takes as a quiet end
        raise
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the exit fails too
        raise InputError(f"cannot write to stdout: {error.strerror}. Send it elsewhere.") from None


def table(headers: Sequence[str], rows: Iterable[Sequence[object]], numbers: int = 0) -> None:
    """The last `numbers` columns are aligned to the right."""
    columns = (
        Column(header, justify="right", no_wrap=True)
        if len(headers) - i <= numbers
        else Column(header, overflow="fold")
        for i, header in enumerate(headers)
    )
    grid = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        grid.add_row(*map(str, row))
    width = None if sys.stdout.isatty() else _WIDTH_IN_A_PIPE
    Console(markup=False, emoji=False, highlight=False, width=width).print(grid)


def as_json(report: Any) -> None:
    print(json.dumps(report, indent=2, default=dataclasses.asdict))


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.1f} us"
