"""Elementwise functions, a chunk at a time. NumPy gathers and converts the values."""

from collections.abc import Callable, Sequence

import numpy as np

from dnnwrap.backends.cpu.compiler import Compiler
from dnnwrap.backends.cpu.epilogue import Array
from dnnwrap.base import arrays, dtypes, promotion
from dnnwrap.base.dtypes import DType
from dnnwrap.ir import function as functions
from dnnwrap.lowering.protocols import Executable, Launch, TensorArgs
from dnnwrap.ops.elementwise import StridedLoop

_CHUNK = 1 << 15
_UFUNCS: dict[str, Callable[..., object]] = {
    functions.ADD.source: np.add,
    functions.MUL.source: np.multiply,
    functions.COPY.source: lambda x, y: np.copyto(y, x),
}


def executable(op: StridedLoop, compiler: Compiler) -> Executable:
    function, computed = op.function, promotion.computed_in(op.dtype)
    compute: Callable[[Sequence[Array], Sequence[int]], None]
    if ufunc := _UFUNCS.get(function.source):

        def compute(rows: Sequence[Array], words: Sequence[int]) -> None:
            numbers = [_number(words[0], words[1], computed)] if words else []
            ufunc(*rows[:-1], *numbers, rows[-1])
    else:
        compute = compiler.loop(function, computed)

    def bind(places: TensorArgs, workspace_slot: int) -> Launch:
        [by_role] = places
        slots = [by_role[role].slot for role in op.roles]
        starts = [op.start * op.walks[0].dtype.itemsize, *[0] * (len(slots) - 1)]

        def launch(addresses: Sequence[int], stream: int) -> None:
            tensors = [
                arrays.at_address(addresses[slot] + start, op.dims, each.strides, each.dtype)
                for slot, start, each in zip(slots, starts, op.walks, strict=True)
            ]
            given = by_role.get("scalars")
            _run(op, compute, tensors, addresses[given.slot :] if given else function.words)

        return launch

    return Executable(bind)


def _run(
    op: StridedLoop,
    compute: Callable[[Sequence[Array], Sequence[int]], None],
    tensors: list[Array],
    words: Sequence[int],
) -> None:
    inputs, computed = op.function.inputs, promotion.computed_in(op.dtype)
    modes: list = [["readonly"]] * inputs + [["writeonly"]] * op.function.outputs  # type: ignore[type-arg]
    chunks = np.nditer(tensors, ["external_loop", "buffered"], modes, order="C", buffersize=_CHUNK)
    with chunks, np.errstate(all="ignore"):
        for chunk in chunks:
            rows = [_converted(each, op.dtype, computed) for each in chunk[:inputs]]
            rows += [np.empty(len(each), computed) for each in chunk[inputs:]]
            compute(rows, words)
            for target, values in zip(chunk[inputs:], rows[inputs:], strict=True):
                target[...] = values


def _converted(values: Array, common: DType, computed: DType) -> Array:
    """An input is rounded to the common dtype first, as in PyTorch."""
    if values.dtype == np.bool_:
        values = values.view(np.uint8) != 0  # C++ allows no other bytes in a bool
    if values.dtype != common and {values.dtype, common} & {*dtypes.HALVES}:
        values = values.astype(np.float32)
    return np.ascontiguousarray(values.astype(common, copy=False), computed)


def _number(whole: int, bits: int, dtype: DType) -> Array:
    return np.array(whole if dtype.kind in "iu" else np.int64(bits).view(np.float64)).astype(dtype)
