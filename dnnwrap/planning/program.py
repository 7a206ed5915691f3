"""A program is a fused graph with the rules for calling it. A call is one checked use of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from dnnwrap import dtypes
from dnnwrap.arrays import Dims, Form, dense_strides, may_repeat_elements
from dnnwrap.dtypes import DType
from dnnwrap.errors import InputError
from dnnwrap.graph.fusion import fuse
from dnnwrap.graph.graph import Graph, Value
from dnnwrap.graph.ops import Shape
from dnnwrap.planning.packing import Items, Packer
from dnnwrap.planning.tasks import Access, Spec

_CALLS_REMEMBERED = 256


@dataclass(frozen=True)
class Port:
    """How a caller's array maps onto (batch, rows, columns, channels)."""

    name: str
    axes: str  # one of "NHWC" for each of the array's axes
    axis_names: tuple[str, ...]
    channels: int | None = None  # sizes that are fixed
    columns: int | None = None
    channels_last: bool = True  # of a result: else its strides follow `axes`

    def shape_from(self, dims: Dims) -> Shape:
        return Shape(*self._gather(dims, 1))

    def strides_from(self, strides: Dims) -> Dims:
        return self._gather(strides, 0)

    def dims_of(self, shape: Shape) -> Dims:
        return tuple(shape["NHWC".index(axis)] for axis in self.axes)

    def result_strides(self, dims: Dims) -> Dims:
        order = [self.axes.index(axis) for axis in "NHWC" if axis in self.axes]
        return dense_strides(dims, order if self.channels_last else None)

    def as_residual(self) -> "Port":
        return Port("residual", self.axes, self.axis_names)

    def _gather(self, values: Dims, default: int) -> Dims:
        return tuple(values[self.axes.index(a)] if a in self.axes else default for a in "NHWC")


class Signature(NamedTuple):
    """All that a plan depends on. For a packed program the shapes are the packed ones."""

    program: object  # its token
    inputs: tuple[Spec, ...]
    output: Access
    output_aliases_input: bool


@dataclass(frozen=True, eq=False)
class Call:
    signature: Signature
    operands: tuple[tuple[Shape, Dims], ...]  # shape and strides of each input, then of the output
    items: Items | None
    result_shape: Dims
    result_strides: Dims


class Program:
    def __init__(
        self,
        name: str,
        graph: Graph,
        inputs: Mapping[Value, Port],
        output: Port,
        dtype: DType,
        *,
        packed: bool = False,
        units: tuple[str, str] = ("rows", "columns"),
    ) -> None:
        """`inputs` starts with `graph.x`. They may be of any float type, and are cast."""
        self.name = name
        self.token = object()  # names it in a cache without keeping it alive
        self.graph = graph
        self.steps = fuse(graph)
        self.inputs = inputs
        self.ports = tuple(inputs.values())
        self.output = output
        self.dtype = dtype
        self.packer = Packer(graph) if packed else None
        self._units = units
        self._calls: dict[object, Call] = {}

    def call(self, forms: tuple[Form, ...], out: Form | None = None, aliased: bool = False) -> Call:
        key = (forms, out, aliased)
        call = self._calls.get(key)
        if call is None:
            call = self._check(forms, out, aliased)
            if len(self._calls) >= _CALLS_REMEMBERED:
                self._calls.clear()  # cheap to refill, and safe between threads without a lock
            self._calls[key] = call
        return call

    def _check(self, forms: Sequence[Form], out: Form | None, aliased: bool) -> Call:
        ports = self.ports
        for port, form in zip(ports, forms, strict=True):
            self._check_input(port, form)
        x = ports[0].shape_from(forms[0][0])
        self.graph.check_size(x, self._units)
        dims = self.output.dims_of(self.graph.shapes(x)[self.graph.y])
        for port, form in zip(ports, forms, strict=True):
            if port.name == "residual":
                self._check_like_result(port.name, form, dims)
        if out is None:
            out = (dims, self.output.result_strides(dims), self.dtype, True)
        else:
            self._check_out(out, dims)

        operands, specs = [], []
        for port, (sizes, strides, dtype, aligned) in zip(
            (*ports, self.output), (*forms, out), strict=True
        ):
            shape, strides = port.shape_from(sizes), port.strides_from(strides)
            operands.append((shape, strides))
            specs.append(Spec(shape, dtype, Access.of(shape, strides, aligned)))
        items = None
        if self.packer:
            items = self.packer.pack(x.batch, x.rows)
            specs[0] = specs[0]._replace(shape=x._replace(batch=1, rows=items.rows))
        signature = Signature(self.token, tuple(specs[:-1]), specs[-1].access, aliased)
        return Call(signature, tuple(operands), items, dims, out[1])

    def _check_input(self, port: Port, form: Form) -> None:
        dims, _, dtype, _ = form
        expected = f"({', '.join(port.axis_names)})"
        if len(dims) != len(port.axes):
            raise InputError(
                f"{self.name}: the {port.name} has shape {tuple(dims)}, but it must have "
                f"{len(port.axes)} axes: {expected}."
            )
        if dtype not in dtypes.FLOATS:
            raise InputError(
                f"{self.name}: the {port.name} has dtype {dtype}, but it must hold floats of 16, 32 or 64 bits. "
                f"Convert it to {self.dtype}."
            )
        for axis, size in (("C", port.channels), ("W", port.columns)):
            index = port.axes.find(axis)
            if size is not None and index >= 0 and dims[index] != size:
                raise InputError(
                    f"{self.name}: the {port.name} has shape {tuple(dims)}, so its "
                    f"{port.axis_names[index]} axis is {dims[index]}, but it must be {size}. "
                    f"The axes are {expected}."
                )

    def _check_like_result(self, name: str, form: Form, dims: Dims) -> None:
        if tuple(form[0]) != dims:
            raise InputError(
                f"{self.name}: {name} has shape {tuple(form[0])}, but the result has {dims}. "
                "They must be the same."
            )

    def _check_out(self, out: Form, dims: Dims) -> None:
        self._check_like_result("out", out, dims)
        if out[2] != self.dtype:
            raise InputError(f"{self.name}: out has dtype {out[2]}, but must have {self.dtype}.")
        if may_repeat_elements(dims, out[1]):
            raise InputError(
                f"{self.name}: out has strides {tuple(out[1])}, under which its elements share "
                "memory. Pass an array that is not broadcast."
            )
