"""A function's ATen graph, from a run on fake tensors whose sizes are symbolic."""

import pickle
import random
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch._dynamo.source import LocalSource
from torch._subclasses import FakeTensorMode
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental import symbolic_shapes as shapes
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

from dnnwrap.importers.building.tensors import Unsupported
from dnnwrap.torch.aten.graph import AtenGraph
from dnnwrap.torch.aten.nodes import Module, Tensor, value_of
from dnnwrap.torch.aten.scalars import Scalars
from dnnwrap.torch.aten.sizes import SYMBOLIC
from dnnwrap.torch.aten.snapshot import Snapshot, weight_made_by

PLAIN = (type(None), bool, int, float, str, torch.dtype, torch.device)

_LIBRARIES = tuple(f"{Path(path).parent}/" for path in (torch.__file__, Path(__file__).parents[1]))
_ESCAPES = ("numpy", "tolist", "data_ptr", "__array__", "__dlpack__", "untyped_storage")
_lock = threading.RLock()  # make_fx keeps its state in globals
_thread = threading.local()


class Trace(NamedTuple):
    graph: AtenGraph  # of the call's tensors, to the leaves of its result
    structure: Any  # of the result
    folded: list[tuple[Tensor, int]]
    fakes: list[Tensor]
    shape_env: Any
    branches: list[Any]  # the guards that the user's own code has set


def is_tracing() -> bool:
    return getattr(_thread, "is_tracing", False)


def aten_graph(function: Callable[..., Any], fakes: Sequence[Any], fake_mode: Any) -> Any:
    """Before dispatch, it holds the user's own ops, the same on every device."""
    with _lock, fake_mode:
        return proxy_tensor.make_fx(function, pre_dispatch=True)(*fakes)


def trace(
    module: Module,
    call: Callable[..., Any],
    tensors: Sequence[Tensor],
    snapshot: Snapshot,
    fixed_dims: Sequence[int] = (),
) -> Trace:
    """Of `call(*tensors)`, which runs the module. It leaves the snapshot's state as it was.

    Raises Unsupported, where a graph would not do all that the call does.
    """
    shape_env = shapes.ShapeEnv(
        allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False, duck_shape=False
    )
    mode = FakeTensorMode(shape_env=shape_env, allow_non_fake_inputs=True, static_shapes=True)
    structures, generators, watcher = list[Any](), _generators(), _Watcher(shape_env.guards)

    def flat(*given: Tensor) -> list[Any]:
        with watcher, scalars:
            for hook in filter(weight_made_by, module._forward_pre_hooks.values()):
                hook(module, given)
            leaves, structure = pytree.tree_flatten(call(*given))
        structures.append(structure)
        for leaf in leaves:
            if not isinstance(leaf, (torch.Tensor, *SYMBOLIC, *PLAIN)):
                raise Unsupported(f"it returns a {type(leaf).__name__}")
        return leaves

    try:
        with _apart():
            scalars = Scalars(snapshot.tensors)
            fakes = [_fake(mode, n, each, fixed_dims) for n, each in enumerate(tensors)]
            graph = aten_graph(flat, fakes, mode)
            if watcher.failure:  # which the forward caught, and PyTorch would not have raised
                raise watcher.failure
        if pickle.dumps(generators) != pickle.dumps(_generators()):
            random.setstate(generators[0])
            np.random.set_state(generators[1])
            raise Unsupported("its forward draws random numbers in Python")
        if snapshot.has_changed():
            raise Unsupported("its forward changes Python's state")
    except Unsupported:
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0][:200] or type(error).__name__
        raise Unsupported(f"it cannot be traced{watcher.place}: {cause}") from error
    finally:
        snapshot.restore()
    names = {id(t): name for name, t in (*module.named_buffers(), *module.named_parameters())}
    weights = {
        node: weight_name(names.get(id(value_of(node)), ""))
        for node in graph.graph.nodes
        if node.op == "get_attr"
    }
    branches = [each for n, each in enumerate(shape_env.guards) if n not in watcher.guards_of_ops]
    scalars.guard_exactness()
    aten = AtenGraph(graph, weights)
    return Trace(aten, structures[0], scalars.folded, fakes, shape_env, branches)


def weight_name(key: str) -> str:
    owner, found, rest = f".{key}".partition(".parametrizations.")
    return f"{owner}.{rest.partition('.')[0]}"[1:] if found else key


@contextmanager
def _apart() -> Iterator[None]:
    """From the caller's modes, which would take a trace for work."""
    was_tracing, has_grad = is_tracing(), torch.is_grad_enabled()
    _thread.is_tracing = True
    try:
        with (
            _disable_current_modes(),
            torch.inference_mode(False),
            torch.set_grad_enabled(has_grad),
        ):
            yield
    finally:
        _thread.is_tracing = was_tracing


def _fake(mode: Any, number: int, tensor: Tensor, fixed_dims: Sequence[int]) -> Tensor:
    """Dense, with the axes in the same order in memory."""
    sizes = [
        size
        if dim in fixed_dims or size < 2
        else mode.shape_env.create_symintnode(
            mode.shape_env.create_symbol(
                size, LocalSource(f"t{number}_{dim}"), shapes.DimDynamic.DYNAMIC
            ),
            hint=size,
        )
        for dim, size in enumerate(tensor.shape)
    ]
    strides, step = [0] * tensor.ndim, 1
    for dim in reversed(memory_order(tensor)):
        strides[dim], step = step, step * sizes[dim]
    with mode:
        return torch.empty_strided(sizes, strides, dtype=tensor.dtype, device=tensor.device)


def memory_order(tensor: Tensor) -> list[int]:
    """The slowest axis first. PyTorch's formats go by the strides even of axes of size one."""
    strides, shape = (
        [each.node.hint if isinstance(each, torch.SymInt) else each for each in sizes]
        for sizes in (tensor.stride(), tensor.shape)
    )
    if not all(strides):  # it is broadcast, or its sizes depend on values
        return list(range(tensor.ndim))
    return sorted(range(tensor.ndim), key=lambda dim: (-strides[dim], shape[dim] == 1))


def _generators() -> tuple[Any, Any]:
    return random.getstate(), np.random.get_state()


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


class _Watcher(TorchFunctionMode):  # type: ignore[misc]
    """Marks each node with the user's line, and refuses what a graph would miss."""

    def __init__(self, guards: Sequence[Any]) -> None:
        super().__init__()
        self._guards, self.guards_of_ops = guards, set[int]()
        self.failure: Exception | None = None
        self.place = ""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        graph = proxy_tensor.get_proxy_mode().tracer.graph
        last, guards = next(iter(reversed(graph.nodes))), len(self._guards)
        try:
            if name in _ESCAPES:
                raise NotImplementedError("it reads a tensor's memory")
            result = _SYMBOLIC_FORMS.get(name, func)(*args, **kwargs or {})
        except Exception as error:
            self.failure, self.place = error, f", in {name} at {_users_line()}"
            raise
        self.guards_of_ops.update(range(guards, len(self._guards)))
        if last.next.op != "root":
            line = _users_line()
            while (last := last.next).op != "root":
                last.meta["line"] = line
        return result


def _users_line() -> str:
    """The innermost, outside PyTorch."""
    for frame, number in traceback.walk_stack(None):
        if not (path := frame.f_code.co_filename).startswith((*_LIBRARIES, "<eval_with_key>")):
            return f"{path}:{number}"
    return "an unknown line"
