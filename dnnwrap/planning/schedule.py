"""A program's steps for one signature, as tasks on buffers, with the moves that they need."""

from dataclasses import dataclass, replace

from dnnwrap.arrays import Dims, dense_strides
from dnnwrap.graph.fusion import Step
from dnnwrap.graph.graph import Constant, Value
from dnnwrap.graph.ops import AddPositions, Conv, Flatten, Normalize, Shape
from dnnwrap.graph.window import LengthRule
from dnnwrap.planning.program import Program, Signature
from dnnwrap.planning.tasks import (
    ITEM_TABLE,
    Access,
    ConvTask,
    Epilogue,
    GapTask,
    MoveTask,
    Spec,
    Task,
)


@dataclass(frozen=True, eq=False)
class Buffer:
    """A tensor's memory: the caller's, a weight's, or else the arena's."""

    spec: Spec
    caller_slot: int | None = None
    constant: Constant | None = None
    rule: LengthRule | None = None  # of a packed tensor
    overlaps_input: bool = False  # of the caller's `out`

    @property
    def in_arena(self) -> bool:
        return self.caller_slot is None and self.constant is None


@dataclass(frozen=True, eq=False)
class Entry:
    layer: str
    labels: tuple[str, ...]
    task: Task
    buffers: dict[str, Buffer]  # by role
    y_strides: Dims | None = None  # where the task writes y in another order than y is read in


def schedule(program: Program, signature: Signature) -> list[Entry]:
    return _Scheduler(program, signature).entries


class _Scheduler:
    def __init__(self, program: Program, signature: Signature) -> None:
        self.entries: list[Entry] = []
        self._program = program
        self._dtype = program.dtype
        self._packed = program.packer is not None
        self._rules = program.packer.rules if program.packer else {}
        self._shapes = program.graph.shapes(signature.inputs[0].shape)
        self._buffers: dict[Value, Buffer] = {}
        self._zero_gaps: set[Buffer] = set()
        self._item_table: Buffer | None = None

        # The moves at both ends do the elementwise work next to them as they go.
        steps = list(program.steps)
        first = steps.pop(0) if isinstance(steps[0].ops[0], Normalize) else None
        last = steps.pop() if steps and isinstance(steps[-1].ops[0], AddPositions) else None

        # The main input goes last, so that its move lies next to the step that reads it.
        for slot, value in reversed(list(enumerate(program.inputs))):
            self._shapes[value] = signature.inputs[slot].shape
            given = Buffer(signature.inputs[slot], caller_slot=slot)
            self._add_input(value, given, None if slot else first)

        y = program.graph.y
        result = Spec(self._shapes[y], self._dtype, signature.output)
        output = Buffer(result, len(program.inputs), overlaps_input=signature.output_aliases_input)
        is_direct = (
            not self._packed
            and signature.output is Access.DENSE
            and not output.overlaps_input
            and isinstance(program.steps[-1].ops[0], Conv)
        )
        if is_direct:
            self._buffers[y] = output
        for step in steps:
            self._add_step(step)
        if not is_direct:
            self._add_output(y, output, last)

    def _add_input(self, value: Value, given: Buffer, step: Step | None) -> None:
        spec = given.spec
        is_ready = spec.access is Access.DENSE and spec.dtype == self._dtype
        if is_ready and not self._packed and step is None:
            self._buffers[value] = given
            return
        staged = self._buffer(step.y if step else value)
        name = self._program.inputs[value].name
        self._add_move(name, ("pack" if self._packed else "copy in",), given, staged, step)
        self._zero_gaps.add(staged)

    def _add_output(self, y: Value, output: Buffer, step: Step | None) -> None:
        x = self._buffers[step.operands["x"] if step else y]
        self._add_move("output", ("unpack" if self._packed else "copy out",), x, output, step)

    def _add_move(
        self, layer: str, labels: tuple[str, ...], x: Buffer, y: Buffer, step: Step | None
    ) -> None:
        operands = step.operands if step else {}
        tables = {role: self._buffer(value) for role, value in operands.items() if role != "x"}
        task = MoveTask(
            x.spec.shape,
            self._dtype,
            x.spec.dtype,
            x.spec.access,
            y.spec.access,
            normalize="mean" in tables,
            positions="positions" in tables,
        )
        if step:
            layer, labels = step.layer, step.labels + labels
        self.entries.append(Entry(layer, labels, task, {"x": x, **tables, "y": y}))

    def _add_step(self, step: Step) -> None:
        x, y, op = self._buffer(step.operands["x"]), self._buffer(step.y), step.ops[0]
        if isinstance(op, Conv):
            if self._packed and op.rows.is_padded:
                self._clear_gaps(step.layer, x)
            buffers = {role: self._buffer(value) for role, value in step.operands.items()}
            epilogue = Epilogue("bias" in buffers, "residual" in buffers, step.activation)
            task = ConvTask(x.spec.shape, self._dtype, op, epilogue)
            self.entries.append(Entry(step.layer, step.labels, task, buffers | {"y": y}))
        elif isinstance(op, Flatten):
            move = MoveTask(x.spec.shape, self._dtype, self._dtype, target=Access.PLANAR)
            strides = dense_strides(x.spec.shape, order=(0, 1, 3, 2))
            self.entries.append(Entry(step.layer, step.labels, move, {"x": x, "y": y}, strides))
        else:
            self._add_move(step.layer, (), x, y, step)

    def _clear_gaps(self, layer: str, x: Buffer) -> None:
        if x in self._zero_gaps:
            return
        if self._item_table is None:
            self._item_table = Buffer(ITEM_TABLE)
            pack = self.entries[0]
            assert isinstance(pack.task, MoveTask)
            self.entries[0] = replace(
                pack,
                task=replace(pack.task, writes_items=True),
                buffers=pack.buffers | {"items": self._item_table},
            )
        assert x.rule is not None
        task = GapTask(x.spec.shape, self._dtype, x.rule)
        self.entries.append(Entry(layer, ("zero gaps",), task, {"items": self._item_table, "y": x}))
        self._zero_gaps.add(x)

    def _buffer(self, value: Value) -> Buffer:
        if value not in self._buffers:
            if isinstance(value, Constant):
                spec = Spec(Shape(*value.data.shape), value.data.dtype)
                self._buffers[value] = Buffer(spec, constant=value)
            else:
                spec = Spec(self._shapes[value], self._dtype)
                self._buffers[value] = Buffer(spec, rule=self._rules.get(value))
        return self._buffers[value]
