"""A graph for streams, in which no row is computed twice.

Each tensor holds only the rows that a push has made final, so the items need no halos. Whatever
reads along time gets its taps from a `GatherTaps`, which keeps the rows that later pushes need.
"""

import math
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from dnnwrap.base import arrays
from dnnwrap.ir.frontier import Frontier
from dnnwrap.ir.graph import Constant, Graph, Node, Value
from dnnwrap.ir.op import Array, Op
from dnnwrap.ir.types import TensorType
from dnnwrap.ir.window import LengthRule, Rational, Window
from dnnwrap.ops.audio.log_mel import LogMel
from dnnwrap.ops.conv import Conv
from dnnwrap.ops.padding import Pad, Padding
from dnnwrap.ops.pointwise import AddPositions
from dnnwrap.ops.pooling import AvgPool, Pool
from dnnwrap.ops.streams import GatherTaps
from dnnwrap.ops.views import DepthToTime
from dnnwrap.passes import extents


@dataclass(frozen=True)
class WithState:
    graph: Graph
    state_bytes: int  # of one stream
    # The units of room that a stream's first results can need, and its flush.
    first_units: int
    last_units: int
    steady: int  # frames, from which on a push's work repeats with every unit


def can_keep_state(graph: Graph) -> bool:
    return all(_is_stateless(node.op) or _takes_taps(node.op) for node in graph.nodes)


def _is_stateless(op: Op) -> bool:
    return op.windows()[0] == Window() and op.rules()[0] == LengthRule() and not op.reads_lengths


def _takes_taps(op: Op) -> bool:
    """Whether it gives the same on gathered taps, wherever in the stream they are from."""
    if isinstance(op, LogMel):
        clears_padding = op.padding_mode == "zeros" and (op.preemphasis or op.removes_dc)
        return not (op.frames.is_padded and clears_padding)
    if isinstance(op, Conv | Pool):
        return not op.reads_lengths
    return isinstance(op, Pad | DepthToTime)


def warming_frames(graph: Graph) -> Array:
    """Each count of frames until the start of the stream no longer shows, and some units more."""
    reach = max(before + max(after, -after) for before, after in extents.spans(graph).of.values())
    [field, *_] = extents.receptive_fields(graph)
    return np.arange(2 * math.ceil(reach) + field.least_streamed + field.edge + 4 * field.unit)


def first_steady(counts: Array, unit: int) -> int:
    """The first place from which on each row of these grows alike with every unit."""
    growth = counts[..., unit:] - counts[..., :-unit]
    return int(np.nonzero(growth != growth[..., -1:])[-1].max(initial=-1)) + 1


def with_state(graph: Graph) -> WithState:
    return _Rewriter(graph).result


class _Rewriter:
    def __init__(self, source: Graph) -> None:
        self._spans, [field, *_] = extents.spans(source).of, extents.receptive_fields(source)
        self._least, self._frames = field.least_streamed, warming_frames(source)
        self._counts = cache(lambda frontier: frontier(self._frames))
        self._graph, self._state_bytes, self._steady = Graph(), 0, self._least
        self._unit = field.unit
        # For each tensor of the source: what stands for it, and how far that has come.
        [x] = source.inputs
        self._made = {x: (self._graph.input(x.type), Frontier(LengthRule()))}
        self._kinds = {(x.type.rule, Frontier(LengthRule()))}
        for node in source.leading_to(source.outputs).nodes:
            self._add(node)
        outputs = [self._caught_up("output", y, self._wanted(y)) for y in source.outputs]
        graph = Graph(self._graph.inputs, self._graph.nodes, outputs)
        stride = extents.unit(graph)
        ended: Any = self._frames[field.shortest :]
        first = max(_units(final(self._least), rule.step, stride) for rule, final in self._kinds)
        last = max(
            _units(rule(ended) - final(ended), rule.step, stride) for rule, final in self._kinds
        )
        self.result = WithState(graph, self._state_bytes, first, max(last, 1), self._steady)

    def _wanted(self, value: Value) -> Frontier:
        return Frontier.of(value.type.rule.step, self._spans[value][1], self._least)

    def _add(self, node: Node) -> None:
        op, x, y = node.op, node.x, node.y
        if _is_stateless(op):
            timed = [each for each in node.operands.values() if each in self._made]
            final = self._made[x][1]
            # Branches must have come equally far. Positions must stay the last op.
            if isinstance(op, AddPositions) or not all(self._is_at(v, final) for v in timed):
                final = self._wanted(y)
            own = {each: self._caught_up(node.layer, each, final) for each in dict.fromkeys(timed)}
            operands = {role: own.get(each, each) for role, each in node.operands.items()}
            self._record(y, self._emit(replace(node, operands=operands), _tight(y.type)), final)
        elif isinstance(op, DepthToTime):
            self._reshape(node, op)
        elif isinstance(op, Pad):
            self._pad(node, op)
        else:
            self._window(node)

    def _reshape(self, node: Node, op: DepthToTime) -> None:
        (x, final), whole = self._made[node.x], DepthToTime(op.factor)
        rows = Value(whole.infer(node.x.type))
        reshaped = self._emit(replace(node, op=whole, operands={"x": x}), _tight(rows.type))
        self._record(rows, reshaped, replace(final, times=final.times * op.factor))
        if op == whole:
            self._made[node.y] = self._made[rows]
            return
        wanted = self._wanted(node.y)
        self._record(
            node.y, self._gather(node.layer, rows, Window(before=-op.before), wanted), wanted
        )

    def _pad(self, node: Node, op: Pad) -> None:
        x, final = self._made[node.x]
        if op.rows != Padding():
            final, window = self._wanted(node.y), Window(before=op.rows.before)
            x = self._gather(node.layer, node.x, window, final, op, op.rows.dilation)
        if op.columns != Padding():
            across = replace(node, op=replace(op, rows=Padding()), operands={"x": x})
            x = self._emit(across, _tight(node.y.type))
        self._record(node.y, x, final)

    def _window(self, node: Node) -> None:
        op, wanted, operands = node.op, self._wanted(node.y), dict(node.operands)
        window, weight = op.windows()[0], operands.get("weight")
        # A dense layer in one dimension is then a plain GEMM, which has the fastest kernels.
        is_gemm = isinstance(op, Conv) and op.groups == node.x.type.columns == 1
        is_gemm &= op.windows()[1] == Window()
        operands["x"] = self._gather(node.layer, node.x, window, wanted, op, as_channels=is_gemm)
        apart = Window(window.size, window.size)
        if isinstance(op, Conv) and isinstance(weight, Constant) and is_gemm:
            op = replace(op, in_channels=op.fan_in, rows=Window())
            forms = (weight.data, weight.unrounded)
            operands["weight"] = Constant(
                *(w.reshape(op.weight_shape) for w in forms if w is not None)
            )
        elif isinstance(op, LogMel):
            op = replace(op, frames=apart)
        elif isinstance(op, AvgPool):
            op = replace(op, rows=apart, counted=((0, 0), op.counted[1]))
        else:
            assert isinstance(op, Conv | Pool)
            op = replace(op, rows=apart)
        made = self._emit(replace(node, op=op, operands=operands), _tight(node.y.type))
        self._record(node.y, made, wanted)

    def _is_at(self, value: Value, final: Frontier) -> bool:
        own = self._made[value][1]
        return own == final or np.array_equal(self._counts(own), self._counts(final))

    def _caught_up(self, layer: str, value: Value, final: Frontier) -> Value:
        """Its rows up to there. A branch that is further ahead waits in the state."""
        if self._is_at(value, final):
            return self._made[value][0]
        self._kinds.add((value.type.rule, final))
        return self._gather(layer, value, Window(), final)

    def _gather(
        self,
        layer: str,
        value: Value,
        window: Window,
        final: Frontier,
        reader: Op | None = None,
        spacing: int = 1,
        as_channels: bool = False,
    ) -> Value:
        (x, own), reader = self._made[value], reader or Op()
        mode = reader.mode if isinstance(reader, Pad) else getattr(reader, "padding_mode", "zeros")
        padding = mode, reader.padding_value
        op = GatherTaps(
            window, spacing, *padding, value.type.rule, own, final, as_channels=as_channels
        )
        rows, first = self._counts(own), np.maximum(op.first_read(self._counts(final)), 0)
        history = max(int((rows - first).max()), reader.copied_rows)
        self._steady = max(self._steady, first_steady(np.stack([rows, first]), self._unit))
        op = replace(op, history=history, offset=self._state_bytes * (history > 0))
        assert isinstance(x.type.columns, int) and x.type.channels
        size = history * x.type.columns * x.type.channels * x.type.dtype.itemsize
        self._state_bytes += size + -size % arrays.ALIGNMENT
        node = Node(layer, op, {"x": x}, {}, (op.label,))
        return self._emit(node, _tight(op.infer(x.type)))

    def _emit(self, node: Node, type: TensorType) -> Value:
        self._graph.nodes.append(replace(node, results={"y": (y := Value(type))}))
        return y

    def _record(self, value: Value, made: Value, final: Frontier) -> None:
        self._made[value] = made, final
        self._kinds.add((value.type.rule, final))
        self._steady = max(self._steady, first_steady(self._counts(final), self._unit))


def _tight(type: TensorType) -> TensorType:
    """With just its share of rows in each unit."""
    step = type.rule.step
    return type._replace(rows=LengthRule(0, step.numerator, step.denominator))


def _units(rows: Array, step: Rational, stride: int) -> int:
    return math.ceil(int(np.max(rows)) * step / stride)
