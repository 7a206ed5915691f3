"""A user's elementwise function on its own."""

import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, NamedTuple

from dnnwrap.backends.cuda.driver import DeviceFacts
from dnnwrap.backends.cuda.kernels import args
from dnnwrap.backends.cuda.kernels.family import Built, Family, NoKnobs, Pass
from dnnwrap.backends.user_code import text
from dnnwrap.base import arrays, promotion
from dnnwrap.base.dtypes import DType
from dnnwrap.lowering.protocols import Launch, TensorArgs
from dnnwrap.lowering.tasks import Problem, only
from dnnwrap.ops.elementwise import StridedLoop

_SOURCE = Path(__file__).with_suffix(".cu")
_THREADS = 256


class _Operand(NamedTuple):
    data: args.Pointer
    start: int
    strides: Annotated[Sequence[int], "RANK"]


class _Args(NamedTuple):
    vectors: int
    length: int
    sizes: Annotated[Sequence[args.Divisor], "RANK"]
    inputs: Annotated[Sequence[_Operand], "INPUTS"]
    outputs: Annotated[Sequence[_Operand], "OUTPUTS"]
    scalars: Annotated[Sequence[int | args.Slot], "2 * (SCALARS + 1)"]  # two words each


def _build(problem: Problem, gpu: DeviceFacts, knobs: NoKnobs) -> Built | None:
    if not (task := only(problem, StridedLoop)):
        return None
    op = task.op
    function, vector = op.function, _vector(op)
    inputs = (
        f"X({number}, {_element(each.dtype)}, {int(vector > 1 and not each.strides[-1])})"
        for number, each in enumerate(op.walks[: function.inputs])
    )
    macros: args.Macros = {
        "FUNCTION": text.as_call(function),
        "RANK": len(op.dims),
        "VECTOR": vector,
        "T": _element(op.dtype),
        "VALUE": text.value_type(promotion.computed_in(op.dtype)),
        "INPUTS": function.inputs,
        "OUTPUTS": function.outputs,
        "SCALARS": len(function.scalars),
        "EACH_INPUT(X)": " ".join(inputs),
    }
    kernel = args.kernel(_SOURCE, "dnnwrap_map", _Args, macros)
    return [Pass(kernel, partial(_bind, op, vector))], 0


def _element(dtype: DType) -> str:
    return "boolean" if dtype.kind == "b" else dtype.name


def _vector(op: StridedLoop) -> int:
    """The widest, where each tensor is contiguous and aligned along the last axis, or repeats."""
    width = arrays.ALIGNMENT // max(each.dtype.itemsize for each in op.walks)
    for number, (_, (*outer, inner), is_aligned) in enumerate(op.walks):
        repeats = inner == 0 and number < op.function.inputs
        if not repeats and (inner != 1 or not is_aligned or any(each % width for each in outer)):
            return 1
    return width


def _bind(op: StridedLoop, vector: int, function: args.Loaded, tensors: TensorArgs) -> Launch:
    [by_role], words = tensors, op.function.words
    sizes = (*op.dims[:-1], args.ceil_div(op.dims[-1], vector))
    operands = [
        _Operand(args.pointer(by_role, role), op.start * (role == "x"), each.strides)
        for role, each in zip(op.roles, op.walks, strict=True)
    ]
    given = by_role.get("scalars")
    scalars = [args.Slot(given.slot + index) for index in range(len(words))] if given else words
    fields = _Args(
        vectors=math.prod(sizes),
        length=op.dims[-1],
        sizes=[args.divisor(size) for size in sizes],
        inputs=operands[: op.function.inputs],
        outputs=operands[op.function.inputs :],
        scalars=[*scalars, 0, 0],  # C++ has no empty array
    )
    return args.launcher(function, args.ceil_div(fields.vectors, _THREADS), _THREADS, fields)


FAMILY = Family("elementwise", _build)
