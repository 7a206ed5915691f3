"""Following one tensor through a file's graph, as far as we have its ops."""

import math
from collections.abc import Sequence
from itertools import chain, repeat
from typing import Any

import numpy as np
import onnx

from dnnwrap.base import checks, dtypes
from dnnwrap.base.dtypes import DType
from dnnwrap.base.errors import InputError
from dnnwrap.importers.building.builder import Builder
from dnnwrap.importers.building.tensors import Size, Tensor, Unsupported, same
from dnnwrap.importers.onnx import filled, table, values
from dnnwrap.importers.onnx.file import File, Node, dtype_of
from dnnwrap.importers.onnx.folding import Folder
from dnnwrap.importers.onnx.values import DATA, Known, Missing, Positive, Reshaped, Value
from dnnwrap.io.faults import FileFault

OF_SHAPES = ("Shape", "Size")
# These need no layer.
PASSING = (*OF_SHAPES, "Identity", "CastLike", "If", "SequenceConstruct", "SequenceAt")
_MOST_SAMPLES = 1 << 26  # which is 30,000 sizes


class Evaluator:
    """What each tensor of a file stands for. By itself, it knows those that are constant."""

    def __init__(self, file: File, constants: "Evaluator | None" = None) -> None:
        self.file, self._constants = file, constants or self
        self._folder, self._samples = Folder(file), 0
        self.values: dict[str, Value] = {} if constants else dict(file.stored)

    def value(self, name: str) -> Value:
        if name not in self.values and name in self.file.constants:
            constants = self._constants
            for node in self.file.ancestors([name], constants.values):
                constants.add(node)
            return constants.values[name]
        return self.values.get(name) or Missing(f"it also needs the tensor {checks.shown(name)}")

    def add(self, node: Node) -> None:
        """After those that it reads. If it cannot be imported, its results are Missing."""
        operands = self._operands(node)
        results = [each for each in operands if isinstance(each, Missing)][:1] * len(node.outputs)
        try:
            with np.errstate(all="ignore"):
                results = results or self._counted(self._results(node, operands))
        except (FileFault, MemoryError):
            raise
        except Exception as error:  # a damaged node can make a row, or ONNX, raise almost anything
            why = str(error).removesuffix(".")
            why = why if isinstance(error, InputError) else f"it is malformed ({checks.shown(why)})"
            results = [Missing(f"at {node}, {why}")] * len(node.outputs)
        others = repeat(Missing(f"at {node}, dnnwrap has only the first result"))
        self.values |= dict(zip(node.outputs, chain(results, others), strict=False))

    def _counted(self, results: list[Value]) -> list[Value]:
        for each in results:
            held = [*getattr(each, "shape", ()), getattr(each, "samples", None)]
            self._samples += sum(size.size for size in held if isinstance(size, np.ndarray))
        if self._samples > _MOST_SAMPLES:
            raise Unsupported("it has more sizes that depend on the input's than dnnwrap follows")
        return results

    def _operands(self, node: Node) -> list[Value]:
        return [self.value(name) if name else None for name in node.inputs]

    def _results(self, node: Node, operands: list[Value]) -> list[Value]:
        match node.op, operands:
            case "Identity", [x]:
                return [x]
            case "Shape", [x]:
                bounds = node.attributes.get("start"), node.attributes.get("end")
                return [values.of_sizes(x.shape[slice(*bounds)])]
            case "Size", [x]:
                count = np.array(math.prod(x.shape), np.int64, ndmin=1)
                return [values.sampled(count, dtypes.INT64)]
            case "SequenceConstruct", parts:
                return [parts]
            case "SequenceAt", [list(parts), Known() as index]:
                return [parts[index.array.item()]]
            case "CastLike", [x, like]:
                to = onnx.helper.np_dtype_to_tensor_dtype(self._dtype(node.inputs[1], like))
                cast = onnx.helper.make_node("Cast", node.inputs[:1], node.outputs, to=to)
                return self._results(Node(cast), [x])
            case "If", [condition]:
                return self._branch(node, condition)
        if found := filled.result(self.file, self._folder, node, operands):
            return [found]
        return self._folder.fold(node, operands)

    def _dtype(self, name: str, value: Value) -> DType:
        return value.dtype

    def _branch(self, node: Node, condition: Value) -> list[Value]:
        if not isinstance(condition, Known):
            raise Unsupported("it branches on the input or on its size")
        graph = node.attributes["then_branch" if condition.array.item() else "else_branch"]
        self.values |= {each.name: self.file.known(each, each.name) for each in graph.initializer}
        for each in graph.node:
            self.add(Node(each))
        return [self.value(each.name) for each in graph.output]


class Importer(Evaluator):
    """It also follows `root`, the builder's input."""

    def __init__(self, constants: Evaluator, root: str, builder: Builder) -> None:
        super().__init__(constants.file, constants)
        self.root, self.builder = root, builder
        self.values[root] = builder.input
        # The file's own, of each tensor and of the first that holds each step.
        self.dtypes = {root: self.file.described(root).dtype or dtypes.FLOAT32}
        self.step_dtypes = {builder.input.step: self.dtypes[root]}
        self._symbols: dict[str, Size] = {}
        self._learn_symbols(root, builder.input)

    def add(self, node: Node) -> None:
        super().add(node)
        read = [self.dtypes[name] for name in node.reads if name in self.dtypes]
        for name in node.outputs:
            if read and isinstance(self.values[name], (*DATA, list)):
                self.dtypes.setdefault(name, read[0])
            if isinstance(y := self.values[name], Tensor):
                self.step_dtypes.setdefault(y.step, self.dtypes[name])
                self._learn_symbols(name, y)

    def _learn_symbols(self, name: str, y: Tensor) -> None:
        for symbol, size in zip(self.file.declared(name).shape or (), y.shape, strict=False):
            if symbol and isinstance(symbol, str):
                self._symbols.setdefault(symbol, size)

    def _operands(self, node: Node) -> list[Value]:
        """A shape that is worked out before the cut may still be declared in sizes that we know."""
        operands = super()._operands(node)
        match node.op, operands, node.outputs:
            case "Reshape" | "Expand", [x, Missing()], [name]:
                declared = self.file.declared(name).shape or [""]
                shape = [self._symbols.get(n) if isinstance(n, str) else n for n in declared]
                if len(known := [size for size in shape if size is not None]) == len(shape):
                    return [x, values.of_sizes(known)]
        return operands

    def _dtype(self, name: str, value: Value) -> DType:
        return self.dtypes[name] if isinstance(value, DATA) else value.dtype

    def _results(self, node: Node, operands: list[Value]) -> list[Value]:
        if node.op in PASSING or not any(isinstance(each, DATA) for each in operands):
            return super()._results(node, operands)
        _check_operands(node.op, operands)
        result = table.OPS[node.op](self.builder, *operands, **self._attributes(node, operands[0]))
        results = result if isinstance(result, list) else [result]
        if node.op == "Cast":
            self.dtypes[node.outputs[0]] = dtype_of(node.attributes["to"]) or dtypes.FLOAT32
        return results

    def _attributes(self, node: Node, x: Value) -> dict[str, Any]:
        """As the newest opset has them."""
        given = node.attributes
        if node.op == "Split":
            return {"num_outputs": len(node.outputs), **given}
        if node.op == "BatchNormalization" and len(node.outputs) > 1:
            return {**given, "training_mode": 1}
        if node.op == "Softmax" and self.file.opset < 13:
            axis = given.get("axis", 1)
            if not same(math.prod(x.shape[axis:]), x.shape[axis]):
                raise Unsupported("it is over several axes")
            return {**given, "axis": axis}
        return given


def _check_operands(op: str, operands: Sequence[Value]) -> None:
    if op not in table.OPS:
        raise Unsupported("dnnwrap lacks that op")
    for place, each in enumerate(operands):
        if isinstance(each, Reshaped) and (place or op not in table.OF_ANY_SHAPE):
            raise Unsupported("it follows a reshape that splits time, channels or frequencies")
        if isinstance(each, Positive) and (place or op != "Where"):
            raise Unsupported("dnnwrap has a comparison only as the condition of a Where")
        if isinstance(each, Tensor) and place and op not in table.ARITHMETIC:
            raise Unsupported("its weights or its settings depend on the input")
