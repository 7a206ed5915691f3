"""Fusion of a graph's nodes into steps, the units that providers offer candidates for."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from dnnwrap.graph.graph import Constant, Graph, Node, Value
from dnnwrap.graph.ops import Activation, Add, Bias, Conv, Flatten, Op
from dnnwrap.graph.window import Window

_EPILOGUE: tuple[type[Op], ...] = (Bias, Add, Activation)  # in the order that a step applies them


@dataclass(frozen=True, eq=False)
class Step:
    """A convolution with its epilogue, or any other op alone."""

    layer: str
    ops: tuple[Op, ...]
    operands: Mapping[str, Value]
    y: Value
    labels: tuple[str, ...]  # what went into the step, for people

    @property
    def activation(self) -> str | None:
        last = self.ops[-1]
        return last.name if isinstance(last, Activation) else None


def fuse(graph: Graph) -> list[Step]:
    readers = Counter(value for node in graph.nodes for value in node.operands.values())
    steps: list[Step] = []
    for node in graph.nodes:
        step = _alone(node)
        x = node.operands["x"]
        if steps and steps[-1].y is x and readers[x] == 1:
            merged = _with_epilogue(steps[-1], step) or _with_flatten(steps[-1], step)
            if merged:
                steps[-1] = merged
                continue
        steps.append(step)
    return steps


def _alone(node: Node) -> Step:
    label = node.op.name if isinstance(node.op, Activation) else node.op.label
    return Step(node.layer, (node.op,), node.operands, node.y, (label,))


def _with_epilogue(first: Step, second: Step) -> Step | None:
    last = type(first.ops[-1])
    allowed = _EPILOGUE[_EPILOGUE.index(last) + 1 :] if last in _EPILOGUE else _EPILOGUE
    if not isinstance(first.ops[0], Conv) or not isinstance(second.ops[0], allowed):
        return None
    operands = {**second.operands, **first.operands}
    return Step(
        first.layer, first.ops + second.ops, operands, second.y, first.labels + second.labels
    )


def _with_flatten(first: Step, second: Step) -> Step | None:
    """A dense conv of flattened frames is a conv whose kernel spans all the columns."""
    flatten, conv, weight = first.ops[0], second.ops[0], second.operands.get("weight")
    if not (isinstance(flatten, Flatten) and isinstance(conv, Conv)):
        return None
    if not isinstance(weight, Constant) or conv.groups != 1 or conv.columns != Window():
        return None
    channels = conv.in_channels // flatten.columns
    by_channel = weight.data.reshape(conv.out_channels, conv.rows.size, channels, flatten.columns)
    permuted = Constant(np.ascontiguousarray(by_channel.transpose(0, 1, 3, 2)))
    wide = replace(conv, in_channels=channels, columns=Window(flatten.columns))
    operands = {"x": first.operands["x"], "weight": permuted}
    return Step(second.layer, (wide,), operands, second.y, first.labels + second.labels)
