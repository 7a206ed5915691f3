"""Elementwise work as a task, and its launches where it is called outside any plan."""

from collections.abc import Sequence
from contextlib import ExitStack

from dnnwrap.base.arrays import ArrayMeta, Dims, dense_strides
from dnnwrap.base.errors import InputError
from dnnwrap.ir.function import Function
from dnnwrap.lowering.protocols import Backend, Launch, TensorArg
from dnnwrap.lowering.tasks import MapTask, Strided


def broadcast(shapes: Sequence[Dims]) -> Dims:
    dims = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, start=len(dims) - len(shape)):
            if size != 1 and dims[axis] not in (1, size):
                listed = ", ".join(str(tuple(each)) for each in shapes)
                raise InputError(f"the shapes {listed} cannot be broadcast together.")
            dims[axis] = dims[axis] if size == 1 else size
    return tuple(dims)


def result_strides(dims: Dims, inputs: Sequence[ArrayMeta]) -> Dims:
    """In the order of the first input that is not broadcast, so that both are walked in order."""
    for meta in inputs:
        strides = stretched(meta, dims)
        if all(stride or size == 1 for stride, size in zip(strides, dims, strict=True)):
            axes = [axis for axis, size in enumerate(dims) if size > 1]
            ranked = iter(sorted(axes, key=lambda axis: -abs(strides[axis])))
            return dense_strides(dims, [next(ranked) if n > 1 else a for a, n in enumerate(dims)])
    return dense_strides(dims)


def task_of(function: Function, metas: Sequence[ArrayMeta]) -> MapTask:
    """For its inputs and then its results, with as few axes as their strides allow."""
    dims, _, dtype, _ = metas[-1]
    by_axis = zip(*(stretched(meta, dims) for meta in metas), strict=True)
    axes = [(size, strides) for size, strides in zip(dims, by_axis, strict=True) if size > 1]
    merged: list[tuple[int, Dims]] = []
    for size, strides in sorted(axes, key=lambda axis: -abs(axis[1][function.inputs])):
        if merged and merged[-1][1] == tuple([size * stride for stride in strides]):
            size *= merged.pop()[0]
        merged.append((size, strides))
    sizes, steps = zip(*merged or [(1, (1,) * len(metas))], strict=True)
    tensors = zip(metas, zip(*steps, strict=True), strict=True)
    return MapTask(
        dtype, function, sizes, tuple(Strided(meta[2], own, meta[3]) for meta, own in tensors)
    )


def stretched(meta: ArrayMeta, dims: Dims) -> Dims:
    """Its strides along these axes."""
    shape, strides, _, _ = meta
    own = (stride if size > 1 else 0 for size, stride in zip(shape, strides, strict=True))
    return (0,) * (len(dims) - len(shape)) + tuple(own)


def launch_of(backend: Backend, task: MapTask) -> Launch:
    """It takes its tensors' addresses, and then the words of its scalars."""
    [candidate] = (c for each in backend.providers for c in each.candidates((task,), 0))
    roles = enumerate([*task.roles, "scalars"])
    places = {role: TensorArg(slot, task.shape, ()) for slot, role in roles}
    with ExitStack() as owner:  # compiled code belongs to its provider, so nothing is held
        return candidate.build(owner).bind([places], 0)
