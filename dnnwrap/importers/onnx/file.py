"""An ONNX file: its nodes in order, its stored tensors, and the shapes that it declares."""

import math
from collections import defaultdict
from collections.abc import Collection, Container, Iterable
from contextlib import suppress
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from dnnwrap.base import checks, files
from dnnwrap.base.dtypes import DType
from dnnwrap.importers.onnx.values import MOST_SIZES, Known
from dnnwrap.io.faults import FileFault, refuse_stand_in

OLDEST_OPSET, MAX_NODES = 11, 100_000
_MAX_BYTES = 1 << 31  # protobuf's own limit
_OWN_DOMAINS = ("", "ai.onnx")


class Declared(NamedTuple):
    dtype: DType | None = None
    shape: list[int | str] | None = None  # with a symbol, or "", for a size that is not fixed


class Node:
    def __init__(self, proto: Any) -> None:
        self.proto, self.inputs, self.outputs = proto, list(proto.input), list(proto.output)
        is_own = proto.domain in _OWN_DOMAINS
        self.op: str = proto.op_type if is_own else f"{proto.domain}::{proto.op_type}"
        within = (name for each in proto.attribute if each.HasField("g") for name in _free(each.g))
        self.reads = [name for name in dict.fromkeys([*self.inputs, *within]) if name]

    @cached_property
    def attributes(self) -> dict[str, Any]:
        given = {each.name: onnx.helper.get_attribute_value(each) for each in self.proto.attribute}
        return {key: v.decode() if isinstance(v, bytes) else v for key, v in given.items()}

    @property
    def shown_op(self) -> str:
        return self.op if self.op.isprintable() else checks.shown(self.op)

    def __str__(self) -> str:
        return f"the {self.shown_op} that gives {checks.shown(next(iter(self.outputs), ''))}"


def _free(graph: Any) -> list[str]:
    """What a branch or a loop's body reads from around it."""
    nodes = [*map(Node, graph.node)]
    own = {each.name for each in (*graph.input, *graph.initializer)}
    own.update(name for node in nodes for name in node.outputs)
    read = [*(name for node in nodes for name in node.reads), *(each.name for each in graph.output)]
    return [name for name in read if name not in own]


class File:
    """It raises FileFault, as do its tensors when they are read."""

    def __init__(self, path: Path) -> None:
        self._folder, self._model = str(path.parent), _parsed(path)
        graph = self._model.graph
        self.opset = _opset(self._model)
        self.values_read = 0
        self.stored = {each.name: self.known(each, each.name) for each in graph.initializer}
        self.inputs = [each.name for each in graph.input if each.name not in self.stored]
        self.outputs = [each.name for each in graph.output]
        self._declared = _declarations(graph)
        self.producers: dict[str, Node] = {}
        self.nodes = self._sorted([*map(Node, graph.node)])
        self.places = {node: place for place, node in enumerate(self.nodes)}
        self.consumers = defaultdict[str, list[Node]](list)
        self.constants = set(self.stored)  # the tensors that depend on no input
        for node in self.nodes:
            for name in node.reads:
                self.consumers[name].append(node)
            if self.constants.issuperset(node.reads):
                self.constants.update(node.outputs)

    def known(self, tensor: Any, name: str) -> Known:
        def read() -> NDArray[Any]:
            try:
                _bound_length(tensor, math.prod(known.shape) * known.dtype.itemsize)
                array = onnx.numpy_helper.to_array(tensor, self._folder)
            except (ValueError, TypeError, OSError, onnx.checker.ValidationError) as error:
                raise FileFault(_unreadable(tensor, name, error)) from None
            self.values_read += array.size
            return array

        dtype = dtype_of(tensor.data_type)
        if dtype is None or min(tensor.dims, default=0) < 0:
            raise FileFault(f"is damaged: its tensor {checks.shown(name)} has no type or shape.")
        known = Known(tuple(tensor.dims), dtype, name, read)
        return known

    def ancestors(self, names: Iterable[str], ends: Container[str]) -> list[Node]:
        """The nodes that make these tensors from those in `ends`, in order."""
        found, waiting = set[Node](), list(names)
        while waiting:
            name = waiting.pop()
            if name not in ends and (node := self.producers.get(name)) and node not in found:
                found.add(node)
                waiting += node.reads
        return sorted(found, key=self.places.__getitem__)

    def descendants(self, names: Iterable[str]) -> set[str]:
        """These tensors, and those that depend on them."""
        found = set(names)
        for node in self.nodes:
            if not found.isdisjoint(node.reads):
                found.update(node.outputs)
        return found

    def between(self, inputs: Collection[str], outputs: Iterable[str]) -> list[Node]:
        later = self.descendants(inputs)
        return [
            node for node in self.ancestors(outputs, inputs) if not later.isdisjoint(node.reads)
        ]

    def declared(self, name: str) -> Declared:
        return self._declared.get(name, Declared())

    def described(self, name: str) -> Declared:
        """As declared, or else as far as ONNX can infer it."""
        own = self.declared(name)
        return own if own.shape is not None else self._inferred.get(name, own)

    @cached_property
    def _inferred(self) -> dict[str, Declared]:
        graph, make = self._model.graph, onnx.helper
        small = [each for each in graph.initializer if math.prod(each.dims) <= MOST_SIZES]
        inputs = [each for each in graph.input if each.name not in self.stored]
        inputs += [
            make.make_tensor_value_info(each.name, each.data_type, each.dims)
            for each in graph.initializer
            if math.prod(each.dims) > MOST_SIZES
        ]
        nodes = [node.proto for node in self.nodes]
        light = make.make_graph(nodes, "", inputs, [], small, value_info=graph.value_info)
        model = make.make_model(light, opset_imports=self._model.opset_import)
        with suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
            return _declarations(onnx.shape_inference.infer_shapes(model).graph)
        return {}

    def _sorted(self, nodes: list[Node]) -> list[Node]:
        given = {*self.stored, *self.inputs}
        for node in nodes:
            for name in filter(None, node.outputs):
                if name in given or name in self.producers:
                    raise FileFault(f"is damaged: it has two tensors named {checks.shown(name)}.")
                self.producers[name] = node
        for name in (*self.outputs, *(name for node in nodes for name in node.reads)):
            if name not in given and name not in self.producers:
                raise FileFault(f"is damaged: nothing gives its tensor {checks.shown(name)}.")
        earlier = {n: [self.producers[x] for x in n.reads if x not in given] for n in nodes}
        try:
            return list(TopologicalSorter(earlier).static_order())
        except CycleError as error:
            node = error.args[1][0]
            raise FileFault(f"has a cycle: {node} needs its own result. Export it again.") from None


def _parsed(path: Path) -> Any:
    if (size := path.stat().st_size) > _MAX_BYTES:
        raise FileFault("is over 2 GiB, the limit of an ONNX file. Export it with external data.")
    content = files.read_start(path, size + 1)
    refuse_stand_in(content[:256])
    with suppress(DecodeError):
        model = onnx.load_model_from_string(content)
        if (count := len(model.graph.node)) > MAX_NODES:
            raise FileFault(f"has {count} nodes, over the limit of {MAX_NODES}. Export a part.")
        if model.graph.output and model.opset_import:
            return model
    raise FileFault("is truncated, or is not an ONNX model. Download or copy it again.")


def _opset(model: Any) -> int:
    found = max((e.version for e in model.opset_import if e.domain in _OWN_DOMAINS), default=0)
    if found < OLDEST_OPSET:
        raise FileFault(
            f"has opset {found}, and the oldest that dnnwrap reads is {OLDEST_OPSET}. Export it "
            "again, or convert it with onnx.version_converter."
        )
    if found > (newest := onnx.defs.onnx_opset_version()):
        raise FileFault(f"has opset {found}, and the onnx package knows {newest}. Upgrade that.")
    return found


def _bound_length(tensor: Any, size: int) -> None:
    """So that no more of an external file is read than the tensor can hold."""
    if onnx.external_data_helper.uses_external_data(tensor):
        length = onnx.external_data_helper.ExternalDataInfo(tensor).length
        if length is None:
            tensor.external_data.add(key="length", value=str(size))
        elif length > size:
            raise ValueError(f"it has {length} bytes, and not {size}")


def _unreadable(tensor: Any, name: str, error: Exception) -> str:
    what = f"its tensor {checks.shown(name)}, of shape {checks.shown(tuple(tensor.dims))},"
    cause = checks.shown(str(error))
    if not onnx.external_data_helper.uses_external_data(tensor):
        return f"is damaged: {what} has data that does not fit it ({cause}). Export it again."
    place = next((each.value for each in tensor.external_data if each.key == "location"), "")
    return (
        f"keeps {what} in {checks.shown(place)}, which must be a whole file in the model's own "
        f"folder, and not a link ({cause}). Copy it there."
    )


def dtype_of(code: int) -> DType | None:
    with suppress(KeyError):
        return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(code))
    return None


def _declarations(graph: Any) -> dict[str, Declared]:
    found = {}
    for each in (*graph.value_info, *graph.output, *graph.input):
        tensor = each.type.tensor_type
        sizes = [dim.dim_value if dim.dim_value > 0 else dim.dim_param for dim in tensor.shape.dim]
        shape = sizes if tensor.HasField("shape") else None
        found[each.name] = Declared(dtype_of(tensor.elem_type), shape)
    return found
