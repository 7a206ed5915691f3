"""dnnwrap audit"""

from dataclasses import astuple
from itertools import groupby
from operator import attrgetter
from typing import Annotated, Any

import typer

import dnnwrap
from dnnwrap.base.settings import format_size
from dnnwrap.cli import options, output
from dnnwrap.tools.audit.plot import check_path
from dnnwrap.tools.audit.report import Audit, Excess, Fit, Row, Step

_MOST_ROWS = 48  # past which a table keeps each batch's worst


@options.with_settings
@options.with_model(default_weights=None)
def audit(
    settings: dict[str, Any],
    load: options.Load,
    batch: Annotated[str, typer.Option(help="Batch sizes, such as 1,32 or 1:64.")] = "1",
    length: Annotated[
        str | None,
        typer.Option(
            help="Lengths, such as 200,1000 or 100:3000. By default 1000, or 10 s of audio."
        ),
    ] = None,
    width: options.Width = None,
    sample_rate: options.SampleRate = None,
    streams: Annotated[
        int | None,
        typer.Option(help="Also size a pool of so many streams, with chunks of --length."),
    ] = None,
    profile: Annotated[
        str | None, typer.Option(help="h100, cpu or a file. By default the GPU here, or else h100.")
    ] = None,
    budget: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Exit 1 if any size takes more in all.")
    ] = None,
    fit: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="Find each length's largest batch that fits unsplit."),
    ] = None,
    plot: Annotated[
        str | None, typer.Option(metavar="FILE", help="Draw it, as .png, .svg or .pdf.")
    ] = None,
    json: options.Json = False,
) -> None:
    """Show the memory that a model takes at each size. It needs no weights and no GPU."""
    if plot is not None:
        check_path(plot)
    named = {key: load.keywords[key] for key in ("model", "dtype", "params", "trust_source")}
    if any(load.keywords[key] is not None for key in ("inputs", "outputs", "time_axis")):
        named = {"model": load()}
    elif any(load.keywords[key] is not None for key in ("weights", "prefix", "cmvn")):
        weights = load.keywords["weights"]
        named = {"model": load(weights="random" if weights is None else weights)}
    named |= {"width": width, "streams": streams, "profile": profile, "budget": budget, "fit": fit}
    report = dnnwrap.audit(batch=batch, length=length, sample_rate=sample_rate, **named, **settings)
    if json:
        output.as_json(report)
    else:
        print(f"{report.model} in {report.dtype} on {report.device}\n")
        if fit is None or budget is not None:
            _show_sizes(report)
        if fit is not None:
            _show_fits(report)
        if pool := report.streams:
            state, arena, total = map(format_size, astuple(pool)[2:])
            print(
                f"\nA pool of {pool.capacity} streams keeps {state} of state. With chunks of up to "
                f"{pool.length}, its arena is at most {arena}, and all takes at most {total}."
            )
    for note in report.notes:
        output.note(note)
    if plot is not None:
        report.plot(plot)
    if report.budget_bytes is not None:
        output.note(_verdict(report.over, format_size(report.budget_bytes)))
        if not report.over and report.peak_bytes > report.budget_bytes:
            output.note(
                "warning: with smaller sizes too, as in padded batches and warmup, a process can "
                f"take up to {format_size(report.peak_bytes)}. Audit from --batch 1 and the "
                "shortest length to find them."
            )
    if report.over:
        raise typer.Exit(output.FAILED)


def _show_sizes(report: Audit) -> None:
    rows, worst = report.rows, report.worst
    if len(rows) > _MOST_ROWS:
        by_batch = groupby(rows, attrgetter("batch"))
        rows = [max(group, key=attrgetter("total_bytes")) for _, group in by_batch]
    sizes = ("weights", "in + out", "arena", "expected", "workspace", "tuning", "total")
    output.table(("batch", "length", *sizes, "split", "figures"), map(_row, rows), numbers=11)
    if len(rows) < len(report.rows):
        print(f"\nThese are the worst of each batch. --json has all {len(report.rows)} rows.")
    print(
        f"\nThe worst is batch {worst.batch} at length {worst.length}, with "
        f"{_qualified(worst.total_bytes, worst.exact)} in all. "
        f"{'Its steps' if worst.exact else 'The steps and engines that could take the most'}:\n"
    )
    headers = ("step", "layer", "fused", "provider", "engine", "workspace", "uncapped", "live")
    steps = (_step(number, step) for number, step in enumerate(report.steps, start=1))
    output.table(headers, steps, numbers=3)
    print(
        f"\nWith arena_size={report.warm_arena_bytes} ({format_size(report.warm_arena_bytes)}), "
        "the arena never has to grow. A process that runs any sizes up to these takes at most "
        f"{format_size(report.peak_bytes)}."
    )
    if spill := max(row.spill_bytes for row in report.rows):
        print(f"The passes over the longest item keep {format_size(spill)} in the host's memory.")


def _row(row: Row) -> tuple[object, ...]:
    sizes = (
        *(row.weight_bytes, row.input_bytes + row.output_bytes, row.arena_bytes),
        *(row.expected_arena_bytes, row.workspace_bytes, row.tuning_bytes, row.total_bytes),
    )
    return (
        row.batch,
        row.length if row.shortest == row.length else f"{row.shortest}:{row.length}",
        *map(format_size, sizes),
        row.split or "no",
        _mark(row.exact),
    )


def _step(number: int, step: Step) -> tuple[object, ...]:
    engine = step.engine or "any, up to the limit"
    return (
        *(number, step.layer, " + ".join(step.fused), step.provider or "any", engine),
        format_size(step.workspace_bytes),
        "unknown" if step.uncapped_bytes is None else format_size(step.uncapped_bytes),
        format_size(step.live_bytes),
    )


def _show_fits(report: Audit) -> None:
    headers = ("length", "largest batch", "total", "limited by", "figures")
    output.table(headers, map(_fit, report.fits), numbers=5)


def _fit(fit: Fit) -> tuple[object, ...]:
    limit = "splitting" if fit.limited_by == "split" else "memory"
    total = format_size(fit.total_bytes) + " for one" * (not fit.batch)
    return fit.length, fit.batch, total, limit, _mark(fit.exact)


def _verdict(over: Excess | None, budget: str) -> str:
    if over is None:
        return f"Every size is within the budget of {budget}."
    return (
        f"Over the budget of {budget}: batch {over.batch} at length {over.length} takes "
        f"{_qualified(over.total_bytes, over.exact)}, and passes it "
        f"{'while tuning' if over.while_tuning else 'at'} step {over.step}, layer {over.layer!r}."
    )


def _mark(is_exact: bool) -> str:
    return "exact" if is_exact else "upper bound"


def _qualified(nbytes: int, is_exact: bool) -> str:
    return f"{'' if is_exact else 'at most '}{format_size(nbytes)}"
