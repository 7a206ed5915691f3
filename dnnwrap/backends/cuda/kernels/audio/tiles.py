"""One launch for an audio op, the packing before it, and the cast, halo or unpacking after it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Generic, NamedTuple, TypeVar

from dnnwrap.backends.cuda.kernels import args
from dnnwrap.backends.cuda.kernels.family import Pass
from dnnwrap.backends.cuda.kernels.ragged import upload
from dnnwrap.ir.op import Op
from dnnwrap.lowering.protocols import Launch, TensorArgs
from dnnwrap.lowering.tasks import Problem, Task
from dnnwrap.ops.movement import Copy, FillHalo, Pack, Unpack
from dnnwrap.ops.reductions import Reduction

Kind = TypeVar("Kind", bound=Op)


class Tiles(NamedTuple):
    x: args.Pointer
    y: args.Pointer
    table: args.Pointer
    x_rule: Annotated[Sequence[args.Stage], "RULE_STAGES"]
    y_rule: args.Stage
    x_alignment: int
    y_alignment: int
    y_rows: int
    mean: args.Pointer
    scale: args.Pointer


@dataclass(frozen=True)
class Chain(Generic[Kind]):
    problem: Problem
    task: Task[Kind]
    packs: bool
    copy: int | None  # its place in the problem
    unpacks: bool

    @property
    def width(self) -> int:
        _, _, columns, channels = self.task.shape if self._pools else self.task.y.shape
        return columns * channels

    @property
    def vector(self) -> int:
        return args.widest_vector(self.width, self.task.dtype)

    def passes(
        self,
        source: Path,
        function: str,
        layout: Callable[..., args.Struct],
        macros: args.Macros,
        roles: Sequence[str] = (),
        shared_bytes: int = 0,
        blocks: int = 0,
    ) -> list[Pass]:
        """Of a kernel with the macros TILE and THREADS. Its struct has `Tiles` and these roles."""
        task, copy, at = self.task, self.copy, int(self.packs)
        tile, threads = macros["TILE"], macros["THREADS"]
        assert isinstance(tile, int) and isinstance(threads, int) and isinstance(layout, type)
        rule, rows = task.op.rules()[0], (task.shape if self._pools else task.y.shape).rows
        blocks = blocks or args.ceil_div(rows, tile) + task.most_items
        macros = macros | args.packing_macros(task)
        macros |= {"T": self.problem[-1].y.dtype.name, "WIDTH": self.width, "VECTOR": self.vector}
        macros |= {"PACKS": self.packs, "UNPACKS": self.unpacks}
        macros["NORMALIZE"] = copy is not None and self.problem[copy].op.normalize

        def bind(loaded: args.Loaded, tensors: TensorArgs) -> Launch:
            own, tables = tensors[at], {} if copy is None else tensors[copy]
            tiles = Tiles(
                x=0 if self.packs else args.pointer(own, "x"),
                y=0 if self.unpacks else args.pointer(tensors[-1], "y"),
                table=args.pointer(own, "table"),
                x_rule=args.packing(own, task).rule,
                y_rule=args.Stage(rule.scale, rule.offset, args.divisor(rule.stride)),
                x_alignment=task.alignment,
                y_alignment=task.y_alignment,
                y_rows=rows,
                mean=args.pointer(tables, "mean"),
                scale=args.pointer(tables, "scale"),
            )
            fields = layout(tiles, *(args.pointer(own, role) for role in roles))
            given = tensors[0]["x"] if self.packs else tensors[-1]["y"] if self.unpacks else None
            slot = given.slot if given else None
            return args.launcher(loaded, blocks, threads, fields, slot, shared_bytes)

        kernel = args.kernel(source, function, layout, macros)
        return [*[upload.of("x")] * self.packs, Pass(kernel, bind)]

    @property
    def _pools(self) -> bool:
        """Its tiles are then those of x."""
        return isinstance(self.task.op, Reduction)


def chain(problem: Problem, kind: type[Kind]) -> Chain[Kind] | None:
    packs = len(problem) > 1 and problem[0].op == Pack()
    task, *rest = problem[packs:]
    if not isinstance(task.op, kind) or any(each.epilogue or each.pitches for each in problem):
        return None
    copy = None
    if (
        rest
        and isinstance(cast := rest[0].op, Copy)
        and cast == Copy(cast.dtype, normalize=cast.normalize)
    ):
        copy, rest = packs + 1, rest[1:]
    ending = [each.op for each in rest]
    unpacks = ending == [Unpack()] and rest[0].shape.columns == 1
    if not unpacks and ending not in ([], [FillHalo()]):
        return None
    return Chain(problem, task, packs, copy, unpacks)
