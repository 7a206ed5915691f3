"""Nodes that read only weights and sizes, which ONNX's reference implementation evaluates."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx.reference import ReferenceEvaluator

from dnnwrap.base import dtypes
from dnnwrap.importers.building.tensors import Unsupported
from dnnwrap.importers.onnx import values
from dnnwrap.importers.onnx.file import File, Node, dtype_of
from dnnwrap.importers.onnx.values import Known, Sampled, Value

ELEMENTWISE = (
    *("Add", "Sub", "Mul", "Div", "Mod", "Pow", "Min", "Max", "Neg", "Abs", "Sign", "Clip"),
    *("Ceil", "Floor", "Round", "Sqrt", "Reciprocal", "Exp", "Log", "Sin", "Cos", "Tanh"),
    *("Sigmoid", "Relu", "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"),
    *("Not", "And", "Or", "Xor", "Where", "Cast"),
)
_MOVING = (
    *("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile"),
    *("Slice", "Gather", "Split", "Concat"),
)
_TOTALS: dict[str, Any] = {"ReduceProd": np.prod, "ReduceSum": np.sum}
# Each takes time in proportion to its inputs and its result.
OPS = (
    *(*ELEMENTWISE, *_MOVING, *_TOTALS, "ReduceMean", "ReduceL2", "ReduceMax", "ReduceMin"),
    *("Constant", "ConstantOfShape", "Range", "Pad", "CumSum"),
)
# The values that folding may make in all, and how many more for each that it reads from the file.
MOST_FOLDED, _FOR_EACH_READ = 1 << 25, 8


class Folder:
    def __init__(self, file: File) -> None:
        self._file, self._made = file, 0

    def fold(self, node: Node, operands: Sequence[Value]) -> list[Value]:
        if node.op not in OPS:
            raise Unsupported("dnnwrap lacks that op")
        if node.op == "Constant" and "value" in node.attributes:
            return [self._file.known(node.attributes["value"], node.outputs[0])]
        given = {name: x for name, x in zip(node.inputs, operands, strict=True) if name}
        if not all(isinstance(x, Known | Sampled) for x in given.values()):
            raise Unsupported("dnnwrap cannot follow it at every length")
        if node.attributes.get("to") == onnx.TensorProto.STRING:
            raise Unsupported("it makes text")
        if node.attributes.get("num_outputs", len(node.outputs)) != len(node.outputs):
            raise Unsupported("its parts do not make up its axis")
        if any(isinstance(x, Sampled) for x in given.values()):
            return self._of_samples(node, given)
        largest = max(given.values(), key=lambda x: math.prod(x.shape), default=None)
        arrays = self._within_limit(node, {name: x.array for name, x in given.items()})
        return [Known.of(y, largest.name if largest else "") for y in arrays]

    def _of_samples(self, node: Node, given: dict[str, Value]) -> list[Value]:
        first = given[node.inputs[0]]
        if node.op == "Cast":
            dtype = dtype_of(node.attributes["to"])
            if dtype is None or not (dtype in dtypes.FLOATS or dtype.kind in "iub"):
                raise Unsupported(f"it makes {dtype} of a size")
            wide = dtypes.FLOAT64 if dtype in dtypes.FLOATS else dtype
            return [values.sampled(first.samples.astype(wide), dtype)]
        if node.op in ELEMENTWISE:
            _check_few(np.broadcast_shapes(*(x.shape for x in given.values())))
            feeds = {name: values.samples(x) for name, x in given.items()}
            [y] = self._run(node, feeds)
            if node.op == "Equal" and _cross(*(feeds[name] for name in node.inputs)):
                raise Unsupported("it looks for one size of the input")
            like = given[node.inputs[node.op == "Where"]]
            return [values.sampled(y, like.dtype if y.dtype == dtypes.FLOAT64 else y.dtype)]
        if node.op in _TOTALS and len(first.shape) == 1 and isinstance(first, Sampled):
            if node.attributes.get("noop_with_empty_axes"):
                raise Unsupported("dnnwrap cannot follow it at every length")
            keeps = bool(node.attributes.get("keepdims", 1))
            return [values.sampled(_TOTALS[node.op](first.samples, 0, keepdims=keeps), first.dtype)]
        return self._moved(node, given)

    def _moved(self, node: Node, given: dict[str, Value]) -> list[Value]:
        """The op moves the numbers of the rows, and the rows of samples follow them."""
        moved = node.inputs if node.op == "Concat" else node.inputs[:1]
        settings = {name: given[name] for name in node.inputs[len(moved) :] if name}
        if node.op not in _MOVING or not all(isinstance(x, Known) for x in settings.values()):
            raise Unsupported("dnnwrap cannot follow it at every length")
        feeds, rows = {name: x.array for name, x in settings.items()}, list[Any]()
        for name in dict.fromkeys(moved):
            x = values.samples(given[name])
            feeds[name] = len(rows) + np.arange(math.prod(x.shape[:-1])).reshape(x.shape[:-1])
            rows += [*x.reshape(-1, x.shape[-1])]
        table, results = np.array(np.broadcast_arrays(*rows)), self._within_limit(node, feeds)
        for each in results:
            _check_few(each.shape)
        return [values.sampled(table[each], given[moved[0]].dtype) for each in results]

    def _within_limit(self, node: Node, feeds: dict[str, NDArray[Any]]) -> list[NDArray[Any]]:
        count = self._count(node, feeds)
        limit = MOST_FOLDED + _FOR_EACH_READ * self._file.values_read
        if self._made + count > limit:
            raise Unsupported(
                f"it makes a constant of {count} values, and all of those together have a limit "
                f"of {limit}"
            )
        self._made += count
        return self._run(node, feeds)

    def _count(self, node: Node, feeds: dict[str, NDArray[Any]]) -> int:
        """Of the values in its results, before any is made. An empty one may take as long."""
        make = onnx.helper
        types = {
            name: make.make_tensor_type_proto(make.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feeds.items()
        }
        small = {k: x for k, x in feeds.items() if x.size <= values.MOST_SIZES}
        data = {name: onnx.numpy_helper.from_array(x, name) for name, x in small.items()}
        schema = onnx.defs.get_schema(node.op, self._file.opset)
        opsets = [make.make_opsetid("", self._file.opset)]
        found = onnx.shape_inference.infer_node_outputs(
            schema, node.proto, types, data, opset_imports=opsets
        )
        results = [found[name].tensor_type for name in node.outputs]
        dims = [dim for each in results for dim in each.shape.dim]
        is_settled = all(dim.HasField("dim_value") and dim.dim_value >= 0 for dim in dims)
        if not (is_settled and all(each.HasField("shape") for each in results)):
            raise Unsupported("the size of its result cannot be told beforehand")
        return sum(math.prod(max(dim.dim_value, 1) for dim in each.shape.dim) for each in results)

    def _run(self, node: Node, feeds: dict[str, NDArray[Any]]) -> list[NDArray[Any]]:
        # Given a bare node, it would ignore the opset.
        ends = ([*map(onnx.helper.make_empty_tensor_value_info, n)] for n in (feeds, node.outputs))
        graph = onnx.helper.make_graph([node.proto], "", *ends)
        evaluator = ReferenceEvaluator(graph, opsets={"": self._file.opset})
        return [np.asarray(y) for y in evaluator.run(None, feeds)]


def _cross(one: NDArray[Any], other: NDArray[Any]) -> bool:
    """Whether any two numbers may be equal between two samples."""
    return bool(((one < other).any(-1) & (one > other).any(-1) & (one != other).all(-1)).any())


def _check_few(shape: Sequence[int]) -> None:
    if math.prod(shape) > values.MOST_SIZES:
        raise Unsupported("it makes weights that depend on the input's size")
