"""A module's integer tensors of one value, folded into the sizes that it computes from them."""

import operator
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from dnnwrap.torch.aten.nodes import Tensor

_EXACT = 1 << 23  # up to here, a float32 quotient rounds to the right whole number
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_TAKE_SIZES = ("pad", "narrow", "view", "reshape")
_READS: dict[str, Callable[[Any], Any]] = {"item": lambda n: n, "int": int, "index": int}


class _Ratio(NamedTuple):
    numerator: Any  # an int or a SymInt
    denominator: int = 1
    sources: frozenset[int] = frozenset()  # the ids of the module's tensors


class Scalars(TorchFunctionMode):  # type: ignore[misc]
    """Each op still runs, on fake tensors. Beside it, this works out the value."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        super().__init__()
        # A meta tensor has no value. transformers' from_pretrained leaves unused ones in Mimi.
        with_values = (each for each in tensors if not each.is_meta)
        self._sources = {id(t): t for t in with_values if t.ndim == 0 and t.dtype == torch.int64}
        self._values = {key: each.item() for key, each in self._sources.items()}
        self._known = {  # with the tensor, so that its id stays its own
            key: (each, _Ratio(self._values[key], 1, frozenset([key])))
            for key, each in self._sources.items()
        }
        self._used: set[int] = set()
        self._dividends: list[Any] = []

    def guard_exactness(self) -> None:
        for each in self._dividends:
            bool(each < _EXACT)

    @property
    def folded(self) -> list[tuple[Tensor, int]]:
        """The tensors that the graph's sizes depend on, with their values."""
        return [(self._sources[key], self._values[key]) for key in self._used]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, full_name = kwargs or {}, getattr(func, "__name__", "")
        name = full_name.strip("_")
        first = self._ratio(args[0]) if args and isinstance(args[0], torch.Tensor) else None
        if first and name == "bool" and full_name != name:
            return bool(self._use(first) != 0)
        if first and name in _READS and full_name != "int" and self._is_integer(args[0]):
            return _READS[name](self._use(first))
        if name in _TAKE_SIZES or name == "getitem":
            args = (args[0], *(self._as_size(each, name in _TAKE_SIZES) for each in args[1:]))
        result = func(*args, **kwargs)
        is_written = first and result is args[0] and name not in ("to", "long")
        if is_written and id(result) not in self._sources:  # the trace checks those
            del self._known[id(result)]
        elif isinstance(result, torch.Tensor) and not result.ndim and not is_written:
            ratio = self._computed(name, args, kwargs, result)
            if ratio and any(id(each) in self._known for each in args):
                self._known[id(result)] = result, ratio
        return result

    def _computed(self, name: str, args: Any, kwargs: Any, result: Tensor) -> _Ratio | None:
        if not args or not (a := self._ratio(args[0])):
            return None
        if result.dtype not in (torch.int64, torch.float32, torch.bool):
            return None
        n, d, sources = a
        if name in ("ceil", "floor"):
            return _Ratio(n // d if name == "floor" else (n + d - 1) // d, 1, sources)
        if name in ("to", "long"):
            return a if d == 1 and result.dtype == torch.int64 else None
        if kwargs or len(args) != 2 or not (b := self._ratio(args[1])):
            return None
        sources |= b.sources
        if name in ("radd", "rsub", "rmul", "rdiv", "rtruediv", "rfloordiv", "rmod"):
            name, a, b = name[1:], b, a
        left, right = a.numerator * b.denominator, b.numerator * a.denominator
        common = a.denominator * b.denominator
        if name in ("add", "sub") and min(a.denominator, b.denominator) == 1:
            return _Ratio(getattr(operator, name)(left, right), common, sources)
        if common > 1:
            return None
        if name == "mul":
            return _Ratio(left * right, 1, sources)
        if name in _COMPARISONS:
            return _Ratio(int(bool(getattr(operator, name)(left, right))), 1, sources)
        if not isinstance(right, int) or right <= 0:
            return None
        if name in ("floordiv", "floor_divide", "mod", "remainder"):
            return _Ratio(left // right if "floor" in name else left % right, 1, sources)
        example = left.node.hint if isinstance(left, torch.SymInt) else left
        if name not in ("div", "truediv") or abs(example) >= _EXACT:
            return None
        self._dividends.append(left)
        return _Ratio(left, right, sources)

    def _ratio(self, given: Any) -> _Ratio | None:
        if type(given) is int or isinstance(given, torch.SymInt):
            return _Ratio(given)
        return self._known.get(id(given), (None, None))[1]

    def _is_integer(self, tensor: Any) -> bool:
        return id(tensor) in self._known and tensor.dtype == torch.int64

    def _use(self, ratio: _Ratio) -> Any:
        self._used |= ratio.sources
        return ratio.numerator

    def _as_size(self, given: Any, is_size: bool) -> Any:
        if isinstance(given, slice):
            return slice(*self._as_size((given.start, given.stop, given.step), True))
        if type(given) in (list, tuple):
            return type(given)(self._as_size(each, is_size) for each in given)
        is_known = is_size and self._is_integer(given)
        return self._use(self._known[id(given)][1]) if is_known else given
