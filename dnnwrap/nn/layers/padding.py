"""Padding and cropping."""

from collections.abc import Sequence

from dnnwrap.base import checks
from dnnwrap.base.dtypes import DType
from dnnwrap.base.errors import InputError
from dnnwrap.ir.graph import Graph, Value
from dnnwrap.nn import geometry
from dnnwrap.nn.layer import Layer
from dnnwrap.nn.layers.op_module import SpatialModule
from dnnwrap.ops.padding import Pad, Padding
from dnnwrap.runtime import Runtime


class _Pad(SpatialModule):
    _SHOWN, _MODE = ("padding",), "zeros"

    def __init__(
        self,
        padding: int | Sequence[int],
        *,
        layout: str = "NCHW",
        device: object = None,
        dtype: object = None,
        runtime: Runtime | None = None,
    ) -> None:
        count = 2 * self._SPACE.rank
        with checks.blamed(type(self).__name__):
            sides = list(padding) if isinstance(padding, list | tuple) else [padding] * count
            if len(sides) != count:
                raise InputError(
                    f"padding must be an integer or {count} of them, from the last axis back, not "
                    f"{padding!r}."
                )
            self.padding = tuple(checks.integer("padding", side, 0) for side in sides)
            rows, *columns = reversed([*map(Padding, self.padding[::2], self.padding[1::2])])
            op = Pad(rows, columns[0] if columns else Padding(), self._MODE)
            super().__init__(op, None, layout, device, dtype, runtime)


class ZeroPad1d(_Pad):
    """Zeros (left, right) of the input."""

    _SPACE = geometry.LINE


class ZeroPad2d(_Pad):
    """Zeros (left, right, top, bottom) of the input."""

    _SPACE = geometry.PLANE


class ReflectionPad1d(_Pad):
    """Reflections (left, right) of the input."""

    _SPACE, _MODE = geometry.LINE, "reflect"


class ReflectionPad2d(_Pad):
    """Reflections (left, right, top, bottom) of the input."""

    _SPACE, _MODE = geometry.PLANE, "reflect"


class ReplicationPad1d(_Pad):
    """Copies of the edge (left, right) of the input."""

    _SPACE, _MODE = geometry.LINE, "replicate"


class ReplicationPad2d(_Pad):
    """Copies of the edge (left, right, top, bottom) of the input."""

    _SPACE, _MODE = geometry.PLANE, "replicate"


class Resize(Layer):
    """A model's padding up to a multiple, or its crop. Each axis is (before, after, multiple)."""

    def __init__(self, axes: Sequence[Sequence[int]], mode: str, dtype: DType) -> None:
        super().__init__(dtype)
        rows, columns = (Padding(before, after, 1, multiple) for before, after, multiple in axes)
        self._op = Pad(rows, columns, mode)

    def add_to(self, graph: Graph, name: str, x: Value, residual: Value | None = None) -> Value:
        return graph.add(name, self._op, x)
