"""A program whose tensors have fixed sizes, with any number of inputs and outputs."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from dnnwrap.base import dtypes
from dnnwrap.base.arrays import ArrayMeta, Dims
from dnnwrap.base.dtypes import DType
from dnnwrap.ir.function import COPY
from dnnwrap.ir.graph import Node, Value
from dnnwrap.ir.ops import Map, Statistics, numbered
from dnnwrap.lowering import maps
from dnnwrap.lowering.program import Call, IOSpec, Plannable, Signature
from dnnwrap.lowering.schedule import Buffer, ScheduleItem, Scheduler
from dnnwrap.lowering.tasks import MemoryFormat, TensorSpec
from dnnwrap.passes.fusion import Step, fuse

PORTS = [IOSpec("", axes, ()) for axes in ("", "C", "NC", "NCH", "NCHW")]  # by rank
_MOVED = (*dtypes.COMPUTED, dtypes.INT8, dtypes.INT32)  # what a move can copy


class Fact(NamedTuple):
    name: str
    dims: Dims
    dtype: DType


class FixedProgram(Plannable):
    def __init__(
        self,
        nodes: Sequence[Node],
        facts: Mapping[Value, Fact],
        inputs: Sequence[Value],
        outputs: Sequence[Value],
    ) -> None:
        """An output is a node's result, and is listed once."""
        super().__init__("the graph", "a graph")
        self.steps = fuse(_statistics_early(nodes), kept=outputs)
        self.facts = facts
        self.inputs, self.outputs = inputs, outputs

    def call(self, metas: Sequence[ArrayMeta], aliased: bool) -> Call:
        """For the inputs and then the outputs. `aliased` says that an output overlaps an input."""
        plain = tuple(
            (tuple(dims), tuple(s * (n > 1) for n, s in zip(dims, strides, strict=True)), *rest)
            for dims, strides, *rest in metas
        )
        operands = tuple(
            (PORTS[len(dims)].shape_from(dims), PORTS[len(dims)].strides_from(strides))
            for dims, strides, *_ in metas
        )
        return Call(Signature(self.token, (), output_aliases_input=aliased, metas=plain), operands)  # type: ignore[arg-type]

    def schedule(self, signature: Signature) -> list[ScheduleItem]:
        return _FixedScheduler(self, signature).entries


def _statistics_early(nodes: Sequence[Node]) -> list[Node]:
    """Each right after the node that it sums, with which it may then be fused."""
    places = {node.y: index for index, node in enumerate(nodes)}

    def place(node: Node) -> float:
        own = places[node.y]
        return places.get(node.operands["x"], own) + 0.5 if node.op == Statistics() else own

    return sorted(nodes, key=place)


class _FixedScheduler(Scheduler):
    def __init__(self, program: FixedProgram, signature: Signature) -> None:
        facts = self._facts = program.facts
        shapes = {value: PORTS[len(dims)].shape_from(dims) for value, (_, dims, _) in facts.items()}
        super().__init__(shapes, lambda value: facts[value].dtype)
        # The caller's tensors that hold a value, or will. Only a map can use those of any strides.
        self._given: dict[Value, tuple[Buffer, ArrayMeta]] = {}
        mapped = {value for step in program.steps for value in _mapped(step)}
        copied = {}
        for slot, value in enumerate((*program.inputs, *program.outputs)):
            meta, is_output = signature.metas[slot], slot >= len(program.inputs)
            format = MemoryFormat.of(
                shapes[value], PORTS[len(meta[0])].strides_from(meta[1]), meta[3]
            )
            overlaps = is_output and signature.output_aliases_input
            buffer = Buffer(
                TensorSpec(shapes[value], meta[2], format), slot, overlaps_input=overlaps
            )
            if overlaps or (is_output and format is not MemoryFormat.DENSE and value not in mapped):
                copied[value] = buffer, meta
                continue
            self._given[value] = buffer, meta
            if format is MemoryFormat.DENSE:
                self._buffers[value] = buffer

        for step in program.steps:
            if isinstance(op := step.ops[0], Map):
                self._add_map(step, op)
                continue
            # x goes last, so that its move lies next to the step that reads it.
            for _, value in sorted(step.operands.items(), key=lambda operand: operand[0] == "x"):
                if value not in self._buffers:
                    given, name = self._given[value][0], facts[value].name
                    self.add_copy(name, "copy in", given, self.buffer(value))
            self.add_step(step)
        for value, target in copied.items():
            self._add_copy_out(value, target)

    def _add_map(self, step: Step, op: Map) -> None:
        results = {"y": step.y, **step.other_results}
        values = [step.operands[role] for role in numbered("x", op.function.inputs)]
        values += [results[role] for role in numbered("y", op.function.outputs)]
        buffers, metas = map(list, zip(*map(self._located, values), strict=True))
        if op.by_channel:
            (channels,), (stride,), *rest = metas[op.function.inputs - 1]
            later = len(metas[-1][0]) - 2
            metas[op.function.inputs - 1] = (channels, *[1] * later), (stride, *[0] * later), *rest
        task = maps.task_of(op.function, metas)
        named = dict(zip(task.roles, buffers, strict=True))
        self.entries.append(ScheduleItem(step.layer, step.labels, task, named))

    def _add_copy_out(self, value: Value, target: tuple[Buffer, ArrayMeta]) -> None:
        name, (source, meta) = self._facts[value].name, self._located(value)
        if meta[2] in _MOVED:
            self.add_copy(name, "copy out", source, target[0])
        else:
            task = maps.task_of(COPY, [meta, target[1]])
            self.entries.append(
                ScheduleItem(name, ("copy out",), task, {"x": source, "y": target[0]})
            )

    def _located(self, value: Value) -> tuple[Buffer, ArrayMeta]:
        _, dims, dtype = self._facts[value]
        dense = (dims, PORTS[len(dims)].result_strides(dims), dtype, True)
        return self._given.get(value) or (self.buffer(value), dense)


def _mapped(step: Step) -> list[Value]:
    return [step.y, *step.other_results.values()] if isinstance(step.ops[0], Map) else []
