"""dnnwrap doctor"""

from typing import Annotated

import typer

import dnnwrap
from dnnwrap.cli import options, output


def doctor(
    save_profile: Annotated[
        str | None, typer.Option(metavar="FILE", help="Describe the GPU for an audit elsewhere.")
    ] = None,
    device: Annotated[
        str | None, typer.Option(help="What to save a profile of: cuda, cuda:N or cpu.")
    ] = None,
    config: Annotated[
        str | None, typer.Option(help="A settings file that names its device or cache_dir.")
    ] = None,
    cache_dir: Annotated[
        str | None, typer.Option(help="The tuning store whose choices go into the profile.")
    ] = None,
    json: options.Json = False,
) -> None:
    """Check the driver, the GPU and the libraries, and say how to mend what is missing."""
    if save_profile is not None:
        dnnwrap.save_profile(save_profile, device=device, config=config, cache_dir=cache_dir)
        output.note(f"Saved the profile as {save_profile}")
    elif (device, config, cache_dir) != (None, None, None):
        raise dnnwrap.InputError("--device, --config and --cache-dir go with --save-profile.")
    findings = dnnwrap.doctor()
    if json:
        output.as_json(findings)
    else:
        output.table(
            ("check", "status", "detail"), ((f.check, f.status, f.detail) for f in findings)
        )
    if any(finding.status == "failed" for finding in findings):
        raise typer.Exit(output.FAILED)
