"""torch.compile(model, backend="dnnwrap"): we take the regions, and Inductor the rest."""

import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from unittest import mock

import torch

from dnnwrap.torch.aten import regions, rewriting, table, tracing
from dnnwrap.torch.aten.graph import AtenGraph
from dnnwrap.torch.aten.nodes import CONVOLUTIONS, Node, Tensor, name_of, value_of
from dnnwrap.torch.partitioned import Options, Partitioned, checked_options, run_region

_FREE = {  # of a graph that is not worth compiling
    *table.IDENTITIES,
    *table.RESHAPES,
    *("permute", "transpose", "slice", "select", "sym_size", "dnnwrap::region"),
}


def compile_graph(
    module: Any,
    examples: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """Of the options, `runtime` and `frozen` are ours, and the others are Inductor's."""
    others = dict(options or {})
    own = checked_options(others.pop("runtime", None), others.pop("frozen", False))
    others = torch._inductor.list_mode_options(mode or "default") | others

    def inductor(rest: Any) -> Callable[..., Any]:
        return torch._inductor.compile(rest, list(examples), others)

    if not any(map(_is_convolution, module.graph.nodes)):
        return inductor(module)
    inputs = module.graph.find_nodes(op="placeholder")
    try:
        graph = _aten_graph(module, inputs, examples)
    except Exception as error:  # Inductor then says what is wrong, if anything is
        return _all_by(inductor, module, f"it cannot be traced: {error}")
    found = regions.partition(graph, lambda conv: _refusal(conv, own))
    if not found.regions:
        return _all_by(inductor, module, next(iter(found.left.values()), "its result is unused"))

    def as_op(new: Any, x: Node, index: int, copies: Sequence[Node]) -> Node:
        region = found.regions[index]
        sizes = [graph.size_from(copies, n) for y in region.outputs for n in value_of(y).shape]
        orders = ("".join(map(str, spec.memory_order)) for _, spec in region.outputs.values())
        given = x, index, sizes, " ".join(orders), rewriting.dtype_of(region)
        return new.call_function(torch.ops.dnnwrap.region.default, given)

    partitioned = Partitioned("torch.compile", graph, found, own)
    rest = rewriting.rewritten(graph, found.regions, rewriting.calling(run_region))
    if not all(map(_is_free, rest.graph.nodes)):
        rest = rewriting.rewritten(graph, found.regions, as_op)
        _copy_sources(module, rest)
        partitioned.forward = inductor(rest)
    else:
        partitioned.forward = rewriting.eager(rest)
    return lambda *given: partitioned(given)[0]


def _copy_sources(module: Any, rest: Any) -> None:
    """By which Inductor knows the inputs that never move, and need no copy into a CUDA graph."""
    inputs = (each.graph.find_nodes(op="placeholder") for each in (rest, module))
    for ours, theirs in zip(*inputs, strict=True):
        ours.meta, ours._dynamo_source = theirs.meta, theirs._dynamo_source
    if not rest.state_dict():  # whose keys Dynamo would not know
        rest.meta.update(module.meta)
        rest._param_name_to_source = {}


class _OnFakes(torch.fx.Interpreter):  # type: ignore[misc]
    """With Inductor's freezing on, weights are real attributes, to which a trace must not write."""

    def get_attr(self, target: str, args: Any, kwargs: Any) -> Any:
        value = self.fetch_attr(target)
        return torch.ops.aten.alias.default(value) if isinstance(value, torch.Tensor) else value


def _aten_graph(module: Any, inputs: Sequence[Node], examples: Sequence[Any]) -> AtenGraph:
    fakes = [node.meta["example_value"] for node in inputs]
    has_graphs = any(
        isinstance(n.target, torch._ops.HigherOrderOperator) for n in module.graph.nodes
    )
    if has_graphs and torch.is_grad_enabled() and any(map(_needs_gradient, fakes)):
        raise RuntimeError("a trace would lose its own backward passes and checkpoints")
    fake_mode = next(each.fake_mode for each in fakes if isinstance(each, torch.Tensor))
    with mock.patch.object(fake_mode, "allow_non_fake_inputs", True):
        traced = tracing.aten_graph(lambda *given: _OnFakes(module).run(*given), fakes, fake_mode)
    weights = dict.fromkeys((node for node in traced.graph.nodes if node.op == "get_attr"), "")
    ours = traced.graph.find_nodes(op="placeholder")
    for node, theirs, example in zip(ours, inputs, examples, strict=True):
        is_static = getattr(example, "_dynamo_static_input_type", None)
        if isinstance(example, torch.nn.Parameter) or is_static:
            weights[node] = _name(theirs)
    return AtenGraph(traced, weights)


def _name(node: Node) -> str:
    """As in a state dict, from Dynamo's l_self_modules_conv_parameters_weight_."""
    _, *parts = re.split("_(?:modules|parameters|buffers)_", node.target.removesuffix("_"))
    return tracing.weight_name(".".join(parts))


def _refusal(node: Node, options: Options) -> str | None:
    described = node.meta.get("tensor_meta")
    if getattr(described, "requires_grad", False):
        return "it needs a gradient"
    return options.refusal(value_of(node).device) if name_of(node) in CONVOLUTIONS else None


def _needs_gradient(value: Any) -> bool:
    return getattr(value, "requires_grad", False)


def _is_convolution(node: Node) -> bool:
    name = getattr(node.target, "__name__", "").partition(".")[0]
    return name in CONVOLUTIONS or node.op == "call_module"


def _is_free(node: Node) -> bool:
    name = name_of(node)
    return not name or name in _FREE or name.startswith("python::")


def _all_by(inductor: Callable[[Any], Any], module: Any, why: str) -> Any:
    message = f"dnnwrap takes no convolution of a compiled graph: {why}."
    warnings.warn(message, RuntimeWarning, stacklevel=1)
    return inductor(module)


def _results(x: Tensor, index: int, sizes: list[int], orders: str, dtype: Any) -> list[Tensor]:
    return run_region(x, index)


def _like_results(x: Tensor, index: int, sizes: list[int], orders: str, dtype: Any) -> list[Tensor]:
    """It may not depend on the index, since compiled code is cached between processes."""
    left = iter(sizes)
    return [
        rewriting.empty_result(x, [next(left) for _ in own], [*map(int, own)], dtype)
        for own in orders.split()
    ]


torch.library.custom_op(
    "dnnwrap::region",
    _results,
    mutates_args=(),
    tags=[torch.Tag.cudagraph_unsafe],  # a replay would not see that the weights have changed
    schema="(Tensor x, int index, SymInt[] sizes, str orders, ScalarType dtype) -> Tensor[]",
).register_fake(_like_results)
