"""A program is a fused graph with the forms of its inputs and its result."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from dnnwrap.base import dtypes
from dnnwrap.base.arrays import ArrayMeta, Dims, dense_strides, may_repeat_elements
from dnnwrap.base.dtypes import DType
from dnnwrap.base.errors import InputError
from dnnwrap.ir.graph import Graph, Value
from dnnwrap.ir.ops import Shape
from dnnwrap.lowering.packing import Packer
from dnnwrap.lowering.tasks import MemoryFormat, TensorSpec
from dnnwrap.passes.fusion import fuse


@dataclass(frozen=True)
class IOSpec:
    """How a caller's array maps onto (batch, rows, columns, channels)."""

    name: str
    axes: str  # one of "NHWC" for each of the array's axes
    axis_names: tuple[str, ...]
    channels: int | None = None  # sizes that are fixed
    columns: int | None = None
    channels_last: bool = True  # of a result: else its strides follow `axes`
    integers: DType | None = None  # what it is read as, where its function has checked its dtype

    def shape_from(self, dims: Dims) -> Shape:
        return Shape(*self._gather(dims, 1))

    def strides_from(self, strides: Dims) -> Dims:
        return self._gather(strides, 0)

    def dims_of(self, shape: Shape) -> Dims:
        return tuple(shape["NHWC".index(axis)] for axis in self.axes)

    def result_strides(self, dims: Dims) -> Dims:
        order = [self.axes.index(axis) for axis in "NHWC" if axis in self.axes]
        return dense_strides(dims, order if self.channels_last else None)

    def as_residual(self) -> "IOSpec":
        return IOSpec("residual", self.axes, self.axis_names)

    def without_batch(self, name: str) -> "IOSpec":
        return IOSpec(name, self.axes[1:], self.axis_names[1:], self.channels, self.columns)

    def check(self, layer: str, meta: ArrayMeta) -> None:
        dims, _, dtype, _ = meta
        expected = f"({', '.join(self.axis_names)})"
        if len(dims) != len(self.axes):
            raise InputError(
                f"{layer}: the {self.name} has shape {tuple(dims)}, but it must have "
                f"{len(self.axes)} axes: {expected}."
            )
        if self.integers is None and dtype not in dtypes.FLOATS:
            raise InputError(
                f"{layer}: the {self.name} has dtype {dtype}, but it must hold floats of 16, 32 or "
                "64 bits. Convert it to float32."
            )
        for axis, size in (("C", self.channels), ("W", self.columns)):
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


def size_class(size: int) -> int:
    """The power of four at or above a size."""
    return 4 ** (((size - 1).bit_length() + 1) // 2)


class Signature(NamedTuple):
    """All that a plan depends on. For a packed program, that is its bucket's shape."""

    program: object  # its token
    inputs: tuple[TensorSpec, ...]
    output: MemoryFormat = MemoryFormat.DENSE
    output_aliases_input: bool = False
    kept_rows: range | None = None  # of the result, where a window's edges are dropped
    metas: tuple[ArrayMeta, ...] = ()  # of a fixed program's inputs, and then of its outputs


@dataclass(frozen=True, eq=False)
class Call:
    """One checked use of a program that runs on the caller's own tensors."""

    signature: Signature
    operands: tuple[tuple[Shape, Dims], ...]  # shape and strides of each input, then of the output
    results: tuple[tuple[Dims, Dims], ...] = ()  # the same, as the caller's array has them


class Plannable:
    """What a plan cache knows of any program."""

    packer: Packer | None = None
    is_model: bool = False  # which an audit may be asked about

    def __init__(self, name: str, title: str) -> None:
        self.name = name
        self.title = title  # in the store
        self.token = object()  # names it in a cache without keeping it alive


class Program(Plannable):
    def __init__(
        self,
        name: str,
        graph: Graph,
        inputs: Mapping[Value, IOSpec],
        output: IOSpec,
        dtype: DType,
        *,
        packed: bool = False,
        is_model: bool = False,
    ) -> None:
        """`inputs` starts with `graph.x`. Those of any float type are cast to `dtype`."""
        self.graph = graph
        self.steps = fuse(graph.nodes)
        self.inputs = inputs
        self.ports = tuple(inputs.values())
        self.output = output
        self.dtype = dtype
        super().__init__(name, f"{name} in {self.dtype_of(graph.x)}")
        self.packer = Packer(graph) if packed else None
        self.is_model = is_model or packed
        self.shortest = graph.shortest_input(0), graph.shortest_input(1)
        self.longest = graph.longest_input()
        self._checked_channels: int | None = None

    def dtype_of(self, value: Value) -> DType:
        port = self.inputs.get(value)
        return self.dtype if port is None or port.integers is None else port.integers

    def packed_signature(self, bucket: int) -> Signature:
        assert self.packer is not None
        source = self.ports[0]
        shape = Shape(1, bucket * self.packer.stride, source.columns or 1, source.channels or 1)
        return Signature(self.token, (TensorSpec(shape, self.dtype),))

    def check_channels(self, channels: int) -> None:
        if channels != self._checked_channels:
            if not channels:
                raise InputError(f"{self.name}: the input has no channels.")
            self.graph.check_channels(channels)
            self._checked_channels = channels

    def check_size(self, x: Shape, units: tuple[str, str]) -> None:
        if not (self.shortest[0] <= x.rows <= self.longest and self.shortest[1] <= x.columns):
            self.graph.check_size(x, units)  # which finds the layer to blame

    def check_like_result(self, name: str, meta: ArrayMeta, dims: Dims) -> None:
        if tuple(meta[0]) != dims:
            raise InputError(
                f"{self.name}: {name} has shape {tuple(meta[0])}, but the result has {dims}. "
                "They must be the same."
            )

    def check_out(self, out: ArrayMeta, dims: Dims) -> None:
        self.check_like_result("out", out, dims)
        if out[2] != self.dtype:
            raise InputError(f"{self.name}: out has dtype {out[2]}, but must have {self.dtype}.")
        if may_repeat_elements(dims, out[1]):
            raise InputError(
                f"{self.name}: out has strides {tuple(out[1])}, under which its elements share "
                "memory. Pass an array that is not broadcast."
            )
