"""A program's inputs and outputs, as its callers' arrays have them."""

from dataclasses import dataclass, replace
from typing import Any

from numpy.typing import NDArray

from dnnwrap.base import dtypes
from dnnwrap.base.arrays import ArrayMeta, Dims, dense_strides
from dnnwrap.base.dtypes import DType
from dnnwrap.base.errors import InputError
from dnnwrap.ir.types import Shape, TensorType
from dnnwrap.ir.window import LengthRule


@dataclass(frozen=True)
class IOSpec:
    """How a caller's array maps onto (batch, rows, columns, channels)."""

    name: str
    axes: str  # one of "NHWC" for each of the array's axes
    axis_names: tuple[str, ...]
    channels: int | None = None  # sizes that are fixed
    columns: int | None = None
    memory_format: str = "NHWC"  # the order of a result's axes in memory
    integers: DType | None = None  # what it is read as, where its function has checked its dtype
    sample_rate: int | None = None  # of audio. As an input, that may be int16 too.
    height: int | None = None  # of an image, where a model takes no other
    width: int | None = None

    def type_in(self, dtype: DType) -> TensorType:
        """Of a model's input, in which an axis that is not there has size one."""
        columns = self.columns or (LengthRule() if "W" in self.axes else 1)
        return TensorType(dtype, columns=columns, channels=self.channels or 1)

    def shape_from(self, dims: Dims) -> Shape:
        return Shape(*self._gather(dims, 1))

    def strides_from(self, strides: Dims) -> Dims:
        return self._gather(strides, 0)

    def dims_of(self, shape: Shape) -> Dims:
        return tuple(shape["NHWC".index(axis)] for axis in self.axes)

    @property
    def memory_order(self) -> list[int]:
        """Of a result's axes, the slowest first."""
        return [self.axes.index(axis) for axis in self.memory_format if axis in self.axes]

    def result_strides(self, dims: Dims) -> Dims:
        return dense_strides(dims, self.memory_order)

    def as_residual(self) -> "IOSpec":
        return IOSpec("residual", self.axes, self.axis_names)

    def without_batch(self, name: str = "") -> "IOSpec":
        return replace(
            self, name=name or self.name, axes=self.axes[1:], axis_names=self.axis_names[1:]
        )

    def check(self, layer: str, meta: ArrayMeta) -> None:
        dims, _, dtype, _ = meta
        expected = f"({', '.join(self.axis_names)})"
        if len(dims) != len(self.axes):
            cure = " Audio has no channel axis here: pick one channel, or average them."
            raise InputError(
                f"{layer}: the {self.name} has shape {tuple(dims)}, but it must have "
                f"{len(self.axes)} {'axes' if self.axes[1:] else 'axis'}: {expected}."
                + cure
                * bool(self.sample_rate and len(dims) > len(self.axes))
            )
        if self.sample_rate and dtype not in dtypes.FLOATS:
            raise InputError(
                f"{layer}: the {self.name} has dtype {dtype}, but samples must be floats within "
                "±1, or int16. Convert it."
            )
        if self.integers is None and dtype not in dtypes.FLOATS:
            raise InputError(
                f"{layer}: the {self.name} has dtype {dtype}, but it must hold floats of 16, 32 or "
                "64 bits. Convert it to float32."
            )
        for axis, size in zip(
            "CHW", (self.channels, self.height, self.columns or self.width), strict=True
        ):
            index = self.axes.find(axis)
            if size is not None and index >= 0 and dims[index] != size:
                raise InputError(
                    f"{layer}: the {self.name} has shape {tuple(dims)}, so its "
                    f"{self.axis_names[index]} axis is {dims[index]}, but it must be {size}. "
                    f"The axes are {expected}."
                )

    def _gather(self, values: Dims, default: int) -> Dims:
        given = (*values, default)  # an axis that is not there is found at -1
        return tuple([given[self.axes.find(axis)] for axis in "NHWC"])


def rearranged(values: NDArray[Any], axes: str, wanted: str) -> NDArray[Any]:
    """A view with other axes. One that only either of them has is of size one."""
    sizes = dict(zip(axes, values.shape, strict=True))
    order = sorted(range(len(axes)), key=lambda axis: wanted.find(axes[axis]))
    return values.transpose(order).reshape([sizes.get(axis, 1) for axis in wanted])
