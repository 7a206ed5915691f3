"""Which of a parsed pickle's records are tensors, and which hold tensors by name."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from dnnwrap.io.checkpoints.lazy import Readers
from dnnwrap.io.checkpoints.nesting import Leaf, flatten
from dnnwrap.io.checkpoints.pickles import Call, Global, Reference
from dnnwrap.io.checkpoints.storages import Storage, read_view
from dnnwrap.io.faults import FileFault

OpenStorage = Callable[[str], Storage]  # by its key

_ELEMENTS: dict[str, Any] = {
    "Double": np.float64,
    "Float": np.float32,
    "Half": np.float16,
    "BFloat16": ml_dtypes.bfloat16,
    "Long": np.int64,
    "Int": np.int32,
    "Short": np.int16,
    "Char": np.int8,
    "Byte": np.uint8,
    "Bool": np.bool_,
}
# The legacy format needs even these sizes, to find the storages that follow.
_UNSUPPORTED_SIZES = {
    "ComplexDouble": 16,
    "ComplexFloat": 8,
    "QInt32": 4,
    **dict.fromkeys(("QInt8", "QUInt8", "QUInt4x2", "QUInt2x4", "Untyped"), 1),
}
_STORAGE_KINDS = {
    Global(module, f"{kind}Storage"): kind
    for module in ("torch", "torch.cuda", "torch.storage")
    for kind in (*_ELEMENTS, *_UNSUPPORTED_SIZES)
}


def _rebuilders(*names: str) -> list[Global]:
    return [Global("torch._utils", f"_rebuild_{name}") for name in names]


_DENSE = _rebuilders("tensor", "tensor_v2")
_WRAPPERS = _rebuilders("parameter", "parameter_with_state", "device_tensor_from_cpu_tensor")
_SUBCLASSES = [Global("torch._tensor", f"_rebuild_from_type{version}") for version in ("", "_v2")]
_MOST_WRAPPERS = 4
# These keep their keys, so that asking for one says what it is.
_UNSUPPORTED = {
    **dict.fromkeys(_rebuilders("tensor_v3"), "a tensor of a dtype such as float8"),
    **dict.fromkeys(_rebuilders("qtensor"), "a quantized tensor"),
    **dict.fromkeys(_rebuilders("sparse_tensor", "sparse_csr_tensor"), "a sparse tensor"),
    **dict.fromkeys(_rebuilders("nested_tensor"), "a nested tensor"),
    **dict.fromkeys(_rebuilders("meta_tensor_no_storage"), "a meta tensor, which has no values"),
    **dict.fromkeys(_rebuilders("wrapper_subclass"), "a tensor subclass, such as a DTensor"),
    **{
        Global(f"numpy.{core}.{module}", name): "a pickled NumPy array"
        for core in ("core", "_core")
        for module, name in (("multiarray", "_reconstruct"), ("numeric", "_frombuffer"))
    },
}
_ORDERED_DICT = Global("collections", "OrderedDict")
_MODULE_PARTS = ("_parameters", "_buffers", "_modules")


class StorageId(NamedTuple):
    key: str
    kind: str
    view_offset: object  # in elements; before PyTorch 0.4.1, a storage could view another

    @property
    def element_size(self) -> int:
        return _UNSUPPORTED_SIZES.get(self.kind) or np.dtype(_ELEMENTS[self.kind]).itemsize


def storage_id(reference: object) -> StorageId | None:
    match reference:
        case Reference(("storage", Global() as kind, str(key), _, _, *rest)) if (
            kind in _STORAGE_KINDS
        ):
            view = rest[0] if rest else None
            return StorageId(key, _STORAGE_KINDS[kind], view[1] if isinstance(view, tuple) else 0)
    return None


def find_tensors(root: object, open_storage: OpenStorage) -> Readers:
    readers = flatten(root, partial(_children, open_storage))
    if not readers:
        raise FileFault(
            "holds no tensors by name. Save the state dict: torch.save(model.state_dict(), path)."
        )
    return readers


def _children(open_storage: OpenStorage, node: object) -> Iterator[tuple[str, object]]:
    for part in _module_parts(node) or [node]:
        for name, value in _entries(part):
            if tensor := _as_tensor(value):
                yield name, Leaf(partial(_read, tensor, open_storage))
            else:
                yield name, value if isinstance(value, dict | Call) else None


def _module_parts(node: object) -> list[object]:
    """What holds the state dict's entries, if this is a whole pickled or TorchScript module."""
    match node:
        case Call(state=dict(attributes)) if (
            "_parameters" in attributes and "_modules" in attributes
        ):
            return [attributes.get(part) for part in _MODULE_PARTS]
        case Call(Global(module), state=attributes) if module.partition(".")[0] == "__torch__":
            return [attributes]
    return []


def _entries(node: object) -> Iterator[tuple[str, object]]:
    """Of a dict, or of any object that the pickle fills like one."""
    match node:
        case dict(items) | Call(items=dict(items)):
            yield from items.items()
        case Call(function, [list(pairs)]) if function == _ORDERED_DICT:  # as Python 2 wrote it
            for pair in pairs:
                match pair:
                    case [str(name), value]:
                        yield name, value
                    case _:
                        yield "", None  # of no use, but it counts towards the limit on entries


def _as_tensor(value: object) -> Call | None:
    """The call that makes the tensor itself, without a Parameter or a subclass around it."""
    for _ in range(_MOST_WRAPPERS):
        if not isinstance(value, Call) or not isinstance(value.function, Global):
            break
        if value.function in _DENSE or value.function in _UNSUPPORTED:
            return value
        match value.arguments:
            case [inner, *_] if value.function in _WRAPPERS:
                value = inner
            case [function, _, tuple(arguments), _] if value.function in _SUBCLASSES:
                value = Call(function, arguments)
            case _:
                break
    return None


def _read(tensor: Call, open_storage: OpenStorage) -> NDArray[Any]:
    if isinstance(tensor.function, Global) and tensor.function in _UNSUPPORTED:
        raise _unsupported(_UNSUPPORTED[tensor.function])
    reference, offset, shape, strides = tensor.arguments[:4]
    stored = storage_id(reference)
    if stored is None or stored.kind not in _ELEMENTS:
        raise _unsupported(f"a tensor of {stored.kind if stored else 'unknown'} elements")
    if isinstance(offset, int) and isinstance(stored.view_offset, int):
        offset += stored.view_offset
    dtype = np.dtype(_ELEMENTS[stored.kind])
    values = read_view(open_storage(stored.key), dtype, offset, shape, strides)
    match tensor.arguments[6:]:
        case [{"neg": True}]:  # PyTorch negates lazily, and saves the flag
            return -values
    return values


def _unsupported(kind: str) -> FileFault:
    return FileFault(f"is {kind}, and cannot be read. Save it as a dense float tensor.")
