"""Backend descriptors: made from named attributes, checked, and released by their owner."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import ExitStack
from ctypes import byref, c_int64, c_void_p
from typing import Any

from dnnwrap.backends.cuda.cudnn import library
from dnnwrap.backends.cuda.cudnn.abi import Attr, Kind

Descriptor = c_void_p

_SEQUENCES = (list, tuple)


def blank(owner: ExitStack, kind: Kind) -> Descriptor:
    cudnn, descriptor = library.load(), c_void_p()
    if status := cudnn.c.cudnnBackendCreateDescriptor(kind, byref(descriptor)):
        cudnn.check(status, f"create {kind.name}")
    owner.callback(_destroy, descriptor, kind)
    return descriptor


def _destroy(descriptor: Descriptor, kind: Kind) -> None:
    cudnn = library.load()
    if status := cudnn.c.cudnnBackendDestroyDescriptor(descriptor):
        cudnn.check(status, f"destroy {kind.name}")


def make(owner: ExitStack, kind: Kind, attributes: Mapping[Attr, object]) -> Descriptor:
    """A finalized descriptor. An attribute takes one value or a sequence of them."""
    cudnn, descriptor = library.load(), blank(owner, kind)
    set_attribute = cudnn.c.cudnnBackendSetAttribute
    for attr, value in attributes.items():
        type = attr.type
        if isinstance(value, _SEQUENCES):
            array = (type.ctype * len(value))(*value)
        else:
            array = value if isinstance(value, bytes) else type.one(value)
        if status := set_attribute(descriptor, attr.code, type.code, len(array), array):
            cudnn.check(status, f"set {attr.name} to {value!r:.200}")
    if status := cudnn.c.cudnnBackendFinalize(descriptor):
        cudnn.check(status, f"finalize {kind.name}")
    return descriptor


class Shared:
    """Descriptors that no input's size enters, made once for all the plans that use them."""

    _MOST = 1024

    def __init__(self, owner: ExitStack) -> None:
        self._owner = owner.enter_context(ExitStack())
        self._made: dict[Hashable, Descriptor] = {}

    def get(
        self, owner: ExitStack, build: Callable[..., Descriptor], *arguments: Hashable
    ) -> Descriptor:
        """build(owner, *arguments). None can be dropped, so past the limit no more are kept."""
        key = (build, *arguments)
        if found := self._made.get(key):
            return found
        if len(self._made) >= self._MOST:
            return build(owner, *arguments)
        return self._made.setdefault(key, build(self._owner, *arguments))


def count(descriptor: Descriptor, attr: Attr) -> int:
    return _get(descriptor, attr, (attr.type.ctype * 0)())


def values(descriptor: Descriptor, attr: Attr, most: int = 64) -> Any:
    array = (attr.type.ctype * most)()
    return array[: _get(descriptor, attr, array)]


def value(descriptor: Descriptor, attr: Attr) -> int:
    return values(descriptor, attr, most=1)[0]


def fill(descriptor: Descriptor, attr: Attr, blanks: Sequence[Descriptor]) -> Sequence[Descriptor]:
    """Have cuDNN fill in blank descriptors, and return those that it did."""
    return blanks[: _get(descriptor, attr, (c_void_p * len(blanks))(*blanks))]


def _get(descriptor: Descriptor, attr: Attr, array: Any) -> int:
    cudnn, written = library.load(), c_int64()
    status = cudnn.c.cudnnBackendGetAttribute(
        descriptor, attr.code, attr.type.code, len(array), byref(written), array or None
    )
    if status:
        cudnn.check(status, f"get {attr.name}")
    return written.value
