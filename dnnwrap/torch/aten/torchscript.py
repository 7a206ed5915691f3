"""Tracing a TorchScript function by running its graph's ops one by one.

Its own interpreter would fix every size, and after a few calls run a fused kernel that no trace
sees.
"""

import dis
import operator
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from dnnwrap.importers.building.tensors import Unsupported
from dnnwrap.torch import modules
from dnnwrap.torch.aten.nodes import Module

_INTEGERS = (int, torch.SymInt)
_ARGUMENTS: dict[str, tuple[type, ...]] = {
    "Tensor": (torch.Tensor,),
    "int": _INTEGERS,
    "float": (float, int),
    "bool": (bool,),
}
_IN_PYTHON: dict[str, Callable[..., Any]] = {  # where the dispatcher has no such op
    "aten::size": lambda x, *dim: x.size(*dim),
    "aten::dim": lambda x: x.dim(),
    "aten::IntImplicit": operator.index,
    "aten::__getitem__": operator.getitem,
    **{f"aten::{name}": getattr(operator, name) for name in ("add", "sub", "mul", "floordiv")},
    "prim::ListConstruct": lambda *items: list(items),
    "prim::TupleConstruct": lambda *items: items,
    **dict.fromkeys(("prim::ListUnpack", "prim::TupleUnpack"), lambda items: items),
}


def _interpreted(function: Any, *args: Any, **kwargs: Any) -> Any:
    graph, formals = function.inlined_graph, function.schema.arguments
    given = [*args, *(kwargs.pop(each.name, each.default_value) for each in formals[len(args) :])]
    kinds = [str(each.type) for each in formals]
    if kwargs or not all(map(isinstance, given, (_ARGUMENTS.get(kind, ()) for kind in kinds))):
        raise Unsupported(f"it calls the TorchScript function {function.name} with other arguments")
    values = {
        own.unique(): float(value) if kind == "float" else value
        for own, kind, value in zip(graph.inputs(), kinds, given, strict=True)
    }
    for node in graph.nodes():
        result = _result(node, [values[each.unique()] for each in node.inputs()])
        names = [each.unique() for each in node.outputs()]
        is_unpacked = len(names) != 1 or node.kind().endswith("Unpack")
        values |= zip(names, result if is_unpacked else [result], strict=True)
    return values[next(graph.outputs()).unique()]


def _result(node: Any, given: Sequence[Any]) -> Any:
    kind = node.kind()
    if kind == "prim::Constant":
        return node.output().toIValue()
    if kind.startswith("aten::") and "Tensor" in str(node.outputsAt(0).type()):
        schema = torch._C.parse_schema(node.schema())
        op = getattr(getattr(torch.ops.aten, kind[6:]), schema.overload_name or "default")
        if torch._C._dispatch_has_kernel(op.name()):
            pairs = list(zip(schema.arguments, given, strict=True))
            keywords = {formal.name: value for formal, value in pairs if formal.kwarg_only}
            return op(*given[: len(given) - len(keywords)], **keywords)
    if kind not in _IN_PYTHON:
        raise Unsupported(f"it calls a TorchScript function that has a {kind}")
    return _IN_PYTHON[kind](*given)


class _Globals(dict[str, Any]):
    """A live view of a function's, in which TorchScript functions can be traced."""

    def __init__(self, own: dict[str, Any]) -> None:
        super().__init__({name: value for name, value in own.items() if name.startswith("__")})
        self._own = own

    def __missing__(self, name: str) -> Any:
        value = self._own[name]
        return partial(_interpreted, value) if _is_script(value) else value


def traceable(function: Any) -> Any:
    """It, or if it names a TorchScript function, a copy with such globals."""
    if not isinstance(function, types.FunctionType):
        return function
    code, own = function.__code__, function.__globals__
    names_one = any(_is_script(own.get(name)) for name in code.co_names)
    if not names_one or any(each.opname == "STORE_GLOBAL" for each in dis.get_instructions(code)):
        return function
    copy = types.FunctionType(
        code, _Globals(own), None, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


class _Forward(modules.Equivalent):
    """The copy, in the thread that traces. Any other calls what the module had."""

    def __init__(self, copy: Callable[..., Any], module: Module) -> None:
        self._copy, self._own = partial(copy, module), module.forward
        self._thread = threading.get_ident()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        forward = self._copy if threading.get_ident() == self._thread else self._own
        return forward(*args, **kwargs)


@contextmanager
def traceable_within(module: Module) -> Iterator[None]:
    """Each module whose forward names one has such a copy meanwhile."""
    with ExitStack() as owner:
        for each in module.modules():
            is_own = isinstance(modules.own_forward(each), modules.Equivalent | None)
            if is_own and (copy := traceable(type(each).forward)) is not type(each).forward:
                owner.callback(_put_back, vars(each), vars(each).get("forward"))
                vars(each)["forward"] = _Forward(copy, each)
        yield


def _put_back(attributes: dict[str, Any], forward: Any) -> None:
    if forward:
        attributes["forward"] = forward
    else:
        del attributes["forward"]


def _is_script(value: object) -> bool:
    return isinstance(value, torch.jit.ScriptFunction)
