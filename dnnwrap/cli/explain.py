"""dnnwrap explain"""

from collections.abc import Iterator
from itertools import chain, starmap
from typing import Annotated

import typer

import dnnwrap
from dnnwrap.base.samples import default_length
from dnnwrap.base.settings import format_size
from dnnwrap.cli import options, output
from dnnwrap.tuning.reports import Ceilings, StepReport


@options.with_runtime
@options.with_model(default_weights="random")
def explain(
    runtime: dnnwrap.Runtime,
    load: options.Load,
    batch: Annotated[int, typer.Option(help="Items in the batch.")] = 1,
    length: Annotated[
        int | None,
        typer.Option(help="Each item's frames or samples. By default 1000, or 10 s of audio."),
    ] = None,
    width: options.Width = None,
    sample_rate: options.SampleRate = None,
    json: options.Json = False,
) -> None:
    """Show each step of a plan: what was fused, its engine, and its time beside its roofline."""
    loaded = options.at_rate(load(runtime=runtime), sample_rate)
    if length is None:
        length = loaded.interface.source.height or default_length(1000, sample_rate)
    report = dnnwrap.explain(loaded, batch, length, width=width)
    if json:
        output.as_json(report)
        return
    # Two tables, because an engine's name alone can take half of a terminal's width.
    headers = ("step", "layer", "fused", "workspace", "time", "floor", "x floor")
    output.table(headers, starmap(_times, enumerate(report.steps, start=1)), numbers=4)
    print()
    rows = chain.from_iterable(starmap(_engines, enumerate(report.steps, start=1)))
    output.table(("step", "provider", "engine", "when tuned"), rows, numbers=1)
    if report.rounds > 1:
        print(f"\nThe work is split into {report.rounds} rounds, of which this is one.")
    print(
        f"\nA call takes {output.duration(report.seconds)} on {report.device}, "
        f"in an arena of {format_size(report.arena_bytes)}."
    )
    if report.lookahead is not None:
        unit = "samples" if loaded.interface.source.axes == "NH" else "frames"
        print(f"In a stream, its look-ahead is {report.lookahead} {unit}.")
    if report.ceilings:
        print(f"The floors assume {_rates(report.ceilings)}, as measured there.")


def _times(number: int, step: StepReport) -> tuple[object, ...]:
    floor = step.floor_seconds
    return (
        *(number, step.layer, " + ".join(step.fused), format_size(step.workspace_bytes)),
        output.duration(step.seconds),
        *((output.duration(floor), f"{step.seconds / floor:.2f}") if floor else ("-", "-")),
    )


def _engines(number: int, step: StepReport) -> Iterator[tuple[object, ...]]:
    yield number, step.provider, step.engine, "winner"
    for each in step.runners_up:
        yield "", each.provider, each.engine, f"{each.times_slower:.2f}x"


def _rates(ceilings: Ceilings) -> str:
    rates = (
        (ceilings.multiply_adds_per_second, "G multiply-adds/s"),
        (ceilings.bytes_per_second, "GB/s"),
    )
    return " and ".join(f"{rate / 1e9:,.1f} {unit}" for rate, unit in rates if rate) or "nothing"
