"""dnnwrap tune"""

from contextlib import ExitStack
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

import dnnwrap
from dnnwrap.base.samples import default_length
from dnnwrap.base.settings import format_size
from dnnwrap.cli import options, output
from dnnwrap.importers.loading import stand_ins


@options.with_search
@options.with_runtime
@options.with_model(default_weights="random")
def tune(
    runtime: dnnwrap.Runtime,
    load: options.Load,
    batch: Annotated[int, typer.Option(help="The largest batch.")] = 1,
    length: Annotated[
        int | None, typer.Option(help="The longest item. By default 3000, or 30 s of audio.")
    ] = None,
    sample_rate: options.SampleRate = None,
    json: options.Json = False,
) -> None:
    """Fill the tuning store for every size up to a batch and a length."""
    if runtime.settings.tune == "heuristic":
        raise dnnwrap.InputError("tune=heuristic times nothing, so there is nothing to save.")
    length = default_length(3000, sample_rate) if length is None else length
    models, given = [load(runtime=runtime)], load.keywords
    if given["weights"] == "random" and models[0].origin.left_out:
        # The checkpoint that will run may have the optional layers, and then has other plans.
        named = {key: given[key] for key in ("model", "dtype", "params", "trust_source")}
        models += stand_ins(**named, runtime=runtime)[:1]
    output.note(f"{models[0].name} in {models[0].dtype} on {runtime.device_description}")
    columns = ("planning", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    bar = Progress(*columns, console=Console(stderr=True))
    with ExitStack() as shown:

        def show(done: int, total: int) -> None:
            if not bar.task_ids:
                shown.enter_context(bar).add_task("")
            bar.update(bar.task_ids[0], completed=done, total=total)

        for model in models:
            options.at_rate(model, sample_rate).warmup(batch, length, progress=show)
    if runtime.store.failure:
        output.note(f"error: cannot save to {runtime.store.folder}: {runtime.store.failure}.")
        raise typer.Exit(output.FAILED)
    stats = runtime.stats()
    if runtime.settings.tune == "search" and stats.tunings:
        output.note(f"The trials are in {runtime.settings.search_log or runtime.store.logs[-1]}.")
    if json:
        output.as_json(stats)
    else:
        print(
            f"{stats.plans} plans in an arena of {format_size(stats.arena_bytes)}; "
            f"{stats.tunings} size classes were timed. The store is {runtime.store.folder}."
        )
