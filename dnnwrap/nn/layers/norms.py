"""Batch norm, group norm, layer norm and RMS norms, for inference."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from dnnwrap.base import checks, dtypes
from dnnwrap.base.errors import InputError
from dnnwrap.ir.graph import Constant, Value
from dnnwrap.lowering.io_spec import IOSpec
from dnnwrap.nn import geometry
from dnnwrap.nn.layer import Weight
from dnnwrap.nn.layers.op_module import OpModule
from dnnwrap.ops import norms as ops
from dnnwrap.runtime import Runtime


class _Norm(OpModule):
    """Its tensors stay float32 whatever it computes in."""

    op: ops.Norm

    def _set_up(self, layout: object, is_affine: bool, bias: object) -> None:
        self._is_channels_last = geometry.is_channels_last(layout)
        if is_affine:
            self._weights["weight"] = self._by_channel(typical=1)
        if checks.boolean("bias", bias) and is_affine:
            self._weights["bias"] = self._by_channel(typical=0)

    def _by_channel(self, typical: float, is_variance: bool = False) -> Weight:
        return Weight("C", (self.op.channels,), dtypes.FLOAT32, typical, is_variance)

    def io_specs(self, rank: int) -> tuple[IOSpec, IOSpec]:
        name = type(self).__name__
        return geometry.io_specs_of_any_rank(name, rank, self._is_channels_last, self.op.channels)

    def _operands(self) -> Sequence[Value]:
        return Constant(self._table("weight", 1)), Constant(self._table("bias", 0))

    def _table(self, key: str, default: float = 0) -> NDArray[Any]:
        if key in self._weights and (constant := self._weights[key].constant):
            return constant.data
        return np.full((1, 1, 1, self.op.channels), default, np.float32)


class _BatchNorm(_Norm):
    _RANKS: ClassVar[tuple[int, ...]]
    _SHOWN = ("num_features", "eps")

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: object = None,
        dtype: object = None,
        *,
        bias: bool = True,
        activation: geometry.AnyActivation = None,
        layout: str = "NCHW",
        runtime: Runtime | None = None,
    ) -> None:
        with checks.blamed(type(self).__name__):
            self.num_features = checks.integer("num_features", num_features)
            self.eps = checks.fraction("eps", eps)
            if not checks.boolean("track_running_stats", track_running_stats):
                raise InputError(
                    "track_running_stats=False is not supported: an item's result would depend "
                    "on the rest of its batch. Give running statistics."
                )
            rank = self._RANKS[0] if len(self._RANKS) == 1 else None
            op = ops.BatchNorm(self.num_features)
            super().__init__(op, activation, device, dtype, runtime, rank)
            self._set_up(layout, checks.boolean("affine", affine), bias)
        self._weights["running_mean"] = self._by_channel(typical=0)
        self._weights["running_var"] = self._by_channel(typical=1, is_variance=True)

    def io_specs(self, rank: int) -> tuple[IOSpec, IOSpec]:
        return super().io_specs(rank if rank in self._RANKS else self._RANKS[-1])

    def _operands(self) -> Sequence[Value]:
        variance = self._table("running_var").astype(np.float64)
        with np.errstate(all="ignore"):
            scale = self._table("weight", 1) / np.sqrt(variance + self.eps)
            tables = (self._table("running_mean"), scale)
            statistics = np.concatenate(tables, axis=2, dtype=np.float32)
        return Constant(statistics), Constant(self._table("bias"))


class BatchNorm1d(_BatchNorm):
    """Batch norm by its running statistics, on two or three axes. See docs/layers.md."""

    _RANKS = (2, 3)


class BatchNorm2d(_BatchNorm):
    """Batch norm by its running statistics, on four axes. See docs/layers.md."""

    _RANKS = (4,)


class GroupNorm(_Norm):
    """Standardizes each group of channels over a whole item. See docs/layers.md."""

    _SHOWN = ("num_groups", "num_channels", "eps")

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: object = None,
        dtype: object = None,
        *,
        bias: bool = True,
        activation: geometry.AnyActivation = None,
        layout: str = "NCHW",
        runtime: Runtime | None = None,
    ) -> None:
        with checks.blamed("GroupNorm"):
            self.num_groups = checks.integer("num_groups", num_groups)
            self.num_channels = checks.integer("num_channels", num_channels)
            self.eps = checks.fraction("eps", eps)
            if self.num_channels % self.num_groups:
                raise InputError(
                    f"num_channels ({num_channels}) must be a multiple of num_groups "
                    f"({num_groups})."
                )
            op = ops.GroupNorm(self.num_channels, self.num_groups, self.eps)
            super().__init__(op, activation, device, dtype, runtime)
            self._set_up(layout, checks.boolean("affine", affine), bias)


class LayerNorm(_Norm):
    """Standardizes the channels of each frame or pixel. See docs/layers.md."""

    _SHOWN = ("normalized_shape", "eps")

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: object = None,
        dtype: object = None,
        *,
        activation: geometry.AnyActivation = None,
        layout: str = "NHWC",
        runtime: Runtime | None = None,
    ) -> None:
        with checks.blamed("LayerNorm"):
            self.normalized_shape = _one_axis(normalized_shape)
            self.eps = checks.fraction("eps", eps)
            op = ops.LayerNorm(self.normalized_shape[0], self.eps)
            super().__init__(op, activation, device, dtype, runtime)
            self._set_up(layout, checks.boolean("elementwise_affine", elementwise_affine), bias)


class RMSNorm(_Norm):
    """Divides the channels of each frame or pixel by their root mean square. See docs/layers.md."""

    _SHOWN = ("normalized_shape", "eps")

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: object = None,
        dtype: object = None,
        *,
        activation: geometry.AnyActivation = None,
        layout: str = "NHWC",
        runtime: Runtime | None = None,
    ) -> None:
        with checks.blamed("RMSNorm"):
            self.normalized_shape = _one_axis(normalized_shape)
            self.eps = None if eps is None else checks.fraction("eps", eps)
            # PyTorch takes that of the type that it computes in.
            used = float(np.finfo(np.float32).eps) if self.eps is None else self.eps
            op = ops.RmsNorm(self.normalized_shape[0], used)
            super().__init__(op, activation, device, dtype, runtime)
            self._set_up(layout, checks.boolean("elementwise_affine", elementwise_affine), False)


class BiasNorm(_Norm):
    """Zipformer's: x * exp(log_scale), over the root mean square of x - bias."""

    def __init__(self, channels: int, dtype: object, runtime: Runtime | None = None) -> None:
        super().__init__(ops.RmsNorm(channels, 0.0), None, None, dtype, runtime)
        self._is_channels_last = True
        self._weights["log_scale"] = Weight("", (), dtypes.FLOAT32, is_vector=True)
        self._weights["bias"] = self._by_channel(typical=0)

    def _operands(self) -> Sequence[Value]:
        bias = self._table("bias")
        with np.errstate(over="ignore"):
            return Constant(np.exp(self._table("log_scale") + np.zeros_like(bias))), Constant(bias)


def _one_axis(normalized_shape: Any) -> tuple[int]:
    sizes = normalized_shape if isinstance(normalized_shape, list | tuple) else [normalized_shape]
    if len(sizes) != 1:
        raise InputError(
            f"normalized_shape must be the number of channels, not {normalized_shape!r}: only that "
            "one axis can be normalized."
        )
    return (checks.integer("normalized_shape", sizes[0]),)
