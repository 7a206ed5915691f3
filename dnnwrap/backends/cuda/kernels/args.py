"""A kernel's macros, its argument struct, and its launch.

A struct is a NamedTuple with the name and the members of its C twin, each of 8 bytes or a struct
itself. An array is `Annotated[Sequence[element], "its length in C"]`.
"""

import ctypes
import functools
import math
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple, get_args, get_origin, get_type_hints

from dnnwrap.backends.cuda import driver, tensor_maps
from dnnwrap.backends.cuda.compiler import Kernel
from dnnwrap.backends.user_code import text
from dnnwrap.base import arrays, dtypes
from dnnwrap.base.dtypes import DType
from dnnwrap.ir.function import Function
from dnnwrap.ir.graph import Epilogue
from dnnwrap.ir.op import Op
from dnnwrap.ir.types import Shape
from dnnwrap.ir.window import LengthRule
from dnnwrap.lowering import segment_table
from dnnwrap.lowering.protocols import Launch, TensorArg
from dnnwrap.lowering.tasks import Task
from dnnwrap.ops.activations import ACTIVATIONS

ByRole = Mapping[str, TensorArg]
Macros = dict[str, str | int | text.Code]

_BOOLS = ctypes.c_bool(False), ctypes.c_bool(True)
_BLANK_TABLE = (ctypes.c_int64 * segment_table.LONE_WORDS)()
_COMMON_MACROS: Macros = {
    "BUILT_IN_ACTIVATIONS": " ".join(
        f"DEVICE float {name}(float x) {{ return {each.expression.cuda}; }}"
        for name, each in ACTIVATIONS.items()
    ),
    "HEADER_WORDS": segment_table.HEADER_WORDS,
    "SEGMENT_WORDS": segment_table.SEGMENT_WORDS,
    "RULE_STAGES": 1,
}


class Loaded(NamedTuple):
    function: Any
    triggers: bool = False  # the next launch, before this one ends. That one must be ours.


class Slot(NamedTuple):
    """A pointer that each launch takes from its addresses."""

    number: int


Pointer = int | Slot
Struct = tuple[Any, ...]


class Divisor(NamedTuple):
    value: int
    reciprocal: int


class Pixels(NamedTuple):
    count: int  # type: ignore[assignment]  # it hides tuple.count
    rows: Divisor
    columns: Divisor


class Tensor(NamedTuple):
    data: Pointer
    item_stride: int
    row_stride: int
    column_stride: int
    channel_stride: int


class Window(NamedTuple):
    length: int
    size: int
    stride: int
    dilation: int
    before: int


class Stage(NamedTuple):
    scale: int
    offset: int
    stride: Divisor


class Packing(NamedTuple):
    table: Pointer
    rule: Annotated[Sequence[Stage], "RULE_STAGES"]
    alignment: Divisor


class Items(NamedTuple):
    packing: Packing
    pixels: Pixels
    batch: int


class EpilogueArgs(NamedTuple):
    bias: Pointer
    residual: Tensor


_NO_TENSOR = Tensor(0, 0, 0, 0, 0)


def kernel(
    path: Path, function: str, layout: type, macros: Macros, is_specific: bool = False
) -> Kernel:
    """It compiles only if `layout` matches the C struct of the same name."""
    return Kernel.of(path, function, _COMMON_MACROS | macros, is_specific, _checks(layout))


@functools.cache
def _checks(layout: type) -> str:
    name = layout.__name__.lstrip("_")
    checks = {f"sizeof({name}) == 8 * ({_words(layout)})": f"{name} has another size in Python"}
    end = "0"
    for member, words in _members(layout, ""):
        start = f"OFFSET_OF({name}, {member})"
        checks[f"{start} == {end}"] = f"{name}.{member} has another offset in Python"
        end = f"{start} + 8 * {words}"
    return "".join(f'static_assert({test}, "{fault}");\n' for test, fault in checks.items())


def _members(hint: Any, path: str) -> Iterator[tuple[str, str]]:
    """Each scalar or array within this, and its size in words, as C spells them."""
    if get_origin(hint) is Annotated:
        sequence, length = get_args(hint)
        yield path, f"({length}) * ({_words(*get_args(sequence))})"
    elif hint in (int, float, Pointer):
        yield path, "1"
    else:
        for name, each in get_type_hints(hint, include_extras=True).items():
            yield from _members(each, f"{path}.{name}" if path else name)


def _words(hint: Any) -> str:
    sizes = [words for _, words in _members(hint, "")]
    return " + ".join([str(sizes.count("1")), *(each for each in sizes if each != "1")])


def launcher(
    loaded: Loaded,
    blocks: int,
    threads: int,
    fields: Struct,
    table_slot: int | None = None,
    shared_bytes: int = 0,
    maps: Sequence[tuple[tensor_maps.Layout, TensorArg]] = (),
    starts_early: bool = True,
) -> Launch:
    """A kernel takes `triggers` and its struct, then maybe a `SegmentTable` and tensor maps.

    The table is the one in `table_slot`, or else a blank.
    """
    flat: list[int] = []
    pointers: list[tuple[int, int]] = []
    _flatten(fields, flat, pointers)
    words = (ctypes.c_uint64 * len(flat))(*flat)
    mapped = [(tensor_maps.TensorMap(layout), arg) for layout, arg in maps]
    given = map(ctypes.addressof, (_BOOLS[loaded.triggers], words, _BLANK_TABLE))
    arguments = (ctypes.c_void_p * (3 + len(maps)))(*given, *[m.address for m, _ in mapped])
    moving = [(tensor_map, arg.slot) for tensor_map, arg in mapped if arg.address is None]
    for tensor_map, arg in mapped:
        if arg.address is not None:
            tensor_map.point_at(arg.address)
    start = driver.launcher(loaded.function, blocks, threads, arguments, shared_bytes, starts_early)

    def launch(addresses: Sequence[int], stream: int, keep_alive: object = mapped) -> None:
        for index, slot in pointers:
            words[index] = addresses[slot]
        for tensor_map, slot in moving:
            tensor_map.point_at(addresses[slot])
        if table_slot is not None:
            arguments[2] = addresses[table_slot]
        start(stream)

    def launch_fixed(addresses: Sequence[int], stream: int, keep_alive: object = launch) -> None:
        """Even empty loops show in the time of a small call."""
        if table_slot is not None:
            arguments[2] = addresses[table_slot]
        start(stream)

    return launch if pointers or moving else launch_fixed


def _flatten(fields: Any, words: list[int], pointers: list[tuple[int, int]]) -> None:
    """`pointers` gets the index and the slot of each word that a launch fills in."""
    for field in fields:
        if isinstance(field, int):
            words.append(field)
        elif type(field) is Slot:
            pointers.append((len(words), field.number))
            words.append(0)
        elif isinstance(field, float):
            words.extend(struct.unpack("Q", struct.pack("d", field)))
        else:
            _flatten(field, words, pointers)


def pointer(tensors: ByRole, role: str) -> Pointer:
    arg = tensors.get(role)
    if arg is None:
        return 0
    return Slot(arg.slot) if arg.address is None else arg.address


def tensor(tensors: ByRole, role: str) -> Tensor:
    return Tensor(pointer(tensors, role), *tensors[role].strides) if role in tensors else _NO_TENSOR


def pitch(task: Task[Any], role: str) -> int:
    """From one pixel to the next, of a tensor that is dense or some channels of a dense one."""
    return task.operands[role].strides[2] if role in task.operands else 0


def divisor(value: int) -> Divisor:
    return Divisor(value, (2**64 - 1) // value)


def pixels(shape: Shape) -> Pixels:
    return Pixels(math.prod(shape[:3]), divisor(shape.rows), divisor(shape.columns))


def windows(op: Op, x: Shape) -> list[Window]:
    """Along the rows, and along the columns."""
    return [
        Window(length, window.size, window.stride, window.dilation, window.before)
        for length, window in zip(x[1:3], op.windows(), strict=True)
    ]


def packing(tensors: ByRole, task: Task[Any] | None, least_stages: int = 1) -> Packing:
    """Of the task's x. The kernel needs its `packing_macros`, or one with so many stages."""
    rules = task.rule.stages if task and task.rule else []
    rules += [LengthRule()] * (least_stages - len(rules))
    stages = [Stage(each.scale, each.offset, divisor(each.stride)) for each in rules]
    return Packing(pointer(tensors, "table"), stages, divisor((task and task.alignment) or 1))


def rule_stages(*tasks: Task[Any] | None) -> int:
    return max((len(task.rule.stages) for task in tasks if task and task.rule), default=1)


def packing_macros(task: Task[Any] | None) -> Macros:
    return {"RULE_STAGES": rule_stages(task)}


def items(tensors: ByRole, task: Task[Any], least_stages: int = 1) -> Items:
    return Items(packing(tensors, task, least_stages), pixels(task.shape), task.shape.batch)


def items_macros(task: Task[Any], chunk: int, is_window: bool = False) -> Macros:
    kind = "WINDOW" if is_window else "RAGGED" if task.rule else "BATCH"
    return packing_macros(task) | {"ITEMS": kind, "CHUNK": chunk}


def epilogue(tensors: ByRole) -> EpilogueArgs:
    return EpilogueArgs(pointer(tensors, "bias"), tensor(tensors, "residual"))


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


def floats(values: Iterable[float]) -> str:
    """As a macro, for one number or for an array's initializer."""
    return ", ".join(f"{value:.9e}f" for value in values)


def ceil_div(amount: int, part: int) -> int:
    return -(-amount // part)
