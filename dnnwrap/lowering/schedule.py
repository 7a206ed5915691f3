"""The scheduler: a program's nodes for one signature, as tasks on buffers, with any copies."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from dnnwrap.base import dtypes
from dnnwrap.base.arrays import ArrayMeta
from dnnwrap.ir import broadcasting
from dnnwrap.ir.graph import Node, Stored, Value
from dnnwrap.ir.op import Op
from dnnwrap.ir.types import MemoryFormat, Shape, TensorSpec
from dnnwrap.lowering.program import Program, Signature
from dnnwrap.lowering.tasks import Task, table_spec
from dnnwrap.ops.elementwise import copy_between

_USABLE_AS_GIVEN = (MemoryFormat.DENSE, MemoryFormat.SEGMENTED)


@dataclass(frozen=True, eq=False)
class Buffer:
    """A tensor's memory: the caller's, a weight's, or else the arena's."""

    spec: TensorSpec
    caller_slot: int | None = None
    stored: Stored | None = None
    meta: ArrayMeta | None = None  # of the caller's array, where the signature has it
    overlaps_input: bool = False  # of the caller's `out`
    parent: "Buffer | None" = None  # whose memory a view lies in, and which is no view itself
    offset: int = 0  # in that, in bytes

    @property
    def root(self) -> "Buffer":
        return self.parent or self

    def view(self, spec: TensorSpec, offset: int) -> "Buffer":
        return Buffer(spec, parent=self.root, offset=self.offset + offset)

    @property
    def in_arena(self) -> bool:
        return self.root.caller_slot is None and self.root.stored is None


@dataclass(frozen=True, eq=False)
class ScheduleItem:
    layer: str
    task: Task[Any]
    buffers: Mapping[str, Buffer]  # by role
    labels: tuple[str, ...] = ()
    epilogue_labels: tuple[str, ...] = ()


def with_pitches(task: Task[Any], buffers: Mapping[str, Buffer]) -> Task[Any]:
    pitches = tuple(sorted((role, b.spec.pitch) for role, b in buffers.items() if b.spec.pitch))
    return task if pitches == task.pitches else replace(task, pitches=pitches)


def schedule(program: Program, signature: Signature) -> list[ScheduleItem]:
    return _Scheduler(program, signature).items


class _Scheduler:
    def __init__(self, program: Program, signature: Signature) -> None:
        self.items: list[ScheduleItem] = []
        self._program, self._signature = program, signature
        self._x = signature.tensors[0].shape
        self._dense: dict[Value, Buffer] = {}
        # The caller's tensors that hold a value, or will. Only some ops take any strides.
        self._given: dict[Value, tuple[str, Buffer]] = {}
        packer = program.packer
        self._table = packer and Buffer(table_spec(self._x.rows // packer.stride))
        self._item_count = program.items_in(self._x)
        copied_out = self._place_callers_tensors()
        for node in program.graph.nodes:
            self._add_node(node)
        for value, name, target in copied_out:
            source, kept = self._dense[value], signature.kept_rows
            if kept:
                row = source.spec._replace(shape=source.spec.shape._replace(rows=1))
                source = source.view(source.spec, row.nbytes * kept.start)
            self._add_copy(name, "copy out", source, target)

    def _place_callers_tensors(self) -> list[tuple[Value, str, Buffer]]:
        """Returns the outputs that cannot be written where the caller wants them."""
        program, signature, graph = self._program, self._signature, self._program.graph
        strided = {y for node in graph.nodes if node.op.strided_dims for y in node.results.values()}
        copied_out = []
        for slot, value in enumerate((*graph.inputs, *graph.outputs)):
            spec, name = signature.tensors[slot], program.io[slot].name
            is_output = slot >= len(graph.inputs)
            overlaps = is_output and signature.output_aliases_input
            meta = signature.metas[slot] if signature.metas else None
            buffer = Buffer(spec, slot, meta=meta, overlaps_input=overlaps)
            is_usable = spec.format in _USABLE_AS_GIVEN and spec.dtype == value.type.dtype
            if is_output and (
                overlaps or signature.kept_rows or not (is_usable or value in strided)
            ):
                copied_out.append((value, name, buffer))
                continue
            self._given[value] = name, buffer
            if is_usable:
                self._dense[value] = buffer
        return copied_out

    def _add_node(self, node: Node) -> None:
        op, packer, x = node.op, self._program.packer, node.x.type
        # x goes last, so that its copy lies next to the task that reads it and may fuse with it.
        values = sorted((*node.operands.items(), *node.results.items()), key=lambda v: v[0] == "x")
        buffers = {role: self._buffer(value, bool(op.strided_dims)) for role, value in values}
        is_ragged = packer is not None and x.is_ragged
        alignment = packer.alignment(x) if packer and is_ragged else int(x.is_per_item)
        reads_table = op.reads_table and (is_ragged or MemoryFormat.SEGMENTED in _formats(buffers))
        task = Task(
            _with_strides(op, buffers),
            self._program.shape_of(x, self._x),
            x.dtype,
            node.epilogue,
            alignment if reads_table else 0,
            x.rule if is_ragged and op.reads_lengths else None,
            self._item_count if reads_table and any(v.type.is_per_item for _, v in values) else 0,
        )
        task = with_pitches(task, buffers)
        buffers |= {role: Buffer(task.operands[role]) for role in op.scratch}
        if self._table and task.alignment:
            buffers["table"] = Buffer(self._table.spec) if op.has_own_table else self._table
        if words := self._program.scalar_words:
            spec = TensorSpec(Shape(1, 1, 1, words), dtypes.INT64)
            buffers["scalars"] = Buffer(spec, len(self._program.io))
        self.items.append(
            ScheduleItem(node.layer, task, buffers, node.labels, node.epilogue_labels)
        )

    def _buffer(self, value: Value, takes_any_strides: bool) -> Buffer:
        given = self._given.get(value)
        if given and takes_any_strides:
            return given[1]
        if value not in self._dense:
            spec = TensorSpec(self._program.shape_of(value.type, self._x), value.type.dtype)
            if view := self._program.graph.views.get(value):
                parent = self._buffer(view.parent, False)
                pitch = (parent.spec.pitch or parent.spec.shape.channels) * view.is_slice
                offset = view.offset * spec.dtype.itemsize
                self._dense[value] = parent.view(spec._replace(pitch=pitch), offset)
                return self._dense[value]
            self._dense[value] = Buffer(spec, stored=value if isinstance(value, Stored) else None)
            if given:
                self._add_copy(given[0], "copy in", given[1], self._dense[value])
        return self._dense[value]

    def _add_copy(self, layer: str, label: str, x: Buffer, y: Buffer) -> None:
        buffers = {"x": x, "y": y}
        op = copy_between(x.spec, y.spec, y.meta[0] if y.meta else None)
        task = Task(_with_strides(op, buffers), y.spec.shape, x.spec.dtype)
        self.items.append(ScheduleItem(layer, task, buffers, (label,)))


def _formats(buffers: Mapping[str, Buffer]) -> list[MemoryFormat]:
    return [each.spec.format for each in buffers.values()]


def _with_strides(op: Op, buffers: Mapping[str, Buffer]) -> Op:
    if not op.strided_dims:
        return op
    tensors = zip(
        (buffers[role] for role in (*op.inputs, *op.outputs)), op.strided_dims, strict=True
    )
    return op.with_strides(
        [
            buffer.meta or (dims, broadcasting.channels_last(dims), buffer.spec.dtype, True)
            for buffer, dims in tensors
        ]
    )
