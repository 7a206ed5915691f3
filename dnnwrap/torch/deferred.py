"""Front-ends that are written out within a larger forward.

That forward still runs, on a stand-in for its input. The stand-in lets the front-end's ops pass,
and at the last one gives their result. A rehearsal first makes sure that they are the ops expected,
and a call that strays from those starts again on the real input.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch

from dnnwrap.base.errors import InputError
from dnnwrap.torch.replacement import Replacement
from dnnwrap.torch.runners import FrontEnd
from dnnwrap.torch.stages import Module, Tensor, Unsupported

Op = tuple[Any, ...]  # a name, and the arguments that matter

_LAST_OPS = ("linear", "add")
_WITH_WEIGHTS, _WITH_SIZES = ("conv1d", "conv2d", "linear"), ("view", "add")


class _Strayed(Exception):
    pass


class _Call:
    def __init__(self, replacement: "Inlined", x: Tensor, dtype: Any) -> None:
        self.replacement, self.x, self.dtype, self.is_done = replacement, x, dtype, False
        self._ops = self._weights = 0

    def size(self) -> Sequence[int]:
        return self.replacement.front_end.convolved_size(self.x.shape)

    def apply(self, op: Op) -> Any:
        if self.is_done:
            raise InputError(
                f"{self.replacement.front_end.name} uses its input again after its front-end, "
                "which dnnwrap cannot follow. Use dnnwrap.torch.restore on that module."
            )
        if _outline(op) != self.replacement.script[self._ops]:
            raise _Strayed
        self._ops += 1
        if op[0] in _WITH_WEIGHTS:
            if op[1] is not self.replacement.front_end.stages[self._weights].module.weight:
                raise _Strayed
            self._weights += 1
        if op[0] not in _LAST_OPS:
            return _Proxy(self, is_input=False)
        self.is_done = True
        return self.replacement.result(self.x, self.dtype)


class _Ended(Exception):
    pass


class _Rehearsal(_Call):
    def __init__(self, replacement: "Inlined", x: Tensor) -> None:
        super().__init__(replacement, x, x.dtype)
        self.ops: list[Op] = []

    def size(self) -> Sequence[int]:
        self.ops += [] if self.ops[-1] == ("size",) else [("size",)]
        return super().size()

    def apply(self, op: Op) -> Any:
        self.ops.append(op)
        if op[0] in _LAST_OPS:
            raise _Ended
        return _Proxy(self, is_input=False)


class _Proxy:
    """Its size is the input's, or else that of the last convolution's result."""

    def __init__(self, call: _Call, is_input: bool) -> None:
        self._call, self._is_input, self.device = call, is_input, call.x.device

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = function.__name__
        if name in ("add", "__add__", "__radd__"):  # as torch.compile traces a sum
            ours, other = args if isinstance(args[0], cls) else args[::-1]
            return ours._call.apply(("add", other))
        if not isinstance(args[0], cls):
            raise _Strayed
        kept = args[1:2] if name != "gelu" else [(kwargs or {}).get("approximate", "none")]
        return args[0]._call.apply((name, *kept))

    @property
    def shape(self) -> Sequence[int]:
        return self._call.x.shape if self._is_input else tuple(self._call.size())

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def contiguous(self) -> "_Proxy":
        return self

    def unsqueeze(self, dim: int) -> Any:
        return self._call.apply(("unsqueeze", dim))

    def transpose(self, first: int, second: int) -> Any:
        return self._call.apply(("transpose", first, second))

    def permute(self, *dims: int) -> Any:
        is_swap = dims in ((0, 2, 1), (0, 2, 1, 3))
        return self._call.apply(("transpose", 1, 2) if is_swap else ("permute", *dims))

    def view(self, *size: int) -> Any:
        return self._call.apply(("view", *size))

    def reshape(self, *size: int) -> Any:
        return self.view(*size)

    def flatten(self, start_dim: int = 0) -> Any:
        return self._call.apply(("flatten", start_dim))

    def __add__(self, other: Tensor) -> Any:
        return self._call.apply(("add", other))


class Inlined(Replacement):
    def __init__(self, module: Module, front_end: FrontEnd, covered: Sequence[Module]) -> None:
        super().__init__(module, [front_end], covered)
        self.front_end = front_end
        self.script: list[Op] = []
        self._input_name = next(iter(self.__signature__.parameters), "")

    def result(self, x: Tensor, dtype: Any) -> Tensor:
        return self.front_end(x, dtype)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        x = args[0] if args else kwargs.get(self._input_name)
        dtype = self.front_end.dtype_for(x)
        if dtype is None:
            return self.original(*args, **kwargs)
        call = _Call(self, x, dtype)
        stand_in = _Proxy(call, is_input=True)
        try:
            if args:
                return self.original(stand_in, *args[1:], **kwargs)
            return self.original(**{**kwargs, self._input_name: stand_in})
        except Exception:  # it has strayed, or wants what the stand-in lacks
            if call.is_done:
                raise
        result = self.original(*args, **kwargs)
        self.warn("with these arguments its forward applies its layers in another way")
        return result

    def trace(self, size: Sequence[int]) -> list[Op]:
        """The ops that the forward applies to an input of this size. Other arguments are None."""
        weight = self.front_end.stages[0].module.weight
        rehearsal = _Rehearsal(self, torch.zeros((), device=weight.device).expand(size))
        required = [
            each
            for each in self.__signature__.parameters.values()
            if each.default is each.empty and each.kind is inspect.Parameter.POSITIONAL_OR_KEYWORD
        ]
        try:
            self.original(_Proxy(rehearsal, is_input=True), *[None] * (len(required) - 1))
        except _Ended:
            self.script = [_outline(op) for op in rehearsal.ops if op != ("size",)]
            return rehearsal.ops
        except Exception:  # whatever the stand-in lacks
            pass
        raise unknown_forward()


def _outline(op: Op) -> Op:
    """What is the same in every call."""
    return op[:1] if op[0] in _WITH_WEIGHTS + _WITH_SIZES else op


def check_ops(found: Sequence[Op], expected: Sequence[Op]) -> None:
    def plain(op: Op) -> Op:
        return tuple([id(each) if isinstance(each, torch.Tensor) else each for each in op])

    if [*map(plain, found)] != [*map(plain, expected)]:
        raise unknown_forward()


def unknown_forward() -> Unsupported:
    return Unsupported("its forward does not apply its layers in the way that dnnwrap knows")
