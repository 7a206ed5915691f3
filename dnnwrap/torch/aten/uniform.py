"""Tensors whose values are all one number, such as the mask of a batch with no padding."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import fx

from dnnwrap.importers.building.tensors import Unsupported, is_fixed, same
from dnnwrap.torch.aten.nodes import Node, arguments, name_of, value_of
from dnnwrap.torch.aten.sizes import SYMBOLIC, Sizes
from dnnwrap.torch.aten.table import CASTS, IDENTITIES, RESHAPES

_FILLS = {
    **dict.fromkeys(("ones", "ones_like", "new_ones"), 1),
    **dict.fromkeys(("zeros", "zeros_like", "new_zeros"), 0),
}
_ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {"mul": operator.mul, "div": np.true_divide}
_COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}


class _Indices(NamedTuple):
    """A tensor whose values all lie in range(end)."""

    end: Any


class Uniform:
    def __init__(self, sizes: Sizes, is_written: Callable[[Node], bool]) -> None:
        self._sizes, self._is_written = sizes, is_written
        self._known: dict[Node, Any] = {}

    def add(self, node: Node) -> None:
        """In the graph's order."""
        value = value_of(node)
        if isinstance(value, torch.Tensor) and not self._is_written(node):
            try:
                found = self._folded(name_of(node), node, *arguments(node))
            except (Unsupported, KeyError):
                return
            if found is not None and _holds(value.dtype, found):
                self._known[node] = found

    def number(self, node: Node) -> Any:
        """Or None. It is samples where it depends on the input's size."""
        found = self._known.get(node)
        return None if isinstance(found, _Indices) else found

    def _folded(self, name: str, node: Node, *given: Any) -> Any:
        if name in _FILLS:
            return _FILLS[name]
        if node.target is torch.ops.aten.arange.default:
            return _Indices(self._operand(given[0]))
        if name in (*IDENTITIES, *CASTS, *RESHAPES, "expand", "expand_as", "repeat"):
            return None if node.target is torch.ops.aten.view.dtype else self._operand(given[0])
        if name not in (*_ARITHMETIC, *_COMPARISONS, "sum", "bitwise_not", "logical_not"):
            return None
        first = self._operand(given[0])
        if isinstance(first, _Indices):
            is_bound = name in ("lt", "ge") and same(first.end, self._operand(given[1]))
            return int(name == "lt") if is_bound else None
        if name == "sum":
            return first * (self._count(given[0]) // self._count(node))
        if name.endswith("_not"):
            return int(not first) if value_of(given[0]).dtype == torch.bool else None
        second = self._operand(given[1])
        if isinstance(second, _Indices) or len(given) > 2:
            return None
        if name in _ARITHMETIC:
            return _ARITHMETIC[name](first, second) if np.all(second) else None
        # Shorter inputs than the samples could compare otherwise.
        is_settled = is_fixed(first) and is_fixed(second)
        return int(np.all(_COMPARISONS[name](first, second))) if is_settled else None

    def _operand(self, given: Any) -> Any:
        if not isinstance(given, fx.Node):
            return given
        value = value_of(given)
        return self._sizes(value) if isinstance(value, SYMBOLIC) else self._known[given]

    def _count(self, node: Node) -> Any:
        return self._sizes(value_of(node).numel())


def _holds(dtype: Any, number: Any) -> bool:
    """Exactly, or for a fraction within rounding."""
    values = np.asarray(number.end if isinstance(number, _Indices) else number)
    if dtype in (torch.float32, torch.float64):
        return True
    if dtype.is_floating_point:
        return bool((abs(values) <= 1).all())
    is_wide = dtype in (torch.int32, torch.int64)
    return bool((values == values.round()).all() if is_wide else np.isin(values, (0, 1)).all())
