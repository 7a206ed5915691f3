"""Splits, concatenations and reshapes as views. Only what an op cannot read or write is copied."""

from dataclasses import replace

from dnnwrap.base import arrays
from dnnwrap.ir.graph import Graph, Node, Value, View
from dnnwrap.ir.types import MemoryFormat
from dnnwrap.ops.movement import Copy
from dnnwrap.ops.padding import Pad, Padding
from dnnwrap.ops.views import Concat, DepthToTime, Slice


def with_views(graph: Graph, is_packed: bool) -> Graph:
    return _Placer(graph, is_packed).graph


class _Placer:
    """The caller's tensors are neither views nor their parents, since any call may move them."""

    def __init__(self, graph: Graph, is_packed: bool) -> None:
        self._views: dict[Value, View] = {}
        self.graph = Graph(graph.inputs, [], graph.outputs, self._views)
        self._is_packed = is_packed
        self._callers = {*graph.inputs, *graph.outputs}
        self._needed_dense = self._callers | {
            value
            for node in graph.nodes
            for role, value in node.operands.items()
            if not node.op.takes_views and role != "residual"
        }
        self._movable: set[Value] = set()  # whose writers could write into a view
        for node in graph.nodes:
            match node.op:
                case Slice(start=start):
                    self._slice(node, start)
                case Concat():
                    self._concat(node)
                case DepthToTime() as op:
                    self._depth_to_time(node, op)
                case _:
                    self._add(node)

    def _add(self, node: Node) -> None:
        self.graph.nodes.append(node)
        if node.op.takes_views:
            self._movable.add(node.y)

    def _copy(self, node: Node, x: Value, y: Value, **formats: MemoryFormat) -> Value:
        op = replace(Copy(x.type.dtype), **formats)  # type: ignore[arg-type]
        self._add(Node(node.layer, op, {"x": x}, {"y": y}, node.labels))
        return y

    def _view(self, like: Value, view: View) -> Value:
        self._views[value := Value(like.type)] = view
        return value

    def _slice(self, node: Node, start: int) -> None:
        x, y = node.x, node.y
        view = View(self._copy(node, x, Value(x.type)) if x in self._callers else x, start)
        layout = _format(y, view)
        if layout is MemoryFormat.DENSE and y not in self._needed_dense:
            self._views[y] = view
        else:
            self._copy(node, self._view(y, view), y, source=layout)

    def _concat(self, node: Node) -> None:
        y, start = Value(node.y.type) if node.y in self._callers else node.y, 0
        for x in map(node.operands.__getitem__, node.op.inputs):
            view = View(y, start)
            layout, start = _format(x, view), start + (x.type.channels or 0)
            is_free = x in self._movable and x not in self._views and x not in self._needed_dense
            if layout is MemoryFormat.DENSE and is_free:
                self._views[x] = view
            else:
                self._copy(node, x, self._view(x, view), target=layout)
        self._movable.add(y)
        if y is not node.y:
            self._copy(node, y, node.y)

    def _depth_to_time(self, node: Node, op: DepthToTime) -> None:
        x, y = node.x, node.y
        skipped = op.before * (y.type.channels or 0)
        # In a batch, cropped items no longer lie end to end.
        is_whole = self._is_packed or not (op.before or op.after)
        if is_whole and _is_aligned(y, skipped) and y not in self._callers:
            self._views[y] = View(x, skipped, is_slice=False)
            return
        whole = Value(DepthToTime(op.factor).infer(x.type))
        self._views[whole] = View(x, 0, is_slice=False)
        crop = Pad(Padding(-op.before, -op.after))
        self._add(Node(node.layer, crop, {"x": whole}, {"y": y}, ("crop",)))


def _is_aligned(value: Value, *counts: int | None) -> bool:
    return not any((n or 0) * value.type.dtype.itemsize % arrays.ALIGNMENT for n in counts)


def _format(value: Value, view: View) -> MemoryFormat:
    is_aligned = _is_aligned(value, view.offset, value.type.channels, view.parent.type.channels)
    return MemoryFormat.DENSE if is_aligned else MemoryFormat.STRIDED
