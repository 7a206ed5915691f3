"""dnnwrap doctor"""

import typer

import dnnwrap
from dnnwrap.cli import options, output


def doctor(json: options.Json = False) -> None:
    """Check the driver, the GPU and the libraries, and say how to mend what is missing."""
    findings = dnnwrap.doctor()
    if json:
        output.as_json(findings)
    else:
        output.table(
            ("check", "status", "detail"), ((f.check, f.status, f.detail) for f in findings)
        )
    if any(finding.status == "failed" for finding in findings):
        raise typer.Exit(output.FAILED)
