"""What all layers share: named weights, and a place in a graph."""

import math
import os
import weakref
from abc import ABC, abstractmethod
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from dnnwrap.base import arrays, checks, dtypes
from dnnwrap.base.arrays import Dims
from dnnwrap.base.dtypes import DType
from dnnwrap.base.errors import InputError
from dnnwrap.ir.graph import Constant, Graph, Value, no_weights_error
from dnnwrap.nn import weight_norm

_WORTH_THREADS = 1 << 20  # values
_MOST_THREADS = 8


@dataclass(eq=False)
class Weight:
    """A tensor of a state dict, kept as (N, H, W, C) in the dtype that its op reads."""

    axes: str  # one of "NHWC" for each axis of the user's array
    shape: Dims  # of the user's array
    dtype: DType
    typical: float = 0.0  # what random values are drawn around
    is_variance: bool = False
    may_be_folded: bool = False  # with a batch norm, which is best done before rounding
    constant: Constant | None = None
    fan_in: int | None = None  # for random values, where its later axes do not give it; 0 for none
    is_vector: bool = False  # so that a checkpoint may hold it with other axes of size one

    def __post_init__(self) -> None:
        if math.prod(self.shape) > checks.LARGEST_INTEGER:
            raise InputError(
                f"a tensor of shape {self.shape} has {math.prod(self.shape)} weights, over the "
                f"limit of {checks.LARGEST_INTEGER}. Make the layer smaller."
            )

    def repacked(self, key: str, values: NDArray[Any]) -> Constant:
        if self.is_vector and values.size == max(values.shape, default=1) == math.prod(self.shape):
            values = values.reshape(self.shape)
        if values.shape != self.shape:
            raise InputError(
                f"weight {key!r} has shape {values.shape}, but the layer needs {self.shape}."
            )
        widened = values.reshape(values.shape + (1,) * (4 - values.ndim))
        order = [self._all_axes().index(axis) for axis in "NHWC"]
        ordered = widened.transpose(order)
        data = dtypes.cast_weight(key, ordered, self.dtype)
        if self.is_variance and (data < 0).any():
            raise InputError(
                f"weight {key!r} holds {data.min():g}, but a variance is not negative."
            )
        is_rounded = self.dtype != dtypes.FLOAT32 and values.dtype != self.dtype
        is_kept = is_rounded and self.may_be_folded
        return Constant(data, ordered.astype(np.float32, order="C") if is_kept else None)

    def as_given(self, constant: Constant) -> NDArray[Any]:
        order = ["NHWC".index(axis) for axis in self._all_axes()]
        return np.array(constant.data.transpose(order).reshape(self.shape), order="C")

    def _all_axes(self) -> str:
        return self.axes + "".join(axis for axis in "NHWC" if axis not in self.axes)


class Layer(ABC):
    _arguments: tuple[tuple[Any, ...], dict[str, Any]]  # its constructor's, which a pickle holds

    def __new__(cls, /, *arguments: Any, **keywords: Any) -> Self:
        layer = super().__new__(cls)
        layer._arguments = _frozen(arguments), {k: _frozen(v) for k, v in keywords.items()}
        return layer

    def __reduce__(self) -> tuple[Any, ...]:
        """dnnwrap.pickling registers our own classes, so only a subclass comes here."""
        raise InputError(
            f"{type(self).__name__} is not one of dnnwrap's own layers, so it cannot be pickled "
            "or copied as one. Give it a __reduce__ method."
        )

    def __init__(self, dtype: DType) -> None:
        self.dtype = dtype
        self._weights: dict[str, Weight] = {}
        self._children: dict[str, Layer] = {}
        self._relatives: weakref.WeakSet[Layer] = weakref.WeakSet()  # those that share its weights

    def __setattr__(self, name: str, value: object) -> None:
        # Plans are made from these once, so a new value would show and have no effect.
        if not name.startswith("_") and name in self.__dict__:
            raise AttributeError(f"{name} cannot be changed. Make a new {type(self).__name__}.")
        super().__setattr__(name, value)

    @abstractmethod
    def add_to(self, graph: Graph, name: str, x: Value, residual: Value | None = None) -> Value:
        """Append this layer's nodes, and return its result. Not public."""

    def weights(self) -> dict[str, Weight]:
        """By state dict key. Not public."""
        return self._weights | {
            child.key_under(name, key): weight
            for name, child in self._children.items()
            for key, weight in child.weights().items()
        }

    def key_under(self, name: str, key: str) -> str:
        """Its parent's key for one of its own. Not public."""
        return f"{name}.{key}"

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Copy in every weight, or none: an extra, missing or misshapen one is an error."""
        weights, kind = self.weights(), type(self).__name__
        if not isinstance(state, Mapping):
            raise InputError(f"{kind}: expected a mapping of arrays, not {type(state).__name__}.")
        if normed := {k: pair for k, pair in weight_norm.pairs(state).items() if k in weights}:
            parts = {key for pair in normed.values() for key in pair}
            folded = {k: weight_norm.folded(k, state[g], state[v]) for k, (g, v) in normed.items()}
            state = {key: state[key] for key in state if key not in parts} | folded
        faults = [f"{key!r} is missing" for key in weights if key not in state]
        # PyTorch keeps a counter beside a batch norm's statistics.
        known = {*weights, *(key.replace("running_mean", "num_batches_tracked") for key in weights)}
        faults += [f"{key!r} is unexpected" for key in state if key not in known]
        if faults:
            raise InputError(
                f"{kind}: in the state dict, {checks.listing(faults)}. "
                f"Its keys must be {checks.listing([repr(key) for key in weights]) or 'none'}."
            )
        for weight, constant in zip(weights.values(), _repacked(weights, state), strict=True):
            weight.constant = constant
        for layer in self._descendants():
            for user in (layer, *layer._relatives):
                user._forget_programs()

    def state_dict(self) -> dict[str, NDArray[Any]]:
        """NumPy copies of the weights, as `load_state_dict` takes them."""
        name = type(self).__name__
        return {key: each.as_given(_loaded(name, each)) for key, each in self.weights().items()}

    def _adopt(self, children: Mapping[str, "Layer"]) -> None:
        self._children = dict(children)
        for layer in self._descendants():
            layer._relatives.add(self)

    def _descendants(self) -> list["Layer"]:
        return [self, *(each for child in self._children.values() for each in child._descendants())]

    def _forget_programs(self) -> None:  # noqa: B027 (only a layer that can be called has any)
        pass


def _repacked(weights: Mapping[str, Weight], state: Mapping[str, Any]) -> list[Constant]:
    """In threads where they are many, since NumPy takes 5 ns to round each value to a half."""
    given = (_on_host(key, state[key]) for key in weights)  # in this thread, for its GPU stream
    if sum(math.prod(each.shape) for each in weights.values()) < _WORTH_THREADS:
        return list(map(Weight.repacked, weights.values(), weights, given))
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as pool:
        return list(pool.map(Weight.repacked, weights.values(), weights, given))


def _on_host(key: str, array: Any) -> NDArray[Any]:
    try:
        return arrays.to_numpy(array)
    except InputError as error:
        raise InputError(f"weight {key!r}: {error}") from None


def _frozen(value: Any) -> Any:
    """The caller may go on to change a list that it has passed."""
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple) else value


def _loaded(layer: str, weight: Weight) -> Constant:
    if weight.constant is None:
        raise no_weights_error(layer)
    return weight.constant
