"""A user's graph, built for some of its tensors."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations
from typing import Any

from dnnwrap.base import arrays, checks
from dnnwrap.base.arrays import HOST, ArrayMeta, ArrayView, concluded
from dnnwrap.base.caches import Memo
from dnnwrap.base.errors import InputError
from dnnwrap.execution.calls import placing
from dnnwrap.execution.calls.dispatch_cache import DispatchCache
from dnnwrap.execution.executor import Executor
from dnnwrap.ir.function import COPY
from dnnwrap.ir.graph import Node, Value
from dnnwrap.ir.ops import Map
from dnnwrap.lowering import memory_plan
from dnnwrap.lowering.fixed import Fact, FixedProgram
from dnnwrap.lowering.program import Call
from dnnwrap.lowering.protocols import Launch
from dnnwrap.nn.tensor import Tensor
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
        nodes: Sequence[Node],
        outputs: Sequence[Tensor],
    ) -> None:
        self._runtime, self._device = runtime, device
        self._graph = outputs[0].graph
        self.outputs = tuple(outputs)
        nodes, read = _leading_to(nodes, {each.value for each in outputs})
        made = {value for node in nodes for value in (node.y, *node.other_results.values())}
        self.inputs = tuple(each for each in tensors if each.value in read - made)
        facts = {each.value: Fact(each.name, each.shape, each.dtype) for each in tensors}
        # An input's result is a copy, which is the caller's to keep.
        self._results = {each: each for each in outputs}
        for source in set(outputs) & set(self.inputs):
            copy = replace(source, strides=arrays.dense_strides(source.shape), value=Value())
            self._results[source], facts[copy.value] = copy, facts[source.value]
        for source, result in self._results.items():
            if result is not source:
                nodes.append(Node(source.name, Map(COPY), {"x": source.value}, result.value))
        ends = ([each.value for each in group] for group in (self.inputs, self._results.values()))
        self._program = FixedProgram(nodes, facts, *ends)
        self._calls: Memo[object, Call] = Memo()
        self._repeats = DispatchCache()
        self._order = [[*self._results].index(each) for each in outputs]

        metas = [_form(each) for each in (*self.inputs, *self._results.values())]
        with runtime.executor(device).planning() as plans:
            plan = plans.movable(self._program, self._program.call(metas, False).signature, True)
        self.workspace_size = _workspace_size(plan.arena_bytes)
        self.steps = [
            PlanStep(each.layer, each.labels, each.provider, each.engine, each.workspace)
            for each in plan.stages
        ]

    def __repr__(self) -> str:
        steps = (f"{s.layer}: {' + '.join(s.fused)} by {s.provider} {s.engine}" for s in self.steps)
        return "\n  ".join([f"Plan(workspace_size={self.workspace_size},", *steps]) + "\n)"

    def execute(
        self, arrays: Mapping[Tensor, Any], workspace: Any = None, *, stream: int | None = None
    ) -> tuple[Any, ...]:
        """The outputs in order. Those that are mapped too are written where they are given."""
        is_plain = workspace is None and stream is None and type(arrays) is dict
        is_plain = is_plain and len(arrays) == len(self.inputs)
        given = [*map(arrays.get, self.inputs)] if is_plain else []
        if given and (found := self._repeats.run(None, given)):
            return tuple([found[index] for index in self._order])
        views = self._views(arrays)
        known = [view for view in views.values() if view.adapter is not _POINTER]
        like = placing.leading(known) if known else None
        on_gpu = like is not None and like.device != HOST
        executor = self._runtime.executor_for(like.device if like and on_gpu else self._device)
        for tensor, view in views.items():
            if view.adapter is _POINTER:
                views[tensor] = view._replace(device=executor.device)
            else:
                placing.check_readable(_NAME, tensor.name, view, executor)
        inputs = [views[each] for each in self.inputs]
        mapped = {t: views[t] for t, own in self._results.items() if t in views and t is own}
        scratch = None if workspace is None else self._workspace(workspace, executor)
        is_aliased = bool(mapped or scratch) and self._check_overlaps(inputs, mapped, scratch)
        if stream is None:
            stream = like.adapter.stream(like.device) if like and on_gpu else 0
        elif type(stream) is not int or not 0 <= stream < 2**64:
            raise InputError(f"{_NAME}: stream must be a CUDA stream's handle, not {stream!r}.")

        targets = {each: mapped.get(each) or self._new_result(each, like) for each in self._results}
        tensors = [*inputs, *targets.values()]
        launch_for = partial(self._launch, executor, is_aliased, scratch)
        executor.launch_anywhere(launch_for, tensors, len(inputs), stream)
        if given and not any(view.adapter is _POINTER for view in inputs):
            self._repeats.remember(None, given, tensors, executor, launch_for(tensors))
        for view in mapped.values():
            view.adapter.mark_written(view.array)
        fresh = {tensor: view for tensor, view in targets.items() if tensor not in mapped}
        made = concluded(known, [(view.adapter, view.array) for view in fresh.values()])
        results = {tensor: view.array for tensor, view in mapped.items()}
        results.update(zip(fresh, made, strict=True))
        return tuple([results[each] for each in self.outputs])

    def _new_result(self, tensor: Tensor, like: ArrayView | None) -> ArrayView:
        if like is None:
            raise InputError(
                f"{_NAME}: with only addresses, no result can be allocated. Map {tensor.name} too."
            )
        own = self._results[tensor]
        return placing.new_result(_NAME, like, own.shape, own.strides, own.dtype)

    def _views(self, given: Mapping[Tensor, Any]) -> dict[Tensor, ArrayView]:
        if not isinstance(given, Mapping):
            raise InputError(
                f"{_NAME}: expected a mapping of tensors to arrays, not {given!r:.80}."
            )
        views = {}
        for tensor, array in given.items():
            if type(tensor) is not Tensor:
                raise InputError(f"{_NAME}: each key must be a graph's tensor, not {tensor!r:.80}.")
            if tensor.graph is not self._graph:
                raise InputError(f"{_NAME}: {tensor.name} is a tensor of another graph.")
            if tensor in self.inputs:
                view = views[tensor] = _view(tensor, array)
                if view.meta[1] != tensor.strides:
                    _check_strides(tensor, view)
            elif tensor in self._results:
                views[tensor] = _view(tensor, array)
                placing.check_writable(_NAME, tensor.name, array, views[tensor])
            elif self._graph.is_computed(tensor):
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
            placing.check_writable(_NAME, "the workspace", given, view)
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
    ) -> bool:
        """Whether an output overlaps an input, which costs a copy. Other overlaps are refused."""
        for (first, one), (second, other) in combinations(mapped.items(), 2):
            if arrays.share_elements(one, other):
                raise InputError(f"{_NAME}: the outputs {first.name} and {second.name} overlap.")
        if scratch and self.workspace_size:
            for tensor, view in (*zip(self.inputs, inputs, strict=True), *mapped.items()):
                if scratch.overlaps(view):
                    raise InputError(f"{_NAME}: the workspace overlaps {tensor.name}.")
        return any(target.overlaps(view) for target in mapped.values() for view in inputs)

    def _launch(
        self,
        executor: Executor,
        is_aliased: bool,
        scratch: ArrayView | None,
        tensors: list[ArrayView],
    ) -> Launch:
        program, key = self._program, (tuple([view.meta for view in tensors]), is_aliased)
        call = self._calls.get(key) or self._calls.remember(key, program.call(*key))

        def workspace_for(arena_bytes: int) -> int:
            assert scratch is not None
            if (nbytes := scratch.meta[0][0]) < (needed := _workspace_size(arena_bytes)):
                why = " These arrays need copies, by their strides, alignment or overlap."
                raise _too_small(nbytes, needed, why)
            return memory_plan.aligned(scratch.address)

        where = workspace_for if scratch else None
        return lambda addresses, stream: executor.plans.run_fixed(
            program, call, where, addresses, stream
        )


def _leading_to(nodes: Sequence[Node], outputs: set[Value]) -> tuple[list[Node], set[Value]]:
    """The nodes that the outputs need, and every value that is then used."""
    kept, needed = [], set(outputs)
    for node in reversed(nodes):
        if not needed.isdisjoint((node.y, *node.other_results.values())):
            needed.update(node.operands.values())
            kept.append(node)
    return kept[::-1], needed


def _form(tensor: Tensor, address: int = 0) -> ArrayMeta:
    return tensor.shape, tensor.strides, tensor.dtype, address % arrays.ALIGNMENT == 0


def _view(tensor: Tensor, array: Any) -> ArrayView:
    if type(array) is int:
        if not 0 < array < 2**64 or array % tensor.dtype.alignment:
            raise InputError(f"{_NAME}: {array:#x} cannot be the address of {tensor!r}.")
        return ArrayView(_POINTER, array, HOST, array, _form(tensor, array))
    try:
        view = arrays.view(array)
    except InputError as error:
        raise InputError(f"{_NAME}: {tensor.name}: {error}") from None
    placing.check_matches(_NAME, f"the array for {tensor.name}", view, tensor.shape, tensor.dtype)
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
