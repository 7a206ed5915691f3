"""dnnwrap explain"""

from typing import Annotated

import typer

import dnnwrap
from dnnwrap.cli import options, output
from dnnwrap.settings import format_size


@options.with_runtime
@options.with_model(default_weights="random")
def explain(
    runtime: dnnwrap.Runtime,
    load: options.Load,
    batch: Annotated[int, typer.Option(help="Items in the batch.")] = 1,
    length: Annotated[int, typer.Option(help="Frames in each item.")] = 1000,
    width: options.Width = None,
    json: options.Json = False,
) -> None:
    """Show each step of a plan: what was fused, provider, engine, workspace and time."""
    loaded = load(runtime=runtime)
    report = dnnwrap.explain(loaded, batch, length, width=width)
    if json:
        output.as_json(report)
        return
    rows = (
        (
            step.layer,
            " + ".join(step.fused),
            step.provider,
            step.engine,
            format_size(step.workspace_bytes),
            output.duration(step.seconds),
        )
        for step in report.steps
    )
    output.table(("layer", "fused", "provider", "engine", "workspace", "time"), rows, numbers=2)
    if report.rounds > 1:
        print(f"\nThe work is split into {report.rounds} rounds, of which this is one.")
    print(
        f"\nA call takes {output.duration(report.seconds)} on {report.device}, "
        f"in an arena of {format_size(report.arena_bytes)}."
    )
