"""The tables."""

from collections.abc import Mapping, Sequence

from benchmarks.contenders import OURS, PEERS
from benchmarks.lengths import Figure
from benchmarks.measuring import Row
from dnnwrap.cli import output


def comparisons(rows: Sequence[Row]) -> None:
    if not rows:
        return
    print("\nMicroseconds, and (times dnnwrap's)")
    names = [name for name in (OURS, *PEERS) if any(name in row.errors for row in rows)]
    cells = (
        (
            *(row.workload, row.precision, *(_cell(row, name) for name in names)),
            *(f"{row.errors[OURS]:.1e}", f"{row.arena_bytes / 2**20:.0f}"),
        )
        for row in rows
    )
    headings = ("workload", "precision", *names, "our error", "arena MiB")
    output.table(headings, cells, numbers=len(names) + 2)
    for row in rows:
        for name, failure in row.failures.items():
            print(f"FAILED {row.workload} {row.precision} {name}: {failure}")
        for name in row.inexact:
            error = f"{row.errors[name]:.1e}, over the tolerance of {row.tolerance:.1e}"
            print(f"{name} runs {row.workload} in {row.precision} with an error of {error}")
        for name, reason in row.unable.items():
            print(f"{name} cannot run {row.workload} in {row.precision}: {reason}")


def _cell(row: Row, name: str) -> str:
    times = row.microseconds
    if name in row.failures or name not in times:
        return "FAILED" if name in row.failures else "-"
    return f"{times[name]:.1f}" + ("" if name == OURS else f" ({times[name] / times[OURS]:.2f})")


def scenarios(figures: Mapping[str, Sequence[Figure]]) -> None:
    if not figures:
        return
    print()
    cells = (
        (name, measure, *("-" if value is None else f"{value:.4g}" for value in values))
        for name, some in figures.items()
        for measure, *values in some
    )
    output.table(("workload", "measure", OURS, "PyTorch"), cells, numbers=2)
