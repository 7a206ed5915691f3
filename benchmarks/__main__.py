"""python -m benchmarks"""

import argparse
import dataclasses
import json
import sys
from fnmatch import fnmatch
from pathlib import Path

import torch

import dnnwrap as dw
from benchmarks.contests import OURS, PEERS
from benchmarks.measuring import Row, measure
from benchmarks.workloads import LAYERS, PRECISIONS, WORKLOADS, BareLayer, Workload
from dnnwrap.cli import output


def main() -> int:
    names = [precision.name for precision in PRECISIONS]
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description="dnnwrap beside its peers."
    )
    parser.add_argument("workloads", nargs="*", default=["*"], help="such as wenet.b1 or 'layer.*'")
    parser.add_argument("--skip", nargs="+", default=[], choices=PEERS, help="peers to leave out")
    parser.add_argument("--precision", nargs="+", default=names, choices=names)
    parser.add_argument("--device", default="cuda", choices=("cuda", "cpu"))
    parser.add_argument("--json", type=Path, help="also save the figures and the errors here")
    options = parser.parse_args()

    known: list[Workload | BareLayer] = [*WORKLOADS, *LAYERS]
    chosen = [
        (workload, precision)
        for workload in known
        for precision in workload.precisions
        if any(fnmatch(workload.name, pattern) for pattern in options.workloads)
        and precision.name in options.precision
    ]
    if not chosen:
        parser.error(f"nothing matches. The workloads: {', '.join(each.name for each in known)}")
    try:
        where = dw.Runtime(options.device).device_description
    except dw.Error as error:
        parser.error(str(error))

    rows = []
    for workload, precision in chosen:
        rows.append(measure(workload, precision, options.device, options.skip))
        output.note(f"{workload.name} {precision.name}: {_rounded(rows[-1])}")
        if options.json:
            options.json.write_text(json.dumps(rows, indent=1, default=dataclasses.asdict))
    print(f"{where}, PyTorch {torch.__version__}. Microseconds, and (times dnnwrap's).")
    _show(rows)
    return int(any(row.failures for row in rows))


def _rounded(row: Row) -> dict[str, int]:
    return {name: round(time) for name, time in row.microseconds.items()}


def _show(rows: list[Row]) -> None:
    names = [n for n in (OURS, *PEERS) if any(n in row.errors for row in rows)]
    cells = (
        (
            row.workload,
            row.precision,
            *(_cell(row, n) for n in names),
            f"{row.errors.get(OURS, 0):.1e}",
        )
        for row in rows
    )
    output.table(("workload", "precision", *names, "our error"), cells, numbers=len(names) + 1)
    for row in rows:
        for name, failure in row.failures.items():
            print(f"FAILED {row.workload} {row.precision} {name}: {failure}")
        for name, reason in row.unable.items():
            print(f"{name} cannot run {row.workload} in {row.precision}: {reason}")


def _cell(row: Row, name: str) -> str:
    times = row.microseconds
    if name in row.failures or name not in times:
        return "FAILED" if name in row.failures else "-"
    ratio = f" ({times[name] / times[OURS]:.2f})" if name != OURS and OURS in times else ""
    return f"{times[name]:.1f}{ratio}"


sys.exit(main())
