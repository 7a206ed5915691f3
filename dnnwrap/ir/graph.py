"""The graph that every way into dnnwrap builds."""

from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from numpy.typing import NDArray

from dnnwrap.base.errors import InputError
from dnnwrap.ir.function import Function
from dnnwrap.ir.op import Op
from dnnwrap.ir.types import Shape, TensorSpec, TensorType

ActivationFn = str | Function  # a built-in one's name, or a user's function of one value


class Value:
    """A tensor in a graph, known by its identity."""

    def __init__(self, type: TensorType) -> None:
        self.type = type


class Stored(Value):
    """A tensor that stays on the device, in the layout and the dtype that its op reads."""

    def __init__(self, data: NDArray[Any]) -> None:
        super().__init__(TensorType.static(data.shape, data.dtype))
        self.data = data


class Constant(Stored):
    """A weight. It never changes."""

    def __init__(self, data: NDArray[Any], unrounded: NDArray[Any] | None = None) -> None:
        super().__init__(data)
        self.unrounded = unrounded  # for folding, where `data` has lost precision

    @property
    def precise(self) -> NDArray[Any]:
        return self.data if self.unrounded is None else self.unrounded


class Variable(Stored):
    """What one program leaves for the next, within a call."""


@dataclass(frozen=True)
class Epilogue:
    """activation(value + bias + residual), applied to an op's result before it is stored."""

    bias: bool = False
    residual: bool = False
    activation: ActivationFn | None = None

    def __bool__(self) -> bool:
        return self.bias or self.residual or self.activation is not None

    def then(self, later: "Epilogue") -> "Epilogue | None":
        """Both as one, if their parts come in the order that an epilogue applies them."""
        if self.activation or (self.residual and later.residual):
            return None
        if later.bias and (self.bias or self.residual):
            return None
        return Epilogue(self.bias or later.bias, self.residual or later.residual, later.activation)

    def tensors(self, y: TensorSpec) -> dict[str, TensorSpec]:
        tensors = {}
        if self.bias:
            tensors["bias"] = TensorSpec(Shape(1, 1, 1, y.shape.channels), y.dtype)
        if self.residual:
            tensors["residual"] = TensorSpec(y.shape, y.dtype)
        return tensors


@dataclass(frozen=True, eq=False)
class Node:
    layer: str
    op: Op
    operands: Mapping[str, Value]  # by role: the op's inputs, and its epilogue's
    results: Mapping[str, Value]
    labels: tuple[str, ...]  # what went into it, for people
    epilogue: Epilogue = Epilogue()
    epilogue_labels: tuple[str, ...] = ()

    @property
    def x(self) -> Value:
        return self.operands.get("x") or self.y

    @property
    def y(self) -> Value:
        return self.results["y"]


class View(NamedTuple):
    """Where a value lies within another's memory."""

    parent: Value
    offset: int  # in elements
    is_slice: bool = True  # some of its channels, or else the same elements in another shape


@dataclass(eq=False)
class Graph:
    """Nodes in running order. Sizes that are not static follow from the first input's."""

    inputs: list[Value] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    views: Mapping[Value, View] = field(default_factory=dict)  # which a pass finds

    def input(self, type: TensorType) -> Value:
        self.inputs.append(Value(type))
        return self.inputs[-1]

    def add(self, layer: str, op: Op, *operands: Value | None, label: str = "") -> Value:
        """Append a node, and return its first result. None stands for a weight not yet loaded."""
        given = {role: each for role, each in zip(op.inputs, operands, strict=True) if each}
        types = [v.type for v in given.values() if not (isinstance(v, Stored) and v.type.is_static)]
        try:
            type = op.infer(*types)
        except InputError as error:
            raise InputError(f"layer {layer!r}: {error}") from None
        results = {role: Value(type) for role in op.outputs}
        self.nodes.append(Node(layer, op, given, results, (label or op.label,)))
        return results["y"]

    def check_has_weights(self) -> None:
        for node in self.nodes:
            if len(node.operands) < len(node.op.inputs):
                raise no_weights_error(node.layer)

    def with_nodes(self, nodes: Iterable[Node]) -> "Graph":
        return Graph(self.inputs, list(nodes), self.outputs, self.views)

    def root(self, value: Value) -> Value:
        """The value whose memory this one is, or lies in."""
        while value in self.views:
            value = self.views[value].parent
        return value

    def readers(self) -> Counter[Value]:
        """How often each value is read, the caller included."""
        return Counter([*self.outputs, *(v for node in self.nodes for v in node.operands.values())])

    def leading_to(self, outputs: Sequence[Value], known: Container[Value] = ()) -> "Graph":
        """Only the nodes and the inputs that these need, where some values need not be made."""
        nodes, needed = [], set(outputs)
        for node in reversed(self.nodes):
            if node.y not in known and not needed.isdisjoint(node.results.values()):
                needed.update(node.operands.values())
                nodes.append(node)
        return Graph([each for each in self.inputs if each in needed], nodes[::-1], list(outputs))


def no_weights_error(layer: str) -> InputError:
    return InputError(f"layer {layer!r} has no weights yet. Call load_state_dict first.")
