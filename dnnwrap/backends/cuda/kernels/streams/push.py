"""The host's side of push.cuh."""

from dataclasses import replace
from typing import NamedTuple

from dnnwrap.backends.cuda.kernels import args
from dnnwrap.ir import frontier
from dnnwrap.lowering.tasks import Problem, Task, only
from dnnwrap.ops.streams import GatherTaps


class _Frontier(NamedTuple):
    scale: int
    offset: int
    stride: args.Divisor
    times: int
    least_frames: int

    @classmethod
    def of(cls, final: frontier.Frontier) -> "_Frontier":
        rule = final.rule
        return cls(
            rule.scale, rule.offset, args.divisor(rule.stride), final.times, final.least_frames
        )


class Gather(NamedTuple):
    x: args.Pointer
    x_rows: int
    stride: args.Divisor
    spacing: args.Divisor
    dilation: int
    before: int
    x_final: _Frontier
    y_final: _Frontier
    history: int
    offset: int
    packing: args.Packing
    value: float

    @classmethod
    def of(cls, task: Task[GatherTaps], by_role: args.ByRole, least_stages: int = 1) -> "Gather":
        op, window = task.op, task.op.window
        return cls(
            x=args.pointer(by_role, "x"),
            x_rows=task.shape.rows,
            stride=args.divisor(window.stride),
            spacing=args.divisor(op.spacing),
            dilation=window.dilation,
            before=window.before,
            x_final=_Frontier.of(op.x_final),
            y_final=_Frontier.of(op.y_final),
            history=op.history,
            offset=op.offset,
            packing=args.packing(by_role, task, least_stages),
            value=float(op.value),
        )


def gathering(problem: Problem) -> Task[GatherTaps] | None:
    """The problem's one task, with the length rule that a `Gather` needs."""
    task = only(problem, GatherTaps)
    return task and replace(task, rule=task.op.whole)


def is_plain(task: Task[GatherTaps]) -> bool:
    """Whether it has one output for each row, in one dimension, and constant padding."""
    op = task.op
    return op.window.stride == op.spacing == task.shape.columns == 1 and op.mode == "zeros"
