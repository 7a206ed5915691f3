"""A function's ATen graph, from a run on fake tensors whose sizes are symbolic."""

import functools
import gc
import pickle
import random
import sys
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch._dynamo.source import LocalSource
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental import symbolic_shapes as shapes
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

from dnnwrap.importers.building.tensors import Unsupported
from dnnwrap.torch.aten import torchscript
from dnnwrap.torch.aten.graph import AtenGraph
from dnnwrap.torch.aten.nodes import Module, Tensor, value_of
from dnnwrap.torch.aten.scalars import Scalars
from dnnwrap.torch.aten.sizes import SYMBOLIC
from dnnwrap.torch.aten.snapshot import Snapshot, weight_made_by
from dnnwrap.torch.aten.watcher import Watcher

PLAIN = (type(None), bool, int, float, str, torch.dtype, torch.device)
# make_fx's state is global: it would record another thread's arithmetic on symbolic sizes. Nor may
# a snapshot hold what another thread's trace has changed.
LOCK = threading.RLock()

_LRU_CACHE = type(functools.cache(id))
_thread = threading.local()


class _Mode(FakeTensorMode):  # type: ignore[misc]
    # We fake only devices that exist. To fake a missing GPU, PyTorch 2.11 sets a global to an
    # object that dies with its thread, and crashes in the next.
    avoid_device_init = False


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
    with LOCK, fake_mode:
        module = proxy_tensor.make_fx(function, pre_dispatch=True)(*fakes)
    for value in (value_of(node) for node in module.graph.nodes if node.op == "get_attr"):
        if isinstance(value, FakeTensor) or not isinstance(value, torch.Tensor | torch.nn.Module):
            raise Unsupported(f"it makes a {type(value).__name__} that a graph cannot follow")
    return module


def trace(
    module: Module,
    call: Callable[..., Any],
    tensors: Sequence[Tensor],
    snapshot: Snapshot,
    fixed_dims: Sequence[int] = (),
) -> Trace:
    """Of `call(*tensors)`, which runs the module. It leaves the snapshot's state as it was.

    Hold `LOCK` from before the snapshot. Raises Unsupported, where a graph would not do all that
    the call does.
    """
    shape_env = shapes.ShapeEnv(
        allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False, duck_shape=False
    )
    mode = _Mode(shape_env=shape_env, allow_non_fake_inputs=True, static_shapes=True)
    # Or a C++ extension, or TorchScript's fuser, would launch its kernel on null pointers.
    mode._allow_unsafe_data_ptr_access = False
    structures, watchers, generators = list[Any](), list[Watcher](), _generators()

    def flat(*given: Tensor) -> list[Any]:
        watchers.append(Watcher(shape_env.guards))
        with watchers[0], scalars:
            for hook in filter(weight_made_by, module._forward_pre_hooks.values()):
                hook(module, given)
            leaves, structure = pytree.tree_flatten(call(*given))
        if watchers[0].failure:  # which the forward caught, and PyTorch would not have raised
            raise watchers[0].failure
        structures.append(structure)
        for leaf in leaves:
            if not isinstance(leaf, (torch.Tensor, *SYMBOLIC, *PLAIN)):
                raise Unsupported(f"it returns a {type(leaf).__name__}")
        return leaves

    try:
        with _apart(), torchscript.traceable_within(module):
            scalars = Scalars(snapshot.tensors)
            fakes = [_fake(mode, n, each, fixed_dims) for n, each in enumerate(tensors)]
            graph = aten_graph(flat, fakes, mode)
        _check_generators(generators, snapshot)
        if snapshot.has_changed():
            raise Unsupported("its forward changes Python's state")
    except Unsupported:
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0][:200] or type(error).__name__
        place = "".join(each.place for each in watchers)
        raise Unsupported(f"it cannot be traced{place}: {cause}") from error
    finally:
        snapshot.restore()
        _purge_caches(mode)
    names = {id(t): name for name, t in (*module.named_buffers(), *module.named_parameters())}
    weights = {
        node: weight_name(names.get(id(value_of(node)), ""))
        for node in graph.graph.nodes
        if node.op == "get_attr"
    }
    branches = [
        each for n, each in enumerate(shape_env.guards) if n not in watchers[0].guards_of_ops
    ]
    scalars.guard_exactness()
    aten = AtenGraph(graph, weights)
    written = {id(value_of(node)) for node in aten.written if node.op == "get_attr"}
    if any(id(tensor) in written for tensor, _ in scalars.folded):
        raise Unsupported("it takes a size from a buffer that it writes to")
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


def _generators() -> tuple[Any, ...]:
    return random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()


def _check_generators(before: tuple[Any, ...], snapshot: Snapshot) -> None:
    """Any other thread may draw from them too."""
    may_draw = threading.active_count() == 1 or {"random", "manual_seed"} & snapshot.names
    if may_draw and pickle.dumps(before) != pickle.dumps(_generators()):
        random.setstate(before[0])
        np.random.set_state(before[1])
        torch.set_rng_state(torch.from_numpy(before[2]))
        raise Unsupported("its forward draws random numbers in Python, or sets a seed")


def _purge_caches(mode: Any) -> None:
    """A function that caches its window, say, has now kept a fake one."""

    def holds_fake(values: Any) -> bool:
        items = (each for v in values for each in (v if type(v) in (tuple, list) else [v]))
        return any(type(each) is FakeTensor and each.fake_mode is mode for each in items)

    # Not get_objects, whose list would break a tuple that another thread is still building.
    for each in [each for each in gc.get_referrers(_LRU_CACHE) if type(each) is _LRU_CACHE]:
        held = gc.get_referents(each)
        if holds_fake([*held, *(v for own in held if type(own) is dict for v in own.values())]):
            each.cache_clear()
    for name, module in list(sys.modules.items()):
        is_foreign = type(module) is types.ModuleType and not name.startswith("torch.")
        for cache in list(vars(module).values()) if is_foreign else ():
            if type(cache) is dict and holds_fake(list(cache.values())):
                for key in [key for key, value in cache.items() if holds_fake([value])]:
                    del cache[key]
