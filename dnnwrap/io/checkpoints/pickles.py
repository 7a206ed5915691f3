"""A pickle parsed into inert records of what it would import and call.

The standard unpickler is not used, even with its imports replaced: it allocates whatever a memo
index or a length declares, and hashes keys that can be nested without bound.
"""

import io
import pickle
import struct
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

from dnnwrap.io.checkpoints.nesting import MAX_KEY_LENGTH
from dnnwrap.io.faults import FileFault

MAX_STEPS = 5_000_000
_BYTES_PER_STEP = 64  # text that is kept counts as steps too, so that they bound memory
_LONGEST_KEPT = 4 * MAX_KEY_LENGTH  # bytes; anything longer cannot be a key, and is skipped


@dataclass(frozen=True, slots=True)
class Global:
    module: str
    name: str


@dataclass(eq=False, slots=True)
class Call:
    """The object that `function(*arguments)` would make, and what the pickle then puts in it."""

    function: object
    arguments: tuple[Any, ...]
    state: object = None
    items: dict[str, Any] | None = None


@dataclass(eq=False, slots=True)
class Reference:
    """To something that is kept outside the pickle: its persistent id."""

    fields: object


class Parsed(NamedTuple):
    root: Any  # in it, None stands for bytes, sets, floats and long text
    references: list[Reference]


_BYTE, _WORD, _LONG_WORD = struct.Struct("<B"), struct.Struct("<I"), struct.Struct("<Q")
_INTEGERS = {
    pickle.BININT1: _BYTE,
    pickle.BININT2: struct.Struct("<H"),
    pickle.BININT: struct.Struct("<i"),
}
# These two give the form of the length that comes before the content.
_TEXTS = {
    pickle.SHORT_BINUNICODE: _BYTE,
    pickle.BINUNICODE: _WORD,
    pickle.BINUNICODE8: _LONG_WORD,
    pickle.SHORT_BINSTRING: _BYTE,
    pickle.BINSTRING: _WORD,
}
_BLOBS = {
    pickle.SHORT_BINBYTES: _BYTE,
    pickle.BINBYTES: _WORD,
    pickle.BINBYTES8: _LONG_WORD,
    pickle.BYTEARRAY8: _LONG_WORD,
    pickle.LONG4: _WORD,
}
_PUTS = {pickle.BINPUT: _BYTE, pickle.LONG_BINPUT: _WORD}
_GETS = {pickle.BINGET: _BYTE, pickle.LONG_BINGET: _WORD}
_CONSTANTS = {
    pickle.NONE: None,
    pickle.NEWTRUE: True,
    pickle.NEWFALSE: False,
    pickle.EMPTY_SET: None,
    pickle.NEXT_BUFFER: None,
}
_TUPLE_SIZES = {pickle.EMPTY_TUPLE: 0, pickle.TUPLE1: 1, pickle.TUPLE2: 2, pickle.TUPLE3: 3}
# These two give the size of the argument.
_UNUSED_VALUES = {pickle.BINFLOAT: 8, pickle.EXT1: 1, pickle.EXT2: 2, pickle.EXT4: 4}
_NO_EFFECT = {pickle.PROTO: 1, pickle.FRAME: 8, pickle.READONLY_BUFFER: 0}


def parse(file: IO[bytes]) -> Parsed:
    """Read one pickle of protocol 2 to 5, and leave the file just after it."""
    try:
        return _Machine(file).run()
    except LookupError:
        raise ValueError("its pickle uses a value that it never made") from None


def _by_name(keys: list[Any], values: list[Any]) -> dict[str, Any]:
    """Only text and integers can be part of a dotted key."""
    pairs = zip(keys, values, strict=True)
    return {str(key): value for key, value in pairs if _is_name(key)}


def _is_name(key: object) -> bool:
    return isinstance(key, str) or (isinstance(key, int) and key.bit_length() <= 64)


class _Machine:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}
        self._references: list[Reference] = []
        self._steps = 0

    def run(self) -> Parsed:
        while (code := self._read(1)) != pickle.STOP:
            self._steps += 1
            if self._steps > MAX_STEPS:
                raise FileFault(
                    f"has a pickle of more than {MAX_STEPS} steps. Save the state dict alone."
                )
            self._step(code)
        return Parsed(self._stack.pop(), self._references)

    def _step(self, code: bytes) -> None:
        if code in _PUTS:
            self._memo[self._integer(_PUTS[code])] = self._stack[-1]
        elif code == pickle.MEMOIZE:
            self._memo[len(self._memo)] = self._stack[-1]
        elif code == pickle.MARK:
            self._marks.append(len(self._stack))
        elif code in _NO_EFFECT:
            self._read(_NO_EFFECT[code])
        elif code in (pickle.SETITEM, pickle.SETITEMS):
            self._set_items(self._pop(2) if code == pickle.SETITEM else self._pop_to_mark())
        elif code in (pickle.APPEND, pickle.APPENDS):
            values = self._pop(1) if code == pickle.APPEND else self._pop_to_mark()
            if isinstance(self._stack[-1], list):
                self._stack[-1].extend(values)
        elif code == pickle.BUILD:
            state = self._stack.pop()
            if isinstance(self._stack[-1], Call):
                self._stack[-1].state = state
        elif code == pickle.POP:
            self._stack.pop()
        elif code in (pickle.POP_MARK, pickle.ADDITEMS):
            self._pop_to_mark()
        else:
            self._stack.append(self._value(code))

    def _value(self, code: bytes) -> object:
        if code in _INTEGERS:
            return self._integer(_INTEGERS[code])
        if code in _GETS:
            return self._memo[self._integer(_GETS[code])]
        if code in _TEXTS:
            return self._text(self._integer(_TEXTS[code]))
        if code in _CONSTANTS:
            return _CONSTANTS[code]
        if code in _TUPLE_SIZES:
            return tuple(self._pop(_TUPLE_SIZES[code]))
        if code in _BLOBS:
            self._skip(self._integer(_BLOBS[code]))
        elif code in _UNUSED_VALUES:
            self._read(_UNUSED_VALUES[code])
        elif code == pickle.FROZENSET:
            self._pop_to_mark()
        else:
            return self._composite(code)
        return None

    def _composite(self, code: bytes) -> object:
        match code:
            case pickle.TUPLE:
                return tuple(self._pop_to_mark())
            case pickle.EMPTY_LIST:
                return []
            case pickle.EMPTY_DICT:
                return {}
            case pickle.REDUCE | pickle.NEWOBJ | pickle.NEWOBJ_EX:
                function, arguments, *_ = self._pop(3 if code == pickle.NEWOBJ_EX else 2)
                return Call(function, arguments if isinstance(arguments, tuple) else ())
            case pickle.BINPERSID:
                self._references.append(Reference(self._stack.pop()))
                return self._references[-1]
            case pickle.GLOBAL:
                return Global(self._line(), self._line())
            case pickle.STACK_GLOBAL:
                module, name = self._pop(2)
                is_named = isinstance(module, str) and isinstance(name, str)
                return Global(module, name) if is_named else None
            case pickle.LONG1:
                content = self._kept(self._read(self._integer(_BYTE)))
                return int.from_bytes(content, "little", signed=True)
            case pickle.INT:  # Python 2 wrote its 64-bit integers as text
                return int(self._line())
            case pickle.OBJ:  # and its old-style classes so
                function, *arguments = self._pop_to_mark()
                return Call(function, tuple(arguments))
        raise ValueError(f"its pickle has the code {code!r}, which protocols 2 to 5 do not write")

    def _set_items(self, keys_and_values: list[Any]) -> None:
        target = self._stack[-1]
        if isinstance(target, Call):
            target.items = target.items or {}
            target = target.items
        if isinstance(target, dict):
            target.update(_by_name(keys_and_values[::2], keys_and_values[1::2]))

    def _pop(self, count: int) -> list[Any]:
        return [self._stack.pop() for _ in range(count)][::-1]

    def _pop_to_mark(self) -> list[Any]:
        return self._pop(len(self._stack) - self._marks.pop())

    def _integer(self, form: struct.Struct) -> int:
        return form.unpack(self._read(form.size))[0]

    def _text(self, size: int) -> str | None:
        if size > _LONGEST_KEPT:
            self._skip(size)
            return None
        return self._kept(self._read(size)).decode(errors="replace")

    def _line(self) -> str:
        return self._kept(self._file.readline(_LONGEST_KEPT))[:-1].decode(errors="replace")

    def _kept(self, content: bytes) -> bytes:
        self._steps += len(content) // _BYTES_PER_STEP
        return content

    def _skip(self, size: int) -> None:
        # Past the end, the next read fails. No file is so long that the cap matters.
        self._file.seek(min(size, 1 << 62), io.SEEK_CUR)

    def _read(self, size: int) -> bytes:
        content = self._file.read(size)
        if len(content) < size:
            raise EOFError
        return content
