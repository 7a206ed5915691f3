"""dnnwrap store"""

from typing import Annotated

import typer

import dnnwrap
from dnnwrap.base.settings import format_size
from dnnwrap.cli import options, output


def store(
    clear: Annotated[
        bool, typer.Option("--clear", help="Delete every entry, and the default search log.")
    ] = False,
    config: Annotated[
        str, typer.Option(help="A settings file that names a cache_dir.")
    ] = "default",
    cache_dir: Annotated[str | None, typer.Option(help="The folder that holds the store.")] = None,
    json: options.Json = False,
) -> None:
    """Show the tuning store, or clear it."""
    # With these, a runtime opens no device and no log.
    found = dnnwrap.Runtime.from_yaml(
        config, cache_dir=cache_dir, device="auto", arena_size=0, tune="measure"
    ).store
    output.note(
        f"Deleted {found.clear()} entries from {found.folder}" if clear else str(found.folder)
    )
    groups = found.contents()
    if json:
        output.as_json(groups)
    elif not clear:
        rows = ((each.kind, each.about, each.entries, format_size(each.bytes)) for each in groups)
        output.table(("kind", "for", "entries", "size"), rows, numbers=2)
