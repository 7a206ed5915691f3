"""An audit as a picture: memory against length, over the map of the worst size's arena."""

import io
import os
from itertools import groupby
from typing import TYPE_CHECKING, Any

from dnnwrap.base import files
from dnnwrap.base.errors import Error, InputError
from dnnwrap.base.settings import format_size, parse_path

if TYPE_CHECKING:
    from dnnwrap.tools.audit.report import Audit

_MIB = 1 << 20
_FORMATS = ("png", "svg", "pdf")
_MOST_BATCHES = 6
_MOST_NAMED_STEPS = 48
_TENSOR, _WORKSPACE = "#9ecae1", "#fdae6b"


def check_path(path: str | os.PathLike[str]) -> str:
    """The picture's format. Raises if it could not be drawn."""
    kind = parse_path("a plot's file", path).suffix.lower().removeprefix(".")
    if kind not in _FORMATS:
        raise InputError(f"a plot's file must end in .{', .'.join(_FORMATS)}, not {str(path)!r}.")
    try:
        import matplotlib  # noqa: F401
    except ImportError:
        raise Error("a plot needs matplotlib. Install it: pip install 'dnnwrap[plot]'.") from None
    return kind


def save(report: "Audit", path: str | os.PathLike[str]) -> None:
    kind, content = check_path(path), io.BytesIO()
    from matplotlib import rc_context

    with rc_context({"text.parse_math": False, "text.usetex": False}):  # names stay text
        draw(report).savefig(content, format=kind, dpi=110)
    try:
        files.write_whole(parse_path("a plot's file", path), content.getbuffer())
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}.") from None


def draw(report: "Audit") -> Any:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 10), layout="constrained")
    figure.suptitle(f"{report.model} in {report.dtype} on {report.device}")
    upper, lower = figure.subplots(2, 1)
    _draw_lengths(upper, report)
    _draw_arena(lower, report)
    return figure


def _draw_lengths(axes: Any, report: "Audit") -> None:
    by_batch = {batch: list(rows) for batch, rows in groupby(report.rows, lambda row: row.batch)}
    batches = list(by_batch)
    shown = {batches[i * (len(batches) - 1) // (_MOST_BATCHES - 1)] for i in range(_MOST_BATCHES)}
    expected = {}
    for number, batch in enumerate(sorted(shown | {report.worst.batch})):
        rows = by_batch[batch]
        lengths = [length for row in rows for length in (row.shortest, row.length)]
        marker = "o" if all(row.shortest == row.length for row in rows[:50]) else None
        for name, style in (("total", "-"), ("arena", ":")):
            sizes = [getattr(row, f"{name}_bytes") / _MIB for row in rows for _ in range(2)]
            label = f"batch {batch}, {name}"
            axes.plot(lengths, sizes, f"C{number}{style}", label=label, marker=marker, markersize=4)
        expected[number] = lengths, rows
    for number, (lengths, rows) in expected.items():
        if not all(row.exact for row in rows):
            sizes = [row.expected_arena_bytes / _MIB for row in rows for _ in range(2)]
            label = f"batch {rows[0].batch}, expected arena"
            axes.plot(lengths, sizes, f"C{number}-.", label=label, marker=".")
    if report.budget_bytes is not None:
        axes.axhline(report.budget_bytes / _MIB, color="black", linestyle="--", label="budget")
    exact = sum(row.exact for row in report.rows)
    kind = "exact" if exact == len(report.rows) else "upper bounds"
    kind += f", with {exact} of {len(report.rows)} rows exact" * (0 < exact < len(report.rows))
    axes.set(title=f"Memory against length ({kind})", xlabel="length", ylabel="MiB", ylim=(0, None))
    axes.grid(alpha=0.3)
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize="small")


def _draw_arena(axes: Any, report: "Audit") -> None:
    from matplotlib.patches import Patch, Rectangle

    worst, count = report.worst, len(report.expected_steps)
    top = max([block.offset + block.bytes for block in report.expected_blocks] + [1]) / _MIB
    for block in report.expected_blocks:
        width, height = block.last_step - block.first_step + 0.9, block.bytes / _MIB
        x, y = block.first_step - 0.45, block.offset / _MIB
        color = _WORKSPACE if block.is_workspace else _TENSOR
        axes.add_patch(Rectangle((x, y), width, height, facecolor=color, edgecolor="0.2", lw=0.6))
        if height > top / 14 and width > count / 14:
            label = (
                f"{'workspace' if block.is_workspace else block.name}\n{format_size(block.bytes)}"
            )
            axes.text(x + width / 2, y + height / 2, label, ha="center", va="center", fontsize=8)
    if count <= _MOST_NAMED_STEPS:
        names = [
            f"{number} {step.layer}" for number, step in enumerate(report.expected_steps, start=1)
        ]
        axes.set_xticks(range(1, count + 1), names, rotation=35, ha="right", fontsize=8)
    kind = "exact" if worst.exact else "expected"
    axes.set(
        title=f"The arena at batch {worst.batch}, length {worst.length} ({kind})",
        xlabel="step",
        ylabel="offset, MiB",
        xlim=(0.4, count + 0.6),
        ylim=(0, top * 1.03),
    )
    kinds = [Patch(color=_TENSOR, label="tensor"), Patch(color=_WORKSPACE, label="workspace")]
    axes.legend(handles=kinds, loc="upper left", bbox_to_anchor=(1, 1), fontsize="small")
