"""A kernel's macros and its argument struct, field for field as the headers have it."""

import ctypes
import math
import struct
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from dnnwrap.backends.cuda import driver, tensor_maps
from dnnwrap.backends.user_code import text
from dnnwrap.base import arrays, dtypes
from dnnwrap.base.dtypes import DType
from dnnwrap.ir.function import Function
from dnnwrap.ir.ops import Op, Shape
from dnnwrap.ir.window import LengthRule
from dnnwrap.lowering import segment_table
from dnnwrap.lowering.protocols import Launch, TensorArg
from dnnwrap.lowering.tasks import Epilogue

ByRole = Mapping[str, TensorArg]
Macros = dict[str, str | int | text.Code]

_BLANK_TABLE = (ctypes.c_int64 * segment_table.table_words(1))()


class Slot(NamedTuple):
    """A pointer that each launch takes from its addresses."""

    number: int


Field = int | float | Slot | Sequence["Field"]
_LEAVES = (int, float, Slot)


def launcher(
    function: Any,
    blocks: int,
    threads: int,
    fields: Field,
    table_slot: int | None = None,
    shared_bytes: int = 0,
    maps: Sequence[tuple[tensor_maps.Layout, TensorArg]] = (),
) -> Launch:
    """After its struct, a kernel may take a `Round` and then the maps of some tensors.

    The round is the one in `table_slot`, or else a blank.
    """
    flat = _flattened(fields, [])
    pointers = [(index, field.number) for index, field in enumerate(flat) if type(field) is Slot]
    words = (ctypes.c_uint64 * len(flat))(*map(_word, flat))
    mapped = [(tensor_maps.TensorMap(layout), arg) for layout, arg in maps]
    arguments = (ctypes.c_void_p * (2 + len(maps)))(
        ctypes.addressof(words), ctypes.addressof(_BLANK_TABLE), *[m.address for m, _ in mapped]
    )
    moving = [(tensor_map, arg.slot) for tensor_map, arg in mapped if arg.address is None]
    for tensor_map, arg in mapped:
        if arg.address is not None:
            tensor_map.point_at(arg.address)
    start = driver.launcher(function, blocks, threads, arguments, shared_bytes)

    def launch(addresses: Sequence[int], stream: int, keep_alive: object = mapped) -> None:
        for index, slot in pointers:
            words[index] = addresses[slot]
        for tensor_map, slot in moving:
            tensor_map.point_at(addresses[slot])
        if table_slot is not None:
            arguments[1] = addresses[table_slot]
        start(stream)

    return launch


def _flattened(fields: Any, into: list[int | float | Slot]) -> list[int | float | Slot]:
    for field in fields:
        if isinstance(field, _LEAVES):
            into.append(field)
        else:
            _flattened(field, into)
    return into


def _word(field: int | float | Slot) -> int:
    if isinstance(field, float):
        return struct.unpack("Q", struct.pack("d", field))[0]
    return 0 if isinstance(field, Slot) else field


def pointer(tensors: ByRole, role: str) -> Field:
    arg = tensors.get(role)
    if arg is None:
        return 0
    return Slot(arg.slot) if arg.address is None else arg.address


def tensor(tensors: ByRole, role: str) -> Field:
    return pointer(tensors, role), tensors[role].strides if role in tensors else (0,) * 4


def divisor(value: int) -> Field:
    return value, (2**64 - 1) // value


def pixels(shape: Shape) -> Field:
    return math.prod(shape[:3]), divisor(shape.rows), divisor(shape.columns)


def windows(op: Op, x: Shape) -> Field:
    return [
        (length, window.size, window.stride, window.dilation, window.before)
        for length, window in zip(x[1:3], op.windows(), strict=True)
    ]


def items(
    tensors: ByRole, shape: Shape, rule: LengthRule | None = None, alignment: int = 0
) -> Field:
    rule = rule or LengthRule()
    return (
        pointer(tensors, "table"),
        pixels(shape),
        shape.batch,
        rule.offset,
        rule.stride,
        alignment,
    )


def epilogue(tensors: ByRole) -> Field:
    return pointer(tensors, "bias"), tensor(tensors, "residual")


def activation(epilogue: Epilogue, for_halves: bool = False) -> str | text.Code:
    if isinstance(epilogue.activation, Function):
        return text.as_activation(epilogue.activation)
    is_quick = for_halves and epilogue.activation == "gelu"
    return "gelu_for_halves" if is_quick else epilogue.activation or "identity"


def epilogue_macros(dtype: DType, epilogue: Epilogue) -> Macros:
    return {
        "T": dtype.name,
        "ACTIVATION": activation(epilogue),
        "BIAS": epilogue.bias,
        "RESIDUAL": epilogue.residual,
    }


def conv_macros(dtype: DType, epilogue: Epilogue) -> Macros:
    return epilogue_macros(dtypes.of_sums(dtype), epilogue) | {"OPERAND": dtype.name}


def widest_vector(channels: int, dtype: DType) -> int:
    """How many channels one instruction can store in every pixel of a dense tensor."""
    return math.gcd(channels, arrays.ALIGNMENT // dtype.itemsize)


def ceil_div(amount: int, part: int) -> int:
    return -(-amount // part)
