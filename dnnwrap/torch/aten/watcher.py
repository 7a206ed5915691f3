"""What stands between a forward and PyTorch while it is traced."""

import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch._subclasses import FakeTensor
from torch.fx.experimental import proxy_tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from dnnwrap.torch.aten.nodes import Tensor

_LIBRARIES = tuple(f"{Path(path).parent}/" for path in (torch.__file__, Path(__file__).parents[1]))
_MOST_NODES = 10_000
_REFUSED = {
    **dict.fromkeys(
        ("data", "numpy", "tolist", "data_ptr", "__array__", "__dlpack__", "untyped_storage"),
        "it goes around PyTorch to a tensor's memory",
    ),
    **dict.fromkeys(("gru", "lstm", "rnn_tanh", "rnn_relu"), "a trace would unroll it"),
    **dict.fromkeys(("grad", "backward"), "it takes a gradient"),
}


class Watcher(TorchFunctionMode):  # type: ignore[misc]
    """Marks each node with the user's line, and refuses what a graph would miss."""

    def __init__(self, guards: Sequence[Any]) -> None:
        super().__init__()
        self._guards, self.guards_of_ops = guards, set[int]()
        self._graph = proxy_tensor.get_proxy_mode().tracer.graph
        self.failure: Exception | None = None
        self.place = ""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        is_property = name in ("__get__", "__set__")
        name = getattr(func.__self__, "__name__", "") if is_property else name
        last, guards = next(iter(reversed(self._graph.nodes))), len(self._guards)
        try:
            if name in _REFUSED or len(self._graph.nodes) > _MOST_NODES:
                raise NotImplementedError(_REFUSED.get(name, f"it has over {_MOST_NODES} ops"))
            result = _on_fakes(_SYMBOLIC_FORMS.get(name, func), args, kwargs or {})
        except Exception as error:
            self.failure, self.place = error, f", in {name} at {_users_line()}"
            raise
        self.guards_of_ops.update(range(guards, len(self._guards)))
        if last.next.op != "root":
            line = _users_line()
            while (last := last.next).op != "root":
                last.meta["line"] = line
        return result


def _on_fakes(func: Any, args: Any, kwargs: Any) -> Any:
    """An op on real tensors alone could run, and so read or write a weight behind the graph."""
    reals = {}

    def faked(tensor: Tensor) -> Tensor:
        if isinstance(tensor, FakeTensor):
            return tensor
        fake = torch.ops.aten.alias.default(tensor)
        reals[id(fake)] = tensor, fake
        return fake

    args, kwargs = pytree.tree_map_only(torch.Tensor, faked, (args, kwargs))
    result = func(*args, **kwargs)
    return reals.get(id(result), [result])[0]  # so that `self.x = self.x.to(...)` changes nothing


def _max_pool1d(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor:
    given = zip((kernel_size, stride or kernel_size, padding, dilation), (1, 1, 0, 1), strict=True)
    sizes = [(other, *([own] if isinstance(own, int) else own)) for own, other in given]
    return torch.max_pool2d(input.unsqueeze(-2), *sizes, ceil_mode).squeeze(-2)


_SYMBOLIC_FORMS = {"max_pool1d": _max_pool1d}  # of ops whose own would fix the length


def _users_line() -> str:
    """The innermost, outside PyTorch."""
    for frame, number in traceback.walk_stack(None):
        if not (path := frame.f_code.co_filename).startswith((*_LIBRARIES, "<eval_with_key>")):
            return f"{path}:{number}"
    return "an unknown line"
