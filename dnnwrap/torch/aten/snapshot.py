"""The Python state that a module's forward may read or write, beside its tensors' values."""

import functools
import operator
import pickle
import random
import re
import sys
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from dnnwrap.torch.aten.nodes import Tensor

_PLAIN = (bool, int, float, str, bytes, type(None))
# Their own state changes all the time, and decides no result.
_LIBRARIES = {*sys.stdlib_module_names, "torch", "numpy", "dnnwrap"} - {"__main__"}
_OF_MODULES = {"_modules", "_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks"}
_BY_VALUE = (np.ndarray, np.random.Generator, np.random.RandomState, random.Random)


class _Computed:
    """A live view of what a function reads from an object."""

    def __init__(self, read: Callable[[Any], Any], owner: Any) -> None:
        self._read, self._owner = read, owner

    def __iter__(self) -> Iterator[Any]:
        yield self._read(self._owner)

    def __len__(self) -> int:
        return 1


class _Entries:
    """A live view of some of a mapping's values."""

    def __init__(self, owner: Mapping[str, Any], keys: Iterable[str]) -> None:
        self.owner, self.keys = owner, [key for key in keys if key in owner]

    def __iter__(self) -> Iterator[Any]:
        return map(self.owner.get, self.keys)

    def __len__(self) -> int:
        return len(self.keys)


class _Cells:
    """A live view of a closure's variables that have been assigned."""

    def __init__(self, closure: Iterable[types.CellType]) -> None:
        self.cells = [cell for cell in closure if cell != types.CellType()]

    def __iter__(self) -> Iterator[Any]:
        return map(operator.attrgetter("cell_contents"), self.cells)

    def __len__(self) -> int:
        return len(self.cells)


class Snapshot:
    """Of some objects' attributes, and of the items and globals that their forwards name."""

    def __init__(self, *roots: Any) -> None:
        self.tensors: list[Tensor] = []
        self._saved: list[tuple[Any, Any]] = []  # containers, each with a copy
        self._pickled: list[tuple[Any, bytes]] = []  # arrays and random generators
        self._views: list[Any] = []
        self._scopes: list[Mapping[str, Any]] = []  # of classes and of Python's modules
        self._attributes: list[Mapping[str, Any]] = []
        self.names = {"forward", "__call__"}  # that the code holds
        seen, stack = set(), list(roots)
        while stack:
            while stack:
                if id(each := stack.pop()) not in seen and not isinstance(each, _PLAIN):
                    seen.add(id(each))
                    stack += self._within(each)
            named = [_Entries(scope, self.names) for scope in self._scopes]
            wanted = self.names | _OF_MODULES
            within = (value for own in self._attributes for k, value in own.items() if k in wanted)
            found = chain(*named, within)
            stack = [v for v in found if id(v) not in seen and not isinstance(v, _PLAIN)]
        for entries in filter(len, named):
            self._watched(entries, dict(zip(entries.keys, entries, strict=True)), entries)
        self._values, self._lengths = [*chain.from_iterable(self._views)], [*map(len, self._views)]

    def has_changed(self) -> bool:
        if [*map(len, self._views)] != self._lengths:
            return True
        if all(map(operator.is_, chain.from_iterable(self._views), self._values)):
            return False
        return not all(map(_is_equal, chain.from_iterable(self._views), self._values))

    def restore(self) -> None:
        for owner, state in self._pickled:
            if pickle.dumps(owner) == state:
                continue
            if isinstance(owner, np.ndarray):
                owner[...] = pickle.loads(state)
            else:
                owner.__setstate__(pickle.loads(state).__getstate__())
        for container, saved in self._saved:
            if isinstance(container, _Entries | dict):
                _restore(container, saved)
            elif isinstance(container, _Cells):
                for cell, value in zip(container.cells, saved, strict=True):
                    cell.cell_contents = value
            elif len(container) != len(saved) or not all(map(operator.is_, container, saved)):
                container.clear()
                (container.update if isinstance(container, set) else container.extend)(saved)

    def _within(self, value: Any) -> Iterable[Any]:
        if isinstance(value, torch.Tensor):
            self.tensors.append(value)
        elif isinstance(value, dict):
            return self._watched(value, dict(dict.items(value)), dict.values(value))
        elif isinstance(value, list | set | deque):
            return self._watched(value, list(value), value)
        elif isinstance(value, tuple):
            return value
        elif isinstance(value, types.MethodType):
            return value.__func__, value.__self__
        elif isinstance(value, staticmethod | classmethod | property):
            return [value.fget if isinstance(value, property) else value.__func__]
        elif isinstance(value, types.FunctionType):
            return self._of_function(value)
        elif isinstance(value, type):
            self._scopes += [vars(value)] * (_package(value.__module__) not in _LIBRARIES)
            return value.__bases__
        elif isinstance(value, types.ModuleType):
            self._scopes += [vars(value)] * (not _is_installed(vars(value)))
        elif isinstance(value, functools.partial):
            return value.func, value.args, value.keywords
        elif isinstance(value, _BY_VALUE):
            owner = getattr(value, "bit_generator", value)
            self._views.append(_Computed(pickle.dumps, owner))
            self._pickled.append((owner, pickle.dumps(owner)))
        elif hasattr(value, "__dict__"):
            return self._of_object(value)
        elif _package(type(value).__module__) not in _LIBRARIES:
            slots = [name for name in getattr(value, "__slots__", ()) if hasattr(value, name)]
            self._views += [_Computed(operator.attrgetter(name), value) for name in slots]
            return type(value), *(getattr(value, name) for name in slots)
        return ()

    def _of_object(self, value: Any) -> Iterable[Any]:
        is_module, attributes = isinstance(value, torch.nn.Module), vars(value)
        is_bag = type(value).__name__ in ("Namespace", "SimpleNamespace")
        if not (is_module or is_bag or _package(type(value).__module__) not in _LIBRARIES):
            return ()
        hooks = value._forward_pre_hooks.values() if is_module else ()
        recomputed = {*filter(None, map(weight_made_by, hooks))}
        keys = [key for key in attributes if key not in recomputed]
        self._views += [attributes.keys()] * bool(recomputed)
        view = _Entries(attributes, keys) if recomputed else attributes.values()
        self._watched(attributes, dict(attributes), view)
        self._attributes.append({key: attributes[key] for key in keys})
        is_pytorchs = is_module and _package(type(value).__module__) == "torch"
        return type(value), *(attributes[key] for key in keys if is_pytorchs and key[0] != "_")

    def _of_function(self, function: Any) -> Iterable[Any]:
        names = _names(function.__code__)
        if _package(function.__globals__.get("__name__")) not in _LIBRARIES:
            self.names |= names
        if _is_installed(function.__globals__):
            return [getattr(function, "__wrapped__", None)]
        entries = _Entries(function.__globals__, names)
        self._watched(entries, dict(zip(entries.keys, entries, strict=True)), entries)
        cells = _Cells(function.__closure__ or ())
        return *entries, *self._watched(cells, list(cells), cells)

    def _watched(self, container: Any, saved: Any, view: Any) -> Any:
        self._saved.append((container, saved))
        self._views.append(view)
        return view


def weight_made_by(hook: Any) -> str | None:
    """Where it is one of PyTorch's that make a weight from the parameters before each call."""
    if isinstance(hook, BasePruningMethod):
        return hook._tensor_name
    return hook.name if isinstance(hook, WeightNorm | SpectralNorm) else None


def _restore(container: Any, saved: dict[Any, Any]) -> None:
    """Key by key, since another thread may be reading."""
    owner = container.owner if isinstance(container, _Entries) else container
    for key, value in saved.items():
        if isinstance(owner, dict) and dict.get(owner, key, saved) is not value:
            owner[key] = value
    for key in container.keys() - saved.keys() if container is owner else ():
        del container[key]


def _names(code: types.CodeType) -> set[str]:
    inner = (_names(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return set(code.co_names).union(*inner)


def _is_installed(scope: Mapping[str, Any]) -> bool:
    """Of a Python module's globals. A library keeps caches and registries there, not settings."""
    is_packaged = re.search(r"(site|dist)-packages", str(scope.get("__file__")))
    return bool(is_packaged) or _package(scope.get("__name__")) in _LIBRARIES


def _package(module: object) -> str:
    return str(module).partition(".")[0]


def _is_equal(one: Any, other: Any) -> bool:
    return one is other or (type(one) is type(other) and isinstance(one, _PLAIN) and one == other)
