"""A program's steps for one signature, as tasks on buffers, with the moves that they need."""

from collections.abc import Callable
from dataclasses import dataclass

from dnnwrap.base.arrays import Dims, dense_strides
from dnnwrap.base.dtypes import DType
from dnnwrap.ir.graph import Stored, Value, Variable
from dnnwrap.ir.ops import (
    Activation,
    Add,
    AddPositions,
    Bias,
    Conv,
    Flatten,
    GroupNorm,
    Normalize,
    PartialStats,
    Shape,
    Statistics,
)
from dnnwrap.lowering.packing import Packer
from dnnwrap.lowering.program import Program, Signature
from dnnwrap.lowering.tasks import (
    ConvTask,
    Epilogue,
    GapTask,
    GroupNormTask,
    MemoryFormat,
    MoveTask,
    OpTask,
    PackTask,
    StatisticsTask,
    TallyTask,
    Task,
    TensorSpec,
    UnpackTask,
    table_spec,
)
from dnnwrap.passes.fusion import Step


@dataclass(frozen=True, eq=False)
class Buffer:
    """A tensor's memory: the caller's, a weight's, or else the arena's."""

    spec: TensorSpec
    caller_slot: int | None = None
    stored: Stored | None = None
    overlaps_input: bool = False  # of the caller's `out`

    @property
    def in_arena(self) -> bool:
        return self.caller_slot is None and self.stored is None


@dataclass(frozen=True, eq=False)
class ScheduleItem:
    layer: str
    labels: tuple[str, ...]
    task: Task
    buffers: dict[str, Buffer]  # by role
    x_start: int = 0  # rows of x before the first that the task reads
    y_strides: Dims | None = None  # where the task writes y in another order than y is read in


def schedule(program: Program, signature: Signature) -> list[ScheduleItem]:
    return _ProgramScheduler(program, signature).entries


class Scheduler:
    def __init__(
        self,
        shapes: dict[Value, Shape],
        dtype_of: Callable[[Value], DType],
        packer: Packer | None = None,
    ) -> None:
        self.entries: list[ScheduleItem] = []
        self._shapes = shapes
        self._dtype_of = dtype_of
        self._packer = packer
        self._buffers: dict[Value, Buffer] = {}  # each is dense

    def add_copy(self, layer: str, label: str, x: Buffer, y: Buffer, x_start: int = 0) -> None:
        task = MoveTask(y.spec.shape, y.spec.dtype, x.spec.dtype, x.spec.format, y.spec.format)
        self.entries.append(ScheduleItem(layer, (label,), task, {"x": x, "y": y}, x_start))

    def add_step(self, step: Step, table: Buffer | None = None) -> None:
        values = {**step.operands, **step.other_results, "y": step.y}
        buffers = {role: self.buffer(value) for role, value in values.items()}
        task, y_strides = self._task(step), None
        if isinstance(step.ops[0], Flatten):
            y_strides = dense_strides(task.shape, order=(0, 1, 3, 2))
        if isinstance(task, GroupNormTask | TallyTask):
            buffers["moments"] = Buffer(task.operands()["moments"])
        if table and isinstance(task, ConvTask | GroupNormTask | TallyTask):
            buffers["table"] = table
        self.entries.append(
            ScheduleItem(step.layer, step.labels, task, buffers, y_strides=y_strides)
        )

    def _task(self, step: Step) -> Task:
        x, dtype, packer = step.operands["x"], self._dtype_of(step.y), self._packer
        shape = self._shapes[x]
        epilogue = Epilogue("bias" in step.operands, "residual" in step.operands, step.activation)
        match op := step.ops[0]:
            case Conv():
                unit = packer.spacing(step.y)[1] if packer else 0
                return ConvTask(shape, self._dtype_of(x), op, epilogue, unit)
            case Flatten():
                return MoveTask(shape, dtype, dtype, target=MemoryFormat.PLANAR)
            case Normalize():
                return MoveTask(shape, dtype, dtype, normalize=True)
            case Bias() | Add() | Activation():
                return MoveTask(shape, dtype, dtype, epilogue=epilogue)
            case GroupNorm():
                rule, unit = packer.spacing(x) if packer else (None, 0)
                return GroupNormTask(shape, dtype, op, epilogue, rule, unit)
            case Statistics():
                return StatisticsTask(shape, self._dtype_of(x))
            case PartialStats():
                return TallyTask(shape, dtype, op)
        return OpTask(shape, dtype, op, epilogue)

    def buffer(self, value: Value) -> Buffer:
        if value not in self._buffers:
            if isinstance(value, Stored):
                spec = TensorSpec(Shape(*value.data.shape), value.data.dtype)
                self._buffers[value] = Buffer(spec, stored=value)
            else:
                spec = TensorSpec(self._shapes[value], self._dtype_of(value))
                self._buffers[value] = Buffer(spec)
        return self._buffers[value]


class _ProgramScheduler(Scheduler):
    def __init__(self, program: Program, signature: Signature) -> None:
        shapes = program.graph.shapes(signature.inputs[0].shape)
        super().__init__(shapes, program.dtype_of, program.packer)
        self._program = program
        self._dtype = program.dtype
        if program.packer:
            self._add_packed(program.packer, signature.inputs[0])
        else:
            self._add_bare(signature)

    def _add_packed(self, packer: Packer, source: TensorSpec) -> None:
        # Packing and unpacking do the elementwise work next to them as they go.
        graph, steps = self._program.graph, list(self._program.steps)
        has_one_reader = not any(graph.x in step.operands.values() for step in steps[1:])
        first = steps.pop(0) if has_one_reader and isinstance(steps[0].ops[0], Normalize) else None
        last = steps.pop() if steps and isinstance(steps[-1].ops[0], AddPositions) else None
        table = Buffer(table_spec(source.shape.rows // packer.stride))

        packed = first.y if first else graph.x
        pack = PackTask(source.shape, self._dtype, packer.stride, normalize=bool(first))
        ends = {"x": Buffer(source, caller_slot=0), "table": table, "y": self.buffer(packed)}
        self._add_end("input", "pack", pack, ends, first)

        in_gaps = {packed: 0.0}
        for step in steps:
            x, op = step.operands["x"], step.ops[0]
            if op.windows()[0].is_padded and in_gaps.get(x) != op.padding_value:
                in_gaps[x] = op.padding_value
                gaps = GapTask(self._shapes[x], self._dtype, *packer.spacing(x), in_gaps[x])
                buffers = {"table": table, "y": self.buffer(x)}
                self.entries.append(ScheduleItem(step.layer, ("fill gaps",), gaps, buffers))
            self.add_step(step, table)
        if isinstance(graph.y, Variable):
            return

        result = self.buffer(last.operands["x"] if last else graph.y)
        unpack = UnpackTask(result.spec.shape, self._dtype, positions=bool(last))
        ends = {"x": result, "table": table, "y": Buffer(result.spec, caller_slot=1)}
        self._add_end("output", "unpack", unpack, ends, last)

    def _add_end(
        self, layer: str, label: str, task: Task, buffers: dict[str, Buffer], step: Step | None
    ) -> None:
        if step is None:
            self.entries.append(ScheduleItem(layer, (label,), task, buffers))
        else:
            tables = {
                role: self.buffer(each) for role, each in step.operands.items() if role != "x"
            }
            self.entries.append(
                ScheduleItem(step.layer, (*step.labels, label), task, buffers | tables)
            )

    def _add_bare(self, signature: Signature) -> None:
        program, kept = self._program, signature.kept_rows
        # The main input goes last, so that its move lies next to the step that reads it.
        for slot, (value, port) in reversed(list(enumerate(program.inputs.items()))):
            given = Buffer(signature.inputs[slot], caller_slot=slot)
            self._shapes[value] = given.spec.shape
            if given.spec.format is MemoryFormat.DENSE and given.spec.dtype == program.dtype_of(
                value
            ):
                self._buffers[value] = given
            else:
                self.add_copy(port.name, "copy in", given, self.buffer(value))

        y = program.graph.y
        shape = self._shapes[y]._replace(rows=len(kept)) if kept else self._shapes[y]
        result = TensorSpec(shape, self._dtype, signature.output)
        output = Buffer(result, len(program.inputs), overlaps_input=signature.output_aliases_input)
        is_direct = (
            signature.output is MemoryFormat.DENSE and not output.overlaps_input and not kept
        )
        if is_direct:
            self._buffers[y] = output
        for step in program.steps:
            self.add_step(step)
        if not is_direct:
            self.add_copy("output", "copy out", self._buffers[y], output, kept.start if kept else 0)
