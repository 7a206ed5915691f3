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
            *(_speed_up(row), f"{row.errors[OURS]:.1e}", _mebibytes(row.arena_bytes)),
        )
        for row in rows
    )
    headings = ("workload", "precision", *names, "speed-up", "our error", "arena MiB")
    output.table(headings, cells, numbers=len(names) + 3)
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


def _speed_up(row: Row) -> str:
    if row.speed_up is None or OURS in row.failures:
        return "-"
    return f"{row.speed_up:.2f} over {row.fastest_peer}"


def _mebibytes(nbytes: int | None) -> str:
    return "-" if nbytes is None else f"{nbytes / 2**20:.0f}"


def memory(rows: Sequence[Row]) -> None:
    names = [name for name in PEERS if any(name in row.peak_bytes for row in rows)]
    if not names:
        return
    print("\nMiB: our arena, and each compiled peer's peak in one call, which includes its result")
    cells = (
        (row.workload, *map(_mebibytes, (row.arena_bytes, *map(row.peak_bytes.get, names))))
        for row in rows
        if row.peak_bytes
    )
    output.table(("workload", OURS, *names), cells, numbers=len(names) + 1)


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
