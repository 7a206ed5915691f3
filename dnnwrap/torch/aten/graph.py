"""A traced graph, tidied for importing, and what is known of its nodes."""

import operator
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from dnnwrap.base import arrays
from dnnwrap.importers.building.tensors import Constant
from dnnwrap.torch.aten.nodes import Node, Tensor, ancestors, arguments, name_of, value_of
from dnnwrap.torch.aten.sizes import SYMBOLIC, sampled

_aten = torch.ops.aten
VIEWS = {  # each with the op that copies where it cannot
    _aten.view.default: _aten.reshape.default,
    _aten.view_as.default: _aten.reshape_as.default,
}
_SEE_STRIDES = ("as_strided", "view_as_complex", "sym_stride", "sym_storage_offset", "set_")
_DROPOUTS = [f"{kind}dropout" for kind in ("", "feature_", "alpha_", "feature_alpha_")]
_OF_VIEWS = ("unsqueeze_", "squeeze_", "transpose_", "t_", "detach_")
_INDEXING = ("embedding", "index", "gather", "scatter", "take", "one_hot")
_UNTAGGED = ("masked_fill_", "hardswish_")  # but pointwise too
_NOT_OF_THEIR_INPUTS = ("empty", "empty_like", "new_empty", "empty_strided", "new_empty_strided")


class AtenGraph:
    def __init__(self, module: Any, weights: Mapping[Node, str]) -> None:
        """`weights` names the inputs that are the same in each call, and the attributes."""
        self.module, self.graph, self._weights = module, module.graph, weights
        self.inputs = self.graph.find_nodes(op="placeholder")
        self.symbols = self._symbols()
        self.sizes = sampled({symbol: size for symbol, (size, *_) in self.symbols.items()})
        self.symbols = self._symbols()
        self._take_sizes_from_inputs()
        for node in [*filter(_is_idle, self.graph.nodes)]:
            node.replace_all_uses_with(node.args[0])
            self.graph.erase_node(node)
        for node in self.graph.nodes:  # such as unsqueeze_, which changes only its own view
            if name_of(node) in _OF_VIEWS and node.args[0].op == "call_function":
                node.target = _without_underscore(node) or node.target
        self.graph.eliminate_dead_code()
        self.bases = self._bases()
        self._make_functional()
        self.bases = self._bases()
        self.written = {base for node in self.graph.nodes for base in self.written_by(node)}
        self._constants = self._constant_nodes()

    def is_repeatable(self, nodes: Iterable[Node]) -> bool:
        """Whether a run of these that is discarded leaves no trace."""
        return not (self.writes_outside or any(map(_leaves_a_trace, nodes)))

    @property
    def writes_outside(self) -> bool:
        return any(base.op != "call_function" for base in self.written)

    @property
    def sees_strides(self) -> bool:
        """Whether a tensor in another layout could change a result."""
        return bool(self.written) or any(map(_sees_strides, self.graph.nodes))

    def sees_strides_of(self, given: Node) -> bool:
        """Whether holes in an input could change a result. Masks are often sliced with a step."""
        sharing = (node for node, base in self.bases.items() if base is given)
        readers = {user for node in sharing for user in node.users}
        written = {getattr(value_of(each), "dtype", None) for each in self.written}
        is_plain_mask = value_of(given).dtype == torch.bool and torch.bool not in written
        is_plain_mask &= not any(_sees_strides(n) or n.target in VIEWS for n in readers)
        return self.graph.output_node() in readers or (self.sees_strides and not is_plain_mask)

    def written_by(self, node: Node) -> set[Node]:
        """The nodes that made the memory which this one writes to."""
        if isinstance(node.target, torch._ops.HigherOrderOperator):
            return {self.bases[each] for each in node.all_input_nodes}
        if not isinstance(node.target, torch._ops.OpOverload):
            return set()
        formals, written = node.target._schema.arguments, list[Node]()
        given = dict(zip((each.name for each in formals), arguments(node), strict=True))
        is_training = given.get("training") or given.get("use_input_stats")  # of a norm
        for formal in formals:
            is_statistic = is_training and formal.name.startswith("running_")
            if is_statistic or (formal.alias_info and formal.alias_info.is_write):
                fx.map_arg(given[formal.name], written.append)
        return {self.bases[each] for each in written}

    def constant(self, node: Node) -> Constant | None:
        """It reads the graph's arguments."""
        value = value_of(node)
        if node not in self._constants or not isinstance(value, torch.Tensor):
            return None

        def read(given: Sequence[Any]) -> Any:
            with torch.no_grad(), torch.autocast(value.device.type, enabled=False):
                tensor = self._evaluated(node, given)
            return arrays.to_numpy(tensor if tensor.is_floating_point() else tensor.float())

        names = (self._weights.get(each, "") for each in self.weights_of([node]))
        return Constant(tuple(map(int, value.shape)), next(filter(None, names), ""), read)

    def is_constant(self, node: Node) -> bool:
        return node in self._constants

    def weights_of(self, nodes: Sequence[Node]) -> list[Node]:
        """The inputs and the attributes that some constants come from."""
        return sorted(each for each in ancestors(nodes) if each.op != "call_function")

    def _evaluated(self, node: Node, given: Sequence[Any]) -> Tensor:
        values: dict[Node, Any] = {}
        for each in sorted(ancestors([node])):
            if each.op == "call_function":
                args, kwargs = fx.map_arg((each.args, each.kwargs), values.__getitem__)
                values[each] = each.target(*args, **kwargs)
            else:
                is_input = each.op == "placeholder"
                values[each] = given[self.inputs.index(each)] if is_input else value_of(each)
        return values[node]

    def _symbols(self) -> dict[Any, tuple[Any, int, int | None]]:
        """Each one's SymInt, and which input has it as which of its sizes, or is it."""
        found: dict[Any, tuple[Any, int, int | None]] = {}
        for index, value in enumerate(map(value_of, self.inputs)):
            is_tensor = isinstance(value, torch.Tensor)
            for dim, size in enumerate(value.shape) if is_tensor else [(None, value)]:
                if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
                    found.setdefault(size.node.expr, (size, index, dim))
        return found

    def size_from(self, inputs: Sequence[Node], size: Any) -> Any:
        """An int, or a new node that computes a size from these copies of the inputs."""
        expression = size.node.expr if isinstance(size, torch.SymInt) else size
        if isinstance(expression, int) or expression.is_Integer:
            return int(expression)
        graph, proxies = inputs[0].graph, {}
        for symbol in expression.free_symbols:
            _, index, dim = self.symbols[symbol]
            node = inputs[index]
            node = node if dim is None else graph.call_function(_aten.sym_size.int, (node, dim))
            node.meta.setdefault("val", self.symbols[symbol][0])
            proxies[symbol] = fx.Proxy(node, fx.proxy.GraphAppendingTracer(graph))
        node = sympy_interp(PythonReferenceAnalysis, proxies, expression).node
        node.meta["val"] = size
        return node

    def _take_sizes_from_inputs(self) -> None:
        """So that no tensor is computed only to be measured."""
        known: dict[Any, Any] = {}
        for node in list(self.graph.nodes):
            size = value_of(node)
            if not isinstance(size, torch.SymInt) or node.op == "placeholder":
                continue
            expression, is_measured = size.node.expr, name_of(node) in ("sym_size", "sym_numel")
            if expression.is_Integer or (
                is_measured and expression.free_symbols <= {*self.symbols}
            ):
                if expression not in known:
                    with self.graph.inserting_before(node):
                        known[expression] = self.size_from(self.inputs, size)
                _replace_uses(node, known[expression])

    def _bases(self) -> dict[Node, Node]:
        """For each node, the one that made the memory which it may share."""
        bases: dict[Node, Node] = {}
        for node in self.graph.nodes:
            first = next(iter(node.all_input_nodes), None)
            bases[node] = bases[first] if first and _may_alias(node, first) else node
        return bases

    def _make_functional(self) -> None:
        """An op works out of place wherever nothing could tell."""
        sharing, writers = defaultdict[Node, list[Node]](list), defaultdict[Node, list[Node]](list)
        for node in self.graph.nodes:
            sharing[self.bases[node]].append(node)
            for base in self.written_by(node):
                writers[base].append(node)
        for base, nodes in writers.items():
            is_unseen = base.op == "call_function" and not any(
                user > node
                for node in nodes
                for earlier in sharing[base]
                for user in (earlier.users if earlier < node else ())
            )
            if is_unseen and all(targets := [*map(_out_of_place, nodes)]):
                for node, target in zip(nodes, targets, strict=True):
                    node.target, node.meta["is_copy"] = target, True

    def _constant_nodes(self) -> set[Node]:
        found: set[Node] = set()
        for node in self.graph.nodes:
            if node.op == "call_function":
                is_known = _is_pure(node) and found.issuperset(node.all_input_nodes)
            else:
                is_known = node in self._weights
            value = value_of(node)
            sizes = value.shape if isinstance(value, torch.Tensor) else [value]
            is_fixed = not any(isinstance(n, SYMBOLIC) and n.node.expr.free_symbols for n in sizes)
            if is_known and is_fixed and self.bases[node] not in self.written:
                found.add(node)
        return found


def _is_idle(node: Node) -> bool:
    """A dropout outside training, a slice of everything, or the watcher's alias of a weight."""
    name, given = name_of(node), arguments(node)
    if name == "alias":
        return given[0].op == "get_attr"
    if name.removesuffix("_") in _DROPOUTS:
        return given[1] == 0 or given[2] is False
    return name == "slice" and given[2:] == [0, sys.maxsize, 1]


def _may_alias(node: Node, first: Node) -> bool:
    if node.target is operator.getitem:  # of a split, whose list has its input's memory
        return not isinstance(value_of(first), tuple)
    if not isinstance(node.target, torch._ops.OpOverload) or node.meta.get("is_copy"):
        return False
    if any(each.alias_info for each in node.target._schema.returns):
        return True
    own, theirs = value_of(node), value_of(first)
    are_tensors = isinstance(own, torch.Tensor) and isinstance(theirs, torch.Tensor)
    return are_tensors and (torch._C._is_alias_of(own, theirs) or name_of(node) == "type_as")


def _without_underscore(node: Node) -> Any:
    name = name_of(node)
    packet = getattr(_aten, name[:-1], None) if name.endswith("_") else None
    overloads = (getattr(packet, each) for each in (packet.overloads() if packet else ()))
    own = [str(each.type) for each in node.target._schema.arguments] if packet else []
    return next(
        (op for op in overloads if [str(a.type) for a in op._schema.arguments] == own), None
    )


def _out_of_place(node: Node) -> Any:
    name, value, target = name_of(node), value_of(node), _without_underscore(node)
    if target is None or not (torch.Tag.pointwise in target.tags or name in _UNTAGGED):
        return None
    others = (value_of(each) for each in node.all_input_nodes)
    tensors = (each for each in others if isinstance(each, torch.Tensor))
    is_as_wide = all(
        torch.promote_types(each.dtype, value.dtype) == value.dtype for each in tensors
    )
    return target if is_as_wide else None


def _is_pure(node: Node) -> bool:
    if not isinstance(node.target, torch._ops.OpOverload):
        return node.target is operator.getitem
    return not (_is_random(node) or _is_foreign(node) or name_of(node) in _NOT_OF_THEIR_INPUTS)


def _leaves_a_trace(node: Node) -> bool:
    """It uses up random numbers, or could end a GPU's context with an index that has gone stale."""
    return _is_random(node) or _is_foreign(node) or name_of(node).startswith(_INDEXING)


def _is_random(node: Node) -> bool:
    if name_of(node) == "scaled_dot_product_attention":
        return arguments(node)[4] != 0
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def _sees_strides(node: Node) -> bool:
    """Random numbers are drawn in the order of a tensor's memory."""
    is_named = name_of(node) in _SEE_STRIDES or node.target is _aten.view.dtype
    return is_named or _is_foreign(node) or _is_random(node)


def _is_foreign(node: Node) -> bool:
    """Whether it is another library's op, or holds a graph, and so may do anything."""
    is_op = isinstance(node.target, torch._ops.OperatorBase)
    return is_op and getattr(node.target, "namespace", "") != "aten"


def _replace_uses(old: Node, new: Any) -> None:
    for user in list(old.users):
        given = user.args, user.kwargs
        user.args, user.kwargs = fx.map_arg(given, lambda each: new if each is old else each)
