"""A call's arguments, as its tensors and a key for all the rest."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree

from dnnwrap.importers.building.tensors import Unsupported
from dnnwrap.torch.aten.nodes import Tensor
from dnnwrap.torch.aten.tracing import PLAIN

TENSORS = (torch.Tensor, torch.nn.Parameter)  # and no subclass, whose ops a trace would not see


class _Slot(NamedTuple):
    """A tensor's place."""

    dtype: Any
    device: Any
    rank: int


class Call(NamedTuple):
    """Those that are equal differ only in their tensors' sizes, layouts and values."""

    leaves: tuple[Hashable, ...]  # each is a _Slot, or a value with its type
    names: tuple[str, ...]  # of the keywords
    structure: Any  # None where each argument is a leaf

    def arguments(self, tensors: Sequence[Tensor]) -> tuple[Sequence[Any], dict[str, Any]]:
        given = iter(tensors)
        values = [next(given) if type(each) is _Slot else each[0] for each in self.leaves]  # type: ignore[index]
        if self.structure is not None:
            values = pytree.tree_unflatten(values, self.structure)
        count = len(values) - len(self.names)
        return values[:count], dict(zip(self.names, values[count:], strict=True))


def split(args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Call, list[Tensor]]:
    values, structure = [*args, *kwargs.values()], None
    if not all(type(each) in TENSORS or type(each) in PLAIN for each in values):
        values, structure = pytree.tree_flatten(values)
    leaves, tensors = list[Any](), []
    for each in values:
        if type(each) in TENSORS and each.layout is torch.strided and not each.is_nested:
            leaves.append(_Slot(each.dtype, each.device, each.ndim))
            tensors.append(each)
        elif type(each) in PLAIN:
            leaves.append((each, type(each)))
        else:
            raise Unsupported(f"it is given a {type(each).__name__}")
    return Call(tuple(leaves), tuple(kwargs), structure), tensors
