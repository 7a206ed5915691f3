"""PyTorch's symbolic sizes, as a builder's samples."""

import functools
import operator
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from dnnwrap.importers.building.tensors import Size, Unsupported, at_example, is_fixed, samples_of

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: functools.reduce(operator.mul, factors),
    **dict.fromkeys(("Pow", "PowByNatural"), operator.pow),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), operator.truediv),
    **{"Equality": operator.eq, "Unequality": operator.ne, "Not": np.logical_not},
    **{"StrictLessThan": operator.lt, "StrictGreaterThan": operator.gt},
    **{"LessThan": operator.le, "GreaterThan": operator.ge},
    "And": lambda *terms: functools.reduce(operator.and_, terms),
    "Or": lambda *terms: functools.reduce(operator.or_, terms),
    "ToFloat": np.float64,
    "CeilToInt": lambda x: np.ceil(x).astype(np.int64),
    "FloorToInt": lambda x: np.floor(x).astype(np.int64),
    "TruncToInt": lambda x: np.trunc(x).astype(np.int64),
}
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


class Sizes:
    def __init__(self, samples: Mapping[Any, Any]) -> None:
        """For each of the inputs' symbols."""
        self._known = dict(samples)

    def __call__(self, size: Any) -> Size:
        if not isinstance(size, SYMBOLIC):
            return size
        samples = self.evaluated(size.node.expr)
        return at_example(samples) if is_fixed(samples) else samples

    def evaluated(self, expression: Any) -> Any:
        if expression not in self._known:
            function = _FUNCTIONS.get(type(expression).__name__)
            if expression.is_Number:
                value = int(expression) if expression.is_Integer else float(expression)
            elif function:
                with np.errstate(all="ignore"):
                    value = function(*map(self.evaluated, expression.args))
            else:
                raise Unsupported(f"dnnwrap cannot follow its size, {expression}")
            self._known[expression] = value
        return self._known[expression]


def sampled(symbols: Mapping[Any, Any]) -> Sizes:
    """From each symbol's SymInt. One that a guard holds within a few values is fixed.

    A Linear does that to the frequencies, which then cannot be taken for time.
    """
    samples = {s: samples_of(size.node.hint, n) for n, (s, size) in enumerate(symbols.items())}
    free = Sizes(samples)
    for guard in [*next(iter(symbols.values())).node.shape_env.guards] if symbols else ():
        symbol, *others = guard.expr.free_symbols or [None]
        if guard.expr.is_Equality and symbol in symbols and not others:
            with suppress(Unsupported):
                difference = free.evaluated(guard.expr.lhs - guard.expr.rhs)
                distance = np.abs(difference[np.argsort(free.evaluated(symbol))])
                if distance[-1] and (np.diff(distance) >= 0).all():
                    samples[symbol] = int(symbols[symbol])
    return Sizes(samples)
