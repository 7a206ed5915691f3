"""One trace of a module, with the guards under which it stands for the module's forward."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP
from torch.utils import _pytree as pytree

from dnnwrap.base.caches import Memo
from dnnwrap.importers.building.tensors import Unsupported
from dnnwrap.torch.aten import regions, rewriting, torchscript, tracing
from dnnwrap.torch.aten.importer import DENSE
from dnnwrap.torch.aten.nodes import Module, Node, Tensor, name_of, value_of
from dnnwrap.torch.aten.sizes import Sizes
from dnnwrap.torch.aten.snapshot import Snapshot
from dnnwrap.torch.drop_in.calls import Call
from dnnwrap.torch.partitioned import Options, Partitioned, run_region


class Stale(Exception):
    """The module is no longer what was traced."""


class Convolution(NamedTuple):
    """Of one call."""

    layer: str
    multiply_adds: int
    why_left: str | None


class Traced:
    def __init__(
        self, module: Module, call: Call, tensors: Sequence[Tensor], options: Options
    ) -> None:
        """Hold `tracing.LOCK`. Raises Unsupported."""

        def forward(*fakes: Tensor) -> Any:
            args, kwargs = call.arguments(fakes)
            given = Snapshot(args, kwargs)
            result = torchscript.traceable(type(module).forward)(module, *args, **kwargs)
            if given.has_changed():
                raise Unsupported("its forward changes an argument")
            return result

        self._snapshot = Snapshot(module)
        trace = tracing.trace(module, forward, tensors, self._snapshot)
        graph, self._structure, self._folded = trace.graph, trace.structure, trace.folded
        self._graph, self._fakes, self._sees_strides = graph, trace.fakes, graph.sees_strides
        self._must_be_dense = [*map(graph.sees_strides_of, graph.inputs)]
        self._found = regions.partition(graph, lambda conv: _refusal(conv, options))
        if not self._found.regions:
            raise Unsupported(next(iter(self._found.left.values()), "it runs no convolution"))
        folded, name = [tensor for tensor, _ in trace.folded], type(module).__name__
        self._partitioned = Partitioned(name, graph, self._found, options, folded)
        rest = rewriting.rewritten(graph, self._found.regions, rewriting.calling(run_region))
        self.weights = [value_of(node) for node in graph.graph.nodes if node.op == "get_attr"]
        self._described = _described(self.weights)
        # Whether a compiler loses nothing where this is one op to it.
        self.is_closed = not (graph.writes_outside or folded)
        self.is_closed &= not any(name_of(node) in _HEAVY for node in rest.graph.nodes)
        self._partitioned.forward = rewriting.eager(rest)

        sizes = [size for fake in trace.fakes for size in fake.shape]
        guards = trace.shape_env.produce_guards_expression(sizes, ignore_static=False)
        self._guards = compile(guards or "True", "<guards>", "eval")
        self._orders = [*map(tracing.memory_order, tensors)]
        self._accepted: Memo[object, bool] = Memo(1024)

    def accepts(self, tensors: Sequence[Tensor], layouts: object) -> bool:
        """`layouts` is a key for their shapes and strides."""
        known = self._accepted.get(layouts)
        if known is None:
            sizes = {f"t{n}": size for n, size in enumerate(n for t in tensors for n in t.shape)}
            try:
                known = bool(eval(self._guards, SYMPY_INTERP, {"L": sizes}))
            except ZeroDivisionError:
                known = False
            known = known and [*map(tracing.memory_order, tensors)] == self._orders
            self._accepted.remember(layouts, known)
        return known

    def takes_strides(self, tensors: Sequence[Tensor]) -> bool:
        """It was traced on dense ones, for which `contiguous` does nothing."""
        return all(
            each.permute(tracing.memory_order(each)).is_contiguous()
            for each, must in zip(tensors, self._must_be_dense, strict=True)
            if must or (self._sees_strides and 0 in each.stride())
        )

    def fixes_other_sizes(self, tensors: Sequence[Tensor]) -> bool:
        """Whether the forward made a Python int of a length, and they have another."""
        return any(
            isinstance(own, torch.SymInt) and own.node.expr.is_Integer and own.node.hint != size
            for fake, tensor in zip(self._fakes, tensors, strict=True)
            for own, size in zip(fake.shape[1:], tensor.shape[1:], strict=True)
        )

    def __call__(self, tensors: Sequence[Tensor]) -> tuple[Any, dict[int, str]]:
        """The result, and why PyTorch ran any region. Raises Stale before any side effect."""
        leaves, left = self._partitioned(tensors, self._verify)
        is_one = self._structure.num_nodes == 1 == len(leaves)
        return leaves[0] if is_one else pytree.tree_unflatten(leaves, self._structure), left

    def takes_any(self, left: dict[int, str]) -> bool:
        return len(left) < len(self._found.regions)

    def convolutions(self, layouts: Sequence[Any], left: dict[int, str]) -> list[Convolution]:
        symbols = self._graph.symbols.items()
        sizes = Sizes({s: np.array(layouts[index][0][dim]) for s, (_, index, dim) in symbols})
        why: dict[Node, str | None] = dict(self._found.left)
        for index, region in enumerate(self._found.regions):
            why |= dict.fromkeys(regions.convolutions(region.nodes), left.get(index))
        with tracing.LOCK:
            return [
                Convolution(self._layer(conv), int(sizes(regions.multiply_adds(conv))), reason)
                for conv, reason in why.items()
            ]

    def _layer(self, conv: Node) -> str:
        weight = self._graph.constant(conv.args[1])
        return weight.name.rpartition(".")[0] if weight else ""

    def _verify(self, has_new_values: bool) -> None:
        if self._snapshot.has_changed():
            with tracing.LOCK:  # a trace in another thread puts back what it has changed
                if self._snapshot.has_changed():
                    raise Stale
        if _described(self.weights) != self._described:
            raise Stale
        if has_new_values and any(tensor.item() != value for tensor, value in self._folded):
            raise Stale


_HEAVY = (*DENSE, "scaled_dot_product_attention", "bmm", "einsum")


def _refusal(node: Node, options: Options) -> str | None:
    is_conv = regions.convolutions([node])
    return options.refusal(value_of(node).device) if is_conv else None


def _described(tensors: Sequence[Tensor]) -> list[Any]:
    """What an assignment to `data` can change."""
    return [(each.shape, each.stride(), each.dtype, each.get_device()) for each in tensors]
