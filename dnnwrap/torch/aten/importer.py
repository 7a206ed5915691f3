"""Following one tensor through a graph, as far as we have its ops."""

import operator
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from dnnwrap.base.errors import InputError
from dnnwrap.importers.building import arithmetic, movement
from dnnwrap.importers.building.builder import Builder
from dnnwrap.importers.building.tensors import Constant, Tensor, Unsupported, same
from dnnwrap.torch.aten import table
from dnnwrap.torch.aten.graph import AtenGraph
from dnnwrap.torch.aten.nodes import CONVOLUTIONS, DTYPES, Node, arguments, name_of, value_of
from dnnwrap.torch.aten.sizes import SYMBOLIC
from dnnwrap.torch.aten.uniform import Uniform

DENSE = (*CONVOLUTIONS, "linear", "matmul")
_BY_SHAPE = (*table.IDENTITIES, *table.CASTS, *table.RESHAPES, *table.EXPANSIONS)
_UNBOUNDED = ("exp", "pow", "reciprocal", "rsqrt")


def is_in_table(node: Node) -> bool:
    name = name_of(node)
    is_known = name in table.LAYERS or name in table.ARITHMETIC or name in _BY_SHAPE
    return (is_known and node.target is not torch.ops.aten.view.dtype) or (
        node.target is operator.getitem
    )


class Importer:
    def __init__(
        self, graph: AtenGraph, uniform: Uniform, root: Node, axes: str, dtype: Any, has_time: bool
    ) -> None:
        """It computes in `dtype`, and `axes` are those of the root. Raises InputError."""
        self._graph, self._uniform, self.root, self.dtype = graph, uniform, root, dtype
        self.builder = Builder(axes, self._shape(root), DTYPES[dtype], has_time)
        self.values: dict[Node, Any] = {root: self.builder.input}
        self.constants: dict[Node, list[Node]] = {}  # that each node reads
        self._is_rounded = value_of(root).dtype != dtype

    def add(self, node: Node) -> None:
        """A node that reads one of `values`. Raises InputError, with the reason."""
        self.constants[node] = []
        if (number := self._uniform.number(node)) is not None:  # it took only a size or a dtype
            self.values[node] = number
            return
        if not is_in_table(node):
            raise Unsupported("dnnwrap lacks that op")
        result = self._result(node)
        expected = value_of(node)
        if isinstance(result, list):
            pairs = zip(result, expected, strict=True)
            self.values[node] = [self._checked(node, *pair) for pair in pairs]
        else:
            self.values[node] = self._checked(node, result, expected)

    def _result(self, node: Node) -> Any:
        name, (first, *others), b = name_of(node), arguments(node), self.builder
        if name == "add" and others[1] == 1 and (whole := self._table_of(others[0])):
            x, rows = self.values[first], self._operand(node, whole)
            if isinstance(x, Tensor):
                return arithmetic.add_positions(b, x, rows, self._shape(others[0]))
        if name in table.ARITHMETIC:
            given = [self._operand(node, each, may_be_number=True) for each in (first, *others)]
            if not any(isinstance(each, Tensor) for each in given):
                raise Unsupported("it does not depend on the input")
            return table.ARITHMETIC[name](b, *given)
        x = self._operand(node, first)
        if not all(isinstance(each, Tensor) for each in (x if isinstance(x, list) else [x])):
            raise Unsupported("one of the tensors that it works on does not depend on the input")
        if node.target is operator.getitem:
            return x[others[0]]
        if name in _BY_SHAPE:
            resize = movement.expand if name in table.EXPANSIONS else movement.reshape
            return resize(b, x, self._shape(node))
        given = [self._operand(node, each) for each in others]
        if any(isinstance(each, Tensor) for each in given):
            raise Unsupported("its weights depend on the input")
        return table.LAYERS[name](b, x, *given)

    def _table_of(self, given: Any) -> Node | None:
        """The constant whose first rows it is, where their number follows the input."""
        is_slice = isinstance(given, fx.Node) and name_of(given) == "slice"
        if not is_slice or self._graph.is_constant(given):
            return None
        whole, _, start, _, step = arguments(given)
        return (
            whole if self._graph.is_constant(whole) and start in (0, None) and step == 1 else None
        )

    def _operand(self, user: Node, given: Any, may_be_number: bool = False) -> Any:
        if isinstance(given, list | tuple):
            return [self._operand(user, each) for each in given]
        if not isinstance(given, fx.Node):
            return given
        value, number = value_of(given), self._uniform.number(given)
        if isinstance(value, torch.SymFloat) and not value.node.expr.free_symbols & set(
            self._graph.symbols
        ):
            return float(value)  # a setting, such as an epsilon, which Dynamo has left open
        if isinstance(value, SYMBOLIC):
            return self._graph.sizes(value)
        if number is not None and may_be_number:
            return number
        if number is None and given in self.values:
            return self.values[given]
        constant: Constant | None = self._graph.constant(given)
        if constant is None or value.is_complex():
            raise Unsupported("it has a second input, which is neither a weight nor from the first")
        self.constants[user].append(given)
        return constant

    def _checked(self, node: Node, y: Tensor, expected: Any) -> Tensor:
        shape = [*map(self._graph.sizes, expected.shape)]
        if len(shape) != len(y.axes) or not all(map(same, shape, y.shape)):
            raise Unsupported("dnnwrap cannot follow its shape at every length")
        if expected.device != value_of(self.root).device:
            raise Unsupported("it moves to another device")
        name, step = name_of(node), y.step
        given = [value_of(each).dtype for each in node.all_input_nodes[:1] if name in table.CASTS]
        read = [getattr(self.values.get(each), "step", None) for each in node.all_input_nodes]
        first = self.builder.input.step
        if self._is_rounded and first in read and step is not first and name not in DENSE:
            raise Unsupported(f"it would read its input in {self.dtype}")
        if expected.dtype == self.dtype:
            return y
        # Autocast widens some results. We keep them narrow, unless they may need the range.
        is_widened = expected.dtype == torch.float32 and given in ([], [torch.float32])
        if not is_widened or name in DENSE or step.op in _UNBOUNDED:
            raise Unsupported(f"it gives {expected.dtype}, in a network of {self.dtype}")
        if step.op == "square" and step.inputs[0].op != "sin":
            return y.holding(replace(step, layer=None))
        return y

    def _shape(self, node: Node) -> list[Any]:
        return [*map(self._graph.sizes, value_of(node).shape)]


def reason(error: InputError) -> str:
    return str(error).removesuffix(".")
