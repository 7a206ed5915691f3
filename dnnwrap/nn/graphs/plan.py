"""A user's graph, built for some of its tensors."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations
from typing import Any

from dnnwrap.base import arrays, checks
from dnnwrap.base.arrays import HOST, ArrayMeta, ArrayView
from dnnwrap.base.errors import InputError
from dnnwrap.base.tracers import untraced
from dnnwrap.execution.calls.exact import GraphCall
from dnnwrap.execution.dispatch_cache import DispatchCache
from dnnwrap.execution.executor import Executor
from dnnwrap.execution.invoke import check_matches, check_readable, check_writable, invoke, leading
from dnnwrap.ir.function import COPY
from dnnwrap.ir.graph import Graph
from dnnwrap.lowering import memory_plan
from dnnwrap.lowering.io_spec import IOSpec
from dnnwrap.lowering.program import Program
from dnnwrap.nn.graphs.tensor import Tensor
from dnnwrap.ops.elementwise import Elementwise
from dnnwrap.runtime import Runtime

_NAME = "execute"


@dataclass(frozen=True)
class PlanStep:
    layer: str  # the name of its first op's result
    fused: tuple[str, ...]
    provider: str
    engine: str
    workspace_bytes: int


class _Pointer(arrays.ArrayAdapter):
    """An address that the caller vouches for."""

    has_streams = False

    def is_writable(self, array: Any) -> bool:
        return True


_POINTER = _Pointer()


class GraphPlan:
    def __init__(
        self,
        runtime: Runtime,
        device: int,
        tensors: Sequence[Tensor],
        graph: Graph,
        outputs: Sequence[Tensor],
    ) -> None:
        self._runtime, self._device = runtime, device
        self._builder = outputs[0].graph
        self.outputs = tuple(outputs)
        distinct = list(dict.fromkeys(outputs))
        graph, by_value = (
            graph.leading_to([t.value for t in distinct]),
            {t.value: t for t in tensors},
        )
        self.inputs = tuple(by_value[each] for each in graph.inputs)
        self._results = {each: each for each in distinct}
        for source in filter(self._results.__contains__, self.inputs):
            # An input's result is a copy, which is the caller's to keep.
            copy = graph.add(
                source.name, Elementwise(COPY, source.dtype, (source.shape,)), source.value
            )
            strides = arrays.dense_strides(source.shape)
            self._results[source] = replace(source, strides=strides, value=copy)
        ends = (*self.inputs, *self._results.values())
        graph.outputs = [each.value for each in self._results.values()]
        program = Program("the graph", graph, [IOSpec(each.name, "", ()) for each in ends])
        declared = program.static_call([_meta(each) for each in ends])
        self._call, self._dispatch_cache = GraphCall(program, declared.results), DispatchCache()
        self._order = [distinct.index(each) for each in outputs]
        with runtime.executor(device).planning() as plans:
            plans.check_fits([(program, declared.signature)], "the graph")
            [plan] = plans.pin(program, [declared.signature], in_arena=False)
        self.workspace_size = _workspace_size(plan.arena_bytes)
        self.steps = [
            PlanStep(each.layer, each.labels, each.provider, each.engine, each.workspace)
            for each in plan.items
        ]

    def __repr__(self) -> str:
        steps = (f"{s.layer}: {' + '.join(s.fused)} by {s.provider} {s.engine}" for s in self.steps)
        return "\n  ".join([f"Plan(workspace_size={self.workspace_size},", *steps]) + "\n)"

    @untraced
    def execute(
        self, arrays: Mapping[Tensor, Any], workspace: Any = None, *, stream: int | None = None
    ) -> tuple[Any, ...]:
        """The outputs in order. Those that are mapped too are written where they are given."""
        is_plain = workspace is None and stream is None and type(arrays) is dict
        is_plain = is_plain and len(arrays) == len(self.inputs)
        given = [*map(arrays.get, self.inputs)] if is_plain else []
        if given and (found := self._dispatch_cache.run(None, given)):
            return tuple([found[index] for index in self._order])
        views = self._views(arrays)
        known = [view for view in views.values() if view.adapter is not _POINTER]
        like = leading(known) if known else None
        on_gpu = like is not None and like.device != HOST
        executor = self._runtime.executor_for(like.device if like and on_gpu else self._device)
        for tensor, view in views.items():
            if view.adapter is _POINTER:
                views[tensor] = view._replace(device=executor.device)
            else:
                check_readable(_NAME, tensor.name, view, executor)
        inputs = [views[each] for each in self.inputs]
        mapped = {t: views[t] for t, own in self._results.items() if t in views and t is own}
        scratch = None if workspace is None else self._workspace(workspace, executor)
        self._check_overlaps(inputs, mapped, scratch)
        if stream is None:
            stream = like.adapter.stream(like.device) if like and on_gpu else 0
        elif type(stream) is not int or not 0 <= stream < 2**64:
            raise InputError(f"{_NAME}: stream must be a CUDA stream's handle, not {stream!r}.")
        if like is None and (new := [each.name for each in self._results if each not in mapped]):
            raise InputError(
                f"{_NAME}: with only addresses, no result can be allocated. Map {new[0]} too."
            )
        call = self._call.in_workspace(partial(_start_of, scratch)) if scratch else self._call
        found = invoke(executor, call, inputs, [*map(mapped.get, self._results)], like, stream)
        if given and len(known) == len(inputs):
            self._dispatch_cache.remember(None, given, inputs, executor, call)
        return tuple([found[index] for index in self._order])

    def _views(self, given: Mapping[Tensor, Any]) -> dict[Tensor, ArrayView]:
        if not isinstance(given, Mapping):
            raise InputError(
                f"{_NAME}: expected a mapping of tensors to arrays, not {given!r:.80}."
            )
        views = {}
        for tensor, array in given.items():
            if type(tensor) is not Tensor:
                raise InputError(f"{_NAME}: each key must be a graph's tensor, not {tensor!r:.80}.")
            if tensor.graph is not self._builder:
                raise InputError(f"{_NAME}: {tensor.name} is a tensor of another graph.")
            if tensor in self.inputs:
                view = views[tensor] = _view(tensor, array)
                if view.meta[1] != tensor.strides:
                    _check_strides(tensor, view)
            elif tensor in self._results:
                views[tensor] = _view(tensor, array)
                check_writable(_NAME, tensor.name, array, views[tensor])
            elif self._builder.is_computed(tensor):
                raise InputError(
                    f"{_NAME}: {tensor.name} is neither an input nor an output. To get it, list "
                    "it in build."
                )
        if missing := [each.name for each in self.inputs if each not in views]:
            raise InputError(f"{_NAME}: there is no array for {checks.listing(missing)}.")
        return {each: views[each] for each in self.inputs} | views  # whatever the mapping's order

    def _workspace(self, given: Any, executor: Executor) -> ArrayView:
        """As a row of bytes."""
        if isinstance(given, tuple) and len(given) == 2 and all(type(n) is int for n in given):
            (address, nbytes), device = given, executor.device
        else:
            if type(given) is int:
                raise InputError(f"{_NAME}: give a raw workspace as (address, bytes).")
            view = arrays.view(given)
            (dims, strides, dtype, _), address, device = view.meta, view.address, view.device
            nbytes, (low, high) = math.prod(dims) * dtype.itemsize, view.byte_range()
            check_writable(_NAME, "the workspace", given, view)
            if nbytes and (low, high) != (address, address + nbytes):
                raise InputError(
                    f"{_NAME}: the workspace has strides {strides}, but must be dense."
                )
        if device != executor.device:
            raise InputError(f"{_NAME}: the workspace must be on {executor.backend.name}.")
        if nbytes < self.workspace_size or (nbytes and not 0 < address < 2**64):
            raise _too_small(nbytes * (0 < address < 2**64), self.workspace_size)
        return ArrayView(_POINTER, given, device, address, ((nbytes,), (1,), arrays.BYTE, True))

    def _check_overlaps(
        self, inputs: list[ArrayView], mapped: Mapping[Tensor, ArrayView], scratch: ArrayView | None
    ) -> None:
        """An output may overlap an input, and nothing else."""
        for (first, one), (second, other) in combinations(mapped.items(), 2):
            if arrays.share_elements(one, other):
                raise InputError(f"{_NAME}: the outputs {first.name} and {second.name} overlap.")
        if scratch and self.workspace_size:
            for tensor, view in (*zip(self.inputs, inputs, strict=True), *mapped.items()):
                if scratch.overlaps(view):
                    raise InputError(f"{_NAME}: the workspace overlaps {tensor.name}.")


def _start_of(scratch: ArrayView, arena_bytes: int) -> int:
    if (nbytes := scratch.meta[0][0]) < (needed := _workspace_size(arena_bytes)):
        why = " These arrays need copies, by their strides, alignment or overlap."
        raise _too_small(nbytes, needed, why)
    return memory_plan.aligned(scratch.address)


def _meta(tensor: Tensor, address: int = 0) -> ArrayMeta:
    return tensor.shape, tensor.strides, tensor.dtype, address % arrays.ALIGNMENT == 0


def _view(tensor: Tensor, array: Any) -> ArrayView:
    if type(array) is int:
        if not 0 < array < 2**64 or array % tensor.dtype.alignment:
            raise InputError(f"{_NAME}: {array:#x} cannot be the address of {tensor!r}.")
        return ArrayView(_POINTER, array, HOST, array, _meta(tensor, array))
    try:
        view = arrays.view(array)
    except InputError as error:
        raise InputError(f"{_NAME}: {tensor.name}: {error}") from None
    check_matches(_NAME, f"the array for {tensor.name}", view, tensor.shape, tensor.dtype)
    return view


def _check_strides(tensor: Tensor, view: ArrayView) -> None:
    axes = zip(tensor.shape, tensor.strides, view.meta[1], strict=True)
    if any(size > 1 and declared != given for size, declared, given in axes):
        raise InputError(
            f"{_NAME}: the array for {tensor.name} has strides {tuple(view.meta[1])}, but it must "
            f"have {tensor.strides}. Copy it into that layout, or build a graph for this one."
        )


def _workspace_size(arena_bytes: int) -> int:
    """With room to align any start."""
    return arena_bytes and arena_bytes + memory_plan.ALIGNMENT


def _too_small(nbytes: int, needed: int, why: str = "") -> InputError:
    return InputError(f"{_NAME}: the workspace has {nbytes} bytes, but {needed} are needed.{why}")
