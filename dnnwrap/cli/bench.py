"""dnnwrap bench"""

from itertools import product
from typing import Annotated

import typer

import dnnwrap
from dnnwrap.base.samples import default_length
from dnnwrap.base.settings import format_size
from dnnwrap.cli import options, output


@options.with_runtime
@options.with_model(default_weights="random")
def bench(
    runtime: dnnwrap.Runtime,
    load: options.Load,
    batch: Annotated[str, typer.Option(help="Batch sizes, such as 1,32.")] = "1",
    length: Annotated[
        str | None,
        typer.Option(help="Lengths, such as 200,1000. By default 1000, or 10 s of audio."),
    ] = None,
    width: options.Width = None,
    sample_rate: options.SampleRate = None,
    repeats: Annotated[int, typer.Option(help="Timed calls at each size.")] = 30,
    json: options.Json = False,
) -> None:
    """Time a model's warm calls at each batch size and length."""
    loaded = options.at_rate(load(runtime=runtime), sample_rate)
    if length is None:
        length = str(loaded.interface.source.height or default_length(1000, sample_rate))
    sizes = list(product(_integers("--batch", batch), _integers("--length", length)))
    output.note(f"{loaded.name} in {loaded.dtype} on {runtime.device_description}")
    results = [dnnwrap.bench(loaded, *size, width=width, repeats=repeats) for size in sizes]
    if json:
        output.as_json(results)
        return
    rows = (
        (
            each.batch,
            each.length,
            output.duration(each.seconds),
            f"{each.frames_per_second:,.0f}",
            output.duration(each.planning_seconds),
            format_size(each.arena_bytes),
        )
        for each in results
    )
    output.table(("batch", "length", "call", "frames/s", "planning", "arena"), rows, numbers=6)


def _integers(flag: str, text: str) -> list[int]:
    try:
        return [int(part) for part in text.split(",")]
    except ValueError:
        raise dnnwrap.InputError(f"{flag} must be integers such as 1,32, not {text!r}.") from None
