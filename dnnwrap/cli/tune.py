"""dnnwrap tune"""

from typing import Annotated

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

import dnnwrap
from dnnwrap.cli import options, output
from dnnwrap.settings import format_size


@options.with_runtime
def tune(
    runtime: dnnwrap.Runtime,
    model: options.ModelName,
    batch: Annotated[int, typer.Option(help="The largest batch.")] = 1,
    length: Annotated[int, typer.Option(help="The longest item, in frames.")] = 3000,
    weights: options.Weights = "random",
    prefix: options.Prefix = None,
    dtype: options.DType = "float32",
    json: options.Json = False,
) -> None:
    """Fill the tuning store for every size up to a batch and a length."""
    loaded = dnnwrap.load(model, weights, dtype, runtime, prefix=prefix)
    output.note(f"{loaded.name} in {loaded.dtype} on {runtime.device_description}")
    columns = ("planning", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    with Progress(*columns, console=Console(stderr=True)) as bar:
        task = bar.add_task("", total=None)
        loaded.warmup(
            batch,
            length,
            progress=lambda done, total: bar.update(task, completed=done, total=total),
        )
    stats = runtime.stats()
    if json:
        output.as_json(stats)
    else:
        print(
            f"{stats.plans} plans in an arena of {format_size(stats.arena_bytes)}; "
            f"{stats.tunings} size classes were timed. The store is {runtime.store.folder}."
        )
