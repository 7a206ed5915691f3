"""A run of PyTorch's layers as one dnnwrap layer or model, which follows their weights."""

import functools
import itertools
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from dnnwrap import runtime as runtimes
from dnnwrap.base import dtypes
from dnnwrap.base.dtypes import DType
from dnnwrap.base.errors import InputError
from dnnwrap.lowering.io_spec import IOSpec
from dnnwrap.nn.interface import Interface
from dnnwrap.nn.layer import Layer
from dnnwrap.nn.layers.containers import Sequential
from dnnwrap.nn.layers.frames import Flatten
from dnnwrap.nn.model import Model, Origin
from dnnwrap.runtime import Runtime
from dnnwrap.torch.stages import Stage, Tensor, size_after

_DTYPES = {getattr(torch, each.name): each for each in dtypes.COMPUTED}
_AXIS_NAMES = {"N": "batch", "H": "time", "W": "freq", "C": "channels"}

_keys = itertools.count()
_runners: weakref.WeakValueDictionary[int, "Runner"] = weakref.WeakValueDictionary()


class Runner(ABC):
    """`dtype_for` and `__call__` are traced by torch.compile, to which the rest is one op."""

    def __init__(self, name: str, stages: Sequence[Stage], runtime: Runtime | None) -> None:
        self.name, self.stages, self._runtime = name, list(stages), runtime
        self._begin()

    def _begin(self) -> None:
        self._key = next(_keys)
        _runners[self._key] = self
        self._built: dict[Hashable, Any] = {}
        self._versions: list[int] = []
        self._storages: list[weakref.ref[Any]] = []

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_built": {}, "_storages": []}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._begin()

    def dtype_for(self, x: Tensor) -> Any:
        """What PyTorch would compute in. None where it must run this call itself, or refuse it."""
        weight = self.stages[0].module.weight
        if not isinstance(x, torch.Tensor) or x.is_nested or x.device != weight.device:
            return None
        if x.dtype not in _DTYPES or weight.dtype not in _DTYPES or not self._takes_rank(x.ndim):
            return None
        if not (x.is_cuda or x.is_cpu):
            return None
        kind = "cuda" if x.is_cuda else "cpu"
        if torch.is_autocast_enabled(kind):
            return torch.get_autocast_dtype(kind)
        return x.dtype if x.dtype == weight.dtype else None

    def __call__(self, x: Tensor, dtype: Any, mask: Tensor | None = None) -> Tensor:
        if x.requires_grad and torch.is_grad_enabled():
            raise InputError(
                f"{self.name}: its input requires a gradient, which dnnwrap does not compute. Call "
                "the model under torch.no_grad(), or use dnnwrap.torch.restore."
            )
        is_channels_last = self._is_channels_last(x)
        if torch.compiler.is_compiling():
            size = self.result_size(x.shape)
            return _run(x, mask, self._key, dtype, size, is_channels_last)
        return self.compute(x, mask, dtype, is_channels_last)

    def forget(self, *_: object) -> None:
        self._versions = []

    @abstractmethod
    def result_size(self, size: Sequence[int]) -> list[int]: ...

    @abstractmethod
    def compute(self, x: Tensor, mask: Tensor | None, dtype: Any, is_channels_last: bool) -> Tensor:
        """The result is dense: channels-last, or else contiguous."""

    @abstractmethod
    def _takes_rank(self, rank: int) -> bool: ...

    def _is_channels_last(self, x: Tensor) -> bool:
        return False

    def _current(self, build: Callable[..., Any], x: Tensor, dtype: Any, variant: Hashable) -> Any:
        """build(dtype, runtime, variant), which is made again once a weight has changed."""
        tensors = [
            tensor
            for module, _ in self.stages
            for tensor in (*module._parameters.values(), *module._buffers.values())
            if tensor is not None
        ]
        versions = [0 if each.is_inference() else each._version for each in tensors]
        versions += [each.data_ptr() for each in tensors]
        if versions != self._versions:
            self._built, self._versions = {}, versions
            # Other values could come to lie at the address of a storage that has died.
            forget = functools.partial(_forget, self._key)
            self._storages = [weakref.ref(each.untyped_storage(), forget) for each in tensors]
        built, key = self._built, (_DTYPES[dtype], self._runtime_for(x, dtype), variant)
        return built[key] if key in built else built.setdefault(key, build(*key))

    def _runtime_for(self, x: Tensor, dtype: Any) -> Runtime:
        if self._runtime:
            return self._runtime
        if not x.is_cuda:
            return runtimes.choose(None, "cpu")
        return _with_tf32() if dtype is torch.float32 and _allows_tf32() else runtimes.choose(None)


class ContiguousSequential(Sequential):
    def io_specs(self, rank: int) -> tuple[IOSpec, IOSpec]:
        source, result = super().io_specs(rank)
        return source, replace(result, channels_last=False)


class Chain(Runner):
    """Convolutions and batch norms, on any size of input, in PyTorch's layout."""

    def result_size(self, size: Sequence[int]) -> list[int]:
        return size_after(self.stages, size)

    def compute(self, x: Tensor, mask: Tensor | None, dtype: Any, is_channels_last: bool) -> Tensor:
        return self._current(self._build, x, dtype, is_channels_last)(x)

    def _takes_rank(self, rank: int) -> bool:
        return rank == self.stages[0].module.weight.ndim

    def _is_channels_last(self, x: Tensor) -> bool:
        """As PyTorch's result would be, since a caller's `view` may depend on it."""
        weights = [module.weight for module, _ in self.stages if type(module) is nn.Conv2d]
        return len(weights) > 0 and any(map(_looks_channels_last, [x, *weights]))

    def _build(self, dtype: DType, runtime: Runtime, is_channels_last: bool) -> Sequential:
        layers: Any = [stage.layer(dtype) for stage in self.stages]
        return (Sequential if is_channels_last else ContiguousSequential)(*layers, runtime=runtime)


class FrontEnd(Runner):
    """A model with a time axis, whose result is (batch, time, features)."""

    def __init__(
        self, name: str, stages: Sequence[Stage], runtime: Runtime | None, axes: str
    ) -> None:
        super().__init__(name, stages, runtime)
        self._axes = axes

    def convolved_size(self, size: Sequence[int]) -> list[int]:
        return size_after(self.stages, size if "C" in self._axes else [size[0], 1, *size[1:]])

    def result_size(self, size: Sequence[int]) -> list[int]:
        (batch, channels, time, *_), last = self.convolved_size(size), self.stages[-1].module
        return [batch, time, len(last.weight) if type(last) is nn.Linear else channels]

    def compute(self, x: Tensor, mask: Tensor | None, dtype: Any, is_channels_last: bool) -> Tensor:
        return self._model(x, dtype)(x)

    def _takes_rank(self, rank: int) -> bool:
        return rank == len(self._axes)

    def _model(self, x: Tensor, dtype: Any) -> Model:
        return self._current(self._build, x, dtype, x.shape[2] if "W" in self._axes else None)

    def _build(self, dtype: DType, runtime: Runtime, bins: int | None) -> Model:
        layers: dict[str, Layer] = {}
        for index, stage in enumerate(self.stages):
            if bins is not None and type(stage.module) is nn.Linear:
                layers["flatten"] = self._flatten(dtype, bins, stage.module.weight.shape[1])
            layers[f"{type(stage.module).__name__} {index}"] = stage.layer(dtype)
        first = self.stages[0].module
        channels = first.weight.shape[1] * first.groups if "C" in self._axes else None
        source = IOSpec(
            "input", self._axes, tuple(map(_AXIS_NAMES.__getitem__, self._axes)), channels, bins
        )
        result = IOSpec("output", "NHC", ("batch", "time", "features"))
        interface = Interface(source, (result,), None)
        origin = Origin("a PyTorch module", [])
        return Model(self.name, interface, layers, list(layers), dtype, runtime, origin)

    def _flatten(self, dtype: DType, bins: int, features: int) -> Flatten:
        _, channels, _, left = self.convolved_size([1, 1, bins])
        if channels * left != features:
            raise InputError(
                f"{self.name}: an input with {bins} frequencies gives {channels * max(left, 0)} "
                f"features, but its Linear takes {features}. Check the input's last axis."
            )
        return Flatten(left, dtype)


def _looks_channels_last(tensor: Tensor) -> bool:
    """By PyTorch's rule, which goes by the order of the strides even where an axis has size 1."""
    strides, least = tensor.stride(), max(tensor.stride(1), 1)
    for axis in (1, 3, 2, 0):
        if strides[axis] < least or (axis == 0 and least == strides[1]):
            return False
        least = strides[axis] * max(tensor.shape[axis], 1)
    return True


def _allows_tf32() -> bool:
    """The older flag sets this one too, and raises when it is read after this one has been set."""
    return torch.backends.cudnn.conv.fp32_precision == "tf32"


@functools.cache
def _with_tf32() -> Runtime:
    return Runtime(allow_tf32=True)


def _forget(key: int, _: object) -> None:
    if runner := _runners.get(key):
        runner.forget()


def _compute(
    x: Tensor, mask: Tensor | None, key: int, dtype: Any, size: list[int], is_channels_last: bool
) -> Tensor:
    return _runners[key].compute(x, mask, dtype, is_channels_last)


def _like_result(
    x: Tensor, mask: Tensor | None, key: int, dtype: Any, size: list[int], is_channels_last: bool
) -> Tensor:
    """It may not depend on the key, since compiled code is cached from one process to the next."""
    order = torch.channels_last if is_channels_last else torch.contiguous_format
    return torch.empty(size, dtype=dtype, device=x.device, memory_format=order)


_run = torch.library.custom_op(
    "dnnwrap::run",
    _compute,
    mutates_args=(),
    tags=[torch.Tag.cudagraph_unsafe],  # a replay would not see that the weights have changed
    schema="(Tensor x, Tensor? mask, int key, ScalarType dtype, SymInt[] size, "
    "bool is_channels_last) -> Tensor",
)
_run.register_fake(_like_result)
