"""An accelerated module within torch.compile, to which it is one op.

Dynamo still traces the module's own forward, for its guards and its results' shapes. Nothing reads
the values, so the compiler drops that work. The module is named by a tensor, on which Dynamo sets
no guard, so equal blocks share their code.
"""

import itertools
import weakref
from typing import Any

import torch
from torch.utils import _pytree as pytree

from dnnwrap.importers.building.tensors import Unsupported
from dnnwrap.torch.aten.nodes import Tensor
from dnnwrap.torch.drop_in import calls

_numbers = itertools.count()
_forwards: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_calls: list[calls.Call] = []


class _State:
    is_within = False  # a module that will be one op


_state = _State()


def handle_for(accelerated: Any) -> Tensor:
    number = next(_numbers)
    _forwards[number] = accelerated
    with torch.inference_mode(False):
        return torch.tensor([number], device="cpu")


def call(accelerated: Any, args: Any, kwargs: Any) -> Any:
    """Dynamo traces this."""
    values = [*args, *kwargs.values()]
    tensors = [each for each in values if isinstance(each, torch.Tensor)]
    # A guard on a number's value could make the caller's code compile again and again.
    is_plain = all(each is None or isinstance(each, torch.Tensor) for each in values)
    is_free = accelerated.is_tried and not (_state.is_within or accelerated.module.training)
    index = None
    if is_free and is_plain and not _needs_gradient(accelerated.module, tensors):
        index = _call_index(accelerated.handle, len(args), *kwargs, *values)
    if index is None:
        return accelerated.original(*args, **kwargs)
    _state.is_within = True
    try:
        leaves, structure = pytree.tree_flatten(accelerated.original(*args, **kwargs))
    finally:
        _state.is_within = False
    like = [each for each in leaves if isinstance(each, torch.Tensor)]
    layout = [n for each in like for n in (each.ndim, *each.shape, *each.stride())]
    kinds = " ".join([f"{each.dtype}@{each.device}" for each in like])
    results = iter(torch.ops.dnnwrap.module(accelerated.handle, index, tensors, layout, kinds))
    found = [next(results) if isinstance(each, torch.Tensor) else each for each in leaves]
    return pytree.tree_unflatten(found, structure)


def _needs_gradient(module: Any, tensors: list[Tensor]) -> bool:
    if not torch.is_grad_enabled():
        return False
    return any(each.requires_grad for each in (*tensors, *module.parameters()))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _call_index(handle: Tensor, positional: int, *rest: Any) -> int | None:
    """Run once, on real values, as Dynamo compiles. None where the module cannot be one op."""
    if torch.compiler.is_exporting():  # that program must run without dnnwrap
        return None
    count = (len(rest) - positional) // 2
    names, values = rest[:count], rest[count:]
    args, kwargs = values[:positional], dict(zip(names, values[positional:], strict=True))
    try:
        traced, *_ = _forwards[int(handle)].traced_for(args, kwargs)
    except Unsupported:
        return None
    if (own := calls.split(args, kwargs)[0]) not in _calls:
        _calls.append(own)
    return _calls.index(own) if traced.is_closed else None


def _like_results(
    handle: Tensor, index: int, tensors: list[Tensor], layout: list[int], kinds: str
) -> list[Tensor]:
    results, numbers = [], iter(layout)
    for dtype, device in (kind.removeprefix("torch.").split("@") for kind in kinds.split()):
        rank = next(numbers)
        shape, strides = ([next(numbers) for _ in range(rank)] for _ in range(2))
        order = sorted(range(rank), key=lambda dim: strides[dim], reverse=True)
        results.append(
            torch.empty_permuted(shape, order, dtype=getattr(torch, dtype), device=device)
        )
    return results


def _results(
    handle: Tensor, index: int, tensors: list[Tensor], layout: list[int], kinds: str
) -> list[Tensor]:
    args, kwargs = _calls[index].arguments(tensors)
    with torch.no_grad():
        leaves = pytree.tree_leaves(_forwards[int(handle)](*args, **kwargs))
    found = [each for each in leaves if isinstance(each, torch.Tensor)]
    results = _like_results(handle, index, tensors, layout, kinds)
    return [like.copy_(each) for like, each in zip(results, found, strict=True)]


torch.library.custom_op(
    "dnnwrap::module",
    _results,
    mutates_args=(),
    tags=[torch.Tag.cudagraph_unsafe],  # a replay would not see that the weights have changed
    schema="(Tensor handle, int index, Tensor[] tensors, SymInt[] layout, str kinds) -> Tensor[]",
).register_fake(_like_results)
